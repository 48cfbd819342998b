"""Reductions over segments, which are given by an id for each value or by their offsets."""

import functools
import math
from collections.abc import Callable

from strew.errors import DTypeError
from strew.ir import algebra, dtypes, facts, indexing, words
from strew.ir.algebra import cast
from strew.ir.composer import Composer
from strew.ir.dtypes import INT32, INT64, UINT32, UINT64
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Groups, Op, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.indexing import Write
from strew.ir.movement import Read
from strew.ir.polynomial import difference, total
from strew.ir.program import Shortcut
from strew.ir.reductions import MAX, MIN, PROD, REPLACE, SUM, Reduction
from strew.ir.statements import Scatter


def ranks(compose: Composer, offsets: Buffer, length: Expr) -> Buffer:
    """For each position below `length`, how many of the offsets along the last axis it has reached.

    Segment `s` is the positions of rank `s + 1`. Those before the first offset have rank 0.
    """
    indexing.check_index_type(offsets)
    domain, size = variables(offsets.shape), total(length, ONE)
    coords = (*domain[:-1], algebra.checked(load(offsets, domain), size, compose.wraps_ids))
    starts = compose.write(Write((*offsets.shape[:-1], size), ZERO, domain, coords, ONE, SUM))
    found = compose.running_sum(compose.narrow(starts, offsets.rank - 1, ZERO, length))
    found.ascends = True
    return found


def ids_from_offsets(compose: Composer, offsets: Buffer, length: Expr) -> Buffer:
    """The segment of each position. The offsets are known to ascend from 0 to `length`."""
    inner = algebra.maximum(difference(offsets.shape[0], const(2)), ZERO)
    ids = ranks(compose, compose.narrow(offsets, 0, ONE, inner), length)
    ids.groups = Groups(offsets)
    return ids


class Segments:
    """Sends each element of a tensor of this shape to one of `size` places along an axis.

    `ids` is a vector along that axis, or has the leading axes of the shape. With `has_spare`, the
    ids are one too high, and 0 sends a value to a spare segment, which `trimmed` cuts off.
    """

    def __init__(
        self,
        compose: Composer,
        shape: Shape,
        axis: int,
        ids: Buffer,
        size: Expr,
        has_spare: bool = False,
    ) -> None:
        self._compose, self.domain, self._axis = compose, variables(shape), axis
        self._full, self._size, self._has_spare = shape, size, has_spare
        size, wraps = total(size, const(has_spare)), compose.wraps_ids
        index = load(ids, [self.domain[axis]] if ids.rank == 1 else self.domain[: ids.rank])
        index = cast(index, INT64) if ids.groups else algebra.checked(index, size, wraps)
        self._coords = (*self.domain[:axis], index, *self.domain[axis + 1 :])
        self._shape = (*shape[:axis], size, *shape[axis + 1 :])

    def masked(self, value: Expr) -> Expr:
        """0 for a value in the spare segment. Its gradient is then 0, even if it is not finite."""
        if not self._has_spare:
            return value
        is_kept = algebra.less(ZERO, self._coords[self._axis])
        return algebra.where(is_kept, value, const(0, value.dtype))

    def trimmed(self, result: Buffer) -> Buffer:
        """Without the spare segment."""
        if not self._has_spare:
            return result
        return self._compose.narrow(result, self._axis, ONE, self._size)

    def own(self, table: Buffer) -> Expr:
        """The entry for each element's segment."""
        return load(table, self._coords)

    def onto(self, base: Expr, value: Expr, how: Reduction, include_self: bool = True) -> Buffer:
        indexing.check_reduction(how, value.dtype)
        write = Write(self._shape, base, self.domain, self._coords, value, how, (), include_self)
        return self._compose.write(write)

    def reduce(self, value: Expr, how: Reduction) -> Buffer:
        """An empty segment gives 0, or 1 for a product."""
        empty = const(int(how is PROD), value.dtype)
        return self.onto(empty, value, how, include_self=how in (SUM, PROD, REPLACE))

    def counts(self) -> Expr:
        """The number of values in each segment, over the variables of a result."""
        out = Buffer("out", INT64, self._shape)
        counter, place = facts.counter_of(Scatter(out, ZERO, self.domain, self._coords, ONE, SUM))
        return load(self._compose.write(Write.of(counter)), place)

    def extreme(self, value: Expr, how: Reduction) -> Buffer:
        """For where the result of an empty segment does not matter, so nothing is counted."""
        indexing.check_reduction(how, value.dtype)
        return self.onto(how.accumulators(value.dtype)[0].identity, value, how)

    def winners(self, value: Expr, how: Reduction, none: Expr) -> tuple[Buffer, Buffer]:
        """Each segment's best value, or 0, and its first position, or `none`. A NaN beats all.

        The gradient goes to that position alone.
        """
        indexing.check_reduction(how, value.dtype)
        program, position = self._compose.program, self.domain[self._axis]
        can_pack = words.fits(value.dtype) and not (program.is_for_graph or program.has_long_axes)
        best, found = (self._packed_winners if can_pack else self._plain_winners)(value, how)
        is_found, zero = algebra.less(found, position.extent), const(0, value.dtype)
        values = self._compose.read(Read(self._shape, algebra.where(is_found, best, zero)))
        positions = self._compose.read(Read(self._shape, algebra.where(is_found, found, none)))

        def slope(gradient: Buffer) -> Expr:
            return algebra.where(
                algebra.equal(self.own(positions), position), self.own(gradient), zero
            )

        return self.with_slope(values, value, slope), positions

    def _plain_winners(self, value: Expr, how: Reduction) -> tuple[Expr, Expr]:
        position, best = self.domain[self._axis], self.extreme(value, how)
        wins = algebra.equal(value, self.own(best))
        if dtypes.kind(value.dtype) == "float":
            wins = algebra.maximum(wins, algebra.is_nan(value))
        dtype = INT64 if self._compose.program.has_long_axes else INT32
        last = cast(position.extent, dtype)
        found = self.onto(last, algebra.where(wins, cast(position, dtype), last), MIN)
        return element(best), cast(element(found), INT64)

    def _packed_winners(self, value: Expr, how: Reduction) -> tuple[Expr, Expr]:
        """In one pass: the maximum of words that hold a value's rank, and then its position."""
        position, shift = self.domain[self._axis], const(2**32, UINT64)
        extreme = Op.MAX if how is MAX else Op.MIN
        rank = words.encoded(value, extreme, joins_zeros=True)
        rest = cast(difference(position.extent, position), UINT64)
        word = element(self.extreme(algebra.add(algebra.mul(cast(rank, UINT64), shift), rest), MAX))
        best = words.decoded(cast(algebra.floordiv(word, shift), UINT32), extreme, joins_zeros=True)
        return cast(best, value.dtype), difference(position.extent, cast(cast(word, UINT32), INT64))

    def logsumexp(self, value: Expr, empty: float = -math.inf, eps: float = 0) -> Buffer:
        """`eps` is added to the sum of the powers, of which the highest is 1."""
        shifts, sums = self._sums(value, eps)
        result = algebra.add(algebra.apply(Op.LOG, element(sums)), _widened(element(shifts)))
        if empty != -math.inf:
            result = algebra.where(
                algebra.less(ZERO, self.counts()), result, const(empty, result.dtype)
            )
        out = self._compose.read(Read(self._shape, cast(result, value.dtype)))

        def slope(gradient: Buffer) -> Expr:
            share = algebra.mul(_widened(self.own(gradient)), self._power(value, out))
            return cast(share, value.dtype)

        return self.with_slope(out, value, slope)

    def softmax(self, value: Expr) -> Buffer:
        power = self._power(value, self.extreme(value, MAX))
        if power.dtype == value.dtype:  # then the result takes its memory
            power = element(self._compose.read(Read(self._full, power)))
        share = algebra.div(power, self.own(self.reduce(power, SUM)))
        out = self._compose.read(Read(self._full, self.masked(cast(share, value.dtype))))

        def slope(gradient: Buffer) -> Expr:
            own, share = _widened(element(gradient)), _widened(element(out))
            mean = self.own(self.reduce(algebra.mul(own, share), SUM))
            return cast(algebra.mul(share, algebra.sub(own, mean)), value.dtype)

        return self.with_slope(out, value, slope)

    def log_softmax(self, value: Expr, eps: float = 0) -> Buffer:
        shifts, sums = self._sums(value, eps)
        logarithms = self._compose.map(functools.partial(algebra.apply, Op.LOG), sums)
        result = algebra.sub(self._shifted(value, shifts), self.own(logarithms))
        out = self._compose.read(Read(self._full, cast(result, value.dtype)))

        def slope(gradient: Buffer) -> Expr:
            own = _widened(element(gradient))
            share = algebra.apply(Op.EXP, _widened(element(out)))
            spread = algebra.mul(share, self.own(self.reduce(own, SUM)))
            return cast(algebra.sub(own, spread), value.dtype)

        return self.with_slope(out, value, slope)

    def _sums(self, value: Expr, eps: float) -> tuple[Buffer, Buffer]:
        """Finite shifts, and the sums of the powers of the shifted values."""

        def finite(peak: Expr) -> Expr:
            is_finite = algebra.less(algebra.apply(Op.ABS, peak), const(math.inf, peak.dtype))
            return algebra.where(is_finite, peak, const(0, peak.dtype))

        _widened(value)  # refuses integers
        shifts = self._compose.map(finite, self.extreme(value, MAX))
        power = self._power(value, shifts)
        zero = const(0, dtypes.computing(value.dtype))
        sums = self.reduce(power, SUM)
        if const(1 + eps, zero.dtype) is const(1, zero.dtype):
            return shifts, sums

        def raised(total: Expr) -> Expr:
            return algebra.where(
                algebra.less(zero, total), algebra.add(total, const(eps, zero.dtype)), total
            )

        return shifts, self._compose.map(raised, sums)

    def _shifted(self, value: Expr, shifts: Buffer) -> Expr:
        return algebra.sub(_widened(value), _widened(self.own(shifts)))

    def _power(self, value: Expr, shifts: Buffer) -> Expr:
        return algebra.apply(Op.EXP, self._shifted(value, shifts))

    def with_slope(self, out: Buffer, value: Expr, slope: Callable[[Buffer], Expr]) -> Buffer:
        self._compose.program.shortcuts[out] = Shortcut(self.domain, value, slope)
        return out


def _widened(value: Expr) -> Expr:
    if dtypes.kind(value.dtype) != "float":
        raise DTypeError(f"values must be floating point, but are {value.dtype}")
    return algebra.widened(value)
