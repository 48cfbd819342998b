"""Work on the bits of a float32.

As unsigned words in the same order, floats let an integer maximum find the extreme one.
"""

from strew.ir import algebra, dtypes
from strew.ir.dtypes import FLOAT32, UINT32, DType
from strew.ir.expr import Expr, Op, const

_SIGN = const(2**31, UINT32)


def fits(dtype: DType) -> bool:
    return dtypes.kind(dtype) == "float" and dtype.itemsize <= 4


def encoded(value: Expr, extreme: Op, joins_zeros: bool) -> Expr:
    """Higher for a value that is nearer the extreme, and highest for NaN. It is never 0."""
    wide = algebra.cast(value, FLOAT32)
    bits = algebra.apply(Op.BITS, _upward(wide, extreme))
    word = _flipped(bits, algebra.less(bits, _SIGN), joins_zeros)
    return algebra.where(algebra.equal(wide, wide), word, const(-1, UINT32))


def decoded(word: Expr, extreme: Op, joins_zeros: bool) -> Expr:
    bits = _flipped(word, algebra.less_equal(_SIGN, word), joins_zeros)
    return _upward(algebra.apply(Op.FLOAT, bits), extreme)


def rounded_to_odd(value: Expr) -> Expr:
    """A float64 as a float32 that rounds to 16 bits just as the float64 would.

    Rounding to nearest twice can land on a tie that was not one. So this rounds toward zero, and
    sets the last bit if anything was lost.
    """
    nearest = algebra.cast(value, FLOAT32)
    size, exact = (algebra.apply(Op.ABS, v) for v in (algebra.cast(nearest, value.dtype), value))
    bits, one = algebra.apply(Op.BITS, nearest), const(1, UINT32)
    step = algebra.sub(one, algebra.mod(bits, const(2, UINT32)))  # to the odd neighbour
    bits = algebra.where(
        algebra.less(size, exact),
        algebra.add(bits, step),
        algebra.where(algebra.less(exact, size), algebra.sub(bits, step), bits),
    )
    return algebra.apply(Op.FLOAT, bits)


def _upward(value: Expr, extreme: Op) -> Expr:
    return value if extreme is Op.MAX else algebra.apply(Op.NEG, value)


def _flipped(word: Expr, is_positive: Expr, joins_zeros: bool) -> Expr:
    mirrored = algebra.sub(const(0 if joins_zeros else -1, UINT32), word)
    return algebra.where(is_positive, algebra.add(word, _SIGN), mirrored)
