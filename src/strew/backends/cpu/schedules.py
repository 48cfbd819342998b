"""Picks a schedule for each scatter on each run.

The choice depends on sizes alone, and on the thread count only where that cannot change a bit.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from strew.backends.cpu import chunked, direct
from strew.backends.cpu.actions import Action, Release, Runner
from strew.backends.cpu.gathers import gather_runner
from strew.backends.cpu.grouped import Grouped
from strew.backends.cpu.grouping import PIECE, Grouping
from strew.backends.cpu.kernel import Machine
from strew.ir import dtypes, facts, host
from strew.ir.dtypes import DType
from strew.ir.expr import Buffer, Op, find, loaded
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.rows import Rows
from strew.ir.statements import Gather

# Below so many steps, each of an update or a cache line, one plain loop beats any preparation.
TINY = 16384
_LINE_BYTES = 64
# Rows of this size pay for a sort. Rows of one line do, where several scatters share it.
_WIDE_ROW_BYTES = 256
# Sorting costs time for every row of the result, so it needs this share of them updated.
_MAX_ROWS_PER_UPDATE = 4
# A private copy must stay in a core's cache, and take many more updates than it has elements.
_MAX_COPY_BYTES = 256 * 1024
_UPDATES_PER_COPY = 16
_MAX_CHUNKS = 32
# Larger copies still pay where nothing else lets threads share the work.
_UPDATES_PER_LARGE_COPY = 4
_MAX_LARGE_CHUNKS = 4
_SCRATCH_BYTES_PER_UPDATE = 16  # beyond the size of the result


@dataclass
class Ids:
    """The scatters of one program that send their updates to the same rows."""

    users: list["ScatterRunner"] = field(default_factory=list)
    groupings: dict[DType, Grouping] = field(default_factory=dict)

    def __iter__(self) -> Iterator[object]:
        for grouping in list(self.groupings.values()):
            yield from grouping.scratch()


class ScatterRunner:
    def __init__(
        self,
        rows: Rows,
        epilogue: Gather | None,
        spare: frozenset[Buffer],
        ids: Ids,
        machine: Machine,
    ) -> None:
        self._rows, self._epilogue, self._ids, self._machine = rows, epilogue, ids, machine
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
        self._has_rows = scatter.out.rank - 1 in rows.axes.values() or not rows.axes
        extents, _, count = rows.identity
        self._sizes = host.evaluator(
            [product(*extents), count, rows.width, product(*scatter.out.shape), rows.is_whole]
        )
        self._reach = host.evaluator([index.args[1] for index in rows.lookups])
        self._grouped: dict[DType, Grouped] = {}
        self._scratching: dict[tuple[Callable[..., Any], DType, int], Any] = {}

    def bind(self, sizes: Env) -> list[Action]:
        is_last = self is self._ids.users[-1]
        return [*self._schedule(sizes), *([Release(self._ids)] if is_last else [])]

    def _schedule(self, sizes: Env) -> list[Action]:
        updates, rows, width, size, is_whole = self._sizes(sizes)
        points, scatter = updates * width, self._scatter
        largest = max(updates, rows, 0 if is_whole else points, *self._reach(sizes))
        counting = dtypes.INT32 if largest < 2**31 - PIECE else dtypes.INT64

        def made(kind: Callable[..., Any], other: Gather | Buffer | None) -> Any:
            if (key := (kind, counting, is_whole)) not in self._scratching:
                seen = self._rows.as_whole if is_whole else scatter
                self._scratching[key] = kind(seen, other, counting, self._machine)
            return self._scratching[key]

        def in_chunks(count: int) -> list[Action]:
            kind = chunked.Private if scatter.reduce.combine else chunked.LastWriter
            actions: list[Action] = made(kind, self._epilogue).bind(sizes, count)
            return actions

        def directly() -> list[Action]:
            is_plain = self._is_single_step
            return self._finished(self._in_place.bind(sizes), sizes) if is_plain else in_chunks(1)

        if self._rows.groups and self._rows.groups.order is None:
            return self._grouped_by(counting).bind(sizes)
        if not self._is_single_step and size > TINY + points * _MAX_ROWS_PER_UPDATE:
            return self._finished(made(chunked.Compacted, self._donor).bind(sizes), sizes)
        row_bytes = width * scatter.out.dtype.itemsize
        steps = updates * -(-row_bytes // _LINE_BYTES) if self._has_rows else points
        is_part_line = width > 1 and row_bytes < _LINE_BYTES
        if is_part_line or not self._is_single_step or scatter.value.op is not Op.LOAD:
            steps *= 2
        if self._is_injective or steps < TINY or not size:
            return directly()
        is_dense = self._has_rows and is_whole and rows <= updates * _MAX_ROWS_PER_UPDATE
        repeats = points // size
        large = repeats // _UPDATES_PER_LARGE_COPY
        large = min(_MAX_LARGE_CHUNKS, 2 * steps // TINY, large + (large == 1))
        is_wide, is_serial = row_bytes >= _LINE_BYTES, not direct.has_parallel_loop(scatter)
        if scatter.reduce.combine is None:
            chunks = min(large, 2 * updates // TINY, self._machine.pool.threads)
            is_worthwhile = is_dense and (is_wide or (chunks > 1 and is_serial))
            if is_worthwhile and not scatter.value.has(Op.CHECKED):  # each would need checking
                return in_chunks(max(chunks, 1))
            large = 0
        else:
            chunks = min(_MAX_CHUNKS, steps // TINY, repeats // _UPDATES_PER_COPY)
            if chunks > 1 and size * scatter.out.dtype.itemsize <= _MAX_COPY_BYTES:
                return in_chunks(chunks)
            large = min(large, self._affordable_copies(updates, rows, size))
        can_chunk = large > 1 and is_serial
        is_shared = self._rows.groups is not None or self._has_wide_peer
        pays_alone = steps >= 2 * TINY and (
            row_bytes >= _WIDE_ROW_BYTES or (is_wide and not can_chunk)
        )
        if is_dense and (pays_alone or (is_shared and (is_wide or not self._rows.groups))):
            return self._grouped_by(counting).bind(sizes)
        if can_chunk:
            return in_chunks(large)
        return directly()

    def _affordable_copies(self, updates: int, rows: int, size: int) -> int:
        scatter = self._scatter
        kept = sum(
            a.widened().dtype.itemsize for a in scatter.reduce.accumulators(scatter.out.dtype)
        )
        allowed = size * scatter.out.dtype.itemsize + updates * _SCRATCH_BYTES_PER_UPDATE
        return allowed // (size * kept + rows * 4 * scatter.reduce.averages)

    @functools.cached_property
    def _has_wide_peer(self) -> bool:
        """Then a sort is worth having, and is there for the narrow rows too."""
        return len(self._ids.users) > 1 and any(
            user._rows.width.op is Op.CONST
            and user._rows.width.payload * user._scatter.out.dtype.itemsize >= _LINE_BYTES
            for user in self._ids.users
        )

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
