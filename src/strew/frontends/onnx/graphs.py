"""Walks over a model: its inputs, its subgraphs, and the values that those use."""

from collections.abc import Iterable, Iterator

import onnx_ir


def fed_inputs(model: onnx_ir.Model) -> list[onnx_ir.Value]:
    """From IR version 4 on, an initializer that is also an input is only that input's default."""
    return [v for v in model.graph.inputs if v.const_value is None or model.ir_version >= 4]


def subgraphs(node: onnx_ir.Node) -> Iterator[onnx_ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type is onnx_ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type is onnx_ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def nested_nodes(node: onnx_ir.Node) -> Iterator[onnx_ir.Node]:
    """The nodes in a node's subgraphs, at any depth."""
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def captured(node: onnx_ir.Node) -> list[onnx_ir.Value]:
    """The outer values that a node's subgraphs use."""
    inner = [graph for owner in (node, *nested_nodes(node)) for graph in subgraphs(owner)]
    used = [value for child in nested_nodes(node) for value in child.inputs if value is not None]
    used += [value for graph in inner for value in graph.outputs]
    local = {value for graph in inner for value in (*graph.inputs, *graph.initializers.values())}
    local.update(value for child in nested_nodes(node) for value in child.outputs)
    return [value for value in dict.fromkeys(used) if value not in local]


def is_op(node: onnx_ir.Node, op_types: Iterable[str]) -> bool:
    return node.domain == "" and node.op_type in op_types
