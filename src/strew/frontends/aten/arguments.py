"""The arguments of aten operators. A symbolic number arrives as a tensor without axes."""

import cmath
import functools
from collections.abc import Callable, Sequence

from strew.errors import DTypeError, InputError
from strew.ir import algebra, dtypes, movement, reductions
from strew.ir.composer import Composer
from strew.ir.dtypes import DType
from strew.ir.expr import Buffer, Expr, const, load

Number = int | Buffer
Scalar = bool | int | float | complex | Buffer
# Takes a Composer, and then the operator's arguments under the names in its schema.
Lowering = Callable[..., Buffer | Sequence[Buffer]]

REDUCTIONS = {
    "sum": reductions.SUM,
    "prod": reductions.PROD,
    "mean": reductions.MEAN,
    "amin": reductions.MIN,
    "amax": reductions.MAX,
    "min": reductions.MIN,
    "max": reductions.MAX,
}


reduction = functools.partial(reductions.named, known=REDUCTIONS)


def number(compose: Composer, value: Number) -> Expr:
    return compose.item(value) if isinstance(value, Buffer) else const(value)


def axis_of(dim: int, tensor: Buffer) -> int:
    """PyTorch gives a tensor without axes one for this purpose."""
    return movement.normalize_axis(dim, max(tensor.rank, 1))


def scalar(value: Scalar, dtype: DType) -> Expr:
    if isinstance(value, Buffer):
        if value.rank:
            raise InputError(f"the value must have no axes, but has {value.rank}")
        return algebra.cast(load(value, ()), dtype)
    if dtypes.kind(dtype) not in ("complex", "bool") and isinstance(value, complex):
        if value.imag:
            raise DTypeError(f"the value {value} cannot be converted to {dtype}")
        value = value.real
    if dtypes.is_integer(dtype):
        low, high = dtypes.limits(dtype)
        low = low or (-high if isinstance(value, int) else 0)  # an unsigned type takes -1
        if not (cmath.isfinite(value) and low <= value.real <= high):
            raise InputError(f"the value {value} does not fit in {dtype}")
    return const(value, dtype)


def tensor(compose: Composer, value: Scalar, dtype: DType) -> Buffer:
    """PyTorch lets a Python number stand for a tensor."""
    return (
        value if isinstance(value, Buffer) else compose.tabulate((), lambda: scalar(value, dtype))
    )
