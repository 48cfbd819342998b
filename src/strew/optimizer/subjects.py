"""The models that verification runs, and what runs them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir

from strew.errors import StrewError
from strew.frontends.onnx.loading import ModelSource, load_model, read_proto
from strew.rewriting.importing import as_onnx
from strew.rewriting.rewriter import scatter_nodes
from strew.runtime import ort
from strew.runtime.session import Session

Run = Callable[[Mapping[str, Any]], list[Any]]


@dataclass(frozen=True)
class Subject:
    """A model that can be opened again and again."""

    name: str
    data: bytes
    folder: Path  # of its external weights

    @staticmethod
    def of(name: str, source: ModelSource) -> "Subject":
        proto, folder = read_proto(as_onnx(source))
        return Subject(name, proto.SerializeToString(), folder)

    def load(self) -> onnx_ir.Model:
        return load_model(self.data, self.folder)

    @functools.cached_property
    def in_onnx_runtime(self) -> Run:
        settings = ort.options(1)
        ort.set_weights_folder(settings, self.folder)
        return ort.Runner(self.data, settings).run

    @functools.cached_property
    def in_strew(self) -> Run:
        return functools.partial(Session(self.load()).run, None)


class Judge:
    """Runs a model in one-thread ONNX Runtime, or in Strew if ONNX Runtime cannot be asked."""

    def __init__(self, subject: Subject, model: onnx_ir.Model) -> None:
        self._subject = subject
        reductions = (n.attributes.get_string("reduction", "") for n in scatter_nodes(model.graph))
        self.uses_strew = "mean" in reductions or not ort.takes_opset(
            model.opset_imports.get("", 1)
        )

    def __call__(self, feed: Mapping[str, Any], may_lack_kernels: bool = True) -> list[Any]:
        if not self.uses_strew:
            try:
                return self._subject.in_onnx_runtime(feed)
            except StrewError as error:
                if not may_lack_kernels or not ort.lacks_kernel(error):
                    raise
                self.uses_strew = True
        return self._subject.in_strew(feed)
