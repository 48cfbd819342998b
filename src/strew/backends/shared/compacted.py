"""The schedule for a few updates to a large result, whose time must not grow with the result."""

import functools
from collections.abc import Callable
from dataclasses import replace

from strew.backends.shared.actions import Action, Allocate, Release, Runner
from strew.backends.shared.direct import InPlace, nest_of
from strew.backends.shared.machine import Machine
from strew.ir import algebra, facts, host
from strew.ir.dtypes import INT64, DType
from strew.ir.expr import Buffer, load
from strew.ir.host import Env
from strew.ir.reductions import REPLACE
from strew.ir.statements import Scatter


class Compacted:
    """Updates that meet are reduced in the slot of one of them. Which one makes no difference."""

    def __init__(
        self,
        scatter: Scatter,
        donor: Buffer | None,
        reducer: Callable[..., Runner],
        counting: DType,
        machine: Machine,
    ) -> None:
        last, place = facts.last_update_of(scatter, counting)
        # Only the places that get an update are read, so the table needs no clearing.
        self._last = last.out
        self._shape = host.evaluator(last.out.shape)
        self._memory = machine.memory
        self._mark = machine.kernel(nest_of(last, load(last.out, last.coords), last.value))
        placed = functools.partial(facts.at_updates, scatter)
        position = algebra.cast(placed(load(last.out, place)), INT64)
        slot = facts.update_at(scatter, position)
        self._slots = Buffer("slots", scatter.out.dtype, scatter.extents)
        coords = tuple(slot.get(var, var) for var in scatter.domain)
        reduced = replace(scatter, out=self._slots, base=placed(scatter.base), coords=coords)
        self._reduce = reducer(reduced, None, counting, machine)
        assigned = replace(
            scatter, value=load(self._slots, coords), reduce=REPLACE, include_self=True
        )
        self._write = InPlace(assigned, donor, machine)

    def bind(self, sizes: Env) -> list[Action]:
        actions: list[Action] = [Allocate(self._last, self._shape(sizes), self._memory)]
        for stage in (self._mark, self._reduce, self._write):
            actions += stage.bind(sizes)
        return [*actions, Release([self._last, self._slots])]
