"""The schedule for rows: sort the updates by destination, then reduce each row in registers.

Every output element is written once, by one thread, with its updates taken in their own order.
"""

from collections.abc import Mapping

from strew.backends.cpu.actions import Action, Release, perform
from strew.backends.cpu.grouping import PIECE, Column, Form, Grouping
from strew.backends.cpu.kernel import Filler, Machine
from strew.ir import algebra, facts
from strew.ir.algebra import cast, floordiv
from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, Buffer, Expr, Op, const, load, variable, variables
from strew.ir.host import Env
from strew.ir.polynomial import difference, product, total
from strew.ir.reductions import Accumulator
from strew.ir.rows import Rows
from strew.ir.statements import Gather


class Grouped:
    def __init__(
        self, rows: Rows, epilogue: Gather | None, grouping: Grouping, machine: Machine
    ) -> None:
        self._rows, self._epilogue, self._grouping, self._machine = (
            rows,
            epilogue,
            grouping,
            machine,
        )
        self._lowered: dict[Form, _Lowered] = {}

    def bind(self, sizes: Env) -> list[Action]:
        if form := self._grouping.known_form(sizes):
            return self._lower(form).bind(sizes)
        prepare = self._grouping.bind(sizes)
        bound: dict[Form, list[Action]] = {}

        def run(env: Env) -> None:
            form = prepare(env)
            if form not in bound:
                bound[form] = self._lower(form).bind(env)
            perform(bound[form], env)

        return [run]

    def _lower(self, form: Form) -> "_Lowered":
        if form not in self._lowered:
            self._lowered[form] = _Lowered(
                self._rows, self._epilogue, self._grouping, form, self._machine
            )
        return self._lowered[form]


class _Lowered:
    def __init__(
        self, rows: Rows, epilogue: Gather | None, grouping: Grouping, form: Form, machine: Machine
    ) -> None:
        self._rows, self._grouping, self._form, self._machine = rows, grouping, form, machine
        # An index that is read in order, and by every update, is best read where it lies.
        lookups = () if form.is_sorted and rows.scatter.reduce.combine else rows.lookups
        self._columns = {index: grouping.column(rows.per_update(index), form) for index in lookups}
        self._partials: dict[Buffer, Filler] = {}
        scatter = rows.scatter
        gather = facts.followed_by(Gather(scatter.out, self._result()), epilogue)
        work = total(product(*scatter.extents), product(*scatter.out.shape))
        self._fill = Filler(gather, machine, work)

    def bind(self, sizes: Env) -> list[Action]:
        stages: list[Column | Filler] = [
            *self._columns.values(),
            *self._partials.values(),
            self._fill,
        ]
        actions = [action for stage in stages for action in stage.bind(sizes)]
        return [*actions, Release(self._partials)]

    def _term(self, rank: Expr, along: dict[Expr, Expr], place: Mapping[int, Expr]) -> Expr:
        """The update at this rank. `place` has the coordinates that it goes to, by axis."""
        rows, grouping = self._rows, self._grouping
        known = dict(along)
        for var in rows.update_variables:
            known[var] = grouping.at_rank(rows.per_update(var), rank, self._form)
        for index, column in self._columns.items():
            known[index] = cast(load(column.out, [rank]), INT64)
        coords = rows.scatter.coords
        known.update(
            (coords[a], place[a]) for a in rows.key_axes if coords[a].has(Op.LOAD, Op.CHECKED)
        )
        return algebra.substitute(rows.scatter.value, known)

    def _result(self) -> Expr:
        rows, grouping = self._rows, self._grouping
        scatter, reduce = rows.scatter, rows.scatter.reduce
        place = variables(scatter.out.shape)
        along = {var: place[axis] for var, axis in rows.axes.items()}
        key = rows.key(place)
        start, stop = (cast(load(grouping.offsets, [k]), INT64) for k in (key, total(key, ONE)))
        is_hit = algebra.less(start, stop)
        if reduce.combine is None:
            return algebra.case(
                is_hit,
                self._term(difference(stop, ONE), along, dict(enumerate(place))),
                scatter.base,
            )
        rank, size = variable(-1, grouping.count), difference(stop, start)
        totals = []
        for accumulator in reduce.accumulators(scatter.out.dtype):
            running = (
                accumulator.lift(scatter.base) if scatter.include_self else accumulator.identity
            )
            first = start
            if self._form.has_hubs:
                partial = self._partial(accumulator)
                slot, pieces = variable(-1, partial.shape[0]), floordiv(size, const(PIECE))
                lowest = floordiv(start, const(PIECE))
                piece = load(partial, [slot, *along.values()])
                running = algebra.fold(
                    accumulator.combine, running, slot, lowest, total(lowest, pieces), piece
                )
                first = total(start, product(pieces, const(PIECE)))
            term = accumulator.lift(self._term(rank, along, dict(enumerate(place))))
            totals.append(algebra.fold(accumulator.combine, running, rank, first, stop, term))
        count = total(size, const(scatter.include_self))
        result = reduce.finish(totals, count, scatter.out.dtype)
        return result if scatter.include_self else algebra.case(is_hit, result, scatter.base)

    def _partial(self, accumulator: Accumulator) -> Buffer:
        """The reduction of each whole piece of each hub."""
        rows, grouping = self._rows, self._grouping
        shape = [grouping.pieces.shape[0], *(var.extent for var in rows.axes)]
        out = Buffer("partial", accumulator.dtype, shape)
        slot, *along = variables(out.shape)
        start, stop, key = (cast(load(grouping.pieces, [slot, const(k)]), INT64) for k in range(3))
        coords = algebra.unflatten(key, [rows.scatter.out.shape[axis] for axis in rows.key_axes])
        place = dict(zip(rows.key_axes, coords, strict=True))
        rank = variable(-1, grouping.count)
        term = accumulator.lift(self._term(rank, dict(zip(rows.axes, along, strict=True)), place))
        value = algebra.fold(accumulator.combine, accumulator.identity, rank, start, stop, term)
        work = product(*rows.scatter.extents)
        self._partials[out] = Filler(Gather(out, value), self._machine, work)
        return out
