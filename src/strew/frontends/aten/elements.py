"""The operators that take an index for each element: `scatter`, `gather`, `put` and their kin."""

from strew.errors import DTypeError, InputError
from strew.frontends.aten.arguments import (
    Lowering,
    Number,
    Scalar,
    axis_of,
    number,
    reduction,
    scalar,
)
from strew.ir import algebra, dtypes, indexing, movement
from strew.ir.composer import Composer
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.indexing import Write
from strew.ir.polynomial import product, total
from strew.ir.reductions import MAX, PROD, REPLACE, SUM, Reduction

_FLAGS = {"add": SUM, "multiply": PROD}


def _scatter(
    compose: Composer,
    self: Buffer,
    dim: int,
    index: Buffer,
    src: Scalar,
    reduce: Reduction = REPLACE,
    include_self: bool = True,
    is_value: bool = False,
) -> Buffer:
    axis = axis_of(dim, self)
    if ZERO in index.shape:  # PyTorch then looks at nothing else
        return compose.copy(self)
    data, index = compose.at_least_1d(self), compose.at_least_1d(index)
    selection = indexing.elements(data, index, axis, compose.wraps_ids)
    if is_value or not isinstance(src, Buffer):
        value = scalar(src, self.dtype)
    else:
        src = compose.at_least_1d(src)
        if src.rank != index.rank:
            raise InputError(f"src has rank {src.rank}, but index has rank {index.rank}")
        covers = algebra.all_of(map(algebra.less_equal, index.shape, src.shape))
        compose.require(covers, "index of shape {} exceeds src of shape {}", index.shape, src.shape)
        value = load(src, variables(index.shape))
    written = compose.write(indexing.assign(data, selection, value, reduce, include_self))
    return compose.reshape(written, self.shape)


def scatter_src(
    compose: Composer, self: Buffer, dim: int, index: Buffer, src: Buffer, reduce: str | None = None
) -> Buffer:
    how = REPLACE if reduce is None else reduction(reduce, known=_FLAGS)
    return _scatter(compose, self, dim, index, src, how)


def scatter_value(
    compose: Composer,
    self: Buffer,
    dim: int,
    index: Buffer,
    value: Scalar,
    reduce: str | None = None,
) -> Buffer:
    how = REPLACE if reduce is None else reduction(reduce, known=_FLAGS)
    return _scatter(compose, self, dim, index, value, how, is_value=True)


def scatter_add(compose: Composer, self: Buffer, dim: int, index: Buffer, src: Buffer) -> Buffer:
    return _scatter(compose, self, dim, index, src, SUM)


def scatter_reduce(
    compose: Composer,
    self: Buffer,
    dim: int,
    index: Buffer,
    src: Buffer,
    reduce: str,
    include_self: bool = True,
) -> Buffer:
    return _scatter(compose, self, dim, index, src, reduction(reduce), include_self)


def gather(
    compose: Composer, self: Buffer, dim: int, index: Buffer, sparse_grad: bool = False
) -> Buffer:
    return _gather(compose, self, dim, index, compose.wraps_ids)


def _gather(compose: Composer, self: Buffer, dim: int, index: Buffer, wraps: bool) -> Buffer:
    axis = axis_of(dim, self)
    if ZERO in index.shape:
        return compose.tabulate(index.shape, lambda *_: const(0, self.dtype))
    data = compose.at_least_1d(self)
    read = indexing.read(data, indexing.elements(data, compose.at_least_1d(index), axis, wraps))
    return compose.reshape(compose.read(read), index.shape)


def take_along_dim(
    compose: Composer, self: Buffer, indices: Buffer, dim: int | None = None
) -> Buffer:
    if dim is None:
        return take(compose, self, compose.flatten(indices))
    if indices.rank != self.rank:
        raise InputError(f"indices have rank {indices.rank}, but the input has rank {self.rank}")
    axis = axis_of(dim, self)

    def stretched(source: Buffer, other: Buffer) -> Buffer:
        target = tuple(ONE if a == axis else extent for a, extent in enumerate(other.shape))
        return compose.read(movement.expand(source, target), source.name)

    return _gather(compose, stretched(self, indices), dim, stretched(indices, self), wraps=True)


def take(compose: Composer, self: Buffer, index: Buffer) -> Buffer:
    flat = compose.flatten(self)
    return compose.read(indexing.read(flat, indexing.along_axis(flat, index, 0)))


def put(
    compose: Composer, self: Buffer, index: Buffer, source: Buffer, accumulate: bool = False
) -> Buffer:
    flat, index, source = map(compose.flatten, (self, index, source))
    selection = indexing.along_axis(flat, index, 0)
    write = indexing.write(flat, selection, source, SUM if accumulate else REPLACE)
    return compose.reshape(compose.write(write), self.shape)


def _max_unpool(
    compose: Composer, self: Buffer, indices: Buffer, output_size: list[Number], spatial: int
) -> Buffer:
    if len(output_size) != spatial or self.rank - spatial not in (1, 2):
        raise InputError(
            f"an output size of {len(output_size)} extents and an input of rank {self.rank} "
            f"do not fit {spatial}-dimensional unpooling"
        )
    if indices.rank != self.rank:
        raise InputError(f"indices have rank {indices.rank}, but the input has rank {self.rank}")
    message = "indices have shape {}, but the input has shape {}"
    compose.require(
        movement.same_shape(indices.shape, self.shape), message, indices.shape, self.shape
    )
    size, valid = movement.as_extents(tuple(number(compose, extent) for extent in output_size))
    planes = self.shape[:-spatial]
    flat: Shape = (product(*planes), product(*self.shape[-spatial:]))
    values, places = compose.reshape(self, flat), compose.reshape(indices, flat)
    indexing.check_index_type(indices)
    domain = variables(flat)
    coords = (domain[0], algebra.checked(element(places), product(*size), compose.wraps_ids))
    blank = const(0, self.dtype)
    write = Write((flat[0], product(*size)), blank, domain, coords, element(values))
    return compose.reshape(compose.write(write.requiring([valid])), (*planes, *size))


def max_unpool2d(
    compose: Composer, self: Buffer, indices: Buffer, output_size: list[Number]
) -> Buffer:
    return _max_unpool(compose, self, indices, output_size, 2)


def max_unpool3d(
    compose: Composer,
    self: Buffer,
    indices: Buffer,
    output_size: list[Number],
    stride: list[int],
    padding: list[int],
) -> Buffer:
    return _max_unpool(compose, self, indices, output_size, 3)


def bincount(
    compose: Composer, self: Buffer, weights: Buffer | None = None, minlength: Number = 0
) -> Buffer:
    if self.rank != 1 or not dtypes.is_integer(self.dtype):
        raise DTypeError(
            f"the input must be a vector of integers, but is {self.dtype} of rank {self.rank}"
        )
    least, (var,) = number(compose, minlength), variables(self.shape)
    compose.require(algebra.less_equal(ZERO, least), "minlength is {}, which is negative", least)
    bins = algebra.cast(load(self, [var]), dtypes.INT64)
    highest = compose.write(Write((ONE,), const(-1), (var,), (ZERO,), bins, MAX))
    size = algebra.maximum(total(compose.item(highest), ONE), algebra.maximum(least, ZERO))
    value: Expr = ONE
    if weights is not None:
        if weights.rank != 1:
            raise InputError(f"weights must be a vector, but have rank {weights.rank}")
        message = "weights have shape {}, but the input has shape {}"
        compose.require(
            movement.same_shape(weights.shape, self.shape), message, weights.shape, self.shape
        )
        wide = dtypes.FLOAT32 if weights.dtype == dtypes.FLOAT32 else dtypes.FLOAT64
        value = algebra.cast(load(weights, [var]), wide)
    coords = (algebra.checked(bins, size, compose.wraps_ids),)
    return compose.write(Write((size,), const(0, value.dtype), (var,), coords, value, SUM))


ELEMENTS: dict[str, Lowering] = {
    "bincount.default": bincount,
    "gather.default": gather,
    "max_unpool2d.default": max_unpool2d,
    "max_unpool3d.default": max_unpool3d,
    "put.default": put,
    "scatter.reduce": scatter_src,
    "scatter.src": scatter_src,
    "scatter.value": scatter_value,
    "scatter.value_reduce": scatter_value,
    "scatter_add.default": scatter_add,
    "scatter_reduce.two": scatter_reduce,
    "take.default": take,
    "take_along_dim.default": take_along_dim,
}
