"""Floats as unsigned words in the same order, so that an integer maximum finds the extreme one."""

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


def _upward(value: Expr, extreme: Op) -> Expr:
    return value if extreme is Op.MAX else algebra.apply(Op.NEG, value)


def _flipped(word: Expr, is_positive: Expr, joins_zeros: bool) -> Expr:
    mirrored = algebra.sub(const(0 if joins_zeros else -1, UINT32), word)
    return algebra.where(is_positive, algebra.add(word, _SIGN), mirrored)
