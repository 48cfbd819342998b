"""Changes to an ONNX graph that need no analysis."""

from collections import Counter
from collections.abc import Callable, Iterable

import onnx_ir

from strew.frontends.onnx.graphs import nested_nodes, subgraphs

Names = Counter[tuple[type, str | None]]


def count_names(model: onnx_ir.Model) -> Names:
    """The names of all values and nodes, in every subgraph."""
    graphs = list(model.graphs())
    values = {value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())}
    nodes = [node for graph in graphs for node in graph]
    values.update(output for node in nodes for output in node.outputs)
    return Counter(
        [(onnx_ir.Value, v.name) for v in values] + [(onnx_ir.Node, n.name) for n in nodes]
    )


def all_names(model: onnx_ir.Model) -> set[str | None]:
    return {name for _, name in count_names(model)}


def inline_functions(
    model: onnx_ir.Model, criteria: Callable[[onnx_ir.Function], bool] | None = None
) -> None:
    if model.functions:
        # Loaded here because few models have functions, and these passes take long to import.
        from onnx_ir.passes.common import InlinePass

        for function in filter(criteria or bool, model.functions.values()):
            _forget_shapes(function.all_nodes())
            # ONNX Runtime reads a body at the model's opsets. In a valid model that is the same.
            for domain, version in function.opset_imports.items():
                function.opset_imports[domain] = model.opset_imports.setdefault(domain, version)
        InlinePass(criteria)(model)


def _forget_shapes(nodes: Iterable[onnx_ir.Node]) -> None:
    """A dimension's name holds in its own graph. Elsewhere it could equate extents that differ."""
    for output in (output for node in nodes for output in node.outputs):
        output.shape = None


def splice(node: onnx_ir.Node, name: str, taken: Names) -> list[onnx_ir.Value]:
    """Put one branch of an If in its place. Gives the initializers that came with the branch."""
    graph, branch = node.graph, node.attributes[name].as_graph()
    assert graph is not None
    results = list(branch.outputs)
    inner = list(branch)
    weights = list(branch.initializers.values())
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(inner)
    _rename([*weights, *(output for child in inner for output in child.outputs)], taken)
    _forget_shapes(inner)
    _rename(inner, taken)
    for weight in weights:
        graph.register_initializer(weight)
    links = [onnx_ir.node("Identity", [result]) for result in results]
    for link, old in zip(links, node.outputs, strict=True):
        take_place(link.outputs[0], old)
    graph.insert_after(node, [*inner, *links])
    for link in links:
        link.name = None
    detach(node)
    return weights


def _rename(parts: Iterable[onnx_ir.Value | onnx_ir.Node], taken: Names) -> None:
    """A sibling branch may use the same names."""
    for part in parts:
        kind = onnx_ir.Node if isinstance(part, onnx_ir.Node) else onnx_ir.Value
        while part.name and taken[kind, part.name] > 1:
            taken[kind, part.name] -= 1
            part.name += "_"
            taken[kind, part.name] += 1


def take_place(new: onnx_ir.Value, old: onnx_ir.Value) -> None:
    """Give a value the name, the declarations and the uses of one that is going away."""
    new.name = old.name
    new.type = old.type
    new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    onnx_ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def detach(node: onnx_ir.Node) -> None:
    """Remove a node, so that neither it nor its subgraphs count as users of any value."""
    assert node.graph is not None
    for part in (node, *nested_nodes(node)):
        for position in range(len(part.inputs)):
            part.replace_input_with(position, None)
    node.graph.remove(node)


def is_used(value: onnx_ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def is_dead(node: onnx_ir.Node) -> bool:
    return node.graph is not None and not any(map(is_used, node.outputs))


def remove_if_dead(node: onnx_ir.Node) -> None:
    if is_dead(node):
        detach(node)


def remove_dead(graph: onnx_ir.Graph) -> None:
    for node in reversed(graph):
        for inner in subgraphs(node):
            remove_dead(inner)
        remove_if_dead(node)
    for name, weight in list(graph.initializers.items()):
        if not is_used(weight) and not weight.is_graph_input():
            del graph.initializers[name]
