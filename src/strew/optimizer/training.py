"""Keeps the parts of a model that refer to its graph by name: training and quantization notes."""

import contextlib
from collections.abc import Iterator

import onnx
import onnx_ir

from strew.files.references import messages
from strew.frontends.onnx import editing

_TRAINING_DOMAIN = "ai.onnx.preview.training"


@contextlib.contextmanager
def pinned(model: onnx_ir.Model, original: onnx.ModelProto) -> Iterator[None]:
    """Inside the block, a value that is referred to is an output, so it keeps its name and meaning.

    A weight that training sets is an input too, so that nothing rests on its present numbers.
    """
    graph, functions = model.graph, dict(model.functions)
    parts = [part for info in original.training_info for part in messages(info)]
    mentioned = {name for part in parts for name in _names_in(part)}
    notes = original.graph.quantization_annotation
    wanted = mentioned | {e.value for note in notes for e in note.quant_parameter_tensor_names}
    bindings = (
        (*info.initialization_binding, *info.update_binding) for info in original.training_info
    )
    trained = {entry.key for entries in bindings for entry in entries}
    values = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    inputs, outputs = len(graph.inputs), len(graph.outputs)
    graph.inputs.extend([v for v in values if v.name in trained and not v.is_graph_input()])
    graph.outputs.extend([v for v in values if v.name in wanted and not v.is_graph_output()])
    local = mentioned - editing.all_names(model) if mentioned else set()
    yield
    while len(graph.inputs) > inputs:
        graph.inputs.pop()
    while len(graph.outputs) > outputs:
        graph.outputs.pop()
    if local:
        _avoid(model, local)
    calls = [(n.domain, n.op_type, n.overload) for n in parts if isinstance(n, onnx.NodeProto)]
    if not functions.keys().isdisjoint(calls):  # it may have been inlined in the graph
        model.functions.update(functions)


def _names_in(part: object) -> list[str]:
    if isinstance(part, onnx.NodeProto):
        names = [*part.input, *part.output]
        if (part.domain, part.op_type) == (_TRAINING_DOMAIN, "Gradient"):  # xs, zs and y are names
            names += [text.decode() for a in part.attribute for text in (a.s, *a.strings)]
        return list(filter(None, names))
    if isinstance(part, onnx.TrainingInfoProto):
        entries = (*part.initialization_binding, *part.update_binding)
        return [name for entry in entries for name in (entry.key, entry.value)]
    return [part.name] if isinstance(part, onnx.ValueInfoProto | onnx.TensorProto) else []


def _avoid(model: onnx_ir.Model, names: set[str]) -> None:
    """A training step is the graph and the algorithm joined, so their names must not meet."""
    taken = {*names, *editing.all_names(model)}
    weights = [weight for graph in model.graphs() for weight in graph.initializers.values()]
    for value in (*weights, *(v for node in model.graph.all_nodes() for v in node.outputs)):
        if (name := value.name) in names:
            while name in taken:
                name = f"{name}_"
            value.name = name
            taken.add(name)
