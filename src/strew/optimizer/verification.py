"""Runs two models on the same inputs, at several sizes, and compares them."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir

from strew.checking import comparison
from strew.checking.samples import Sampler
from strew.checking.sizes import Scale
from strew.errors import MismatchError, StrewError
from strew.frontends.onnx.loading import ModelSource, load_model, read_proto
from strew.optimizer.report import Verification
from strew.rewriting.importing import as_onnx
from strew.rewriting.rewriter import scatter_nodes
from strew.runtime import interface, ort, plan
from strew.runtime.session import Session

# Many updates for each row make indices repeat. The second is large enough for every fast form.
_SCALES = [
    Scale(updates=300, rows=37, batch=2, other=12),
    Scale(updates=9000, rows=700, batch=1, other=64),
    Scale(updates=8, rows=8, batch=8, other=8),
    Scale(updates=1, rows=1, batch=1, other=1),
]
# Tried when too few of those fit, as for a network that halves an image many times.
_FALLBACK_SCALES = [Scale(9000, 700, 1, 224), Scale(300, 37, 1, 256)]
_ENOUGH_SIZES = 2

_HOW_TO_SUPPLY = "Supply one with --inputs FILE.npz, or inputs= in Python."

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


class _Judge:
    """Runs a model in one-thread ONNX Runtime, or in Strew if ONNX Runtime cannot be asked."""

    def __init__(self, subject: Subject, model: onnx_ir.Model, may_lack_kernels: bool) -> None:
        self._subject, self._may_lack_kernels = subject, may_lack_kernels
        reductions = (n.attributes.get_string("reduction", "") for n in scatter_nodes(model.graph))
        self.uses_strew = "mean" in reductions or not ort.takes_opset(
            model.opset_imports.get("", 1)
        )

    def __call__(self, feed: Mapping[str, Any]) -> list[Any]:
        if not self.uses_strew:
            try:
                return self._subject.in_onnx_runtime(feed)
            except StrewError as error:
                if not self._may_lack_kernels or not ort.lacks_kernel(error):
                    raise
                self.uses_strew = True
        return self._subject.in_strew(feed)


def verify(
    original: Subject, other: Subject, inputs: Mapping[str, Any] | None, must_run_in_ort: bool
) -> Verification:
    """Raises MismatchError at the first difference."""
    model, other_model = original.load(), other.load()
    names = [value.name or "" for value in model.graph.outputs]
    other_names = [value.name or "" for value in other_model.graph.outputs]
    if sorted(names) != sorted(other_names):
        raise MismatchError(
            f"{original.name} has outputs {names}, but {other.name} has {other_names}"
        )
    expect = _Judge(original, model, True)
    compute = _Judge(other, other_model, not must_run_in_ort)
    given = None if inputs is None else interface.accept_all(interface.inputs_of(model), inputs)
    trials, least = _Trials(model, expect, given), comparison.least_tolerance(model)
    for feed, expected in trials:
        shapes = ", ".join(f"{name} {list(getattr(a, 'shape', []))}" for name, a in feed.items())
        where = "the given inputs" if feed is given else f"made-up inputs ({shapes})"
        try:
            results = dict(zip(other_names, compute(feed), strict=True))
        except StrewError as error:
            raise MismatchError(
                f"{other.name} fails on {where}, but {original.name} runs: {error}"
            ) from error
        actual = [results[name] for name in names]
        if not comparison.difference(names, expected, actual, least):
            continue
        if comparison.difference(names, expected, expect(feed)):
            return Verification(False, f"Not verified: {original.name} gives random results.")
        noise = comparison.rounding_noise(expect, feed, expected)
        if found := comparison.difference(names, expected, actual, least, noise):
            raise MismatchError(f"{other.name} differs from {original.name} on {where}: {found}")
    if not trials.count:
        return Verification(
            False,
            f"Not verified: no valid input could be made up ({trials.obstacle}). {_HOW_TO_SUPPLY}",
        )
    judge = (
        "Strew, as ONNX Runtime cannot run the original" if expect.uses_strew else "ONNX Runtime"
    )
    among = ", the given one among them" if given is not None else ""
    return Verification(True, f"Verified on {trials.count} sets of inputs{among}, against {judge}.")


class _Trials:
    """Inputs on which the original runs, each with its results."""

    def __init__(self, model: onnx_ir.Model, run: Run, given: Mapping[str, Any] | None) -> None:
        self._sampler, self._run, self._given = Sampler(plan.read(model)), run, given
        self.count = 0
        self.obstacle = self._sampler.obstacle or "it would be too large"

    def __iter__(self) -> Iterator[tuple[Mapping[str, Any], list[Any]]]:
        if self._given is not None:
            self.count += 1
            yield self._given, self._run(self._given)
        sizes: set[object] = set()
        for seed, scale in enumerate([*_SCALES, *_FALLBACK_SCALES]):
            if scale in _FALLBACK_SCALES and len(sizes) >= _ENOUGH_SIZES:
                break
            for feed in self._sampler.attempts([scale], seed, negative=True):
                try:
                    expected = self._run(feed)
                except StrewError as error:
                    self.obstacle = f"the last try gave: {error}"
                    continue
                sizes.add(tuple(array.shape for array in feed.values()))
                self.count += 1
                yield feed, expected
