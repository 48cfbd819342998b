"""Reads a coordinate as a walk along its axis: a start, a step and a count."""

from dataclasses import dataclass

from strew.ir import algebra, polynomial
from strew.ir.dtypes import BOOL
from strew.ir.expr import ONE, ZERO, Expr, Op, Shape, const
from strew.ir.movement import Span, stretch_flag


@dataclass(frozen=True)
class Walk:
    span: Span
    variables: Shape  # outermost first; several if the axis holds them flattened
    is_broadcast: bool = False  # the span may have one element where the variable has more

    @property
    def extents(self) -> Shape:
        """The shape that the span's elements have."""
        if len(self.variables) > 1:
            return tuple(var.extent for var in self.variables)
        return (self.span.count,)


def walk_of(coord: Expr, extent: Expr) -> Walk | None:
    """None if the coordinate is not affine."""
    if coord.has(Op.LOAD, Op.CHECKED):
        return None
    slopes = {var: slope for var in coord.variables if (slope := polynomial.slope(coord, var))}
    if len(slopes) < len(coord.variables):
        return None
    start = algebra.substitute(coord, dict.fromkeys(slopes, ZERO))
    if not slopes:
        return Walk(Span(start, ONE, ONE), ())
    if len(slopes) > 1:
        return _flattened(start, slopes)
    ((var, slope),) = slopes.items()
    ((monomial, step), *others) = polynomial.terms(slope).items()
    flags = polynomial.factors(monomial)
    if others or not all(flag.op is Op.CAST and flag.args[0].dtype == BOOL for flag in flags):
        return None
    count = algebra.where(algebra.all_of(flag.args[0] for flag in flags), var.extent, ONE)
    if start is ZERO and step == 1 and stretch_flag(extent) in flags:
        is_target = set(algebra.broadcast_members(extent)) <= set(
            algebra.broadcast_members(var.extent)
        )
        count = extent if is_target else algebra.minimum(var.extent, extent)
    return Walk(Span(start, const(step), count), (var,), is_broadcast=bool(flags))


def _flattened(start: Expr, slopes: dict[Expr, Expr]) -> Walk | None:
    order: list[Expr] = []
    size = ONE
    while inner := [var for var in slopes if var not in order and slopes[var] is size]:
        order.insert(0, min(inner, key=lambda var: var.payload))
        size = polynomial.product(size, order[0].extent)
    return Walk(Span(start, ONE, size), tuple(order)) if len(order) == len(slopes) else None


def is_plain(value: Expr) -> bool:
    """Whether a load walks its buffer, apart from any axes that it looks up."""
    return all(
        coord.has(Op.LOAD, Op.CHECKED) or walk_of(coord, extent) is not None
        for coord, extent in zip(value.args, value.payload.shape, strict=True)
    )
