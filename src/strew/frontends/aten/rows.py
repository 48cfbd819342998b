"""The operators that take an index for each row: `index_add`, `index_select` and their kin."""

from collections.abc import Callable
from dataclasses import replace

from strew.errors import InputError
from strew.frontends.aten.arguments import Lowering, Scalar, axis_of, reduction, scalar
from strew.ir import algebra, indexing
from strew.ir.composer import Composer
from strew.ir.expr import Buffer, Expr
from strew.ir.indexing import Selection
from strew.ir.reductions import REPLACE, SUM, Reduction


def _rows(
    compose: Composer, self: Buffer, dim: int, index: Buffer, wraps: bool = False
) -> tuple[Buffer, Selection]:
    if index.rank > 1:
        raise InputError(f"index must be a vector, but has rank {index.rank}")
    data = compose.at_least_1d(self)
    index, axis = compose.at_least_1d(index), axis_of(dim, self)
    return data, indexing.along_axis(data, index, axis, wraps or compose.wraps_ids)


def _update(
    compose: Composer,
    self: Buffer,
    dim: int,
    index: Buffer,
    source: Buffer,
    reduce: Reduction,
    include_self: bool = True,
    weigh: Callable[[Expr], Expr] = lambda value: value,
) -> Buffer:
    data, selection = _rows(compose, self, dim, index)
    write = indexing.write(data, selection, compose.at_least_1d(source), reduce)
    write = replace(write, value=weigh(write.value), include_self=include_self)
    return compose.reshape(compose.write(write), self.shape)


def index_select(compose: Composer, self: Buffer, dim: int, index: Buffer) -> Buffer:
    selected = compose.read(indexing.read(*_rows(compose, self, dim, index)))
    return selected if self.rank else compose.reshape(selected, ())


def index_copy(compose: Composer, self: Buffer, dim: int, index: Buffer, source: Buffer) -> Buffer:
    return _update(compose, self, dim, index, source, REPLACE)


def index_add(
    compose: Composer, self: Buffer, dim: int, index: Buffer, source: Buffer, alpha: Scalar = 1
) -> Buffer:
    def weigh(value: Expr) -> Expr:
        return value if alpha == 1 else algebra.mul(value, scalar(alpha, self.dtype))

    return _update(compose, self, dim, index, source, SUM, weigh=weigh)


def index_reduce(
    compose: Composer,
    self: Buffer,
    dim: int,
    index: Buffer,
    source: Buffer,
    reduce: str,
    include_self: bool = True,
) -> Buffer:
    return _update(compose, self, dim, index, source, reduction(reduce), include_self)


def index_fill(compose: Composer, self: Buffer, dim: int, index: Buffer, value: Scalar) -> Buffer:
    write = indexing.assign(
        *_rows(compose, self, dim, index, wraps=True), scalar(value, self.dtype)
    )
    return compose.reshape(compose.write(write), self.shape)


ROWS: dict[str, Lowering] = {
    "index_add.default": index_add,
    "index_copy.default": index_copy,
    "index_fill.int_Scalar": index_fill,
    "index_fill.int_Tensor": index_fill,
    "index_reduce.default": index_reduce,
    "index_select.default": index_select,
}
