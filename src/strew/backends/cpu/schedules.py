"""Picks a schedule for each scatter on each run.

The choice depends on sizes alone and never on the thread count, so neither do the bits.
"""

import functools

from strew.backends.cpu import chunked
from strew.backends.shared import direct
from strew.backends.shared.actions import Action
from strew.backends.shared.compacted import Compacted
from strew.backends.shared.scatters import MAX_ROWS_PER_UPDATE, Load, ScatterRunner
from strew.ir.expr import Op
from strew.ir.host import Env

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


class CpuScatter(ScatterRunner):
    def _schedule(self, load: Load, sizes: Env) -> list[Action]:
        updates, rows, width, size, is_whole, counting = load
        points, scatter = updates * width, self._scatter

        def in_chunks(count: int) -> list[Action]:
            if scatter.reduce.combine:
                return self._made(chunked.Private, load, self._epilogue).bind(sizes, count)
            return self._made(chunked.LastWriter, load, self._epilogue).bind(sizes, count)

        def directly() -> list[Action]:
            is_plain = self._is_single_step
            return self._finished(self._in_place.bind(sizes), sizes) if is_plain else in_chunks(1)

        if not self._is_single_step and size > TINY + points * MAX_ROWS_PER_UPDATE:
            return self._finished(
                self._made(Compacted, load, self._donor, chunked.Private).bind(sizes), sizes
            )
        row_bytes = width * scatter.out.dtype.itemsize
        steps = updates * -(-row_bytes // _LINE_BYTES) if self._has_rows else points
        is_part_line = width > 1 and row_bytes < _LINE_BYTES
        if is_part_line or not self._is_single_step or scatter.value.op is not Op.LOAD:
            steps *= 2
        if self._is_injective or steps < TINY or not size:
            return directly()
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
            chunks = min(_MAX_CHUNKS, steps // TINY, repeats // _UPDATES_PER_COPY)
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
