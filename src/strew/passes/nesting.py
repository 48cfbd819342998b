"""Merges "read a part, write into it, write it back" into one write, as in `y[a:b][:, c:d] = v`."""

from collections.abc import Callable
from dataclasses import replace

from strew.ir import algebra, facts
from strew.ir.expr import Op, find, variables
from strew.ir.program import Program
from strew.ir.statements import Scatter


def merge_nested_writes(
    program: Program, accepts: Callable[[Scatter], object] = lambda _: True
) -> Program:
    """`accepts` is asked about each merged write."""
    result = program.emptied()
    for statement in program.statements:
        if isinstance(statement, Scatter):
            merged = _merged(statement.rewritten(result.expand), result)
            statement = merged if accepts(merged) else statement
        result.add(statement)
    return result


def _merged(outer: Scatter, program: Program) -> Scatter:
    inner = program.producers.get(outer.value.payload) if outer.value.op is Op.LOAD else None
    if not isinstance(inner, Scatter) or outer.reduce.combine or not facts.is_injective(outer):
        return outer
    if any(coord.has(Op.CHECKED) for coord in outer.coords):
        return outer
    axes = facts.permutation(outer.value, outer.domain)
    if axes is None:
        return outer
    started_from = dict(zip(variables(inner.out.shape), outer.value.args, strict=True))
    before = facts.at_updates(outer, outer.base)
    after = algebra.substitute(inner.base, started_from)
    if program.expand(before) is not program.expand(after):
        return outer
    through = algebra.Rewriter(
        {var: inner.coords[a] for var, a in zip(outer.domain, axes, strict=True)}
    )
    coords = tuple(map(through, outer.coords))
    if not set(find(Op.CHECKED, *inner.coords)) <= set(find(Op.CHECKED, *coords)):
        return outer
    return replace(
        inner,
        out=outer.out,
        base=outer.base,
        coords=coords,
        origin=outer.origin,
        scope=outer.scope,
        operands=(*outer.operands, *inner.operands),
        requires=(*inner.requires, *outer.requires),
    )
