"""Picks a schedule for each scatter on each run.

The choice depends on the sizes and the ids, and never on the thread count, so neither do the bits.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from strew.backends.cpu import chunked
from strew.backends.cpu.long_groups import LongGroupTest
from strew.backends.shared import direct
from strew.backends.shared.actions import Action
from strew.backends.shared.compacted import Compacted
from strew.backends.shared.scatters import MAX_ROWS_PER_UPDATE, Load, ScatterRunner
from strew.ir.expr import Expr, Op
from strew.ir.host import Env
from strew.ir.rows import Rows

# Below so many steps, each of an update or a cache line, one plain loop beats any preparation.
TINY = 16384
_LINE_BYTES = 64
# Rows of this size pay for a sort. Rows of one line do, where several scatters share it.
_WIDE_ROW_BYTES = 256
# A private copy must stay in a core's cache, and take many more updates than it has elements.
_MAX_COPY_BYTES = 256 * 1024
_UPDATES_PER_COPY = 16
_MAX_CHUNKS = 32
# Larger copies still pay where nothing else lets threads share the work.
_UPDATES_PER_LARGE_COPY = 4
_MAX_LARGE_CHUNKS = 4
_SCRATCH_BYTES_PER_UPDATE = 16  # beyond the size of the result
# A float32 sum of up to so many values is taken as it comes.
SHORT_SUM = 2048
# A result this small stays in the nearest cache as float64, which costs less than a sample.
_CACHED_ELEMENTS = 2048
_WIDEST = (np.dtype(np.float64), np.dtype(np.complex128))

Bind = Callable[[Env], list[Action]]


class CpuScatter(ScatterRunner):
    def _schedule(self, load: Load, sizes: Env) -> list[Action]:
        bind, scatter = self._pick(load), self._scatter
        if bind is None:  # its sort shows how long each group is
            return self._grouped_by(load.counting).bind(sizes)
        is_short = self._is_injective or load.updates <= SHORT_SUM or not load.width
        if is_short or not scatter.reduce.drifts(scatter.out.dtype):
            return bind(sizes)
        is_cached = load.size <= min(_CACHED_ELEMENTS, load.updates * load.width // 4)
        if is_cached or load.updates > load.rows * SHORT_SUM:
            return self._long._schedule(load, sizes)
        # The arms are bound later, and must not keep this run's arrays alive until then.
        sizes = {symbol: n for symbol, n in sizes.items() if isinstance(symbol, Expr)}
        return [
            self._test.choice(sizes, lambda: self._long._schedule(load, sizes), lambda: bind(sizes))
        ]

    @functools.cached_property
    def _long(self) -> "CpuScatter":
        """The same scatter, summed in float64."""
        scatter = replace(self._scatter, reduce=replace(self._scatter.reduce, is_long=True))
        spare = frozenset([self._donor] if self._donor else [])
        return CpuScatter(Rows.of(scatter), self._epilogue, spare, self._ids, self._machine)

    @functools.cached_property
    def _test(self) -> LongGroupTest:
        return LongGroupTest(self._rows, self._machine)

    def _pick(self, load: Load) -> Bind | None:
        """None for the schedule that sorts."""
        updates, rows, width, size, is_whole, _ = load
        points, scatter = updates * width, self._scatter

        def in_chunks(count: int) -> Bind:
            kind = chunked.Private if scatter.reduce.combine else chunked.LastWriter
            return lambda sizes: self._made(kind, load, self._epilogue).bind(sizes, count)

        def in_place(sizes: Env) -> list[Action]:
            return self._finished(self._in_place.bind(sizes), sizes)

        def compacted(sizes: Env) -> list[Action]:
            schedule = self._made(Compacted, load, self._donor, chunked.Private)
            return self._finished(schedule.bind(sizes), sizes)

        directly = in_place if self._is_single_step else in_chunks(1)
        if not self._is_single_step and size > TINY + points * MAX_ROWS_PER_UPDATE:
            return compacted
        row_bytes = width * scatter.out.dtype.itemsize
        steps = updates * -(-row_bytes // _LINE_BYTES) if self._has_rows else points
        is_part_line = width > 1 and row_bytes < _LINE_BYTES
        if is_part_line or not self._is_single_step or scatter.value.op is not Op.LOAD:
            steps *= 2
        if self._is_injective or steps < TINY or not size:
            return directly
        repeats = points // size
        # Where few updates win, finding them pays even if their rows lie across the memory.
        has_rows = self._has_rows or (repeats > 1 and scatter.reduce.combine is None)
        is_dense = has_rows and is_whole and rows <= updates * MAX_ROWS_PER_UPDATE
        large = repeats // _UPDATES_PER_LARGE_COPY
        large = min(_MAX_LARGE_CHUNKS, 2 * steps // TINY, large + (large == 1))
        is_wide = row_bytes >= _LINE_BYTES
        is_serial = not direct.has_parallel_loop(scatter)
        if scatter.reduce.combine is None:
            chunks = min(large, 2 * updates // TINY)
            is_worthwhile = is_dense and (is_wide or (chunks > 1 and is_serial))
            if is_worthwhile and not scatter.value.has(Op.CHECKED):  # each would need checking
                return in_chunks(max(chunks, 1))
            large = 0
        else:
            most = _MAX_CHUNKS
            if scatter.out.dtype in _WIDEST and scatter.reduce.combine is Op.ADD:
                most = max(most, math.isqrt(repeats))  # shorter runs drift less
            chunks = min(most, steps // TINY, repeats // _UPDATES_PER_COPY)
            if chunks > 1 and size * scatter.out.dtype.itemsize <= _MAX_COPY_BYTES:
                return in_chunks(chunks)
            large = min(large, self._affordable_copies(updates, rows, size))
        can_chunk = large > 1 and is_serial
        is_shared = self._rows.groups is not None or self._has_wide_peer
        pays_alone = steps >= 2 * TINY and (
            row_bytes >= _WIDE_ROW_BYTES or (is_wide and not can_chunk)
        )
        pays_alone |= not self._is_single_step and not self._affordable_copies(updates, rows, size)
        if is_dense and (pays_alone or (is_shared and (is_wide or not self._rows.groups))):
            return None
        if can_chunk:
            return in_chunks(large)
        return directly

    def _affordable_copies(self, updates: int, rows: int, size: int) -> int:
        scatter = self._scatter
        # A long sum gets the copies that a short one would, since a sort would cost far more.
        accumulators = replace(scatter.reduce, is_long=False).accumulators(scatter.out.dtype)
        kept = sum(accumulator.widened().dtype.itemsize for accumulator in accumulators)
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
