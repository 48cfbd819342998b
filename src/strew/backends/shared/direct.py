"""The schedule that applies updates to the result itself, as they come."""

from dataclasses import replace

from strew.backends.shared.actions import Action, Alias, Release
from strew.backends.shared.machine import Filler, Machine
from strew.backends.shared.nests import Nest
from strew.ir import algebra, facts, loops
from strew.ir.expr import (
    ONE,
    Buffer,
    Expr,
    Op,
    find,
    load,
)
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.statements import Gather, Scatter


def in_memory_order(scatter: Scatter) -> Scatter:
    """The loops in the order of the result's axes. Updates that can meet keep their order."""
    depth = scatter.out.axes_in_memory.index
    free = {var: depth(axis) for var, axis in facts.separated(scatter).items()}
    moving = [axis for axis, c in enumerate(scatter.coords) if not c.variables <= free.keys()]
    steering = {var for axis in moving for var in scatter.coords[axis].variables}
    # A loop that an index also runs along stays where it is, so that the index is read in order.
    pinned = min(map(depth, moving), default=0)
    order = sorted(scatter.domain, key=lambda v: pinned if v in steering else free.get(v, pinned))
    domain, (value, *coords) = loops.reorder(
        scatter.domain, (scatter.value, *scatter.coords), order
    )
    return replace(scatter, domain=domain, coords=tuple(coords), value=value)


def nest_of(scatter: Scatter, target: Expr, value: Expr) -> Nest:
    """Tasks may split the leading conflict-free loops, and vectors the trailing ones."""
    tied, independent = _tied(scatter), trailing_free(scatter)
    grain = product(*scatter.extents[tied[0] :]) if tied else ONE
    return Nest(scatter.domain, target, value, independent, grain)


def _tied(scatter: Scatter) -> list[int]:
    free = facts.separated(scatter)
    return [k for k, var in enumerate(scatter.domain) if var not in free and var.extent is not ONE]


def trailing_free(scatter: Scatter) -> int:
    return len(scatter.domain) - 1 - max(_tied(scatter), default=-1)


def has_parallel_loop(scatter: Scatter) -> bool:
    first = next((var for var in scatter.domain if var.extent is not ONE), None)
    return first in facts.separated(scatter)


class InPlace:
    """Starts from the base and applies the updates in order. A donated base is not copied."""

    def __init__(self, scatter: Scatter, donor: Buffer | None, machine: Machine) -> None:
        self._out, self._donor = scatter.out, donor
        if donor is None:
            self._fill = Filler(Gather(scatter.out, scatter.base), machine)
        self._staged: tuple[Buffer, Filler] | None = None
        target, value = load(scatter.out, scatter.coords), scatter.value
        if donor is not None:
            if facts.is_injective(scatter):  # then an element is read before its only write
                value = algebra.substitute(value, {load(donor, scatter.coords): target})
            if any(read.payload is donor for read in find(Op.LOAD, value)):
                staged = Gather(Buffer("updates", value.dtype, scatter.extents), scatter.value)
                self._staged = (staged.out, Filler(staged, machine))
                value = facts.element(staged.out)
        value = scatter.reduce.of(*([target, value] if scatter.include_self else [value]))
        self._update = machine.kernel(nest_of(scatter, target, algebra.cast(value, target.dtype)))

    def bind(self, sizes: Env) -> list[Action]:
        start = [Alias(self._out, self._donor)] if self._donor else self._fill.bind(sizes)
        if self._staged is None:
            return [*start, *self._update.bind(sizes)]
        updates, stage = self._staged
        return [*start, *stage.bind(sizes), *self._update.bind(sizes), Release([updates])]
