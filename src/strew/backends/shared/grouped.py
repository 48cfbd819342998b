"""The schedule for rows: sort the updates by destination, then reduce each row in registers.

Every output element is written once, by one thread, with its updates taken in their own order.
"""

from collections.abc import Mapping

from strew.backends.shared.actions import Action, Release, perform
from strew.backends.shared.grouping import Column, Form, Grouping
from strew.backends.shared.machine import Filler, Machine
from strew.ir import algebra, dtypes, facts, host
from strew.ir.algebra import cast, floordiv
from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, const, load, variable, variables
from strew.ir.host import Env
from strew.ir.polynomial import difference, product, total
from strew.ir.reductions import Accumulator, identity_of
from strew.ir.rows import Rows
from strew.ir.statements import Gather

# A piece is summed in runs of so many terms. NumPy's pairwise sum has runs of 16.
_RUN = 32


class Grouped:
    def __init__(
        self, rows: Rows, epilogue: Gather | None, grouping: Grouping, machine: Machine
    ) -> None:
        self._rows = rows
        self._epilogue = epilogue
        self._grouping = grouping
        self._machine = machine
        self._lowered: dict[tuple[Form, bool], _Lowered] = {}
        self._sizes = host.evaluator([grouping.count, rows.identity[2]])

    def bind(self, sizes: Env) -> list[Action]:
        (count, groups), rows = self._sizes(sizes), self._rows
        is_plain = rows.width is ONE and not rows.scatter.value.has(Op.CASE)
        in_lanes = is_plain and count >= self._machine.long_group * max(groups, 1)
        if form := self._grouping.known_form(sizes):
            return self._lower(form, in_lanes).bind(sizes)
        prepare = self._grouping.bind(sizes)
        bound: dict[Form, list[Action]] = {}

        def run(env: Env) -> None:
            form = prepare(env)
            if form not in bound:
                bound[form] = self._lower(form, in_lanes).bind(env)
            perform(bound[form], env)

        return [run]

    def _lower(self, form: Form, in_lanes: bool) -> "_Lowered":
        if (key := (form, in_lanes and form.is_sorted)) not in self._lowered:
            self._lowered[key] = _Lowered(
                self._rows, self._epilogue, self._grouping, *key, self._machine
            )
        return self._lowered[key]


class _Lowered:
    def __init__(
        self,
        rows: Rows,
        epilogue: Gather | None,
        grouping: Grouping,
        form: Form,
        in_lanes: bool,
        machine: Machine,
    ) -> None:
        self._in_lanes = in_lanes
        self._rows = rows
        self._grouping = grouping
        self._form = form
        self._machine = machine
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
            term = accumulator.lift(self._term(rank, along, dict(enumerate(place))))
            first, bulk = self._bulk(accumulator, rank, term, start, stop, list(along.values()))
            running = (
                accumulator.lift(scatter.base) if scatter.include_self else accumulator.identity
            )
            combine = accumulator.combine
            running = algebra.fold(combine, running, rank, first, stop, term, self._in_lanes)
            if first is not start:  # the rest is summed by itself, or it would be rounded away
                bulk = cast(bulk, accumulator.dtype)
                bulk = algebra.case(algebra.less(start, first), bulk, accumulator.identity)
                running = algebra.apply(combine, running, bulk)
            totals.append(running)
        count = total(size, const(scatter.include_self))
        result = reduce.finish(totals, count, scatter.out.dtype)
        return result if scatter.include_self else algebra.case(is_hit, result, scatter.base)

    def _bulk(
        self,
        accumulator: Accumulator,
        rank: Expr,
        term: Expr,
        start: Expr,
        stop: Expr,
        along: list[Expr],
    ) -> tuple[Expr, Expr]:
        """Where a group's whole pieces end, and their reduction. Short groups have none."""
        first, bulk = start, self._for_pieces(accumulator).identity
        for level, partial in reversed(list(enumerate(self._partials_of(accumulator), 1))):
            length, slot = const(self._machine.piece**level), variable(-1, partial.shape[0])
            lowest, count = (floordiv(n, length) for n in (first, difference(stop, first)))
            piece = load(partial, [slot, *along])
            bulk = algebra.fold(
                accumulator.combine, bulk, slot, lowest, total(lowest, count), piece
            )
            first = total(first, product(count, length))
        if self._form.is_long and not self._form.levels and _rounds(accumulator):
            count = floordiv(difference(stop, start), const(self._machine.piece))
            first = total(start, product(count, const(self._machine.piece)))
            bulk = self._reduced(accumulator, rank, term, start, count)
        return first, bulk

    def _reduced(
        self, accumulator: Accumulator, step: Expr, term: Expr, start: Expr, pieces: Expr
    ) -> Expr:
        """The terms of so many whole pieces. A sum takes them in short runs, to keep its digits."""
        combine, wide, piece = (
            accumulator.combine,
            self._for_pieces(accumulator),
            self._machine.piece,
        )
        length = min(_RUN, piece) if _rounds(accumulator) and not self._in_lanes else piece
        run = variable(-2, self._grouping.count)
        first = total(start, product(run, const(length)))
        stop, identity = total(first, const(length)), identity_of(combine, term.dtype)
        value = algebra.fold(combine, identity, step, first, stop, term, self._in_lanes)
        runs = product(pieces, const(piece // length))
        return algebra.fold(combine, wide.identity, run, ZERO, runs, cast(value, wide.dtype))

    def _for_pieces(self, accumulator: Accumulator) -> Accumulator:
        return accumulator.for_long_sums() if self._machine.doubles_long_sums else accumulator

    def _partials_of(self, accumulator: Accumulator) -> list[Buffer]:
        partials: list[Buffer] = []
        for level in range(1, self._form.levels + 1):
            partials.append(self._partial(accumulator, level, partials[-1] if partials else None))
        return partials

    def _partial(self, accumulator: Accumulator, level: int, smaller: Buffer | None) -> Buffer:
        """The reduction of each whole piece of each group, in the slot where it starts."""
        rows, grouping, piece = self._rows, self._grouping, self._machine.piece
        keys, length = grouping.pieces(level), const(piece**level)
        wide = self._for_pieces(accumulator)
        out = Buffer("partial", wide.dtype, [*keys.shape, *(v.extent for v in rows.axes)])
        slot, *along = variables(out.shape)
        key = load(keys, [slot])
        begin, end = (cast(load(grouping.offsets, [k]), INT64) for k in (key, total(key, ONE)))
        start = total(product(slot, length), algebra.mod(begin, length))
        is_whole = algebra.less_equal(total(start, length), end)
        if smaller is None:
            coords = algebra.unflatten(key, [rows.scatter.out.shape[a] for a in rows.key_axes])
            place = dict(zip(rows.key_axes, coords, strict=True))
            step = variable(-1, grouping.count)
            term = accumulator.lift(
                self._term(step, dict(zip(rows.axes, along, strict=True)), place)
            )
        else:
            step = variable(-1, smaller.shape[0])
            start = floordiv(start, const(piece ** (level - 1)))
            term = load(smaller, [step, *along])
        value = self._reduced(accumulator, step, term, start, cast(is_whole, INT64))
        self._partials[out] = Filler(
            Gather(out, value), self._machine, product(*rows.scatter.extents)
        )
        return out


def _rounds(accumulator: Accumulator) -> bool:
    return accumulator.combine is Op.ADD and not dtypes.is_exact(accumulator.dtype)
