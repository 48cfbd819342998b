"""Reads Strew's own output as the plain scatters that it stands for."""

from collections.abc import Iterable

import onnx_ir

from strew.backends.onnx.builder import Detour, is_detour
from strew.frontends.onnx import editing


def straighten(model: onnx_ir.Model, graphs: Iterable[onnx_ir.Graph], may_lose_nan: bool) -> None:
    """For graphs whose scatters ONNX Runtime will not run. Another runtime may lose a NaN too."""
    needless: list[Detour] = ["slowness"] if may_lose_nan else ["slowness", "lost_nan"]
    taken = editing.Names()
    for graph in graphs:
        for node in graph:  # which also meets the nodes that a splice adds
            if is_detour(node, needless):
                taken = taken or editing.count_names(model)
                editing.splice(node, "else_branch", taken)
    if taken:
        editing.remove_dead(model.graph)
