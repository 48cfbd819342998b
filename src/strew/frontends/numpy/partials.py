"""Segment reductions in parts. A state has a row for each segment, and states can be merged.

The first tensor of a state counts the updates. The others are the reduction's accumulators.
"""

from strew.frontends.numpy.segments import ARGS, reduced_type, segments_of
from strew.ir import algebra, reductions
from strew.ir.composer import Composer
from strew.ir.dtypes import DType
from strew.ir.expr import ONE, ZERO, Buffer, Expr, load, variables
from strew.ir.facts import element
from strew.ir.movement import Read
from strew.ir.polynomial import total
from strew.ir.reductions import REPLACE, SUM


def begin(
    compose: Composer, reduce: str, size: Expr, start: Expr, values: Buffer, ids: Buffer
) -> list[Buffer]:
    """`start` is the position of the first value among all."""
    segments, value = segments_of(compose, values.shape, 0, size, ids=ids), element(values)
    counts = segments_of(compose, values.shape[:1], 0, size, ids=ids).reduce(ONE, SUM)
    if reduce in ARGS:
        best, positions = segments.winners(value, ARGS[reduce], ZERO)
        return [counts, best, compose.map(lambda position: total(position, start), positions)]
    if reduce == "logsumexp":
        return [counts, segments.logsumexp(algebra.widened(value))]
    how = reductions.named(reduce, others=[*ARGS, "logsumexp"])
    if how is REPLACE:
        return [counts, segments.reduce(value, how)]
    value = algebra.cast(value, reduced_type(value.dtype, reduce, "numpy"))
    sums = (
        segments.extreme(a.lift(value), reductions.combining(a.combine))
        for a in how.accumulators(value.dtype)
    )
    return [counts, *sums]


def merge(compose: Composer, reduce: str, size: Expr, ids: Buffer, **state: Buffer) -> list[Buffer]:
    """The rows of several states, in order, into one."""
    counts, first, *others = state.values()
    segments = segments_of(compose, first.shape, 0, size, ids=ids)
    merged = [segments_of(compose, counts.shape, 0, size, ids=ids).reduce(element(counts), SUM)]
    others = [compose.conform(other, first.shape) for other in others]
    if reduce in ARGS:
        best, rows = segments.winners(element(first), ARGS[reduce], ZERO)
        row = algebra.checked(element(rows), first.shape[0])
        position = load(others[0], (row, *variables(rows.shape)[1:]))
        return [*merged, best, compose.read(Read(rows.shape, position))]
    if reduce == "logsumexp":
        return [*merged, segments.logsumexp(element(first))]
    combine = reductions.named(reduce).combine
    if combine is None:
        return [*merged, segments.reduce(element(first), REPLACE)]
    how = reductions.combining(combine)
    return [*merged, *(segments.extreme(element(part), how) for part in (first, *others))]


def finish(compose: Composer, reduce: str, dtype: DType, **state: Buffer) -> Buffer:
    """Of segments that are not empty. `dtype` is the result's."""
    counts, first, *others = state.values()
    totals = [element(compose.conform(part, first.shape)) for part in (first, *others)]
    count = load(compose.conform(counts, first.shape[:1]), variables(first.shape)[:1])
    value = (
        reductions.named(reduce).finish(totals, count, dtype) if reduce == "mean" else totals[-1]
    )
    return compose.read(Read(first.shape, algebra.cast(value, dtype)))
