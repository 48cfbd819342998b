"""What every machine's choice of a schedule for a scatter starts from."""

import abc
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from strew.backends.shared import direct
from strew.backends.shared.actions import Action, Release, Runner
from strew.backends.shared.gathers import gather_runner
from strew.backends.shared.grouped import Grouped
from strew.backends.shared.grouping import Grouping
from strew.backends.shared.machine import Machine
from strew.ir import dtypes, facts, host
from strew.ir.dtypes import DType
from strew.ir.expr import Buffer, Op, find, loaded
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.rows import Rows
from strew.ir.statements import Gather

# A pass over the whole result pays only where this share of its rows can be updated.
MAX_ROWS_PER_UPDATE = 4


class Load(NamedTuple):
    """The sizes of one run."""

    updates: int
    rows: int
    width: int
    size: int  # of the result
    is_whole: bool  # a row of updates covers a row of the result
    counting: DType  # holds every position and key


@dataclass
class Ids:
    """The scatters of one program that send their updates to the same rows."""

    users: list["ScatterRunner"] = field(default_factory=list)
    groupings: dict[DType, Grouping] = field(default_factory=dict)

    def __iter__(self) -> Iterator[object]:
        for grouping in list(self.groupings.values()):
            yield from grouping.scratch()


class ScatterRunner(abc.ABC):
    def __init__(
        self,
        rows: Rows,
        epilogue: Gather | None,
        spare: frozenset[Buffer],
        ids: Ids,
        machine: Machine,
    ) -> None:
        self._rows = rows
        self._epilogue = epilogue
        self._ids = ids
        self._machine = machine
        self._scatter = scatter = rows.scatter
        self._donor = facts.copied(scatter.base, scatter.out.shape)
        later = [
            *scatter.coords,
            *find(Op.CHECKED, scatter.value),
            *([epilogue.value] if epilogue else []),
        ]
        if self._donor not in spare or self._donor in loaded(*later):
            self._donor = None
        self._is_injective = facts.is_injective(scatter)
        self._is_single_step = facts.combines_in_place(scatter)
        self._has_rows = not rows.axes or scatter.out.axes_in_memory[-1] in rows.axes.values()
        extents, _, count = rows.identity
        self._sizes = host.evaluator(
            [product(*extents), count, rows.width, product(*scatter.out.shape), rows.is_whole]
        )
        self._reach = host.evaluator([index.args[1] for index in rows.lookups])
        self._grouped: dict[DType, Grouped] = {}
        self._scratching: dict[tuple[object, DType, bool], Any] = {}

    def bind(self, sizes: Env) -> list[Action]:
        updates, rows, width, size, is_whole = self._sizes(sizes)
        largest = max(
            updates * (1 if is_whole else width), rows if is_whole else size, *self._reach(sizes)
        )
        counting = dtypes.counting(largest)
        if self._rows.groups and self._rows.groups.order is None:  # the ids may not even exist
            actions = self._grouped_by(counting).bind(sizes)
        else:
            actions = self._schedule(
                Load(updates, rows, width, size, bool(is_whole), counting), sizes
            )
        return [*actions, *([Release(self._ids)] if self is self._ids.users[-1] else [])]

    @abc.abstractmethod
    def _schedule(self, load: Load, sizes: Env) -> list[Action]: ...

    def _made[Schedule](
        self, kind: Callable[..., Schedule], load: Load, *others: object
    ) -> Schedule:
        """`kind(scatter, *others, counting, machine)`, built once."""
        if (key := (kind, load.counting, load.is_whole)) not in self._scratching:
            scatter = self._rows.as_whole if load.is_whole else self._scatter
            self._scratching[key] = kind(scatter, *others, load.counting, self._machine)
        schedule: Schedule = self._scratching[key]
        return schedule

    def _grouped_by(self, dtype: DType) -> Grouped:
        if dtype not in self._grouped:
            fresh = Grouping(self._rows, dtype, self._machine)
            grouping = self._ids.groupings.setdefault(dtype, fresh)
            self._grouped[dtype] = Grouped(self._rows, self._epilogue, grouping, self._machine)
        return self._grouped[dtype]

    def _finished(self, actions: list[Action], sizes: Env) -> list[Action]:
        if self._epilogue is not None:
            actions += [*self._finish.bind(sizes), Release([self._scatter.out])]
        return actions

    @functools.cached_property
    def _in_place(self) -> direct.InPlace:
        return direct.InPlace(self._scatter, self._donor, self._machine)

    @functools.cached_property
    def _finish(self) -> Runner:
        assert self._epilogue is not None
        return gather_runner(self._epilogue, frozenset([self._scatter.out]), self._machine)
