"""The indexing operators that frameworks have in common, as coordinates. Front ends share them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from strew.errors import DTypeError, InputError
from strew.ir import algebra, dtypes
from strew.ir.algebra import checked
from strew.ir.expr import Buffer, Expr, Op, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.movement import Read, normalize_axis, same_shape
from strew.ir.reductions import DENSE_SUM, REPLACE, Reduction
from strew.ir.statements import Requirement, Scatter


@dataclass(frozen=True)
class Write:
    """A Scatter that has no name yet."""

    shape: Shape
    base: Expr
    domain: Shape
    coords: Shape
    value: Expr
    reduce: Reduction = REPLACE
    requires: tuple[Requirement, ...] = ()
    include_self: bool = True

    @staticmethod
    def of(scatter: Scatter) -> "Write":
        parts = scatter.base, scatter.domain, scatter.coords, scatter.value, scatter.reduce
        return Write(scatter.out.shape, *parts)

    def requiring(self, requires: Iterable[Requirement]) -> "Write":
        return replace(self, requires=tuple(dict.fromkeys([*self.requires, *requires])))


@dataclass(frozen=True)
class Selection:
    """Elements of a tensor: for each point of `shape`, the coordinates of one."""

    shape: Shape
    coords: Shape
    requires: tuple[Requirement, ...] = ()


def read(data: Buffer, selection: Selection) -> Read:
    return Read(selection.shape, load(data, selection.coords), selection.requires, narrows=True)


def assign(
    data: Buffer,
    selection: Selection,
    value: Expr,
    reduce: Reduction = REPLACE,
    include_self: bool = True,
    is_wide: bool = False,
) -> Write:
    """`value` is over the variables of the selection's shape. It may be wide where it is summed."""
    if value.dtype != data.dtype and not is_wide:
        raise DTypeError(f"updates are {value.dtype}, but data is {data.dtype}")
    check_reduction(reduce, data.dtype)
    domain, coords = variables(selection.shape), selection.coords
    include_self = bool(include_self) or reduce.combine is None
    return Write(
        data.shape, element(data), domain, coords, value, reduce, selection.requires, include_self
    )


def write(data: Buffer, selection: Selection, updates: Buffer, reduce: Reduction) -> Write:
    if updates.rank != len(selection.shape):
        raise InputError(f"updates have rank {updates.rank}, expected {len(selection.shape)}")
    fits = Requirement(
        same_shape(updates.shape, selection.shape),
        "updates have shape {}, expected {}",
        (updates.shape, selection.shape),
    )
    value = load(updates, variables(selection.shape))
    return assign(data, selection, value, reduce).requiring([fits])


def summed(domain: Shape, kept: int, value: Expr) -> Write:
    """The sum over all but the first `kept` loops."""
    shape = tuple(var.extent for var in domain[:kept])
    return Write(shape, const(0, value.dtype), domain, domain[:kept], value, DENSE_SUM)


def along_axis(data: Buffer, indices: Buffer, axis: int, wraps: bool = True) -> Selection:
    """`data[a..., indices[j...], b...]`"""
    check_index_type(indices)
    axis = normalize_axis(axis, data.rank)
    shape = data.shape[:axis] + indices.shape + data.shape[axis + 1 :]
    domain, end = variables(shape), axis + indices.rank
    index = checked(load(indices, domain[axis:end]), data.shape[axis], wraps)
    return Selection(shape, (*domain[:axis], index, *domain[end:]))


def elements(data: Buffer, indices: Buffer, axis: int, wraps: bool = True) -> Selection:
    """`data[i, indices[i, j, k], k]`"""
    check_index_type(indices)
    if indices.rank != data.rank:
        raise InputError(f"indices have rank {indices.rank}, but data has rank {data.rank}")
    axis = normalize_axis(axis, data.rank)
    coords = list(variables(indices.shape))
    coords[axis] = checked(element(indices), data.shape[axis], wraps)
    others = (other for other in range(data.rank) if other != axis)
    fits = Requirement(
        algebra.all_of(algebra.less_equal(indices.shape[a], data.shape[a]) for a in others),
        f"indices of shape {{}} exceed data of shape {{}} outside axis {axis}",
        (indices.shape, data.shape),
    )
    return Selection(indices.shape, tuple(coords), (fits,))


def tuples(data: Buffer, indices: Buffer, batch_dims: int = 0) -> Selection:
    """`data[batch..., indices[batch..., j..., 0], indices[batch..., j..., 1], w...]`"""
    check_index_type(indices)
    if not 0 <= batch_dims < min(indices.rank, data.rank):
        raise InputError(
            f"data of rank {data.rank} and indices of rank {indices.rank} "
            f"must both have more axes than the {batch_dims} batch dimensions"
        )
    assert indices.shape[-1].op is Op.CONST
    length: int = indices.shape[-1].payload
    if batch_dims + length > data.rank:
        raise InputError(
            f"index tuples of length {length} do not fit data of rank {data.rank}"
            + (f" after {batch_dims} batch dimensions" if batch_dims else "")
        )
    shape = indices.shape[:-1] + data.shape[batch_dims + length :]
    domain, lead = variables(shape), indices.rank - 1
    picked = (
        checked(load(indices, (*domain[:lead], const(k))), data.shape[batch_dims + k])
        for k in range(length)
    )
    fits = Requirement(
        same_shape(data.shape[:batch_dims], indices.shape[:batch_dims]),
        "data of shape {} and indices of shape {} differ in their batch dimensions",
        (data.shape, indices.shape),
    )
    return Selection(shape, (*domain[:batch_dims], *picked, *domain[lead:]), (fits,))


def check_reduction(reduce: Reduction, dtype: dtypes.DType) -> None:
    if dtypes.kind(dtype) not in reduce.kinds:
        raise DTypeError(f"{reduce.name} is not defined for {dtype}")


def check_index_type(indices: Buffer, name: str = "indices") -> None:
    if not dtypes.is_integer(indices.dtype):
        raise DTypeError(f"{name} must be integers, but are {indices.dtype}")
