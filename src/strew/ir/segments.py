"""Reductions over segments, which are given by an id for each value or by their offsets."""

import math

from strew.errors import DTypeError
from strew.ir import algebra, dtypes, indexing
from strew.ir.algebra import cast
from strew.ir.composer import Composer
from strew.ir.dtypes import FLOAT32, INT32, INT64, UINT32, UINT64
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Groups, Op, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.indexing import Write
from strew.ir.movement import Read
from strew.ir.polynomial import difference, total
from strew.ir.reductions import MAX, MIN, PROD, REPLACE, SUM, Reduction


def ranks(compose: Composer, offsets: Buffer, length: Expr) -> Buffer:
    """For each position below `length`, how many of the offsets along the last axis it has reached.

    Segment `s` is the positions of rank `s + 1`. Those before the first offset have rank 0.
    """
    indexing.check_index_type(offsets)
    domain, size = variables(offsets.shape), total(length, ONE)
    coords = (*domain[:-1], algebra.checked(load(offsets, domain), size))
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

    `ids` is a vector along that axis, or has an id for each element.
    """

    def __init__(self, compose: Composer, shape: Shape, axis: int, ids: Buffer, size: Expr) -> None:
        self._compose, self.domain, self._axis = compose, variables(shape), axis
        index = load(ids, [self.domain[axis]] if ids.rank == 1 else self.domain)
        index = cast(index, INT64) if ids.groups else algebra.checked(index, size)
        self._coords = (*self.domain[:axis], index, *self.domain[axis + 1 :])
        self._shape = (*shape[:axis], size, *shape[axis + 1 :])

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

    def extreme(self, value: Expr, how: Reduction) -> Buffer:
        """For where the result of an empty segment does not matter, so nothing is counted."""
        indexing.check_reduction(how, value.dtype)
        return self.onto(how.accumulators(value.dtype)[0].identity, value, how)

    def winners(self, value: Expr, how: Reduction, none: Expr, is_long: bool) -> Buffer:
        """The first position of each segment's best value, or `none`. A NaN beats all.

        With `is_long`, positions need 64 bits.
        """
        indexing.check_reduction(how, value.dtype)
        position, has_bits = self.domain[self._axis], not self._compose.program.is_for_graph
        count = position.extent
        if (
            has_bits
            and not is_long
            and dtypes.kind(value.dtype) == "float"
            and value.dtype.itemsize <= 4
        ):
            return self._packed_winners(cast(value, FLOAT32), how, none)
        wins = algebra.equal(value, self.own(self.extreme(value, how)))
        if dtypes.kind(value.dtype) == "float":
            wins = algebra.maximum(wins, algebra.negate(algebra.equal(value, value)))
        dtype = INT64 if is_long else INT32
        last = cast(count, dtype)
        found = self.onto(last, algebra.where(wins, cast(position, dtype), last), MIN)
        return self._compose.map(lambda k: _found_or(cast(k, INT64), count, none), found)

    def _packed_winners(self, value: Expr, how: Reduction, none: Expr) -> Buffer:
        """In one pass: the maximum of words that hold a value's rank, and then its position."""
        position = self.domain[self._axis]
        count, sign = position.extent, const(2**31, UINT32)
        bits = algebra.apply(Op.BITS, value if how is MAX else algebra.apply(Op.NEG, value))
        rank = algebra.where(
            algebra.less(bits, sign), algebra.add(bits, sign), algebra.apply(Op.NEG, bits)
        )
        rank = algebra.where(algebra.equal(value, value), rank, const(-1, UINT32))
        high = algebra.mul(cast(rank, UINT64), const(2**32, UINT64))
        words = self.extreme(algebra.add(high, cast(difference(count, position), UINT64)), MAX)

        def unpacked(word: Expr) -> Expr:
            found = difference(count, cast(cast(word, UINT32), INT64))
            return _found_or(found, count, none)

        return self._compose.map(unpacked, words)

    def logsumexp(self, value: Expr) -> Buffer:
        wide = _widened(value)

        def finite(peak: Expr) -> Expr:
            is_finite = algebra.less(algebra.apply(Op.ABS, peak), const(math.inf, peak.dtype))
            return algebra.where(is_finite, peak, const(0, peak.dtype))

        def finished(total: Expr, shift: Expr) -> Expr:
            logarithm = algebra.apply(Op.LOG, total)
            return cast(algebra.add(logarithm, cast(shift, wide.dtype)), value.dtype)

        shifts = self._compose.map(finite, self.extreme(value, MAX))
        return self._compose.map(finished, self.reduce(self._power(value, shifts), SUM), shifts)

    def softmax(self, value: Expr) -> Buffer:
        shape = tuple(var.extent for var in self.domain)
        power = self._power(value, self.extreme(value, MAX))
        if power.dtype == value.dtype:  # then the result takes its memory
            power = element(self._compose.read(Read(shape, power)))
        share = algebra.div(power, self.own(self.reduce(power, SUM)))
        return self._compose.read(Read(shape, cast(share, value.dtype)))

    def _power(self, value: Expr, shifts: Buffer) -> Expr:
        return algebra.apply(Op.EXP, algebra.sub(_widened(value), _widened(self.own(shifts))))


def _found_or(position: Expr, count: Expr, none: Expr) -> Expr:
    return algebra.where(algebra.less(position, count), position, none)


def _widened(value: Expr) -> Expr:
    if dtypes.kind(value.dtype) != "float":
        raise DTypeError(f"values must be floating point, but are {value.dtype}")
    return cast(value, dtypes.FLOAT32) if dtypes.is_half(value.dtype) else value
