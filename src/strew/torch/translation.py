"""The functions that PyTorch's ONNX exporter calls in the place of its own for indexing."""

import inspect
import itertools
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir
import torch
from onnxscript._internal import evaluator
from torch.onnx._internal.exporter import _core

from strew.arrays import operators
from strew.backends.onnx.targets import export_target
from strew.errors import InputError
from strew.frontends import placeholders
from strew.frontends.aten.operators import INDEXING
from strew.rewriting import calls, rewriter
from strew.torch import fills

Translation = Callable[..., Any]
Table = dict[Callable[..., Any], Translation]

# The exporter builds at this opset or a later one, and converts the model afterwards.
_OPSET = 18
# Until IR version 4 a constant is a node, and so can move to another graph with the rest.
_IR_WITH_CONSTANT_NODES = 3


def translation_table(target: str = "onnxruntime") -> Table:
    """For `torch.onnx.export(..., custom_translation_table=...)`.

    Each operator is emitted by itself. `strew.torch.export` also sees how its index was made and
    what happens to its result, and so gives faster models.
    """
    chosen, serials = export_target(target), itertools.count()

    def emitted(name: str, inputs: list[onnx_ir.Value], text: str) -> Sequence[onnx_ir.Value]:
        if (asked := _opset_asked()) and asked < _OPSET:
            raise InputError(
                f"{name}: the exporter cannot take Strew's translation to opset {asked}, and "
                f"would write opset {_OPSET}. Use strew.torch.export, or a later opset_version"
            )
        stand_ins = [
            onnx_ir.Value(name=f"input{k}", type=value.type, shape=value.shape)
            for k, value in enumerate(inputs)
        ]
        node = _call(name, stand_ins, text, lambda: onnx_ir.Value())
        node.name = f"{name.partition('.')[0]}_{next(serials)}"
        for position, output in enumerate(node.outputs):
            output.name = f"output{position}"
        graph = onnx_ir.Graph(stand_ins, node.outputs, nodes=[node], opset_imports={"": _OPSET})
        rewriter.lower_calls(onnx_ir.Model(graph, ir_version=_IR_WITH_CONSTANT_NODES), chosen)
        results = _adopt(graph, inputs, f"{node.name}/")
        return [recorder().opset.Identity(result) for result in results]

    return _table(emitted)


def _opset_asked() -> int | None:
    """The exporter tells a translation only the opset that it builds at."""
    exporting = inspect.unwrap(_core.export).__code__
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is exporting)
    return next((frame.f_locals["opset_version"] for frame in frames), None)


def deferring_table() -> Table:
    """Leaves each operator in the graph as it is, for `rewriter.lower_calls`."""
    return _table(deferred)


def deferred(name: str, inputs: list[onnx_ir.Value], text: str) -> Sequence[onnx_ir.Value]:
    # The exporter's own kind of value, which its other translations do arithmetic on.
    symbolic: Any = type(inputs[0])
    recorder().nodes.append(node := _call(name, inputs, text, lambda: symbolic(recorder().opset)))
    return node.outputs


def overload(name: str) -> Any:
    if name.startswith(placeholders.OWN_PREFIX):
        return getattr(torch.ops.strew, name.removeprefix(placeholders.OWN_PREFIX)).default
    packet, variant = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), variant)


def _table(translate: Callable[[str, list[onnx_ir.Value], str], Sequence[onnx_ir.Value]]) -> Table:
    def translation(name: str) -> Translation:
        def call(*args: Any, **kwargs: Any) -> Any:
            results = translate(name, *placeholders.encode(args, kwargs))
            return results[0] if len(results) == 1 and name in INDEXING else list(results)

        call.__name__ = re.sub(r"\W", "_", name)
        return call

    def fill(self: Any, value: Any) -> Any:
        return fills.fill(recorder().opset, translation("copy.default"), self, value)

    def masked_fill(self: Any, mask: Any, value: Any) -> Any:
        op = recorder().opset
        if mask.shape.is_static():
            return fills.masked_fill(op, self, mask, value)
        # `x[mask] = 0` comes this way too. It must check its mask, and has a faster form.
        if mask.shape == self.shape:
            return translation("index_put.default")(self, [mask], fills.masked(op, self, value))
        (mask,) = translation(calls.MASK_OF_FILL)(self, mask)
        return fills.masked_fill(op, self, mask, value)

    own = (placeholders.OWN_PREFIX + name for name in operators.NAMES)
    return {overload(name): translation(name) for name in (*INDEXING, *own)} | {
        overload(f"{function.__name__}.{variant}"): function
        for function in (fill, masked_fill)
        for variant in ("Scalar", "Tensor")
    }


def recorder() -> Any:
    """Where the exporter collects the nodes of the operator that it is translating."""
    return evaluator.default()


def _call(
    name: str, inputs: list[onnx_ir.Value], text: str, new_value: Callable[[], onnx_ir.Value]
) -> onnx_ir.Node:
    outputs = []
    for dtype in calls.result_types(name, text):
        outputs.append(new_value())
        outputs[-1].dtype = onnx_ir.DataType.from_numpy(dtype)
    return placeholders.node(name, inputs, text, outputs)


def _adopt(graph: onnx_ir.Graph, inputs: list[onnx_ir.Value], prefix: str) -> list[onnx_ir.Value]:
    """Hand a graph's nodes to the exporter, reading these inputs. Gives its outputs."""
    for node in graph.all_nodes():
        node.version = _OPSET
        inner = (a.as_graph() for a in node.attributes.values() if a.type.name == "GRAPH")
        for value in (*node.outputs, *(value for body in inner for value in body.inputs)):
            value.name = f"{prefix}{value.name}"
    results, nodes = list(graph.outputs), list(graph)
    graph.outputs.clear()
    onnx_ir.convenience.replace_all_uses_with(list(graph.inputs), inputs)
    graph.remove(nodes)
    recorder().nodes.extend(nodes)
    return results
