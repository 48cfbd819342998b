"""Decides what becomes of each scatter, and puts the new nodes into the graph.

The graph is changed from its outputs back. So a statement is emitted only if something still uses
its result, and the transposes and index code around a scatter go when their last user does.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import onnx_ir

from strew.backends.onnx import unranked
from strew.backends.onnx.builder import MIN_OPSET, Builder, is_emitted, needs_widening
from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.forms import Forms, needs_no_scatter
from strew.backends.onnx.guards import Guards
from strew.backends.onnx.targets import Target
from strew.frontends import placeholders
from strew.frontends.onnx import editing, inference
from strew.frontends.onnx.graphs import is_op
from strew.frontends.onnx.indexing import SCATTERS
from strew.frontends.onnx.reader import Reader
from strew.ir import boxes, dtypes, facts, printer, strides
from strew.ir.expr import ONE, Buffer, Expr, Op, Value, symbols
from strew.ir.program import Program, is_view
from strew.ir.rows import has_distinct_rows
from strew.ir.statements import Gather, Loop, Opaque, Positions, Scan, Scatter, Statement, Sweep
from strew.passes.forwarding import forward_reads
from strew.passes.layout import absorb_transposes
from strew.passes.nesting import merge_nested_writes
from strew.passes.structure import recover_structure
from strew.rewriting import calls
from strew.rewriting.refusals import Refusals

_SETTLED = "it is part of an earlier rewrite"
_RACE = "; as it was, it could lose updates on several threads"


@dataclass(frozen=True)
class Outcome:
    """What was done with one scatter node."""

    loop: str
    action: str
    has_scatter: bool


def scatter_nodes(graph: onnx_ir.Graph | onnx_ir.Function) -> list[onnx_ir.Node]:
    return [node for node in graph.all_nodes() if is_op(node, SCATTERS)]


def read(
    model: onnx_ir.Model,
    probe: inference.Probe | None,
    rewrites: Callable[[onnx_ir.Node], bool] = lambda _: True,
    extension: calls.Calls | None = None,
) -> Reader:
    """A function that holds a scatter is inlined, since each call may need another rewrite."""

    @functools.cache
    def holds_scatter(function: onnx_ir.Function) -> bool:
        called = (model.functions.get(node.op_identifier()) for node in function.all_nodes())
        is_found = scatter_nodes(function) or any(map(calls.is_call, function.all_nodes()))
        return bool(is_found) or any(map(holds_scatter, filter(None, called)))

    editing.inline_functions(model, holds_scatter)
    return Reader(model, probe, rewrites, extension)


def lower_calls(model: onnx_ir.Model, target: Target, probe: inference.Probe | None = None) -> None:
    """Turn the calls of PyTorch operators in a model into ONNX, and rewrite its other scatters."""
    if placeholders.DOMAIN in model.opset_imports or any(
        calls.is_call(node) or is_op(node, SCATTERS) for node in model.graph.all_nodes()
    ):
        extension = calls.Calls()
        reader = read(model, probe, extension=extension)
        Rewriter(reader, target, extension.equal).run()
        model.opset_imports.pop(placeholders.DOMAIN, None)


class Rewriter:
    def __init__(
        self, reader: Reader, target: Target, equal: Iterable[tuple[Expr, Expr]] = ()
    ) -> None:
        """`equal` are pairs of extents that the model's author requires to be equal."""
        self._reader, self._target = reader, target
        self._build = Builder(
            reader.model, editing.all_names(reader.model), target.meets_onnxscript
        )
        self._originals = {value: declared for declared, value in reader.values.items()}
        scatters = (s for s in reader.program.statements if is_op(s.origin, SCATTERS))
        self._before = {
            s.origin: s for s in scatters if reader.rewrites and reader.rewrites(s.origin)
        }
        buffers = {v: declared for v, declared in self._originals.items() if isinstance(v, Buffer)}
        self._emit = Emitter(self._build, buffers, equal)
        self._guards = Guards(self._emit, target)
        self._emitters: dict[Statement, Callable[[], onnx_ir.Value]] = {}
        self.outcomes: dict[onnx_ir.Node, Outcome] = {}

    def run(self) -> None:
        graph = self._reader.model.graph
        if self._build.opset < MIN_OPSET:
            for node, statement in self._before.items():
                self._note(node, statement, f"kept: rewriting needs opset {MIN_OPSET} or later")
            return
        program = self._transformed()
        self._decide(program)
        refusals = Refusals(self._reader, program, self._emit, self._guards)
        for statement in reversed(program.statements):
            node = statement.origin
            anchor = node or program.producers[statement.operands[0]].origin
            if statement in self._emitters:
                self._replace(statement, anchor)
            if calls.is_call(node) or (node is not None and editing.is_dead(node)):
                refusals.keep(node)
            if node is not None and self._is_first_of_its_node(statement):
                editing.remove_if_dead(anchor)
        self._drop_copies()
        refusals.install()
        self._drop_stale_shapes()
        graph.sort()

    def _transformed(self) -> Program:
        def may_lay_out(scatter: Scatter, transposes_cancel: bool) -> bool:
            moves_rows = scatter.origin.op_type == "ScatterND" and scatter.reduce.combine is None
            return needs_no_scatter(scatter, program) or (
                moves_rows
                and transposes_cancel
                and self._target.has_scatters
                and not self._is_settled(scatter.origin)
            )

        program, self._emit.spelled = recover_structure(self._reader.program)
        laid_out = absorb_transposes(program, may_lay_out)
        program = forward_reads(merge_nested_writes(laid_out, boxes.box_of))
        self._firsts = {s.origin: s for s in reversed(program.statements)}
        return program

    def _is_settled(self, node: onnx_ir.Node) -> bool:
        """Whether an earlier rewrite made it, and so it stays."""
        return is_emitted(node) and self._target.needs_detours

    def _is_first_of_its_node(self, statement: Statement) -> bool:
        return self._firsts[statement.origin] is statement

    def _decide(self, program: Program) -> None:
        forms, rewritten = Forms(self._emit, program, self._target, self._guards), set[Value]()
        for statement in program.statements:
            node = statement.origin
            emit: Callable[[], onnx_ir.Value] | None = None
            if isinstance(statement, Scatter) and calls.is_call(node):
                emit = forms.best(statement, self._target.orders_repeats).emit
            elif isinstance(statement, Scatter):
                emit = self._scatter(statement, forms, program)
            elif isinstance(statement, Opaque):
                emit = self._unranked(statement) if node in self._before else None
            elif isinstance(statement, Sweep):
                if statement.out not in self._originals:
                    emit = functools.partial(self._sweep, statement)
            elif isinstance(statement, Gather):
                if node in self._before:
                    self._note(node, statement, "removed: its result is known without it", False)
                is_new = node is None or calls.is_call(node)
                if is_new or node in self._before or self._is_shortcut(statement, rewritten):
                    emit = functools.partial(self._emit.tensor, statement.value, statement.domain)
            if emit is not None:
                self._emitters[statement] = emit
                rewritten.update(statement.results)

    def _is_shortcut(self, view: Gather, rewritten: set[Value]) -> bool:
        """Whether to emit a view from its expression, which reads past what was rewritten."""
        value = view.value
        if view.measures and self._emit.spelled.keys() & set(symbols(value)):
            return True
        if rewritten.isdisjoint(view.operands[:1]) or not is_view(value) or view.requires:
            return False
        if value.op is not Op.LOAD:
            return view.measures or value.op is Op.CONST
        walks = [
            strides.walk_of(*pair) for pair in zip(value.args, value.payload.shape, strict=True)
        ]
        moves = all(var in value.variables or var.extent is ONE for var in view.domain)
        return moves and all(walk and not walk.is_broadcast for walk in walks)

    def _scatter(
        self, scatter: Scatter, forms: Forms, program: Program
    ) -> Callable[[], onnx_ir.Value] | None:
        node, before = scatter.origin, self._before[scatter.origin]
        is_rows = node.op_type == "ScatterND"
        may_repeat = not has_distinct_rows(scatter, program)
        is_racy = is_rows and may_repeat and self._target.rows_race and bool(scatter.reduce.combine)
        must_order = is_rows and may_repeat and self._target.orders_repeats
        form = forms.best(scatter, ordered=not is_rows or self._target.orders_repeats)
        # A pass changed its result or its loops, so the old node no longer computes it.
        is_changed = not isinstance(before, Scatter) or (before.out, before.domain) != (
            scatter.out,
            scatter.domain,
        )
        reason = None
        if form.has_scatter and node.op_type in ("MaxUnpool", "TensorScatter"):
            reason = "its places depend on data, and the operator is made for this"
        elif self._is_settled(node) and form.has_scatter and not is_racy:
            reason = _SETTLED
        elif (
            form.operator
            and not is_racy
            and not must_order
            and (is_rows or form.operator != "ScatterND")
        ):
            is_data = any(coord.has(Op.LOAD) for coord in scatter.coords)
            reason = "its places depend on data" if is_data else "its places are not a slice"
            reason += ", and no faster form applies"
        if reason is not None and not is_changed:
            self._note(node, scatter, f"kept: {reason}")
            return None
        self._note(node, scatter, form.summary + _RACE * is_racy, form.has_scatter)
        return form.emit

    def _unranked(self, statement: Opaque) -> Callable[[], onnx_ir.Value] | None:
        node = statement.origin
        declared = self._reader.type_of(statement.operands[0], inference.ExtentNames())
        dtype = None if declared is None else inference.dtype_of(declared)
        reduction = node.attributes.get_string("reduction", "none")
        if dtype is not None and dtypes.kind(dtype) == "complex" and reduction != "none":
            self._note(node, statement, "kept: no other operator computes with complex numbers")
            return None
        is_narrow = dtype is not None and needs_widening(dtype)
        is_racy = node.op_type == "ScatterND" and self._target.rows_race
        needs_repair = (
            (is_racy or is_narrow)
            if reduction != "none"
            else is_racy and self._target.orders_repeats
        )
        if not needs_repair or reduction == "mean":
            unknown = "its ranks are not known before a run, or it holds strings"
            self._note(node, statement, f"kept: {_SETTLED if self._is_settled(node) else unknown}")
            return None
        self._note(node, statement, "rewritten as ScatterElements" + _RACE * is_racy)

        def emit() -> onnx_ir.Value:
            if node.op_type == "ScatterND":
                misfits = unranked.misfits(self._build, node)
                self._guards.forbid(misfits, statement, "the updates have the wrong shape")
            return unranked.as_safe_elements(self._build, node, dtype)

        return emit

    def _sweep(self, sweep: Sweep) -> onnx_ir.Value:
        values = self._emit.tensor(sweep.value, sweep.domain)
        if isinstance(sweep, Positions):
            return self._build("NonZero", values)
        return self._build("CumSum", values, -1) if isinstance(sweep, Scan) else values

    def _note(
        self, node: onnx_ir.Node, statement: Statement, action: str, remains: bool = True
    ) -> None:
        before = self._before[node]
        # Of a write that became several, or none, the original says best what it meant.
        is_whole = isinstance(statement, Scatter) and node not in self.outcomes
        shown = statement if is_whole else before
        loop = printer.show_statement(shown) if isinstance(shown, Loop) else ""
        self.outcomes[node] = Outcome(loop, action, remains)

    def _replace(self, statement: Statement, anchor: onnx_ir.Node) -> None:
        result = statement.results[0]
        old = self._emit.value_of(result) if isinstance(result, Buffer) else self._originals[result]
        if not editing.is_used(old):
            return
        self._build.move_before(anchor)
        self._emit.equal = facts.required_equal(statement)
        self._emit.stretches = facts.required_to_stretch(statement)
        new = self._emitters[statement]()
        if old.is_graph_output():  # it keeps its name, so it needs a node in its own graph
            editing.take_place(self._build.copy(new), old)
        else:
            onnx_ir.convenience.replace_all_uses_with(old, new)

    def _drop_copies(self) -> None:
        """Let a new node give an output itself. Runtimes really copy for an Identity there."""
        for graph in self._reader.model.graphs():
            for output in list(graph.outputs):
                node = output.producer()
                if node is None or not is_op(node, ["Identity"]) or len(node.inputs) != 1:
                    continue
                if (source := node.inputs[0]) is None or source.producer() not in self._build.made:
                    continue
                if source.graph is graph and not source.is_graph_output():
                    editing.take_place(source, output)
                    editing.detach(node)

    def _drop_stale_shapes(self) -> None:
        """Forget declarations that the graph contradicts, which checkers would reject."""
        for declared, value in self._reader.values.items():
            if declared.producer() is None or not isinstance(value, Buffer):
                continue
            if declared.graph is self._reader.model.graph and declared.is_graph_output():
                continue
            if declared.dtype not in (None, inference.element_type(value.dtype)):
                declared.type = declared.shape = None
            if declared.shape is not None and (
                len(declared.shape) != value.rank
                or any(
                    isinstance(dim, int) and extent.op is Op.CONST and dim != extent.payload
                    for dim, extent in zip(declared.shape, value.shape, strict=True)
                )
            ):
                declared.shape = None
        # The older exporter can declare an output with the rank of a branch that is never taken.
        outputs = zip(self._reader.model.graph.outputs, self._reader.program.outputs, strict=True)
        for declared, value in outputs:
            shape = declared.shape
            if isinstance(value, Buffer) and shape is not None and len(shape) != value.rank:
                declared.shape = onnx_ir.Shape([None] * value.rank)
