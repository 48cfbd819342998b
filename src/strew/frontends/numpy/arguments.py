"""Checks on the arguments that several array functions have."""

from strew.errors import DTypeError, InputError
from strew.ir import algebra, dtypes
from strew.ir.composer import Composer
from strew.ir.dtypes import DType
from strew.ir.expr import ONE, Expr, Op, Shape, const
from strew.ir.reductions import Reduction


def converted(value: Expr, dtype: DType, name: str) -> Expr:
    check_conversion(value.dtype, dtype, name)
    return algebra.cast(value, dtype)


def update_of(compose: Composer, value: Expr, dtype: DType, reduce: Reduction, name: str) -> Expr:
    """Converted to the data's type, but not so early that the result would suffer."""
    check_conversion(value.dtype, dtype, name)
    if reduce.combine is Op.ADD and value.dtype != dtype and not compose.program.is_for_graph:
        return algebra.cast(value, dtypes.computing(dtype))
    if (
        reduce.combine in (Op.MIN, Op.MAX)
        and dtypes.is_integer(dtype)
        and value.dtype != dtypes.BOOL
    ):
        (least, most), (low, high) = dtypes.limits(dtype), dtypes.limits(value.dtype)
        value = algebra.maximum(value, const(least, value.dtype)) if low < least else value
        value = algebra.minimum(value, const(most, value.dtype)) if high > most else value
    return algebra.cast(value, dtype)


def check_conversion(source: DType, target: DType, name: str) -> None:
    """As NumPy's `same_kind` casting allows."""
    order = ["bool", "unsigned", "signed", "float", "complex"]
    kinds = map(dtypes.kind, (source, target))
    ranks = [order.index(kind) for kind in kinds if kind in order]
    if source != target and (len(ranks) < 2 or ranks[0] > ranks[1]):
        raise DTypeError(f"{name} must be {target} or convert to it safely, got {source}")


def check_leading(compose: Composer, name: str, own: Shape, shape: Shape) -> None:
    """That an argument has the first extents of a shape, or 1 in their place."""
    if len(own) > len(shape):
        raise InputError(f"{name} must have at most {len(shape)} axes, got {len(own)}")
    fits = (algebra.equal(a, b) for a, b in zip(own, shape, strict=False) if a is not ONE)
    message = f"{name} must have the leading extents of {{}}, or 1 in their place, got {{}}"
    compose.require(algebra.all_of(fits), message, shape, own)
