"""Fuses gathers and elementwise work into the loops that use them, and delegates the rest.

One walk from the outputs back. By the time a statement is reached, every use of its result is
known, so it can be inlined into those uses, computed by a kernel, delegated or dropped.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from strew.ir import algebra, dtypes, facts, loops
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Value, find, loaded, symbols, walk
from strew.ir.program import MAX_EXPRESSION, Program, is_view
from strew.ir.rows import Rows
from strew.ir.statements import (
    Gather,
    Loop,
    Requirement,
    Scan,
    Scatter,
    Statement,
    Sweep,
    described,
)
from strew.passes.claims import Claims

# Each statement that is inlined rebuilds the kernel's expression, so a long chain is cut.
_MAX_PARTS = 40


@dataclass(eq=False)
class Fused:
    """The work of one kernel launch, or of a few that share a schedule."""

    loop: Loop
    # The statements that went into it, as they were, in program order.
    parts: list[Loop]
    # Elementwise work on a scatter's result, which then is never stored.
    epilogue: Gather | None = None
    requires: list[tuple[Requirement, str]] = field(default_factory=list)

    @property
    def out(self) -> Buffer:
        return (self.epilogue or self.loop).out

    @property
    def loops(self) -> list[Loop]:
        return [self.loop, self.epilogue] if self.epilogue else [self.loop]

    @property
    def reads(self) -> list[Buffer]:
        if isinstance(self.loop, Scan) and self.out.groups:
            return [self.out.groups.offsets]
        exprs = [expr for loop in self.loops for expr in loop.expressions]
        found = loaded(*exprs)
        if isinstance(self.loop, Scatter) and any(buffer.groups for buffer in found):
            found = _with_groups(Rows.of(self.loop), exprs)
        return [buffer for buffer in found if buffer is not self.loop.out]


def _with_groups(rows: Rows, exprs: list[Expr]) -> list[Buffer]:
    """Where ids ascend and their offsets are known, the offsets are read in their place."""
    if rows.groups is None:
        return loaded(*exprs)
    if rows.groups.order is not None:
        return [*loaded(*exprs), rows.groups.offsets, rows.groups.order]
    keyless = algebra.Rewriter({rows.scatter.coords[axis]: ZERO for axis in rows.key_axes})
    return [*loaded(*map(keyless, exprs)), rows.groups.offsets]


@dataclass
class Partition:
    """Kernels and delegated statements in program order, and results that are another's twin."""

    steps: list[Fused | Statement]
    aliases: dict[Value, Value]

    def resolve(self, value: Value) -> Value:
        while value in self.aliases:
            value = self.aliases[value]
        return value


def fuse(program: Program, can_delegate: Callable[[Statement], bool]) -> Partition:
    return _Walk(program, can_delegate).partition()


class _Walk:
    def __init__(self, program: Program, can_delegate: Callable[[Statement], bool]) -> None:
        self._program, self._can_delegate = program, can_delegate
        self._claims = Claims(program, can_delegate)
        self._live: set[Value] = set(program.outputs)  # needed, if only for a shape
        self._stored: set[Value] = set(program.outputs)  # needed as a tensor outside any kernel
        self._foreign: set[Value] = set()  # needed by a delegated statement
        self._readers: dict[Value, list[Fused]] = defaultdict(list)
        self._measurers: dict[Value, list[Gather]] = defaultdict(list)
        self._narrowed: set[Value] = set()
        self._steps: dict[Statement, list[Fused | Statement]] = defaultdict(list)
        self._aliases: dict[Value, Value] = {}

    def partition(self) -> Partition:
        for statement in reversed(self._program.statements):
            if self._live.intersection(statement.results):
                self._visit(statement)
        steps = [step for s in self._program.statements for step in self._steps.get(s, ())]
        steps = self._with_epilogues(steps)
        for step in steps:
            if isinstance(step, Fused):
                step.requires = self._requirements(step)
        return Partition(steps, self._aliases)

    def _visit(self, statement: Statement) -> None:
        self._live.update(statement.operands, loaded(*statement.expressions))
        for symbol in symbols(*described(statement)):
            self._live.add(symbol.payload[0])
            if symbol.op is Op.ITEM:
                self._stored.add(symbol.payload[0])
        if isinstance(statement, Gather):
            self._place(statement)
        elif isinstance(statement, Scatter) or (
            isinstance(statement, Scan) and statement.out.groups
        ):
            if statement.out in self._stored or self._readers[statement.out]:
                self._own(statement)
        elif isinstance(statement, Sweep) and self._is_ours(statement):
            self._own(statement)
        else:
            self._delegate(statement)
        if statement not in self._steps.get(statement, ()):
            # The other runtime never sees this result, so we answer its questions about the shape.
            for result in set(statement.results) - self._foreign:
                for measurer in self._measurers[result]:
                    self._steps[measurer] = [Fused(measurer, [measurer])]

    def _place(self, gather: Gather) -> None:
        out, readers = gather.out, self._readers[gather.out]
        if gather.value.op is Op.LOAD and (gather.narrows or out in self._narrowed):
            self._narrowed.add(gather.value.payload)
        if out not in self._stored and (not readers or self._inline(gather, readers)):
            return
        source = facts.copied(gather.value, out.shape)
        if source in self._claims.touched and not readers and not self._has_conditions(gather):
            assert source is not None
            self._aliases[out] = source
            self._stored.add(source)
            if out in self._foreign:
                self._foreign.add(source)
        elif self._is_ours(gather):
            self._own(gather)
        else:
            self._delegate(gather)

    def _is_ours(self, loop: Gather | Sweep) -> bool:
        if loop.out in self._claims.claimed:
            return True
        if loop.out not in self._claims.touched:
            return False
        # Delegating a view of a transposed scatter result would transpose it twice.
        beneath = [self._program.definition(operand) for operand in loop.operands[:1]]
        undoes = any(view and view.origin is None and is_view(view.value) for view in beneath)
        return loop.out not in self._foreign or (undoes and is_view(loop.value))

    def _has_conditions(self, gather: Gather) -> bool:
        """Whether a view, or one that it looks through, holds only for some shapes."""
        view: Gather | None = gather
        while view is not None and is_view(view.value):
            if view.requires:
                return True
            view = self._program.definition(view.operands[0]) if view.operands else None
        return False

    def _own(self, loop: Loop, at: Gather | None = None) -> None:
        fused = Fused(loop, [at or loop])
        self._steps[at or loop].append(fused)
        self._register(fused)

    def _register(self, fused: Fused) -> None:
        for source in fused.reads:
            self._live.add(source)
            if fused not in self._readers[source]:
                self._readers[source].append(fused)

    def _delegate(self, statement: Statement) -> None:
        self._steps[statement].append(statement)
        if isinstance(statement, Gather) and statement.measures:
            self._measurers[statement.operands[0]].append(statement)
        else:
            self._stored.update(statement.operands)
            self._foreign.update(statement.operands)

    def _inline(self, gather: Gather, readers: list[Fused]) -> bool:
        uses = [
            (reader, load)
            for reader in readers
            for load in find(Op.LOAD, *reader.loop.expressions)
            if load.payload is gather.out
        ]
        if any(len(r.parts) >= _MAX_PARTS for r in readers) or not _pays_to_inline(gather, uses):
            return False
        definitions = {gather.out: gather}
        fused = [
            reader.loop.rewritten(lambda expr: self._program.inlined(expr, definitions))
            for reader in readers
        ]
        if any(expr.size > MAX_EXPRESSION for loop in fused for expr in loop.expressions):
            return False
        for reader, loop in zip(readers, fused, strict=True):
            reader.loop = loop
            reader.parts.insert(0, gather)
            self._register(reader)
        if gather.out in self._narrowed:
            self._narrowed.update(loaded(gather.value))
            self._check_apart(gather)
        return True

    def _check_apart(self, gather: Gather) -> None:
        """Check every index of a gather whose users may read only some of its result."""
        for check in index_checks(gather, self._program):
            self._own(check, at=gather)

    def _with_epilogues(self, steps: list[Fused | Statement]) -> list[Fused | Statement]:
        absorbed = set()
        for step in steps:
            if not isinstance(step, Fused) or not isinstance(step.loop, Scatter) or step.epilogue:
                continue
            out, readers = step.out, self._readers[step.out]
            if out in self._stored or len(readers) != 1:
                continue
            (reader,) = readers
            if isinstance(reader.loop, Gather) and _is_elementwise_in(reader.loop, out):
                reader.epilogue, reader.loop = reader.loop, step.loop
                reader.parts[:0] = step.parts
                absorbed.add(step)
        return [step for step in steps if step not in absorbed]

    def _requirements(self, fused: Fused) -> list[tuple[Requirement, str]]:
        """The conditions of everything between a kernel and the tensors that it reads."""
        reads = set(fused.reads)
        seen: dict[Statement, None] = {}
        stack: list[Statement] = list(fused.parts)
        while stack:
            statement = stack.pop()
            if statement in seen:
                continue
            seen[statement] = None
            only_measured = isinstance(statement, Gather) and statement.measures
            for operand in statement.operands:
                producer = self._program.producers.get(operand)
                if producer is None or operand in reads:
                    continue
                # A view may be both computed elsewhere and read through here.
                is_read_through = isinstance(producer, Gather) and not only_measured
                if is_read_through or not self._steps.get(producer):
                    stack.append(producer)
        ordered = sorted(seen, key=lambda statement: statement.results[0].serial)
        return [(requirement, s.label) for s in ordered for requirement in s.requires]


def index_checks(loop: Loop, program: Program) -> Iterator[Gather]:
    """Loops that do nothing but look at each of a statement's indices."""
    for index in find(Op.CHECKED, *loop.expressions):
        used = [var for var in loop.domain if var in index.variables]
        domain, (value,) = loops.reorder(loop.domain, [index], used)
        out = program.buffer("checked", dtypes.INT8, (var.extent for var in domain))
        yield Gather(out, algebra.cast(value, dtypes.INT8), label=loop.label)


def _is_elementwise_in(gather: Gather, source: Buffer) -> bool:
    loads = [load for load in find(Op.LOAD, gather.value) if load.payload is source]
    return gather.out.shape == source.shape and loads == [facts.element(source)]


def _pays_to_inline(gather: Gather, uses: list[tuple[Fused, Expr]]) -> bool:
    """Inlining pays unless it repeats work that costs more than a load."""
    value = gather.value
    if is_view(value) or any(c.has(Op.LOAD, Op.CHECKED) for _, load in uses for c in load.args):
        return False
    is_costly = any(
        part.op in (Op.EXP, Op.LOG, Op.SQRT, Op.DIV) and part.variables for part in walk(value)
    )
    if len(uses) > 1 and (is_costly or value.has(Op.CASE)):
        return False
    return not is_costly or not any(_repeats(reader.loop, load) for reader, load in uses)


def _repeats(loop: Loop, load: Expr) -> bool:
    """Whether an outer loop would compute the same element again."""
    last = max((var.payload for var in load.variables), default=0)
    return any(var.extent is not ONE and var not in load.variables for var in loop.domain[:last])
