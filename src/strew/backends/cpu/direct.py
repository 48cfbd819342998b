"""The schedules that apply updates as they come: to the result itself, or to private copies."""

from dataclasses import replace

from strew.backends.cpu.actions import Action, Alias, Release
from strew.backends.cpu.kernel import Filler, Kernel, Machine, Nest
from strew.ir import algebra, facts, loops
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, find, load, node, variable, variables
from strew.ir.host import Env
from strew.ir.polynomial import product, total
from strew.ir.reductions import COUNT, Accumulator
from strew.ir.statements import Gather, Scatter


def in_memory_order(scatter: Scatter) -> Scatter:
    """The loops in the order of the result's axes. Updates that can meet keep their order."""
    free = facts.separated(scatter)
    moving = [axis for axis, c in enumerate(scatter.coords) if not c.variables <= free.keys()]
    steering = {var for axis in moving for var in scatter.coords[axis].variables}
    # A loop that an index also runs along stays where it is, so that the index is read in order.
    pinned = min(moving, default=0)
    order = sorted(scatter.domain, key=lambda v: pinned if v in steering else free.get(v, pinned))
    domain, (value, *coords) = loops.reorder(
        scatter.domain, (scatter.value, *scatter.coords), order
    )
    return replace(scatter, domain=domain, coords=tuple(coords), value=value)


def _nest(scatter: Scatter, target: Expr, value: Expr) -> Nest:
    """Tasks may split the leading conflict-free loops, and vectors the trailing ones."""
    free = facts.separated(scatter)
    tied = [k for k, var in enumerate(scatter.domain) if var not in free and var.extent is not ONE]
    if not tied:
        return Nest(scatter.domain, target, value, len(scatter.domain))
    independent = len(scatter.domain) - 1 - tied[-1]
    return Nest(scatter.domain, target, value, independent, product(*scatter.extents[tied[0] :]))


def has_parallel_loop(scatter: Scatter) -> bool:
    first = next((var for var in scatter.domain if var.extent is not ONE), None)
    return first in facts.separated(scatter)


class InPlace:
    """Starts from the base and applies the updates in order. A donated base is not copied."""

    def __init__(self, scatter: Scatter, donor: Buffer | None, machine: Machine) -> None:
        self._out, self._donor = scatter.out, donor
        if donor is None:
            self._fill = Filler(Gather(scatter.out, scatter.base), machine)
        self._staged: tuple[Buffer, Filler] | None = None
        target, value = load(scatter.out, scatter.coords), scatter.value
        if donor is not None:
            if facts.is_injective(scatter):  # then an element is read before its only write
                value = algebra.substitute(value, {load(donor, scatter.coords): target})
            if any(read.payload is donor for read in find(Op.LOAD, value)):
                staged = Gather(Buffer("updates", value.dtype, scatter.extents), scatter.value)
                self._staged, value = (
                    (staged.out, Filler(staged, machine)),
                    facts.element(staged.out),
                )
        value = scatter.reduce.of(*([target, value] if scatter.include_self else [value]))
        self._update = Kernel(_nest(scatter, target, value), machine)

    def bind(self, sizes: Env) -> list[Action]:
        start = [Alias(self._out, self._donor)] if self._donor else self._fill.bind(sizes)
        if self._staged is None:
            return [*start, *self._update.bind(sizes)]
        updates, stage = self._staged
        return [*start, *stage.bind(sizes), *self._update.bind(sizes), Release([updates])]


class Private:
    """Cuts the updates into chunks, reduces each into a copy of its own, and combines the copies.

    With one chunk this is also how wider accumulators and counts are kept.
    """

    def __init__(self, scatter: Scatter, epilogue: Gather | None, machine: Machine) -> None:
        self._machine = machine
        (self._chunks,) = Buffer("chunks", COUNT.dtype, [None]).shape
        self._scratch: list[tuple[Buffer, Filler, Kernel, Kernel]] = []
        reduce, base = scatter.reduce, scatter.base if scatter.include_self else None
        accumulators = reduce.accumulators(scatter.out.dtype)
        totals = [self._total(scatter, a, base, variables(scatter.out.shape)) for a in accumulators]
        count = ONE
        if reduce.averages or not scatter.include_self:
            counter, place = facts.counter_of(scatter)
            count = self._total(counter, COUNT, None, place)
        seen = total(count, ONE) if scatter.include_self else count
        value = reduce.finish(totals, seen, scatter.out.dtype)
        if not scatter.include_self:
            value = algebra.where(algebra.less(ZERO, count), value, scatter.base)
        gather = Gather(scatter.out, value)
        if epilogue is not None:
            gather = epilogue.rewritten(algebra.Rewriter({facts.element(scatter.out): value}))
        self._finish = Filler(gather, machine, product(self._chunks, *scatter.out.shape))

    def bind(self, sizes: Env, chunks: int = 1) -> list[Action]:
        sizes, actions = {**sizes, self._chunks: chunks}, []
        for _, fill, whole, chunked in self._scratch:
            actions += fill.bind(sizes)
            actions += whole.bind(sizes) if chunks == 1 else chunked.bind(sizes, chunks)
        return actions + self._finish.bind(sizes) + [Release([s[0] for s in self._scratch])]

    def _total(
        self, scatter: Scatter, accumulator: Accumulator, base: Expr | None, here: Shape
    ) -> Expr:
        """Arrange for one accumulator. Gives its final value at `here`."""
        combine, value, domain = (
            accumulator.combine,
            accumulator.lift(scatter.value),
            scatter.domain,
        )
        copies = Buffer("copies", accumulator.dtype, [self._chunks, *scatter.out.shape])
        chunk, *place = variables(copies.shape)
        initial = accumulator.identity
        if base is not None:
            moved = dict(zip(variables(scatter.out.shape), place, strict=True))
            first = accumulator.lift(algebra.substitute(base, moved))
            initial = algebra.case(algebra.equal(chunk, ZERO), first, initial)

        def update(copy: Expr) -> Nest:
            target = load(copies, [copy, *scatter.coords])
            return _nest(scatter, target, algebra.apply(combine, target, value))

        chunked = update(node(Op.TASK, (), COUNT.dtype))
        row = [var.extent for var in domain[len(domain) - chunked.independent :]]
        kernels = (update(ZERO), replace(chunked, grain=product(*row)))
        whole, split = (Kernel(nest, self._machine) for nest in kernels)
        self._scratch.append((copies, Filler(Gather(copies, initial), self._machine), whole, split))
        other = variable(-1, self._chunks)
        first, later = (load(copies, [copy, *here]) for copy in (ZERO, other))
        return algebra.fold(combine, first, other, ONE, self._chunks, later)
