"""A model as a fixed list of steps, each a kernel or a call of ONNX Runtime."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import onnx_ir

from strew.backends.cpu.machine import Cpu
from strew.backends.cpu.threads import pool
from strew.backends.onnx.targets import Target
from strew.backends.shared.compiler import Compiler
from strew.errors import ModelError
from strew.frontends.onnx import editing
from strew.frontends.onnx.call import label_of
from strew.frontends.onnx.graphs import is_op
from strew.frontends.onnx.indexing import SCATTERS
from strew.frontends.onnx.loading import load_model
from strew.frontends.onnx.reader import Reader
from strew.ir import dtypes, printer
from strew.ir.expr import Buffer, Expr
from strew.ir.host import Env
from strew.ir.statements import Gather, Opaque, Positions, Statement
from strew.passes.fusion import Fused, fuse
from strew.passes.layout import absorb_transposes
from strew.passes.nesting import merge_nested_writes
from strew.rewriting import detours
from strew.runtime import ort
from strew.runtime.segments import Segment, SegmentStep, Sessions, Weights
from strew.runtime.staging import Stage, stage
from strew.runtime.steps import Chain, KernelStep, Step, bind, last_uses


def read(model: onnx_ir.Model) -> Reader:
    editing.inline_functions(model)
    detours.straighten(model, [model.graph], may_lose_nan=False)
    probe = ort.Prober(model.opset_imports)

    def stays_outside(node: onnx_ir.Node) -> bool:
        """Whether ONNX Runtime will run this scatter, which must then be made safe for it."""
        return node.graph is not model.graph or _has_strings(node)

    if any(is_op(node, SCATTERS) and stays_outside(node) for node in model.graph.all_nodes()):
        _make_safe(model, probe, stays_outside)
    return Reader(model, probe)


def _make_safe(
    model: onnx_ir.Model, probe: ort.Prober, chosen: Callable[[onnx_ir.Node], bool]
) -> None:
    from strew.rewriting import rewriter  # loaded here because few models need it

    rewriter.Rewriter(
        rewriter.read(model, probe, chosen), Target("session", orders_repeats=True, keeps_nan=True)
    ).run()
    for node in filter(chosen, rewriter.scatter_nodes(model.graph)):
        if node.attributes.get_string("reduction", "") == "mean":
            raise ModelError(f"{label_of(node)}: a mean in a subgraph needs inputs of known rank")


def _has_strings(node: onnx_ir.Node) -> bool:
    return any(
        value is not None and value.dtype == onnx_ir.DataType.STRING for value in node.inputs
    )


class Plan:
    """Keeps nothing of the model but the constants that kernels read."""

    def __init__(self, reader: Reader, threads: int) -> None:
        program = merge_nested_writes(absorb_transposes(reader.program))
        partition = fuse(program, _can_delegate)
        self._bindings, stages = stage(program, partition, _is_deferred)
        self.inputs = program.inputs
        self.description = [_describe(s.work) for s in stages]
        outputs = [partition.resolve(output) for output in program.outputs]
        made = {value for s in stages for value in s.makes}

        ours = [s for s in stages if not isinstance(s.work, Segment)]
        held = [*outputs, *(source for _, source, _ in self._bindings)]
        held += [value for s in ours for value in s.reads]
        held = [v for v in dict.fromkeys([*held, *self.inputs]) if v in reader.tensors]
        in_segments = [v for s in stages if not isinstance(s.work, Fused) for v in s.reads]
        weights = Weights(reader, [*held, *in_segments])
        self._initial: Env = {value: weights.array(value) for value in held}

        compiler = Compiler(Cpu(pool(threads)))
        sessions = Sessions(reader, partition, weights, pool(threads), is_alone=len(stages) == 1)
        self._chain = Chain(outputs, made, copy.deepcopy)
        checked: set[Expr] = set()
        trusted = {s.work.out for s in stages if isinstance(s.work, Fused)}
        trusted.update(value for value in (*self.inputs, *held) if isinstance(value, Buffer))
        deaths = last_uses([[*s.reads, *s.makes] for s in stages], made, outputs)
        for current, dead in zip(stages, deaths, strict=True):
            work = current.work
            step: Step
            if isinstance(work, Fused):
                requires = [pair for pair in work.requires if pair[0].condition not in checked]
                unverified = [buffer for buffer in work.reads if buffer not in trusted]
                checked.update(requirement.condition for requirement, _ in requires)
                trusted.update(unverified)
                spare = frozenset(buffer for buffer in work.reads if buffer in dead)
                step = KernelStep(
                    work,
                    program,
                    compiler,
                    spare=spare,
                    requires=requires,
                    share=1 / len(ours),
                    unverified=unverified,
                )
            elif isinstance(work, Statement):
                step = _DeferredStep(work, current, reader, threads)
            else:
                step = SegmentStep(work, sessions)
            self._chain.links.append((step, current.bindings, dead))

    def run(self, given: Env) -> list[Any]:
        """The outputs, from a contiguous array of the declared type and shape for each input."""
        env = {**self._initial, **given}
        bind(self._bindings, env)
        return self._chain(env)


def _can_delegate(statement: Statement) -> bool:
    """Whether ONNX Runtime computes this statement, and safely."""
    node = statement.origin
    if node is None or is_op(node, SCATTERS) or not isinstance(statement, Gather | Positions):
        return False
    if is_op(node, ["GatherND"]):
        indices = statement.operands[1]
        is_plain = isinstance(indices, Buffer) and indices.dtype == dtypes.INT64
        if not is_plain or node.attributes.get_int("batch_dims", 0):
            return False
    tensors = (value for value in (statement.out, *statement.operands) if isinstance(value, Buffer))
    return all(dtypes.kind(tensor.dtype) != "complex" for tensor in tensors)


def _is_deferred(work: object) -> bool:
    """Whether this is indexing that we must do, on tensors whose ranks only a run shows."""
    if not isinstance(work, Opaque) or not is_op(work.origin, [*SCATTERS, "GatherND"]):
        return False
    return not _has_strings(work.origin)


class _DeferredStep:
    """One indexing node, planned when its inputs' ranks are known, once for each set of ranks."""

    def __init__(self, statement: Statement, stage: Stage, reader: Reader, threads: int) -> None:
        self._node = onnx_ir.serde.serialize_node(statement.origin)
        self._label, self._threads = statement.label, threads
        self._names = [operand.name for operand in statement.operands]
        self._reads, self._makes = stage.reads, stage.makes
        self._opset = reader.model.opset_imports[""]
        # The length of an index tuple, or of a shape, decides a rank too.
        position = {"GatherND": 1, "ScatterND": 1, "MaxUnpool": 2}.get(self._node.op_type)
        self._pinned = None if position is None else self._node.input[position : position + 1]
        self._plans: dict[tuple[object, ...], Plan] = {}

    def __call__(self, env: Env) -> None:
        arrays = [env[value] for value in self._reads]
        shapes = [
            self._known_shape(name, a.shape) for name, a in zip(self._names, arrays, strict=True)
        ]
        signature = (*shapes, *(array.dtype for array in arrays))
        if signature not in self._plans:
            self._plans[signature] = self._plan(arrays, shapes)
        plan = self._plans[signature]
        results = plan.run(dict(zip(plan.inputs, arrays, strict=True)))
        env.update(zip(self._makes, results, strict=True))

    def _known_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int | None, ...]:
        known = shape[-1:] if name in (self._pinned or ()) else ()
        return (*[None] * (len(shape) - len(known)), *known)

    def _plan(
        self, arrays: Sequence[dtypes.Array], shapes: Sequence[tuple[int | None, ...]]
    ) -> "Plan":
        make = onnx.helper
        inputs = [
            make.make_tensor_value_info(name, make.np_dtype_to_tensor_dtype(array.dtype), shape)
            for name, array, shape in zip(self._names, arrays, shapes, strict=True)
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in self._node.output]
        graph = make.make_graph([self._node], "deferred", inputs, outputs)
        reader = read(
            load_model(make.make_model(graph, opset_imports=[make.make_opsetid("", self._opset)]))
        )
        if any(map(_is_deferred, reader.program.statements)):
            raise ModelError(f"{self._label}: its inputs' shapes do not fit the operator")
        return Plan(reader, self._threads)


def _describe(work: Fused | Segment | Statement) -> str:
    if isinstance(work, Fused):
        return "; ".join(map(printer.show_statement, work.loops))
    statements = work.statements if isinstance(work, Segment) else [work]
    where = "at run time" if _is_deferred(work) else "ONNX Runtime"
    nodes = dict.fromkeys(statement.origin for statement in statements)
    return f"{where}: {', '.join(node.op_type for node in nodes)}"
