"""The schedule for rows: sort the updates by destination, then reduce each row in registers.

Every output element is written once, by one thread, with its updates taken in their own order.
"""

import functools
from dataclasses import dataclass

from strew.backends.cpu.grouping import PIECE, Column, Form, Grouping
from strew.backends.cpu.kernel import Action, Filler, Machine, perform, release
from strew.ir import algebra, facts, loops
from strew.ir.algebra import cast, floordiv
from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, variable, variables
from strew.ir.host import Env
from strew.ir.polynomial import difference, product, total
from strew.ir.reductions import Accumulator
from strew.ir.statements import Gather, Scatter


@dataclass(frozen=True)
class Rows:
    """A scatter seen as whole rows, each sent to the place that a key names."""

    scatter: Scatter
    axes: dict[Expr, int]  # the variables that run along a row, each with its axis of the result

    @staticmethod
    def of(scatter: Scatter) -> "Rows":
        return Rows(scatter, facts.row_axes(scatter))

    @property
    def update_variables(self) -> Shape:
        return tuple(var for var in self.scatter.domain if var not in self.axes)

    @property
    def key_axes(self) -> list[int]:
        return [axis for axis in range(self.scatter.out.rank) if axis not in self.axes.values()]

    @property
    def width(self) -> Expr:
        return product(*(var.extent for var in self.axes))

    @property
    def is_whole(self) -> Expr:
        """Whether a row of updates covers a row of the result."""
        shape = self.scatter.out.shape
        return algebra.all_of(algebra.equal(var.extent, shape[a]) for var, a in self.axes.items())

    def key(self, coords: Shape) -> Expr:
        shape = self.scatter.out.shape
        return algebra.flatten(
            [coords[a] for a in self.key_axes], [shape[a] for a in self.key_axes]
        )

    @functools.cached_property
    def identity(self) -> tuple[Shape, Expr, Expr]:
        """The updates' extents, their key and the number of rows: the same for the same ids."""
        extents = tuple(var.extent for var in self.update_variables)
        rows = product(*(self.scatter.out.shape[axis] for axis in self.key_axes))
        return extents, self.per_update(self.key(self.scatter.coords)), rows

    def per_update(self, expr: Expr) -> Expr:
        """An expression that is the same along a row, over the updates' own variables."""
        return loops.reorder(self.scatter.domain, [expr], self.update_variables)[1][0]

    @functools.cached_property
    def lookups(self) -> list[Expr]:
        """The checked indices in the value that pick a row, and are not the destination."""
        found: dict[Expr, None] = {}

        def visit(expr: Expr) -> None:
            if expr.op is Op.CHECKED and expr.variables and expr.variables.isdisjoint(self.axes):
                found[expr] = None
            elif expr.op is not Op.CASE and expr.has(Op.CHECKED):
                for arg in expr.args:
                    visit(arg)

        visit(self.scatter.value)
        return [index for index in found if self.destination_axis(index) is None]

    def destination_axis(self, index: Expr) -> int | None:
        """The axis whose coordinate is this very index."""
        coords = self.scatter.coords
        return next((axis for axis in self.key_axes if coords[axis] is index), None)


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
        self._columns: dict[Expr, Column] = {
            index: grouping.column(rows.per_update(index), form) for index in rows.lookups
        }
        self._partials: dict[Buffer, Filler] = {}
        scatter = rows.scatter
        gather = Gather(scatter.out, self._result())
        if epilogue is not None:
            value = algebra.substitute(epilogue.value, {facts.element(scatter.out): gather.value})
            gather = Gather(epilogue.out, value)
        work = total(product(*scatter.extents), product(*scatter.out.shape))
        self._fill = Filler(gather, machine, work)

    def bind(self, sizes: Env) -> list[Action]:
        stages: list[Column | Filler] = [
            *self._columns.values(),
            *self._partials.values(),
            self._fill,
        ]
        return [action for stage in stages for action in stage.bind(sizes)] + release(
            *self._partials
        )

    def _term(self, rank: Expr, along: dict[Expr, Expr], place: Shape | None) -> Expr:
        """The update at this rank. `place`, if known, is the element that it goes to."""
        rows, grouping = self._rows, self._grouping
        known = dict(along)
        for var in rows.update_variables:
            known[var] = grouping.at_rank(rows.per_update(var), rank, self._form)
        for index, column in self._columns.items():
            known[index] = cast(load(column.out, [rank]), INT64)
        if place is not None:
            coords = rows.scatter.coords
            known.update((coords[a], place[a]) for a in rows.key_axes if coords[a].op is Op.CHECKED)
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
                is_hit, self._term(difference(stop, ONE), along, place), scatter.base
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
            term = accumulator.lift(self._term(rank, along, place))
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
        start, stop = (cast(load(grouping.pieces, [slot, end]), INT64) for end in (ZERO, ONE))
        rank = variable(-1, grouping.count)
        term = accumulator.lift(self._term(rank, dict(zip(rows.axes, along, strict=True)), None))
        value = algebra.fold(accumulator.combine, accumulator.identity, rank, start, stop, term)
        work = product(*rows.scatter.extents)
        self._partials[out] = Filler(Gather(out, value), self._machine, work)
        return out
