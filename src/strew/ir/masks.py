"""Mask writes: scatters whose coordinates are the positions of a mask."""

from dataclasses import dataclass

from strew.ir import algebra, facts
from strew.ir.bounds import MAX_EXTENT
from strew.ir.expr import ONE, ZERO, Expr, Op, const, find, variable, variables, walk
from strew.ir.program import MAX_EXPRESSION, Program
from strew.ir.statements import Positions, Scatter


@dataclass(frozen=True)
class MaskedAxes:
    positions: Positions
    counter: Expr  # the variable that runs over the mask's elements
    axes: tuple[int, ...]  # for each axis of the mask, the result's axis that it selects along


def masked_axes(scatter: Scatter, program: Program) -> MaskedAxes | None:
    for counter in scatter.domain:
        loads = {
            axis: facts.unchecked(coord)
            for axis, coord in enumerate(scatter.coords)
            if counter in coord.variables
        }
        sources = [load.payload for load in loads.values() if load.op is Op.LOAD and load.limit]
        is_one_mask = len(sources) == len(loads) and len(set(sources)) == 1
        positions = program.producers.get(sources[0]) if is_one_mask else None
        if not isinstance(positions, Positions) or counter.extent is not positions.out.shape[1]:
            continue
        rows = {
            load.args[0].payload: axis for axis, load in loads.items() if load.args[1] is counter
        }
        if len(rows) == len(loads) == len(positions.domain):
            return MaskedAxes(positions, counter, tuple(rows[row] for row in sorted(rows)))
    return None


def selection(scatter: Scatter, program: Program) -> tuple[MaskedAxes, Expr] | None:
    """The mask and the value of the Where that a scatter amounts to, if it does."""
    mask = masked_axes(scatter, program)
    value = mask and _selected_value(scatter, mask, program)
    return (mask, value) if mask and value else None


def _selected_value(scatter: Scatter, mask: MaskedAxes, program: Program) -> Expr | None:
    """What a selected element becomes, over the result's own variables.

    None if that depends on how many selected elements come before it.
    """
    shape, rows = scatter.out.shape, facts.row_axes(scatter)
    if len(rows) + len(mask.axes) != len(shape) or any(
        v.extent is not shape[a] for v, a in rows.items()
    ):
        return None
    if any(
        var not in rows and var is not mask.counter and var.extent is not ONE
        for var in scatter.domain
    ):
        return None
    value = scatter.value
    while mask.counter in value.variables:
        opened = {
            load.payload: gather
            for load in find(Op.LOAD, value)
            if mask.counter in load.variables and (gather := program.definition(load.payload))
        }
        if not opened or value.size > MAX_EXPRESSION:
            break
        value = program.inlined(value, opened)
    # A position is in range only for tensors of the mask's size, and Where reads at every place.
    parts = set(walk(value))
    if any(
        scatter.coords[a] in parts and scatter.coords[a].limit is not shape[a] for a in mask.axes
    ):
        return None
    own = variables(shape)
    images = dict.fromkeys(set(scatter.domain) - {mask.counter}, ZERO)
    images.update(zip(scatter.coords, own, strict=True))
    # The counter could be mistaken for one of the result's variables, so it gets a mark.
    value = algebra.substitute(value, {**images, mask.counter: _COUNTED})
    # Unselected elements are computed too, so there must be nothing that could fail on them.
    if (
        _COUNTED in value.variables
        or value.has(Op.CHECKED)
        or (value.has(Op.CASE) and value.has(Op.LOAD))
    ):
        return None
    return scatter.reduce.of(*([scatter.base] if scatter.include_self else []), value)


_COUNTED = variable(-4, const(MAX_EXTENT))
