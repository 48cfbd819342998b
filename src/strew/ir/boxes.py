"""Slice writes: scatters whose updates fill a box, with a start, step and count on each axis."""

from dataclasses import dataclass

from strew.ir import algebra, bounds, polynomial
from strew.ir.expr import ONE, ZERO, Expr, Op, Shape, const, variable, variables
from strew.ir.movement import Span
from strew.ir.polynomial import difference, product, total
from strew.ir.statements import Scatter


@dataclass(frozen=True)
class Box:
    """It lies inside the result, unless the scatter raises."""

    spans: tuple[Span, ...]  # each with a positive step
    value: Expr  # what the box holds afterwards, over the variables of its shape

    @property
    def domain(self) -> Shape:
        return variables(span.count for span in self.spans)


def end_of(span: Span) -> Expr:
    """Just past the last element, if there is one."""
    return total(span.start, product(span.step, difference(span.count, ONE)), ONE)


def box_of(scatter: Scatter) -> Box | None:
    found = [_unchecked(coord) for coord in scatter.coords]
    coords = [coord for coord in found if coord is not None]
    moving = [var for coord in coords for var in coord.variables]
    if len(coords) < len(found) or any(len(coord.variables) > 1 for coord in coords):
        return None
    if len(moving) > len(set(moving)) or any(
        v not in moving and v.extent is not ONE for v in scatter.domain
    ):
        return None
    spans, images = [], dict.fromkeys(scatter.domain, ZERO)
    for axis, (coord, extent) in enumerate(zip(coords, scatter.out.shape, strict=True)):
        start, step, count = coord, ONE, ONE
        for var in coord.variables:
            slope = polynomial.slope(coord, var)
            if slope is None or slope.op is not Op.CONST:
                return None
            step, count = const(abs(slope.payload)), var.extent
            last, own = difference(count, ONE), variable(axis, count)
            start = algebra.substitute(coord, {var: ZERO if slope.payload > 0 else last})
            images[var] = own if slope.payload > 0 else difference(last, own)
        if not bounds.below(ZERO, count):  # where an empty span starts, nothing was proved
            start = algebra.minimum(algebra.maximum(start, ZERO), extent)
        spans.append(Span(start, ONE if count is ONE else step, count))
    before = algebra.substitute(
        scatter.base, dict(zip(variables(scatter.out.shape), coords, strict=True))
    )
    merged = scatter.reduce.of(*([before] if scatter.include_self else []), scatter.value)
    return Box(tuple(spans), algebra.substitute(merged, images))


def _unchecked(coord: Expr) -> Expr | None:
    """The coordinate, given that it does not raise. None if it is data, or wraps midway."""
    if coord.has(Op.LOAD):
        return None
    if coord.op is not Op.CHECKED:
        return None if coord.has(Op.CHECKED) else coord
    index, extent = coord.args
    is_negative = algebra.less(index, ZERO)
    if not is_negative.is_invariant or index.has(Op.CHECKED):
        return None
    return total(index, algebra.where(is_negative, extent, ZERO))


def stays_inside(checked: Expr, domain: Shape) -> Expr | None:
    """Whether a checked index never raises. None unless it moves by fixed steps."""
    index, extent = checked.args
    if index.has(Op.LOAD, Op.CHECKED):
        return None
    lowest, highest = {}, {}
    for var in index.variables:
        slope = polynomial.slope(index, var)
        if slope is None or slope.op is not Op.CONST:
            return None
        ends = ZERO, difference(var.extent, ONE)
        lowest[var], highest[var] = ends if slope.payload > 0 else ends[::-1]
    inside = (
        algebra.less_equal(difference(ZERO, extent), algebra.substitute(index, lowest)),
        algebra.less(algebra.substitute(index, highest), extent),
    )
    is_empty = algebra.equal(product(*(var.extent for var in domain)), ZERO)
    return algebra.any_of([algebra.all_of(inside), is_empty])


def misses(span: Span, coord: Expr) -> bool:
    """Whether a coordinate is never one of the span's."""
    if bounds.below(coord, span.start) or bounds.at_most(end_of(span), coord):
        return True
    phase = algebra.mod(difference(coord, span.start), span.step)
    return phase.op is Op.CONST and phase is not ZERO


def place_in(span: Span, coord: Expr) -> Expr | None:
    """Which of the span's elements a coordinate is, if it always is one."""
    offset = difference(coord, span.start)
    place = algebra.floordiv(offset, span.step)
    return (
        place if product(place, span.step) is offset and bounds.within(place, span.count) else None
    )


def source_of(place: Expr, span: Span, extent: Expr) -> Expr:
    """Where a place finds its value, on an axis that has the span's new elements appended."""
    offset = difference(place, span.start)
    rank = algebra.floordiv(offset, span.step)
    is_on_grid = algebra.equal(product(rank, span.step), offset)
    is_inside = [algebra.less_equal(ZERO, offset), algebra.less(rank, span.count)]
    return algebra.where(algebra.all_of([is_on_grid, *is_inside]), total(extent, rank), place)
