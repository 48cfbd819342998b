"""Slice writes as Slice and Concat. A chain of them into one tensor becomes one Concat."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import Value

from strew.backends.onnx.expressions import Emitter
from strew.ir import algebra, bounds
from strew.ir.boxes import Box, end_of, source_of
from strew.ir.expr import ONE, ZERO, Expr, Op, Shape, const, variables
from strew.ir.movement import Span
from strew.ir.polynomial import difference, product, total

# Interleaving takes one piece for each step. Beyond this, each write is made on its own.
_MAX_PHASES = 16
# Folding an axis pads it to a whole step. Beyond this step, each place looks its source up.
_MAX_FOLD = 1024

Region = tuple[Span, ...]


@dataclass(frozen=True)
class Cut:
    """A region cut along one axis into the spans that are written, in order."""

    axis: int
    parts: list[tuple[Span, "Cut | Box"]]


def arrange(
    writes: Sequence[Box], shape: Shape, axes: Sequence[int] | None = None
) -> Cut | Box | None:
    """How the writes tile the result. None if it cannot be proved that they keep apart."""
    whole = [Span(ZERO, ONE, extent) for extent in shape]
    axes = range(len(shape)) if axes is None else axes
    open_axes = [a for a in axes if any(not _same(w.spans[a], whole[a]) for w in writes)]
    if not open_axes:
        return writes[-1]
    for axis in open_axes:
        groups: dict[Span, list[Box]] = {}
        for write in writes:
            groups.setdefault(write.spans[axis], []).append(write)
        spans = sorted(groups, key=functools.cmp_to_key(_compare))
        if len(spans) == 1 or _are_apart(spans) or _window(spans, shape[axis]):
            rest = [other for other in open_axes if other != axis]
            parts = [(s, inner) for s in spans if (inner := arrange(groups[s], shape, rest))]
            return Cut(axis, parts) if len(parts) == len(spans) else None
    return None


def _same(left: Span, right: Span) -> bool:
    # A span as long as its axis can only start at zero.
    return left.step is right.step and bounds.same(left.count, right.count)


def _compare(left: Span, right: Span) -> int:
    for a, b in ((left.start, right.start), (left.count, right.count)):
        if order := bounds.at_most(b, a) - bounds.at_most(a, b):
            return order
    return 0


def _are_apart(spans: Sequence[Span]) -> bool:
    gaps = (bounds.at_most(end_of(a), b.start) for a, b in itertools.pairwise(spans))
    return all(span.step is ONE for span in spans) and all(gaps)


def _window(spans: Sequence[Span], extent: Expr) -> Expr | None:
    """The start of a stretch of the axis that the spans are some of the phases of."""
    first, step = spans[0], spans[0].step
    if not 1 < step.payload <= _MAX_PHASES or not all(_same(span, first) for span in spans):
        return None
    for lead in range(step.payload):
        start = total(first.start, const(-lead))
        phases = [difference(span.start, start) for span in spans]
        fits = bounds.at_most(ZERO, start) and bounds.at_most(
            total(start, product(step, first.count)), extent
        )
        if fits and all(p.op is Op.CONST and 0 <= p.payload < step.payload for p in phases):
            return start if len(set(phases)) == len(phases) else None
    return None


class Assembly:
    """Builds a result from its base, which is over the variables of `shape`, and a tiling."""

    def __init__(self, emit: Emitter, base: Expr, shape: Shape, may_gather: bool) -> None:
        self._emit = emit
        self._base = base
        self._shape = shape
        self._may_gather = may_gather

    def of(self, tiling: Cut | Box | None, region: Region | None = None) -> Value:
        region = region or tuple(Span(ZERO, ONE, extent) for extent in self._shape)
        if tiling is None:
            return self._untouched(region)
        if isinstance(tiling, Box):
            return self._emit.tensor(tiling.value, tiling.domain)
        axis, extent = tiling.axis, self._shape[tiling.axis]
        spans = [span for span, _ in tiling.parts]
        if spans[0].step is ONE:
            pieces = [(span, self._part(inner, region, axis, span)) for span, inner in tiling.parts]
        elif len(spans) > 1:
            pieces = [self._interleaved(tiling, region, _window(spans, extent) or ZERO)]
        elif spans[0].step.payload > _MAX_FOLD or (self._may_gather and axis == len(region) - 1):
            return self._picked(tiling, region)
        else:
            pieces = [self._strided(tiling, region)]
        joined, position = [], ZERO
        for span, piece in [*pieces, (Span(extent, ONE, ZERO), None)]:
            if not bounds.at_most(span.start, position):
                gap = algebra.maximum(difference(span.start, position), ZERO)
                joined.append(self._part(None, region, axis, Span(position, ONE, gap)))
            joined += [] if piece is None else [piece]
            position = end_of(span)
        return self._emit.build.concat(joined, axis)

    def _part(self, tiling: Cut | Box | None, region: Region, axis: int, span: Span) -> Value:
        return self.of(tiling, (*region[:axis], span, *region[axis + 1 :]))

    def _untouched(self, region: Region) -> Value:
        domain = variables(span.count for span in region)
        coords = (total(s.start, product(s.step, v)) for s, v in zip(region, domain, strict=True))
        placed = dict(zip(variables(self._shape), coords, strict=True))
        return self._emit.tensor(algebra.substitute(self._base, placed), domain)

    def _interleaved(self, cut: Cut, region: Region, start: Expr) -> tuple[Span, Value]:
        build, axis, written = self._emit.build, cut.axis, dict(cut.parts)
        step, count = cut.parts[0][0].step, cut.parts[0][0].count
        by_start = {span.start: inner for span, inner in written.items()}
        phases = [Span(total(start, const(k)), step, count) for k in range(step.payload)]
        pieces = (self._part(by_start.get(span.start), region, axis, span) for span in phases)
        stacked = build.concat([build.unsqueeze(piece, axis + 1) for piece in pieces], axis + 1)
        shape = [product(step, count) if a == axis else span.count for a, span in enumerate(region)]
        return Span(start, ONE, shape[axis]), build.reshape(stacked, self._emit.numbers(shape))

    def _picked(self, cut: Cut, region: Region) -> Value:
        """Along the last axis, Concat would copy the elements one at a time."""
        emit, axis, ((span, inner),) = self._emit, cut.axis, cut.parts
        pieces = [self.of(None, region), self._part(inner, region, axis, span)]
        domain, both = variables(other.count for other in region), emit.build.concat(pieces, axis)
        place = domain[axis]
        source = source_of(place, span, place.extent)
        if place is not domain[-1]:
            return emit.build("Gather", both, emit.tensor(source, (place,)), axis=axis)
        return emit.build("GatherElements", both, emit.tensor(source, domain), axis=axis)

    def _strided(self, cut: Cut, region: Region) -> tuple[Span, Value]:
        """Fold the axis into rows of one step, padded if need be, and replace the first column."""
        emit = self._emit
        build = self._emit.build
        axis = cut.axis
        ((span, inner),) = cut.parts

        def shape(*extents: Expr) -> list[Expr]:
            counts = [other.count for other in region]
            return [*counts[:axis], *extents, *counts[axis + 1 :]]

        whole = product(span.step, span.count)
        room = algebra.maximum(difference(self._shape[axis], span.start), ZERO)
        window = Span(span.start, ONE, algebra.minimum(whole, room))
        base = self._part(None, region, axis, window)
        is_short = window.count is not whole
        if is_short:
            padding = variables(shape(difference(whole, window.count)))
            base = build.concat([base, emit.tensor(const(0, self._base.dtype), padding)], axis)
        folded = build.reshape(base, emit.numbers(shape(span.count, span.step)))
        first = build.unsqueeze(self._part(inner, region, axis, span), axis + 1)
        folded = build.concat([first, build.slice(folded, [1], axis=axis + 1)], axis + 1)
        flat = build.reshape(folded, emit.numbers(shape(whole)))
        return window, build.slice(flat, [0], emit.number(window.count), axis) if is_short else flat
