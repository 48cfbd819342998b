"""Lays each scatter's result out like its neighbours, so that transposes around it cancel."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from strew.ir import algebra, facts, movement
from strew.ir.expr import ONE, Buffer, Op, find, variables
from strew.ir.program import Program, redefined
from strew.ir.statements import Gather, Scatter


def absorb_transposes(
    program: Program, accepts: Callable[[Scatter, bool], bool] = lambda *_: True
) -> Program:
    """`accepts` is asked about each scatter, and told whether its transposes would all cancel."""
    wanted: dict[object, tuple[int, ...]] = {}
    for statement in reversed(program.statements):
        if isinstance(statement, Gather) and statement.value.op is Op.LOAD:
            source = statement.value.payload
            if axes := facts.permutation(statement.value, statement.domain):
                wanted[source] = axes  # the earliest reader decides
    result = program.emptied()
    for statement in program.statements:
        if not isinstance(statement, Scatter):
            result.add(statement)
            continue
        scatter = statement.rewritten(result.expand)
        axes = _order_of_base(scatter) or wanted.get(scatter.out, ())
        moving = [axis for axis in axes if scatter.out.shape[axis] is not ONE]
        if moving == sorted(moving) or not accepts(scatter, axes == wanted.get(scatter.out)):
            result.add(scatter)
        else:
            _add_transposed(result, scatter, axes)
    return result


def follow_strides(program: Program, given: Sequence[Buffer]) -> Program:
    """Updates that lie transposed are reduced as they lie. The result is transposed afterwards."""
    if not any(buffer.order for buffer in given):
        return program
    result = program.emptied()
    for statement in program.statements:
        if isinstance(statement, Scatter) and statement.out not in given:
            scatter = statement.rewritten(result.expand)
            if axes := _order_of_updates(scatter):
                _add_transposed(result, scatter, axes)
                continue
        result.add(statement)
    return result


def _order_of_updates(scatter: Scatter) -> tuple[int, ...] | None:
    """The result's axes, in the order in which a transposed input has them in memory."""
    if scatter.base.has(Op.LOAD) or scatter.reduce.is_dense:
        return None
    moving = [axis for axis, coord in enumerate(scatter.coords) if coord.variables]
    for read in find(Op.LOAD, scatter.value):
        source: Buffer = read.payload
        place = {v: k for k, a in enumerate(source.order or ()) for v in read.args[a].variables}
        if all(scatter.coords[axis].variables <= place.keys() for axis in moving):
            ranks = {a: min(place[var] for var in scatter.coords[a].variables) for a in moving}
            if (ordered := sorted(moving, key=ranks.__getitem__)) != moving:
                return movement.with_moved(scatter.out.rank, ordered)
    return None


def _order_of_base(scatter: Scatter) -> tuple[int, ...] | None:
    """The result's axes, in the order in which the base has them in memory."""
    if scatter.base.op is not Op.LOAD:
        return None
    place = {var: k for k, coord in enumerate(scatter.base.args) for var in coord.variables}
    domain = variables(scatter.out.shape)
    moving = [axis for axis, var in enumerate(domain) if var.extent is not ONE]
    if any(domain[axis] not in place for axis in moving):
        return None
    if axes := facts.permutation(scatter.base, domain):
        return _inverse(axes)
    return movement.with_moved(len(domain), sorted(moving, key=lambda axis: place[domain[axis]]))


def _inverse(axes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axes.index(axis) for axis in range(len(axes)))


def _add_transposed(program: Program, scatter: Scatter, axes: tuple[int, ...]) -> None:
    old = scatter.out
    out = program.buffer(old.name, old.dtype, (old.shape[axis] for axis in axes))
    before = variables(old.shape)
    renamed = {before[axis]: var for axis, var in zip(axes, variables(out.shape), strict=True)}
    base = algebra.substitute(scatter.base, renamed)
    coords = tuple(scatter.coords[a] for a in axes)
    program.add(replace(scatter, out=out, base=base, coords=coords))
    view = redefined(scatter, movement.transpose(out, _inverse(axes)).value)
    program.add(replace(view, operands=(out,), origin=None, requires=()))
