"""`segment_reduce`, `segment_softmax` and `propagate`.

Segments come as `ids`, as the caller's `offsets`, or prepared: then `starts` are checked offsets,
and `order` sorts the ids.

`outside` is "raise", "drop", or "spare" for ids that `prepare` has sent to a spare segment already.
`library` is the one whose `sum` sets the type of a sum or a product. With None it is the values'.
"""

import numpy as np

from strew.errors import InputError
from strew.frontends.numpy.arguments import check_leading, converted
from strew.ir import algebra, bounds, dtypes, facts, indexing, movement, reductions
from strew.ir.composer import Composer
from strew.ir.dtypes import DType
from strew.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, Groups, Shape, const, load
from strew.ir.movement import normalize_axis
from strew.ir.polynomial import product, total
from strew.ir.reductions import MAX, MIN, PROD
from strew.ir.segments import Segments, ids_from_offsets

ARGS = {"argmin": MIN, "argmax": MAX}


def reduced_type(dtype: DType, reduce: str, library: str | None) -> DType:
    """As in `numpy.sum` and `torch.sum`, integers and booleans are summed in 64 bits."""
    if library is None or reduce not in ("sum", "prod") or not dtypes.is_exact(dtype):
        return dtype
    is_unsigned = library == "numpy" and dtypes.kind(dtype) == "unsigned"
    return dtypes.UINT64 if is_unsigned else dtypes.INT64


def segments_of(
    compose: Composer, shape: Shape, axis: int, size: Expr, outside: str = "raise", **given: Buffer
) -> Segments:
    ids, size = _ids_of(compose, shape, axis, **given), algebra.maximum(size, ZERO)
    if outside == "drop":
        ids = compose.map(lambda index: _spared(index, size), ids)
    return Segments(compose, shape, axis, ids, size, has_spare=outside != "raise")


def _ids_of(
    compose: Composer,
    shape: Shape,
    axis: int,
    ids: Buffer | None = None,
    offsets: Buffer | None = None,
    starts: Buffer | None = None,
    order: Buffer | None = None,
) -> Buffer:
    if offsets is not None:
        _check_vector(offsets, "offsets")
        starts = compose.offsets(offsets, shape[axis])
    if ids is None:
        assert starts is not None
        return ids_from_offsets(compose, starts, shape[axis])
    indexing.check_index_type(ids, "ids")
    if ids.rank not in (1, len(shape)):
        raise InputError(f"ids must have 1 axis, or all {len(shape)} of values, got {ids.rank}")
    expected = (shape[axis],) if ids.rank == 1 else shape
    message = f"ids must have shape {{}} for values of shape {{}} and axis {axis}, got {{}}"
    compose.require(movement.same_shape(ids.shape, expected), message, expected, shape, ids.shape)
    ids.groups = None if starts is None else Groups(starts, order)
    return ids


def _is_inside(index: Expr, extent: Expr) -> Expr:
    index = algebra.as_index(index)
    return algebra.all_of([algebra.less_equal(ZERO, index), algebra.less(index, extent)])


def _spared(index: Expr, size: Expr, is_kept: Expr = TRUE) -> Expr:
    """One more than the id, or 0, the spare segment, for one that is dropped."""
    is_kept = algebra.all_of([_is_inside(index, size), is_kept])
    return algebra.where(is_kept, total(algebra.as_index(index), ONE), ZERO)


def _check_vector(indices: Buffer, name: str) -> None:
    indexing.check_index_type(indices, name)
    if indices.rank != 1:
        raise InputError(f"{name} must have 1 axis, got {indices.rank}")


def segment_reduce(
    compose: Composer,
    reduce: str,
    axis: int,
    outside: str,
    library: str | None,
    size: Expr,
    values: Buffer,
    **given: Buffer,
) -> Buffer:
    axis = normalize_axis(axis, values.rank)
    segments = segments_of(compose, values.shape, axis, size, outside, **given)
    value = algebra.cast(load(values, segments.domain), reduced_type(values.dtype, reduce, library))
    if reduce == "logsumexp":
        return segments.trimmed(segments.logsumexp(segments.masked(value)))
    if reduce in ARGS:
        return segments.trimmed(segments.winners(value, ARGS[reduce], ZERO)[1])
    how = reductions.named(reduce, others=[*ARGS, "logsumexp"])
    return segments.trimmed(segments.reduce(segments.masked(value) if how is PROD else value, how))


def segment_softmax(
    compose: Composer, axis: int, outside: str, size: Expr, values: Buffer, **given: Buffer
) -> Buffer:
    axis = normalize_axis(axis, values.rank)
    segments = segments_of(compose, values.shape, axis, size, outside, **given)
    return segments.softmax(segments.masked(load(values, segments.domain)))


def propagate(
    compose: Composer,
    reduce: str,
    axis: int,
    is_checked: bool,
    outside: str,
    library: str | None,
    size: Expr,
    x: Buffer,
    source: Buffer,
    target: Buffer | None = None,
    weight: Buffer | None = None,
    edges: Buffer | None = None,
    source_starts: Buffer | None = None,
    source_order: Buffer | None = None,
    **given: Buffer,
) -> Buffer:
    """In a prepared graph, `edges` says where each edge stood, and so where its weight is.

    `is_checked` says that every source is known to be a row of `x`.
    """
    axis, size = normalize_axis(axis, x.rank), algebra.maximum(size, ZERO)
    _check_edges(compose, source, target)
    source.groups = Groups(source_starts, source_order) if source_starts else None
    messages = (*source.shape, *x.shape[axis + 1 :])
    target = _ids_of(compose, source.shape, 0, target, **given)
    if outside == "drop":
        source, target = _kept_edges(compose, source, target, x.shape[axis], size)
    selection = indexing.along_axis(x, source, axis, compose.wraps_ids)
    segments = Segments(compose, selection.shape, axis, target, size, has_spare=outside != "raise")
    coords = list(map(facts.unchecked, selection.coords) if is_checked else selection.coords)
    if outside == "drop" and not compose.program.is_for_graph:  # row 0 passes even if x is empty
        rows = algebra.maximum(x.shape[axis], ONE)
        coords[axis] = algebra.checked(facts.unchecked(coords[axis]), rows, wraps=False)
    how, dtype = reductions.named(reduce), reduced_type(x.dtype, reduce, library)
    value = algebra.cast(load(x, coords), dtype)
    if weight is not None:
        check_leading(compose, "weight", weight.shape, messages)
        factor = segments.masked(_weight(weight, segments.domain[axis:], edges))
        factor = converted(factor, dtypes.computing(dtype), "weight")
        value = algebra.mul(factor, algebra.widened(value))
    reduced = segments.trimmed(
        segments.reduce(segments.masked(value) if how is PROD else value, how)
    )
    return (
        reduced if value.dtype == dtype else compose.map(lambda v: algebra.cast(v, dtype), reduced)
    )


def _check_edges(compose: Composer, source: Buffer, target: Buffer | None) -> None:
    _check_vector(source, "source")
    if target is not None:
        _check_vector(target, "target")
        message = "target must have the {} edges of source, got {}"
        fits = movement.same_shape(source.shape, target.shape)
        compose.require(fits, message, *source.shape, *target.shape)


def _kept_edges(
    compose: Composer, source: Buffer, target: Buffer, rows: Expr, size: Expr
) -> tuple[Buffer, Buffer]:
    """An edge with an end out of range goes from row 0 to the spare segment."""
    count = product(*source.shape, algebra.minimum(rows, ONE))  # without a row 0, none is kept

    def spared(edge: Expr) -> Expr:
        return _spared(load(target, [edge]), size, _is_inside(load(source, [edge]), rows))

    def row(edge: Expr) -> Expr:
        index = load(source, [edge])
        return algebra.where(_is_inside(index, rows), algebra.as_index(index), ZERO)

    targets = compose.tabulate((count,), spared)
    return compose.tabulate((count,), row), targets


def _weight(weight: Buffer, domain: Shape, edges: Buffer | None) -> Expr:
    """Its axes are the edges' and the first ones after that, as for one weight for each head."""
    edge = domain[0] if edges is None else algebra.cast(load(edges, domain[:1]), dtypes.INT64)
    return load(weight, (edge, *domain[1:])[: weight.rank])


def prepare(compose: Composer, dtype: str, size: Expr, **given: Buffer) -> Buffer:
    """A copy of one vector of ids, each of which is checked."""
    ((name, ids),), extent = given.items(), algebra.maximum(size, ZERO)
    _check_vector(ids, name)
    return compose.map(
        lambda i: algebra.cast(algebra.checked(i, extent, False), np.dtype(dtype)), ids
    )


def prepare_spared(
    compose: Composer, dtype: str, size: Expr, ids: Buffer, source: Buffer | None = None
) -> Buffer:
    """The ids for "spare". An edge whose source can be no row at all is dropped too."""
    _check_vector(ids, "ids")
    if source is not None:
        _check_edges(compose, source, ids)

    def spared(at: Expr) -> Expr:
        is_kept = _is_inside(load(source, [at]), const(bounds.MAX_EXTENT)) if source else TRUE
        return algebra.cast(_spared(load(ids, [at]), size, is_kept), np.dtype(dtype))

    return compose.tabulate(ids.shape, spared)
