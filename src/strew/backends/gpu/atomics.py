"""The schedules that use atomics, which serve only where their order cannot change a bit."""

from strew.backends.gpu.kernel import Kernel
from strew.backends.shared.actions import Action, Release, Runner
from strew.backends.shared.direct import nest_of
from strew.backends.shared.machine import Filler, Machine
from strew.ir import algebra, dtypes, facts, words
from strew.ir.dtypes import INT32, INT64, DType
from strew.ir.expr import ONE, Buffer, Expr, Op, const, load
from strew.ir.host import Env
from strew.ir.reductions import Accumulator, Reduction
from strew.ir.statements import Gather, Scatter


def is_order_free(reduce: Reduction, dtype: DType) -> bool:
    is_extreme = reduce.combine in (Op.MIN, Op.MAX)
    return (dtypes.is_exact(dtype) and reduce.combine is not Op.MUL) or (
        is_extreme and words.fits(dtype)
    )


class _Tables:
    """Stages that reduce into tables of words, and then read them."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._stages: list[Runner] = []
        self._tables: list[Buffer] = []

    def bind(self, sizes: Env) -> list[Action]:
        actions = [action for stage in self._stages for action in stage.bind(sizes)]
        return [*actions, Release(self._tables)]

    def _table(self, scatter: Scatter, combine: Op, base: Expr, value: Expr) -> Buffer:
        table = Buffer("table", value.dtype, scatter.out.shape)
        self._tables.append(table)
        self._stages.append(Filler(Gather(table, base), self._machine))
        self._stages.append(Kernel(nest_of(scatter, load(table, scatter.coords), value), combine))
        return table

    def _finish_with(self, out: Buffer, value: Expr, epilogue: Gather | None) -> None:
        self._stages.append(Filler(facts.followed_by(Gather(out, value), epilogue), self._machine))


class Atomic(_Tables):
    def __init__(
        self, scatter: Scatter, epilogue: Gather | None, counting: DType, machine: Machine
    ) -> None:
        super().__init__(machine)
        totals = [self._total(scatter, a) for a in scatter.reduce.accumulators(scatter.out.dtype)]
        count = ONE
        if scatter.reduce.averages or not scatter.include_self:
            counter, place = facts.counter_of(scatter)
            counts = self._table(counter, Op.ADD, const(0, counting), const(1, counting))
            count = algebra.cast(load(counts, place), INT64)
        self._finish_with(scatter.out, facts.finished(scatter, totals, count), epilogue)

    def _total(self, scatter: Scatter, accumulator: Accumulator) -> Expr:
        op, dtype = accumulator.combine, accumulator.dtype
        base = accumulator.lift(scatter.base) if scatter.include_self else accumulator.identity
        values = base, accumulator.lift(scatter.value)
        if words.fits(dtype):
            encoded = (words.encoded(value, op, joins_zeros=False) for value in values)
            found = facts.element(self._table(scatter, Op.MAX, *encoded))
            return algebra.cast(words.decoded(found, op, joins_zeros=False), dtype)
        op = Op.MAX if dtype == dtypes.BOOL and op is Op.ADD else op
        wide = (algebra.cast(value, INT32 if dtype.itemsize < 4 else dtype) for value in values)
        return algebra.cast(facts.element(self._table(scatter, op, *wide)), dtype)


class LastWriter(_Tables):
    """For `replace`: finds the last update of each row, and reads no other."""

    def __init__(
        self, scatter: Scatter, epilogue: Gather | None, counting: DType, machine: Machine
    ) -> None:
        super().__init__(machine)
        last, place = facts.last_update_of(scatter, counting)
        position = load(self._table(last, Op.MAX, last.base, last.value), place)
        self._finish_with(
            scatter.out, facts.written_by(scatter, algebra.cast(position, INT64)), epilogue
        )
