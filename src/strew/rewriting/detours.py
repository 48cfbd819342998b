"""Reads Strew's own output as the plain scatters that it stands for."""

from collections.abc import Iterable

import onnx_ir

from strew.backends.onnx.builder import is_detour
from strew.frontends.onnx import editing


def straighten(model: onnx_ir.Model, graphs: Iterable[onnx_ir.Graph]) -> None:
    """For graphs whose scatters no other runtime will run."""
    taken = editing.Names()
    for graph in graphs:
        for node in filter(is_detour, graph):  # which also meets the nodes that a splice adds
            taken = taken or editing.count_names(model)
            editing.splice(node, "else_branch", taken)
    if taken:
        editing.remove_dead(model.graph)
