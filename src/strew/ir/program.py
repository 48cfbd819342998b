"""A list of statements in which index-building work is inlined as it is added.

A *view* is a Gather that only moves data or only counts: a transpose, a slice, a range, a shape.
Whoever reads a view reads through it, so that an index is an expression and not a tensor.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from strew.ir import algebra, bounds, dtypes, host, printer, strides
from strew.ir.constants import Constant
from strew.ir.dtypes import INT64, Array, DType
from strew.ir.expr import (
    FALSE,
    TRUE,
    Buffer,
    Expr,
    Op,
    Shape,
    Value,
    const,
    find,
    load,
    loaded,
    node,
    variables,
)
from strew.ir.facts import element
from strew.ir.indexing import Write
from strew.ir.movement import Read
from strew.ir.statements import Gather, Loop, Opaque, Positions, Requirement, Scatter, Statement
from strew.ir.vectors import MAX_VECTOR, elements_of, table

# An expression is not inlined past this many nodes; the work is split in two instead.
MAX_EXPRESSION = 600
_MAX_NESTING = 8
_MAX_RESOLVED_DEPTH = 48


class Shortcut(NamedTuple):
    """A gradient that is cheaper than that of a result's parts."""

    domain: Shape
    value: Expr  # all that the result was made from
    slope: Callable[[Buffer], Expr]  # of the value, from the result's gradient


class Program:
    def __init__(self, is_for_graph: bool = False) -> None:
        """A graph has no bit casts, and reads no data through a view that takes a division."""
        self.is_for_graph = is_for_graph
        self.scope: object = None  # of the statements that are added now
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.statements: list[Statement] = []
        self.producers: dict[Value, Statement] = {}
        # Weights stay where they are until something asks for their values.
        self.constants: dict[Value, Callable[[], Array]] = {}
        self.shortcuts: dict[Buffer, Shortcut] = {}
        self.has_long_axes = True  # a position along one may need 64 bits
        self._opened: dict[Buffer, Constant] = {}
        self._known: dict[tuple[object, ...], Buffer] = {}
        self._masks: dict[tuple[object, Shape, Expr], Buffer] = {}
        self._serials = itertools.count(1)

    def emptied(self) -> "Program":
        """A program with the same interface and constants, for a pass to fill."""
        fresh = Program(self.is_for_graph)
        fresh.inputs = self.inputs
        fresh.outputs = self.outputs
        fresh.constants = self.constants
        fresh._opened, fresh._serials = self._opened, self._serials
        fresh.has_long_axes = self.has_long_axes
        return fresh

    def buffer(self, name: str, dtype: DType, shape: Iterable[Expr | None]) -> Buffer:
        return Buffer(name, dtype, shape, next(self._serials))

    @staticmethod
    def check(requires: Iterable[Requirement]) -> None:
        """Raise for a requirement that can never hold."""
        for requirement in requires:
            if requirement.condition is FALSE:
                raise host.violation(requirement, printer.show)

    def add_read(
        self,
        out: Buffer,
        read: Read,
        label: str,
        operands: tuple[Value, ...],
        origin: object = None,
        measures: bool = False,
    ) -> None:
        gather = Gather(out, read.value, read.narrows, measures, requires=read.requires)
        self.add(replace(gather, label=label, operands=operands, origin=origin))

    def add_write(
        self,
        out: Buffer,
        write: Write,
        label: str,
        operands: tuple[Value, ...],
        origin: object = None,
    ) -> None:
        scatter = Scatter(out, write.base, write.domain, write.coords, write.value, write.reduce)
        scatter = replace(scatter, include_self=write.include_self)
        scatter = replace(scatter, label=label, operands=operands, requires=write.requires)
        self.add(replace(scatter, origin=origin))

    def add_positions(self, out: Buffer, mask: Buffer, label: str, origin: object = None) -> None:
        """`out` has a row for each of its axes, and `count_of` it or a symbol for columns."""
        positions = Positions(out, variables(mask.shape), self._truth(mask))
        positions = replace(positions, label=label, operands=(mask,), origin=origin)
        first = self._masks.setdefault((self.scope, mask.shape, positions.value), out)
        out.points_into = mask.shape
        self.add(positions if first is out else redefined(positions, element(first)))

    def count_of(self, mask: Buffer) -> Expr | None:
        """How many elements of a mask are set, if its positions have been listed."""
        listed = self._masks.get((self.scope, mask.shape, self._truth(mask)))
        return None if listed is None else listed.shape[1]

    def _truth(self, mask: Buffer) -> Expr:
        return self.expand(algebra.cast(element(mask), dtypes.BOOL))

    def add(self, statement: Statement) -> None:
        undecided = tuple(r for r in statement.requires if r.condition is not TRUE)
        statement = replace(statement, requires=undecided, scope=statement.scope or self.scope)
        if isinstance(statement, Loop):
            statement = statement.rewritten(self.expand)
        if isinstance(statement, Scatter):
            statement = self._deduplicated(_as_table(statement))
        elif isinstance(statement, Gather) and not is_view(statement.value):
            statement = self._deduplicated(self._tabulated(statement))
        self.statements.append(statement)
        self.producers.update(dict.fromkeys(statement.results, statement))

    def definition(self, value: Value) -> Gather | None:
        producer = self.producers.get(value)
        return producer if isinstance(producer, Gather) else None

    def users(self) -> dict[Value, set[Statement | None]]:
        """Who reads each value's data, looking through views. None stands for the caller."""
        users: dict[Value, set[Statement | None]] = defaultdict(set)

        def use(value: Value, user: Statement | None) -> None:
            view = self.definition(value)
            for source in loaded(view.value) if view and is_view(view.value) else [value]:
                users[source].add(user)

        for output in self.outputs:
            use(output, None)
        for statement in reversed(self.statements):
            if isinstance(statement, Opaque):
                for operand in statement.operands:
                    use(operand, statement)
            elif users[statement.results[0]]:
                for source in loaded(*statement.expressions):
                    use(source, statement)
        return users

    def expand(self, expr: Expr, nesting: int = _MAX_NESTING) -> Expr:
        """The expression, reading through every view and constant that it can."""
        if not expr.has(Op.LOAD):
            return expr
        return algebra.Rewriter(
            {}, lambda part: self._read(part, nesting) if part.op is Op.LOAD else part
        )(expr)

    def inline(self, gather: Gather, coords: Shape, nesting: int = _MAX_NESTING) -> Expr:
        """A Gather's value at the given coordinates."""
        placed = dict(zip(gather.domain, coords, strict=True))
        return self.expand(algebra.substitute(gather.value, placed), nesting)

    def resolve(self, expr: Expr, through: Callable[[Gather], bool] = lambda _: True) -> Expr:
        """The expression with Gathers inlined for as long as it stays within the size limit."""
        while expr.size < MAX_EXPRESSION and expr.depth < _MAX_RESOLVED_DEPTH:
            chosen = {b: g for b in loaded(expr) if (g := self.definition(b)) and through(g)}
            if not chosen:
                break
            expr = self.inlined(expr, chosen)
        return expr

    def inlined(self, expr: Expr, gathers: dict[Buffer, Gather]) -> Expr:
        """The expression with every load of these buffers replaced by its value."""

        def open_load(part: Expr) -> Expr:
            gather = gathers.get(part.payload) if part.op is Op.LOAD else None
            return part if gather is None else self.inline(gather, part.args)

        return algebra.Rewriter({}, open_load)(expr)

    def scalars(self, buffer: Buffer) -> Shape | None:
        """The elements of a short integer tensor, as values known before any loop starts."""
        shape = buffer.static_shape
        if shape is None or math.prod(shape) > MAX_VECTOR or not dtypes.is_exact(buffer.dtype):
            return None
        found = []
        for flat, coords in enumerate(itertools.product(*map(range, shape))):
            value = algebra.cast(self.expand(load(buffer, map(const, coords))), INT64)
            if not host.is_computable(value):
                source, position = buffer, const(flat)
                if value.op is Op.LOAD:
                    inner = algebra.flatten(value.args, value.payload.shape)
                    if inner.op is Op.CONST:
                        source, position = value.payload, inner
                value = node(Op.ITEM, (), INT64, (source, position.payload))
            found.append(value)
        return tuple(found)

    def _read(self, expr: Expr, nesting: int) -> Expr:
        buffer: Buffer = expr.payload
        if any(coord.has(Op.CHECKED) for coord in expr.args):
            # Dropping such a coordinate, as a broadcast does, would drop its check.
            value = self._read_through(expr, nesting)
            return value if _keeps_checks(expr, value) else expr
        if buffer in self.constants and self._is_worth_opening(expr):
            if buffer not in self._opened:
                self._opened[buffer] = Constant(self.constants[buffer]())
            return self._opened[buffer].at(expr.args) or expr
        return self._read_through(expr, nesting)

    def _read_through(self, expr: Expr, nesting: int) -> Expr:
        gather = self.definition(expr.payload)
        if gather is None or not nesting:
            return expr
        if not is_view(gather.value) and not _picks_one_piece(gather, expr.args):
            return expr
        value = algebra.substitute(gather.value, dict(zip(gather.domain, expr.args, strict=True)))
        if value.op is Op.CASE and value.has(Op.LOAD):
            return expr  # still several pieces; trying each doubles the work for every Concat
        value = self.expand(value, nesting - 1)
        is_free = is_view(gather.value) or is_view(value)
        if self.is_for_graph and value.op is Op.LOAD and not dtypes.is_integer(value.dtype):
            # A fixed coordinate is known to be in range only while the view is not empty.
            placed = zip(value.args, value.payload.shape, strict=True)
            is_inside = all(bounds.within(at, n) for at, n in placed if at.is_invariant)
            is_free &= is_inside and strides.is_plain(value)
        return value if is_free and value.size <= MAX_EXPRESSION else expr

    @staticmethod
    def _is_worth_opening(expr: Expr) -> bool:
        """Indices and small tensors are; large weights are not."""
        shape = expr.payload.static_shape
        return expr.dtype in (dtypes.INT32, INT64) or math.prod(shape) <= MAX_VECTOR

    def _tabulated(self, gather: Gather) -> Gather:
        """A short integer vector, with each element worked out if dimensions alone decide it."""
        shape = gather.out.static_shape
        if shape is None or len(shape) != 1 or not 0 < shape[0] <= MAX_VECTOR:
            return gather
        if not dtypes.is_exact(gather.out.dtype):
            return gather
        elements = [self.inline(gather, (const(i),)) for i in range(shape[0])]
        if not all(map(host.is_computable, elements)):
            return gather
        return replace(gather, value=table(elements))

    def _deduplicated(self, loop: Loop) -> Loop:
        """A repeat of earlier work becomes a view of that work's result."""
        key: tuple[object, ...] = (loop.scope, loop.out.shape, *loop.expressions)
        if isinstance(loop, Scatter):
            key += (loop.domain, loop.reduce.name, loop.include_self)
        elif is_view(loop.value):
            return loop
        first = self._known.setdefault(key, loop.out)
        return loop if first is loop.out else redefined(loop, element(first))


def redefined(loop: Loop, value: Expr) -> Gather:
    """A Gather with this value, in the place of a statement that gives the same result."""
    gather = Gather(loop.out, value, requires=loop.requires)
    return replace(
        gather, label=loop.label, operands=loop.operands, origin=loop.origin, scope=loop.scope
    )


def _as_table(scatter: Scatter) -> Loop:
    """A write into a shape vector, worked out element by element."""
    if scatter.out.rank != 1 or len(scatter.domain) != 1 or scatter.reduce.combine:
        return scatter
    elements = elements_of(scatter.base, *variables(scatter.out.shape))
    places, values = (elements_of(e, *scatter.domain) for e in (*scatter.coords, scatter.value))
    if not (elements and places and values) or any(place.op is not Op.CONST for place in places):
        return scatter
    for place, value in zip(places, values, strict=True):
        elements[place.payload] = value
    return redefined(scatter, table(elements))


def is_view(value: Expr) -> bool:
    if value.has(Op.CHECKED):
        return False
    if value.op is Op.LOAD:
        return not any(coord.has(Op.LOAD) for coord in value.args)
    return not value.has(Op.LOAD) and (value.op is Op.CONST or dtypes.is_exact(value.dtype))


def _picks_one_piece(gather: Gather, coords: Shape) -> bool:
    """Whether a non-view may become a view here: a concatenation, or a small table's element."""
    value = gather.value
    if value.op is Op.CASE:
        return True
    return dtypes.is_exact(value.dtype) and all(coord.op is Op.CONST for coord in coords)


def _keeps_checks(before: Expr, after: Expr) -> bool:
    return set(find(Op.CHECKED, before)) <= set(find(Op.CHECKED, after))
