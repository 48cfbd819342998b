"""Keeps the shape checks of the nodes that a rewrite replaces or removes."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace

import onnx_ir

from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.guards import MERGED_WITH_RESHAPE, Guards, conditions_of
from strew.frontends.onnx import editing
from strew.frontends.onnx.call import Call, NotDescribed
from strew.frontends.onnx.graphs import captured, is_op, nested_nodes
from strew.frontends.onnx.indexing import SCATTERS
from strew.frontends.onnx.movement import summed_masks
from strew.frontends.onnx.reader import Reader
from strew.ir import algebra, boxes, dtypes, facts
from strew.ir.expr import ONE, Buffer, Expr, Op, symbols
from strew.ir.expr import node as expression
from strew.ir.program import Program
from strew.ir.statements import (
    Gather,
    Opaque,
    Positions,
    Requirement,
    Scatter,
    Statement,
    described,
)


class Refusals:
    def __init__(self, reader: Reader, program: Program, emit: Emitter, guards: Guards) -> None:
        """`program` is the reader's, after the passes."""
        self._reader, self._emit, self._guards = reader, emit, guards
        self._statements: dict[onnx_ir.Node, list[Statement]] = defaultdict(list)
        for statement in program.statements:
            self._statements[statement.origin].append(statement)
        self._spell = algebra.Rewriter(emit.spelled | dict(_counts(reader, program, emit.spelled)))
        self._twins = list(reader.twins)
        self._opaque = {s.origin for s in program.statements if _has_own_rules(s)}

    def keep(self, node: onnx_ir.Node) -> None:
        """For a node that is about to go, while all that it reads is still in the graph."""
        if (statements := self._statements.pop(node, None)) is None:
            return
        self._emit.build.move_before(node)
        if node in self._opaque:
            return self._guards.compute(node.outputs[0], statements[0].label)
        for inner in nested_nodes(node):
            self._statements.pop(inner, None)
        for statement in statements:
            for requirement in (*statement.requires, *_index_ranges(statement)):
                spelled = replace(requirement, condition=self._spell(requirement.condition))
                self._guards.require(spelled, statement.label)
        used = set(symbols(*(expr for s in statements for expr in described(s))))
        for twin in [twin for twin in self._twins if twin.extent in used]:
            self._twins.remove(twin)
            self._emit.build.move_before(self._reader.model.graph[0])
            own = self._emit.named(twin.input, dtypes.BOOL, [None] * (twin.axis + 1)).shape[-1]
            message = f"its axis {twin.axis} must be as long as the others of that name"
            fits = Requirement(algebra.equal(own, twin.extent), message)
            self._guards.require(fits, f"input {twin.input.name!r}")

    def install(self) -> None:
        """Add the checks that no remaining node makes, and drop all dead nodes."""
        model, zeros = self._reader.model, {}
        for graph in list(model.graphs()):
            if zero := self._guards.check(graph, self._enforced(graph)):
                zeros[graph] = zero
                graph.outputs.append(zero)
        editing.remove_dead(model.graph)
        model.graph.sort()
        self._emit.build.forget_removed()
        for graph, zero in zeros.items():
            graph.outputs.pop()
            # Without a carrier the checks are of nodes that fed no output, and feed none either.
            if carrier := self._carrier(graph, zero):
                source = self._reader.values.get(carrier.inputs[0])  # type: ignore[arg-type]
                expands = isinstance(source, Buffer) and dtypes.is_native(source.dtype)
                self._guards.tie(carrier, zero, expands and is_op(carrier, MERGED_WITH_RESHAPE))

    def _enforced(self, graph: onnx_ir.Graph) -> Iterator[Hashable]:
        for node in graph:
            for statement in self._statements.get(node, ()):
                for requirement in statement.requires:
                    yield from conditions_of(self._spell(requirement.condition))

    def _carrier(self, graph: onnx_ir.Graph, zero: onnx_ir.Value) -> onnx_ir.Node | None:
        """The node that waits for the checks. The last new one is in the way of no fusion."""
        made, needed = self._emit.build.made, {zero}
        views: list[onnx_ir.Node] = []  # new ones, which the search follows back to their data
        others: list[onnx_ir.Node] = []
        for node in reversed(graph):
            first = node.inputs[0] if node.inputs else None
            if not needed.isdisjoint(node.outputs):
                needed.update(filter(None, node.inputs), captured(node))
            elif node not in made:
                others += [node] if first and self._is_tensor(first) else []
            elif not views or any(out is view.inputs[0] for view in views for out in node.outputs):
                if not is_op(node, MERGED_WITH_RESHAPE):
                    return node
                views.append(node)
                others.append(node)
        return min(others, key=lambda node: is_op(node, MERGED_WITH_RESHAPE), default=None)

    def _is_tensor(self, value: onnx_ir.Value) -> bool:
        is_new = value.producer() in self._emit.build.made
        return is_new or isinstance(self._reader.values.get(value), Buffer)


def _counts(
    reader: Reader, program: Program, spelled: dict[Expr, Expr]
) -> Iterator[tuple[Expr, Expr]]:
    """Each sum of a mask that is the number of some positions. Comparing the two needs no run."""

    def key(truth: Expr, shape: Iterable[Expr]) -> Hashable:
        return truth, *((axis, n) for axis, n in enumerate(shape) if n is not ONE)

    listed = {
        (s.scope, key(s.value, (var.extent for var in s.domain))): s.out.shape[1]
        for s in program.statements
        if isinstance(s, Positions)
    }
    for s in program.statements:
        if isinstance(s, Opaque) and is_op(s.origin, ["ReduceSum"]):
            inputs = [reader.values.get(value) for value in s.origin.inputs]
            call = Call(s.origin, reader.model.opset_imports[""], inputs, reader.program)
            with contextlib.suppress(NotDescribed):
                for mask in summed_masks(call):
                    truth = program.expand(facts.element(mask))
                    if count := listed.get((s.scope, key(truth, mask.shape))):
                        item = expression(Op.ITEM, (), dtypes.INT64, (s.outputs[0], 0))
                        yield item, spelled.get(count, count)


def _has_own_rules(statement: Statement) -> bool:
    """Whether the node may refuse some shapes for reasons that the IR does not know."""
    if not isinstance(statement, Opaque) or is_op(statement.origin, [*SCATTERS, "ReduceSum"]):
        return False
    out = statement.outputs[0] if statement.outputs else None
    if not isinstance(out, Buffer) or not editing.is_used(statement.origin.outputs[0]):
        return False
    shapes = [operand.shape for operand in statement.operands if isinstance(operand, Buffer)]
    is_fixed = all(extent.op is Op.CONST for shape in shapes for extent in shape)
    return not is_fixed and shapes != [out.shape]


def _index_ranges(statement: Statement) -> Iterator[Requirement]:
    """An index that is no data is out of range because of the shapes."""
    if isinstance(statement, Scatter):
        coords = statement.coords
    elif isinstance(statement, Gather) and statement.value.op is Op.LOAD:
        coords = statement.value.args
    else:
        return
    for coord in coords:
        if coord.op is Op.CHECKED and (fits := boxes.stays_inside(coord, statement.domain)):
            yield Requirement(fits, "an index is out of range for the extent {}", coord.args[1:])
