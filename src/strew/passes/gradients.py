"""Gradients, as more statements: that of a gather is a scatter, and the reverse.

They are fused and differentiated like any others. Complex values count as holomorphic.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from strew.errors import DTypeError
from strew.ir import algebra, dtypes, facts, indexing
from strew.ir.algebra import add, cast, div, equal, less, mul, where
from strew.ir.composer import Composer
from strew.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Buffer,
    Expr,
    Op,
    Shape,
    const,
    load,
    loaded,
    variables,
    walk,
)
from strew.ir.facts import element
from strew.ir.indexing import Write
from strew.ir.movement import Read
from strew.ir.polynomial import total
from strew.ir.reductions import SUM, Reduction
from strew.ir.statements import Gather, Scatter


class _Share(NamedTuple):
    """`gradient[coords] += slope`, at each point of the domain."""

    domain: Shape
    coords: Shape
    slope: Expr


def pull_back(
    compose: Composer, slopes: Mapping[Buffer, Buffer], wanted: Sequence[Buffer]
) -> list[Buffer]:
    """The gradients of the `wanted` inputs of a program, from those of some of its results."""
    return _Backward(compose, wanted).run(slopes)


class _Backward:
    def __init__(self, compose: Composer, wanted: Sequence[Buffer]) -> None:
        self._compose, self._wanted = compose, wanted
        self._statements = list(compose.program.statements)
        self._equal = {pair for s in self._statements for pair in facts.required_equal(s)}
        self._shares: dict[Buffer, list[_Share]] = defaultdict(list)
        self._active = set(wanted)
        for loop in (loop for loop in self._statements if isinstance(loop, Gather | Scatter)):
            shortcut = compose.program.shortcuts.get(loop.out)
            if any(map(self._varies, [shortcut.value] if shortcut else loop.expressions)):
                self._active.add(loop.out)

    def run(self, slopes: Mapping[Buffer, Buffer]) -> list[Buffer]:
        for result, slope in slopes.items():
            self._spread(variables(result.shape), element(result), element(slope))
        for loop in reversed(self._statements):
            if not isinstance(loop, Gather | Scatter) or loop.out not in self._shares:
                continue
            gradient = self._gathered(loop.out)
            if shortcut := self._compose.program.shortcuts.get(loop.out):
                self._spread(shortcut.domain, shortcut.value, shortcut.slope(gradient))
            elif isinstance(loop, Gather):
                self._spread(loop.domain, loop.value, element(gradient))
            else:
                rule = _ScatterRule(self._compose, loop, gradient)
                of_base, of_value = rule.slopes()
                self._spread(variables(loop.out.shape), loop.base, of_base)
                self._spread(loop.domain, loop.value, cast(of_value, loop.value.dtype))
        return [self._gathered(source) for source in self._wanted]

    def _varies(self, expr: Expr) -> bool:
        return not dtypes.is_exact(expr.dtype) and not self._active.isdisjoint(loaded(expr))

    def _spread(self, domain: Shape, value: Expr, slope: Expr) -> None:
        """Give each load in a value its part of the value's slope."""
        slopes = {value: slope}
        for part in reversed(list(walk(value))):
            if part not in slopes or not self._varies(part):
                continue
            if part.op is Op.LOAD:
                self._shares[part.payload].append(_Share(domain, part.args, slopes[part]))
                continue
            for operand, own in _partials(part, slopes[part]):
                slopes[operand] = add(slopes[operand], own) if operand in slopes else own

    def _gathered(self, source: Buffer) -> Buffer:
        """The sum of a tensor's shares."""
        shares = [self._without_broadcast(share) for share in self._shares.pop(source, [])]
        placed = [self._in_place(share, source.shape) for share in shares]
        value = functools.reduce(add, [p for p in placed if p] or [const(0, source.dtype)])
        for share in (share for share, found in zip(shares, placed, strict=True) if not found):
            value = element(self._compose.write(Write(source.shape, value, *share, SUM)))
        return self._compose.read(Read(source.shape, value))

    def _without_broadcast(self, share: _Share) -> _Share:
        """Trailing loops that move no coordinate are summed first, in registers."""
        used = [var.payload for coord in share.coords for var in coord.variables]
        kept = max(used, default=0) + 1
        if all(var.extent is ONE for var in share.domain[kept:]):
            return share
        sums = self._compose.write(indexing.summed(share.domain, kept, share.slope))
        return _Share(share.domain[:kept], share.coords, element(sums))

    def _in_place(self, share: _Share, shape: Shape) -> Expr | None:
        """Over the tensor's own variables, if the share has one term for each element."""
        pairs = zip(share.coords, variables(shape), strict=True)
        moves = [(at, own) for at, own in pairs if own.extent is not ONE or at is not ZERO]
        running = [var for var in share.domain if var.extent is not ONE]
        if len(moves) != len(running) or {at for at, _ in moves} != set(running):
            return None
        extents = (frozenset([at.extent, own.extent]) for at, own in moves)
        if not all(len(pair) == 1 or pair in self._equal for pair in extents):
            return None
        return algebra.substitute(share.slope, dict.fromkeys(share.domain, ZERO) | dict(moves))


def _partials(expr: Expr, slope: Expr) -> Iterator[tuple[Expr, Expr]]:
    op, (first, *_, last), zero = expr.op, expr.args * 2, const(0, expr.dtype)
    opposite = functools.partial(algebra.apply, Op.NEG)
    if op is Op.CAST:
        if not dtypes.is_exact(first.dtype):
            if dtypes.kind(first.dtype) != dtypes.kind(expr.dtype):
                raise DTypeError(f"for a gradient, {first.dtype} values must be {expr.dtype}")
            yield first, cast(slope, first.dtype)
    elif op is Op.WHERE:
        yield expr.args[1], where(first, slope, zero)
        yield last, where(first, zero, slope)
    elif op in (Op.MIN, Op.MAX):
        shared = where(equal(first, last), mul(slope, const(0.5, expr.dtype)), slope)
        yield from ((side, where(_is_same(side, expr), shared, zero)) for side in expr.args)
    else:
        rules = {
            Op.ADD: lambda: (slope, slope),
            Op.SUB: lambda: (slope, opposite(slope)),
            Op.MUL: lambda: (mul(slope, last), mul(slope, first)),
            Op.DIV: lambda: (div(slope, last), opposite(mul(div(slope, last), expr))),
            Op.NEG: lambda: (opposite(slope),),
            Op.EXP: lambda: (mul(slope, expr),),
            Op.LOG: lambda: (div(slope, first),),
            Op.SQRT: lambda: (div(slope, add(expr, expr)),),
        }
        yield from zip(expr.args, rules[op](), strict=True)  # type: ignore[no-untyped-call]


def _is_same(value: Expr, best: Expr) -> Expr:
    """Whether a value gave a minimum or a maximum, as a NaN always does."""
    return algebra.maximum(equal(value, best), algebra.is_nan(value))


def _divided(value: Expr, count: Expr) -> Expr:
    wide = dtypes.computing(value.dtype)
    return cast(div(cast(value, wide), cast(count, wide)), value.dtype)


class _ScatterRule:
    """The slopes of a scatter's base and of its updates."""

    def __init__(self, compose: Composer, scatter: Scatter, gradient: Buffer) -> None:
        self._compose, self._scatter, self._slope = compose, scatter, element(gradient)
        self._zero, self._one = (const(number, gradient.dtype) for number in (0, 1))
        self._at_update = functools.partial(facts.at_updates, scatter)

    def slopes(self) -> tuple[Expr, Expr]:
        reduce = self._scatter.reduce
        if reduce.combine is None:
            return self._of_assignment()
        counts = TRUE if self._scatter.include_self else equal(self._count(), ZERO)
        if reduce.combine is Op.ADD:
            base, value = self._of_sum()
        else:
            base, value = (self._of_product if reduce.combine is Op.MUL else self._of_extreme)(
                counts
            )
        return where(counts, base, self._zero), value

    def _added(self, scatter: Scatter) -> Buffer:
        return self._compose.write(Write.of(scatter))

    def _reduced(self, base: Expr, value: Expr, how: Reduction = SUM) -> Expr:
        return element(self._added(replace(self._scatter, base=base, value=value, reduce=how)))

    def _stored(self, value: Expr) -> Expr:
        return element(self._compose.read(Read(self._scatter.out.shape, value)))

    def _count(self) -> Expr:
        counter, place = facts.counter_of(self._scatter)
        return load(self._added(counter), place)

    def _of_assignment(self) -> tuple[Expr, Expr]:
        last, place = facts.last_update_of(self._scatter)
        found, own = load(self._added(last), place), self._at_update(self._slope)
        if not facts.is_injective(self._scatter):
            order = facts.update_loops(self._scatter)
            position = algebra.flatten(order, [var.extent for var in order])
            own = where(equal(self._at_update(found), position), own, self._zero)
        return where(less(found, ZERO), self._slope, self._zero), own

    def _of_sum(self) -> tuple[Expr, Expr]:
        slope, scatter = self._slope, self._scatter
        if scatter.reduce.averages:
            count = algebra.maximum(total(self._count(), const(scatter.include_self)), ONE)
            slope = self._stored(_divided(slope, count))
        return slope, self._at_update(slope)

    def _of_extreme(self, counts: Expr) -> tuple[Expr, Expr]:
        """Equal values share it evenly."""
        scatter, best = self._scatter, element(self._scatter.out)
        stays = algebra.minimum(counts, _is_same(scatter.base, best))
        wins = _is_same(scatter.value, self._at_update(best))
        ties = self._reduced(cast(stays, dtypes.INT32), cast(wins, dtypes.INT32))
        share = self._stored(_divided(self._slope, ties))
        return where(stays, share, self._zero), where(wins, self._at_update(share), self._zero)

    def _of_product(self, counts: Expr) -> tuple[Expr, Expr]:
        """The product of the others. Zeros are kept apart, so none is divided by."""
        scatter, zero, one = self._scatter, self._zero, self._one
        if dtypes.kind(zero.dtype) == "complex":
            raise DTypeError(f"prod has no gradient for {zero.dtype}")

        def parts(value: Expr) -> tuple[Expr, Expr, Expr]:
            is_zero = equal(value, zero)
            return (
                cast(is_zero, dtypes.INT32),
                where(is_zero, value, zero),
                where(is_zero, one, value),
            )

        base = where(counts, scatter.base, one)
        ways = zip(parts(base), parts(scatter.value), (SUM, SUM, scatter.reduce), strict=True)
        totals = [self._slope, *(self._reduced(*way) for way in ways)]

        def slope_of(value: Expr, slope: Expr, zeros: Expr, nothing: Expr, product: Expr) -> Expr:
            own_zeros, own_nothing, factor = parts(value)
            others = cast(algebra.sub(zeros, own_zeros), dtypes.INT64)
            # With one other zero, the slope is that zero, and so has a slope itself.
            weight = where(equal(others, ONE), algebra.sub(nothing, own_nothing), zero)
            return mul(mul(slope, where(equal(others, ZERO), one, weight)), div(product, factor))

        return slope_of(base, *totals), slope_of(scatter.value, *map(self._at_update, totals))
