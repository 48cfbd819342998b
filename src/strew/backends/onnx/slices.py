"""The arguments of a Slice that selects a span, as constants wherever constants can say it."""

from collections.abc import Iterator

from strew.backends.onnx.builder import INT32_MAX
from strew.ir import algebra, bounds, movement, polynomial
from strew.ir.dtypes import INT64, INT64_MAX
from strew.ir.expr import ONE, ZERO, Expr, Op, const, walk
from strew.ir.movement import Span
from strew.ir.polynomial import product, total

_MAX_CANDIDATES = 12
# Before any axis begins, also in a runtime that clamps it to 32 bits or keeps only its low ones.
_FAR_BACK = const(-(2**62) - INT32_MAX)


def slice_bounds(span: Span, extent: Expr) -> tuple[Expr, Expr]:
    """`start` and `stop`, with no constant that a runtime of 32-bit integers could misread."""
    start, stop = _bounds(span, extent)
    is_forward = bounds.below(ZERO, span.step)
    end = extent if extent.op is Op.CONST else const(INT32_MAX)
    if _is_beyond(start):
        start = ZERO if start.payload < 0 else extent if is_forward else const(-1)
    if _is_beyond(stop):
        stop = end if stop.payload > 0 else ZERO if is_forward else _before_first(extent)
    return start, stop


def _is_beyond(bound: Expr) -> bool:
    return bound.op is Op.CONST and abs(bound.payload) > bounds.MAX_EXTENT


def _before_first(extent: Expr) -> Expr:
    """Going backward, a stop of -1 would mean the last element."""
    return const(-1 - extent.payload) if extent.op is Op.CONST else _FAR_BACK


def _bounds(span: Span, extent: Expr) -> tuple[Expr, Expr]:
    """Slice clamps and wraps, so `[-7:]` needs no arithmetic on the extent."""
    for start in _candidates(span.start):
        if bounds.same(movement.slice_span(extent, start, start, span.step).start, span.start):
            stops = _candidates(total(span.start, product(span.step, span.count)), span.count)
            # Going backward, ONNX Runtime reads a huge stop as "to the beginning".
            for stop in (s for s in stops if span.step.payload > 0 or s.payload < INT32_MAX):
                if bounds.same(
                    movement.slice_span(extent, start, stop, span.step).count, span.count
                ):
                    return start, stop
    start = algebra.maximum(span.start, ZERO)
    stop = total(start, product(span.step, span.count))
    if bounds.below(ZERO, span.step):
        return start, const(INT64_MAX) if bounds.at_most(extent, stop) else stop
    return start, algebra.where(algebra.less(stop, ZERO), _before_first(extent), stop)


def _candidates(bound: Expr, *others: Expr) -> Iterator[Expr]:
    numbers = [polynomial.terms(bound).get(ONE, 0), INT64_MAX, -INT64_MAX]
    for part in reversed(list(walk(bound, *others))):
        if part.dtype == INT64 and part.op in (Op.CONST, Op.SUM):
            number = polynomial.terms(part).get(ONE, 0)
            numbers += [number, -number]
    return map(const, list(dict.fromkeys(numbers))[:_MAX_CANDIDATES])
