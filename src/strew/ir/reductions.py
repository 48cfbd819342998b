"""The reductions. Every back end builds its loops from the entries here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from strew.errors import InputError
from strew.ir import algebra, dtypes
from strew.ir.dtypes import FLOAT32, INT64, DType, Kind
from strew.ir.expr import Expr, Op, const

_ORDERED: tuple[Kind, ...] = ("bool", "signed", "unsigned", "float")
_WORD = 2**32
_DOUBLED = {FLOAT32: dtypes.FLOAT64, np.dtype(np.complex64): np.dtype(np.complex128)}


def identity_of(combine: Op, dtype: DType) -> Expr:
    """The value that `combine` leaves every other value unchanged with, bit for bit."""
    if combine is Op.MUL:
        return const(1, dtype)
    if combine is Op.ADD:
        return const(complex(-0.0, -0.0) if dtype.kind == "c" else -0.0, dtype)
    low, high = dtypes.limits(dtype) if dtypes.is_exact(dtype) else (-np.inf, np.inf)
    return const(high if combine is Op.MIN else low, dtype)


@dataclass(frozen=True)
class Accumulator:
    """A running result: `lift` turns a value into its type, and `combine` adds it in."""

    combine: Op
    dtype: DType
    lift: Callable[[Expr], Expr]

    @property
    def identity(self) -> Expr:
        return identity_of(self.combine, self.dtype)

    def leaves_unchanged(self, constant: Expr) -> bool:
        """Whether a result that began with this constant can take it in again, to no effect."""
        return algebra.apply(self.combine, constant, constant) is constant

    def widened(self) -> "Accumulator":
        """For a processor, which compares 16-bit floats only after converting them."""
        return _widened(self.combine, FLOAT32) if dtypes.is_half(self.dtype) else self

    def for_long_sums(self) -> "Accumulator":
        """A float32 sum loses digits as it outgrows its terms, and at last stops growing."""
        is_narrow = self.combine is Op.ADD and self.dtype in _DOUBLED
        return _widened(Op.ADD, _DOUBLED[self.dtype]) if is_narrow else self


@dataclass(frozen=True)
class Reduction:
    name: str
    symbol: str
    combine: Op | None  # None: the last update wins
    kinds: tuple[Kind, ...]
    averages: bool = False
    is_dense: bool = False  # of trailing loops alone, in any fixed order
    is_long: bool = False  # of so many values that a sum needs twice the digits

    def accumulators(self, dtype: DType) -> list[Accumulator]:
        """What to keep for each output element while values of `dtype` arrive."""
        assert self.combine is not None
        if self.averages and dtypes.is_exact(dtype):
            # A 64-bit sum could overflow, so the two halves of each value are summed apart.
            ops = (Op.FLOORDIV, Op.MOD) if dtype.itemsize == 8 else ()
            return [_half(op) for op in ops] or [_widened(Op.ADD, INT64)]
        rounds = dtypes.is_half(dtype) and self.combine in (Op.ADD, Op.MUL)
        accumulator = _widened(self.combine, FLOAT32 if rounds else dtype)
        return [accumulator.for_long_sums() if self.is_long else accumulator]

    def drifts(self, dtype: DType) -> bool:
        """Whether a long group would come out better with `is_long`."""
        return self.combine is Op.ADD and self.accumulators(dtype)[0].dtype in _DOUBLED

    def finish(self, totals: Sequence[Expr], count: Expr, dtype: DType) -> Expr:
        """The result, from the accumulators' totals over `count` values."""
        if not self.averages:
            return algebra.cast(totals[0], dtype)
        if not dtypes.is_exact(dtype):
            return algebra.cast(algebra.div(totals[0], algebra.cast(count, totals[0].dtype)), dtype)
        if len(totals) == 1:
            return algebra.cast(algebra.floordiv(totals[0], count), dtype)
        high, low = totals
        word = const(_WORD)
        rest = algebra.add(algebra.mul(algebra.mod(high, count), word), algebra.mod(low, count))
        whole = algebra.add(
            algebra.mul(algebra.floordiv(high, count), word), algebra.floordiv(low, count)
        )
        return algebra.cast(algebra.add(whole, algebra.floordiv(rest, count)), dtype)

    def of(self, *values: Expr) -> Expr:
        """The reduction of a fixed list of values."""
        if self.combine is None:
            return values[-1]
        totals = []
        for accumulator in self.accumulators(values[0].dtype):
            running = accumulator.lift(values[0])
            for value in values[1:]:
                running = algebra.apply(accumulator.combine, running, accumulator.lift(value))
            totals.append(running)
        return self.finish(totals, const(len(values)), values[0].dtype)


def _widened(combine: Op, dtype: DType) -> Accumulator:
    return Accumulator(combine, dtype, lambda value: algebra.cast(value, dtype))


def _half(op: Op) -> Accumulator:
    def lift(value: Expr) -> Expr:
        return algebra.cast(algebra.apply(op, value, const(_WORD, value.dtype)), INT64)

    return Accumulator(Op.ADD, INT64, lift)


REPLACE = Reduction("replace", "=", None, (*_ORDERED, "complex", "bits"))
SUM = Reduction("sum", "+=", Op.ADD, (*_ORDERED, "complex"))
PROD = Reduction("prod", "*=", Op.MUL, (*_ORDERED, "complex"))
MEAN = Reduction("mean", "mean=", Op.ADD, (*_ORDERED, "complex"), averages=True)
MIN = Reduction("min", "min=", Op.MIN, _ORDERED)
MAX = Reduction("max", "max=", Op.MAX, _ORDERED)
DENSE_SUM = replace(SUM, is_dense=True)


def combining(op: Op) -> Reduction:
    """The reduction that only applies this operation."""
    return next(reduction for reduction in (SUM, PROD, MIN, MAX) if reduction.combine is op)


REDUCTIONS = {reduction.name: reduction for reduction in (REPLACE, SUM, PROD, MEAN, MIN, MAX)}


def named(
    name: str, known: Mapping[str, Reduction] = REDUCTIONS, others: Iterable[str] = ()
) -> Reduction:
    """`others` are further names that the caller takes, for the message."""
    if name not in known:
        raise InputError(f"reduce must be one of {', '.join([*known, *others])}, got {name!r}")
    return known[name]
