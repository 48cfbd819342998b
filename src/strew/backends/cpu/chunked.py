"""The schedules that gather updates in scratch memory first, and then write each place once."""

from dataclasses import replace

from strew.backends.shared.actions import Action, Release, Runner
from strew.backends.shared.direct import nest_of, trailing_free
from strew.backends.shared.machine import Filler, Machine
from strew.backends.shared.nests import Nest
from strew.ir import algebra, facts
from strew.ir.dtypes import INT64, UINT8, DType
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, node, variable, variables
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.reductions import Accumulator
from strew.ir.statements import Gather, Scatter


class _Copies:
    """One accumulator of a scatter, with a copy of the result for each chunk of the updates."""

    def __init__(
        self,
        scatter: Scatter,
        accumulator: Accumulator,
        chunks: Expr,
        base: Expr | None = None,
        only_grows: bool = False,
    ) -> None:
        """`only_grows` says that each update is the maximum so far, and so can be stored."""
        self.scatter = scatter
        self._accumulator = accumulator
        self._only_grows = only_grows
        self.buffer = Buffer("copies", accumulator.dtype, [chunks, *scatter.out.shape])
        chunk, *place = variables(self.buffer.shape)
        initial = accumulator.identity
        if base is not None:
            moved = dict(zip(variables(scatter.out.shape), place, strict=True))
            first = accumulator.lift(algebra.substitute(base, moved))
            is_same = first.op is Op.CONST and accumulator.leaves_unchanged(first)
            initial = first if is_same else algebra.case(algebra.equal(chunk, ZERO), first, initial)
        self.start = Gather(self.buffer, initial)

    def update(self, copy: Expr) -> tuple[Expr, Expr]:
        """A target, and its new value."""
        target = load(self.buffer, [copy, *self.scatter.coords])
        value = self._accumulator.lift(self.scatter.value)
        combine = self._accumulator.combine
        return target, value if self._only_grows else algebra.apply(combine, target, value)

    def total(self, place: Shape) -> Expr:
        chunks = self.buffer.shape[0]
        other = variable(-1, chunks)
        first, later = (load(self.buffer, [copy, *place]) for copy in (ZERO, other))
        return algebra.fold(self._accumulator.combine, first, other, ONE, chunks, later)


class _Chunked:
    """Cuts the updates into chunks, reduces each into copies of its own, and combines those."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        (self._chunks,) = Buffer("chunks", INT64, [None]).shape
        self._copies: dict[Buffer, Filler] = {}
        self._passes: list[tuple[Nest, Nest]] = []  # for one chunk, and for several
        self._kernels: dict[Nest, Runner] = {}

    def bind(self, sizes: Env, chunks: int = 1) -> list[Action]:
        sizes = {**sizes, self._chunks: chunks}
        actions = [action for fill in self._copies.values() for action in fill.bind(sizes)]
        for nest in (nests[chunks > 1] for nests in self._passes):
            if nest not in self._kernels:
                self._kernels[nest] = self._machine.kernel(nest)
            actions += self._kernels[nest].bind(sizes)
        return [*actions, *self._finish.bind(sizes), Release(self._copies)]

    def _add_pass(self, main: _Copies, *tally: _Copies) -> None:
        def nest(copy: Expr) -> Nest:
            extra = tuple(expr for copies in tally for expr in copies.update(copy))
            return replace(nest_of(main.scatter, *main.update(copy)), tally=extra)

        split = nest(node(Op.TASK, (), INT64))
        row = product(*main.scatter.extents[len(split.domain) - split.independent :])
        self._passes.append((nest(ZERO), replace(split, grain=row, tasks=self._chunks)))
        self._copies.update((c.buffer, Filler(c.start, self._machine)) for c in (main, *tally))

    def _finish_with(self, out: Buffer, value: Expr, epilogue: Gather | None) -> None:
        work = product(self._chunks, *out.shape)
        self._finish = Filler(facts.followed_by(Gather(out, value), epilogue), self._machine, work)


class Private(_Chunked):
    """With one chunk this is also how wider accumulators and counts are kept."""

    def __init__(
        self, scatter: Scatter, epilogue: Gather | None, counting: DType, machine: Machine
    ) -> None:
        super().__init__(machine)
        reduce, dtype = scatter.reduce, scatter.out.dtype
        base = scatter.base if scatter.include_self else None
        first, *others = sums = [
            _Copies(scatter, accumulator.widened(), self._chunks, base)
            for accumulator in reduce.accumulators(dtype)
        ]
        count = ONE
        tally: list[_Copies] = []
        if reduce.averages or not scatter.include_self:
            counter, place = facts.counter_of(scatter)
            how = (Op.ADD, counting) if reduce.averages else (Op.MAX, UINT8)  # or only a flag
            ones = Accumulator(*how, lambda _: const(1, how[1]))
            counts = _Copies(counter, ones, self._chunks, only_grows=not reduce.averages)
            count = algebra.cast(counts.total(place), INT64)
            ordered = scatter.domain[: len(scatter.domain) - trailing_free(scatter)]
            (tally if facts.update_loops(scatter) == ordered else others).append(counts)
        self._add_pass(first, *tally)
        for copies in others:
            self._add_pass(copies)
        totals = [copies.total(variables(scatter.out.shape)) for copies in sums]
        value = facts.finished(scatter, totals, count)
        self._finish_with(scatter.out, value, epilogue)


class LastWriter(_Chunked):
    """For `replace`: finds the last update of each row, and reads no other."""

    def __init__(
        self, scatter: Scatter, epilogue: Gather | None, counting: DType, machine: Machine
    ) -> None:
        super().__init__(machine)
        last, place = facts.last_update_of(scatter, counting)
        (highest,) = last.reduce.accumulators(counting)
        self._add_pass(positions := _Copies(last, highest, self._chunks, only_grows=True))
        self._finish_with(last.out, positions.total(variables(last.out.shape)), None)
        value = facts.written_by(scatter, algebra.cast(load(last.out, place), INT64))
        self._last = last.out
        self._read = Filler(facts.followed_by(Gather(scatter.out, value), epilogue), machine)

    def bind(self, sizes: Env, chunks: int = 1) -> list[Action]:
        return [*super().bind(sizes, chunks), *self._read.bind(sizes), Release([self._last])]
