"""The scatters and gathers that ONNX also has."""

from strew.frontends.numpy.arguments import update_of
from strew.ir import indexing, movement, reductions, subscripts
from strew.ir.composer import Composer
from strew.ir.expr import Buffer, const, load, variables
from strew.ir.indexing import Selection


def _scatter(
    compose: Composer,
    data: Buffer,
    selection: Selection,
    updates: Buffer,
    reduce: str,
    include_self: bool,
) -> Buffer:
    value = subscripts.assigned(compose, updates, selection.shape, "updates")
    how = reductions.named(reduce)
    value = update_of(compose, value, data.dtype, how, "updates")
    return compose.write(indexing.assign(data, selection, value, how, include_self, is_wide=True))


def _tuples(
    compose: Composer, data: Buffer, indices: Buffer, length: int, batch_dims: int = 0
) -> Selection:
    """The length of a tuple decides a rank, so each length has a plan of its own."""
    if indices.rank:
        shape = (*indices.shape[:-1], const(length))
        indices = compose.read(movement.Read(shape, load(indices, variables(shape))))
    return indexing.tuples(data, indices, batch_dims)


def scatter_elements(
    compose: Composer,
    axis: int,
    reduce: str,
    include_self: bool,
    data: Buffer,
    indices: Buffer,
    updates: Buffer,
) -> Buffer:
    selection = indexing.elements(data, indices, axis)
    return _scatter(compose, data, selection, updates, reduce, include_self)


def scatter_nd(
    compose: Composer,
    length: int,
    reduce: str,
    include_self: bool,
    data: Buffer,
    indices: Buffer,
    updates: Buffer,
) -> Buffer:
    selection = _tuples(compose, data, indices, length)
    return _scatter(compose, data, selection, updates, reduce, include_self)


def gather_elements(compose: Composer, axis: int, data: Buffer, indices: Buffer) -> Buffer:
    return compose.read(indexing.read(data, indexing.elements(data, indices, axis)))


def gather_nd(
    compose: Composer, length: int, batch_dims: int, data: Buffer, indices: Buffer
) -> Buffer:
    return compose.read(indexing.read(data, _tuples(compose, data, indices, length, batch_dims)))


def take(compose: Composer, axis: int | None, data: Buffer, indices: Buffer) -> Buffer:
    data = compose.flatten(data) if axis is None else data
    return compose.read(
        indexing.read(data, indexing.along_axis(data, indices, 0 if axis is None else axis))
    )
