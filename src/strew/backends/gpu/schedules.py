"""Picks a schedule for each scatter, from its facts and its sizes."""

from strew.backends.gpu import atomics
from strew.backends.shared.actions import Action, Release
from strew.backends.shared.compacted import Compacted
from strew.backends.shared.grouped import Grouped
from strew.backends.shared.grouping import Grouping
from strew.backends.shared.machine import Machine
from strew.backends.shared.scatters import MAX_ROWS_PER_UPDATE, Load, ScatterRunner
from strew.ir import facts
from strew.ir.dtypes import DType
from strew.ir.expr import Op
from strew.ir.host import Env
from strew.ir.rows import Rows
from strew.ir.statements import Gather, Scatter

# Rows of this size pay for a sort even where atomics would do.
_WIDE_ROW_BYTES = 128
# A pass over a result of this size takes no longer than a launch does.
_SMALL_RESULT = 1 << 20


class GpuScatter(ScatterRunner):
    def _schedule(self, load: Load, sizes: Env) -> list[Action]:
        scatter, points = self._scatter, load.updates * load.width
        if self._is_injective or not points:
            return self._finished(self._in_place.bind(sizes), sizes)
        if self._rows.groups and load.is_whole:
            return self._grouped_by(load.counting).bind(sizes)
        if load.size > _SMALL_RESULT + points * MAX_ROWS_PER_UPDATE:
            compacted = self._made(Compacted, load, self._donor, _Sorted)
            return self._finished(compacted.bind(sizes), sizes)
        is_narrow = load.width * scatter.out.dtype.itemsize < _WIDE_ROW_BYTES
        if scatter.reduce.combine is None:
            if not scatter.value.has(Op.CHECKED):  # each would need checking
                return self._made(atomics.LastWriter, load, self._epilogue).bind(sizes)
        elif is_narrow and atomics.is_order_free(scatter.reduce, scatter.out.dtype):
            return self._made(atomics.Atomic, load, self._epilogue).bind(sizes)
        if load.is_whole:
            return self._grouped_by(load.counting).bind(sizes)
        return self._made(_Sorted, load, self._epilogue).bind(sizes)


class _Sorted:
    """With a sort of its own, in which only rows that are plainly whole stay together."""

    def __init__(
        self, scatter: Scatter, epilogue: Gather | None, counting: DType, machine: Machine
    ) -> None:
        loops = facts.update_loops(scatter)
        rows = Rows(
            scatter, {var: a for var, a in facts.row_axes(scatter).items() if var not in loops}
        )
        self._grouping = Grouping(rows, counting, machine)
        self._grouped = Grouped(rows, epilogue, self._grouping, machine)

    def bind(self, sizes: Env) -> list[Action]:
        return [*self._grouped.bind(sizes), lambda env: Release(self._grouping.scratch())(env)]
