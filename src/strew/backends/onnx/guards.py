"""Run-time checks, so that a rewritten model refuses the shapes that its source refuses.

ONNX has no assertion. A check is a Reshape that cannot be done unless its condition holds, and it
is named after its message. It gives a zero, which is added to the shape of another Reshape that
changes nothing. So no optimizer can drop it, and no data is copied.
"""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import onnx_ir
from onnx_ir import Value

from strew.backends.onnx.builder import is_detour
from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.targets import Target
from strew.ir import facts, host, printer
from strew.ir.expr import TRUE, Expr, Op
from strew.ir.statements import Requirement, Statement

# Optimizers merge a Reshape with these, and drop what its shape was computed from.
MERGED_WITH_RESHAPE = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")


def conditions_of(condition: Expr) -> dict[Hashable, Expr]:
    """Its parts, each under a key that does not depend on the order of an equation's sides."""
    parts = (part for part in facts.conjuncts(condition) if part is not TRUE)
    return {frozenset(part.args) if part.op is Op.EQ else part: part for part in parts}


class _Held(NamedTuple):
    label: str
    message: str
    copy: onnx_ir.Node  # of the condition's value, which it keeps in the graph until the end


class Guards:
    """Collects the conditions of each graph. One that comes again is checked once."""

    def __init__(self, emit: Emitter, target: Target) -> None:
        self._emit, self._target = emit, target
        self._held: dict[onnx_ir.Graph, dict[Hashable, _Held]] = defaultdict(dict)

    def require(self, requirement: Requirement, label: str) -> None:
        """In the graph that the builder is at."""
        message = str(host.violation(requirement, printer.show))
        for key, condition in conditions_of(requirement.condition).items():
            self._hold(key, label, message, self._emit.number(condition))

    def forbid(self, mask: Value, statement: Statement, message: str) -> None:
        """No element of the mask may be set."""
        build = self._emit.build
        self._hold(mask, statement.label, message, build("Not", build.any(mask)))

    def compute(self, result: Value, label: str) -> None:
        """The node that makes this must run, though nothing needs its result."""
        build = self._emit.build
        self._hold(result, label, "it has no result", build("Greater", build("Size", result), -1))

    def _hold(self, key: Hashable, label: str, message: str, holds: Value) -> None:
        held = self._held[self._emit.build.graph]
        if key not in held:
            copy = self._emit.build.copy(holds).producer()
            assert copy is not None
            held[key] = _Held(label, message, copy)

    def check(self, graph: onnx_ir.Graph, enforced: Iterable[Hashable]) -> Value | None:
        """A zero that cannot be computed unless the graph's other conditions hold."""
        build, held = self._emit.build, self._held[graph]
        for key in enforced:
            held.pop(key, None)
        by_label = defaultdict(list)
        for condition in held.values():
            by_label[condition.label].append(condition)
        if not by_label:
            return None
        build.move_before(graph[-1])
        zeros = []
        for label, parts in by_label.items():
            conditions = [value for part in parts for value in part.copy.inputs if value]
            holds = functools.reduce(functools.partial(build, "And"), conditions)
            # onnxscript takes a single unknown extent for -1, and would then drop the check.
            shape = build("Where", holds, [1, 1], [2, 2])
            zeros.append(build("Reshape", [0], shape))
            messages = dict.fromkeys(part.message for part in parts)
            build.explain(zeros[-1], f"{label}: {', or '.join(messages)}")
        # ONNX Runtime would merge a Squeeze with the Reshape, and fold both.
        return build("GatherND", functools.reduce(functools.partial(build, "Add"), zeros), [0, 0])

    def tie(self, node: onnx_ir.Node, zero: Value, may_copy: bool = False) -> None:
        """Make a node wait for the checks. A scatter's data stays free to be written in place."""
        position = int(node.op_type in ("ScatterND", "ScatterElements"))
        build, source = self._emit.build, node.inputs[position]
        assert source is not None
        build.move_before(node)
        spare = (0, 1) if self._target.meets_onnxscript else ()  # for two unknown extents, again
        source = build.unsqueeze(source, *spare)
        shape = build("Add", build("Shape", source), zero)
        tied = build("Expand" if may_copy else "Reshape", source, shape)
        node.replace_input_with(position, build.squeeze(tied, *spare))
        if is_detour(node, ["slowness", "lost_nan"]):  # its plain side may be read alone
            plain = node.attributes["else_branch"].as_graph().outputs[0].producer()
            assert plain is not None
            self.tie(plain, zero)
