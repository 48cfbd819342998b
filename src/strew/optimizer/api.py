"""`strew.optimize`"""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import onnx_ir

from strew.backends.onnx.builder import is_emitted
from strew.backends.onnx.targets import Target, target_named
from strew.errors import ModelError, root_cause
from strew.files import references
from strew.frontends.onnx import maps
from strew.frontends.onnx.indexing import SCATTERS
from strew.frontends.onnx.loading import ModelSource
from strew.optimizer import saving, suspects, training, verification
from strew.optimizer.report import Report, ScatterReport, Verification, count_operators
from strew.optimizer.subjects import Subject
from strew.rewriting import detours, rewriter
from strew.rewriting.importing import is_converted
from strew.runtime import ort


@dataclass(frozen=True)
class Optimized:
    """`model` refers to any external weights where the original has them; `save` copies them."""

    model: onnx.ModelProto
    report: Report
    _origin: saving.Origin

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically. The path may be the original's."""
        saving.save(self.model, self._origin, Path(path))


def optimize(
    model: ModelSource,
    inputs: Mapping[str, Any] | None = None,
    target: str = "onnxruntime",
    verify: bool = True,
) -> Optimized:
    """Standard ONNX without the needless scatters, and with the racy ones repaired.

    With `verify`, the result is compared with the original on `inputs` and on made-up ones, and a
    difference raises `MismatchError`.
    """
    chosen, original = target_named(target), Subject.of("the original", model)
    graph, folder = original.load(), original.folder
    source = onnx.ModelProto.FromString(original.data)
    origin = saving.Origin.of(model, source, folder)
    if is_converted(graph):  # it must compute what its framework does
        chosen = replace(chosen, orders_repeats=True, keeps_nan=True)
    before = count_operators(graph)
    with training.pinned(graph, source):
        scatters = _rewrite(graph, chosen)
    try:
        proto = onnx_ir.serde.serialize_model(graph)
    except onnx_ir.serde.SerdeError as error:  # such as a note that is not UTF-8
        raise ModelError(f"the model is damaged: {root_cause(error)}") from error
    _drop_repeated_notes(proto)
    maps.restore(proto)
    proto.training_info.extend(source.training_info)
    del source  # a second copy of every weight
    checked = Verification(False, "Not verified: verification was turned off.")
    if verify:
        result = Subject("the result", proto.SerializeToString(), folder)
        checked = verification.verify(original, result, inputs, is_rewrite=True)
    report = Report(target, scatters, before, count_operators(graph), checked)
    return Optimized(proto, report, origin)


def _drop_repeated_notes(proto: onnx.ModelProto) -> None:
    """onnx_ir writes a tensor's metadata twice."""
    for part in references.messages(proto):
        if isinstance(part, onnx.TensorProto) and part.metadata_props:
            del part.metadata_props[len({entry.key for entry in part.metadata_props}) :]


def _rewrite(model: onnx_ir.Model, target: Target) -> list[ScatterReport]:
    if SCATTERS.keys().isdisjoint(count_operators(model)):
        return []
    if not target.needs_detours:
        detours.straighten(model, reversed(list(model.graphs())), may_lose_nan=target.has_scatters)
    reader = rewriter.read(model, ort.Prober(model.opset_imports))
    warnings = defaultdict(list)
    for node, warning in suspects.find_suspects(reader):
        if not is_emitted(node):
            warnings[node].append(warning)
    names = {
        node: node.name or node.outputs[0].name or ""
        for node in rewriter.scatter_nodes(model.graph)
    }
    rewriting = rewriter.Rewriter(reader, target)
    rewriting.run()
    outcomes = ((node, name, rewriting.outcomes[node]) for node, name in names.items())
    return [
        ScatterReport(name, node.op_type, done.loop, done.action, done.has_scatter, warnings[node])
        for node, name, done in outcomes
    ]
