"""Runs two models on the same inputs, at several sizes, and compares them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from strew.checking import comparison
from strew.checking.dependence import Dependence
from strew.checking.evidence import Evidence
from strew.checking.rounding import Sensitivity
from strew.checking.samples import Sampler
from strew.errors import MismatchError, StrewError
from strew.frontends.onnx import editing
from strew.optimizer.report import Verification
from strew.optimizer.subjects import Judge, Subject
from strew.optimizer.trials import Trial, Trials
from strew.runtime import interface, ort, plan

_HOW_TO_SUPPLY = "Supply {} with --inputs FILE.npz, or inputs= in Python."
_RERUNS = 8  # a random flag can come out the same by chance
_MAX_NAMED = 5


class _Unrunnable(Exception):
    """Neither ONNX Runtime nor Strew has a kernel that a model needs."""


def verify(
    original: Subject, other: Subject, inputs: Mapping[str, Any] | None, is_rewrite: bool
) -> Verification:
    """Raises MismatchError at the first difference.

    A rewrite must run in ONNX Runtime if the original does.
    """
    try:
        return _Verifier(original, other, is_rewrite).verify(inputs)
    except _Unrunnable as error:
        return Verification(False, f"Not verified: {error}")


class _Verifier:
    def __init__(self, original: Subject, other: Subject, is_rewrite: bool) -> None:
        self._original, self._other, self._is_rewrite = original, other, is_rewrite
        model, other_model = original.load(), other.load()
        self._names = [value.name or "" for value in model.graph.outputs]
        self._other_names = [value.name or "" for value in other_model.graph.outputs]
        if sorted(self._names) != sorted(self._other_names):
            raise MismatchError(
                f"{original.name} has outputs {self._names}, "
                f"but {other.name} has {self._other_names}"
            )
        self._judge, self._other_judge = Judge(original, model), Judge(other, other_model)
        self._inputs = interface.inputs_of(model)
        reader = plan.read(model)
        self._ours = self._theirs = Dependence.of(reader)
        if not is_rewrite:
            editing.inline_functions(other_model)
            self._theirs = Dependence(other_model.graph)
        sizing = self._ours.sizing_inputs | self._theirs.sizing_inputs
        self._trials = Trials(Sampler(reader), self._expect, sizing)
        self._least = self._ours.tolerances()
        self._evidence = {
            name: Evidence(sources | self._theirs.outputs[name])
            for name, sources in self._ours.outputs.items()
        }
        self._leads: dict[Trial, set[str]] = defaultdict(set)
        self._count = 0

    def verify(self, inputs: Mapping[str, Any] | None) -> Verification:
        has_given = False
        if inputs is not None:
            given = interface.accept_all(self._inputs, inputs)
            has_given = self._compare(Trial(given, self._expect(given), is_given=True))
        ours, theirs = self._ours.constants, self._theirs.constants
        for trial in self._trials.usual(ours | theirs, sorted(ours.keys() ^ theirs.keys())):
            self._compare(trial)
        self._follow_leads()
        for trial in self._trials.further(ours | theirs, lambda: not self._open()):
            results = dict(zip(self._names, trial.expected, strict=True))
            if any(self._evidence[n].is_news(trial.shapes, results[n]) for n in self._open()):
                self._compare(trial)
                self._follow_leads()
        return self._verdict(has_given)

    def _follow_leads(self) -> None:
        """An output that has had numbers just once needs a second trial like that one."""
        leads, self._leads = self._leads, defaultdict(set)
        for lead, names in leads.items():
            for trial in self._trials.beside(lead) if names.intersection(self._open()) else ():
                self._compare(trial)

    def _open(self) -> list[str]:
        """The outputs that other inputs might yet show something of."""
        return [name for name, e in self._evidence.items() if not e.is_enough and not e.is_random]

    def _expect(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            return self._judge(feed)
        except StrewError as error:
            if ort.lacks_kernel(error):
                raise _Unrunnable(f"{self._original.name} cannot be run: {error}") from error
            raise

    def _compute(self, trial: Trial) -> dict[str, Any]:
        may_lack_kernels = self._judge.uses_strew or not self._is_rewrite
        try:
            results = self._other_judge(trial.feed, may_lack_kernels)
        except StrewError as error:
            if may_lack_kernels and ort.lacks_kernel(error):
                raise _Unrunnable(f"{self._other.name} cannot be run: {error}") from error
            raise MismatchError(
                f"{self._other.name} fails on {trial}, but {self._original.name} runs: {error}"
            ) from error
        return dict(zip(self._other_names, results, strict=True))

    def _compare(self, trial: Trial) -> bool:
        """Whether every output could be compared."""
        results, agreed = self._compute(trial), 0
        for name, want in zip(self._names, trial.expected, strict=True):
            if self._agrees(trial, name, want, results[name]):
                if self._evidence[name].add(trial.shapes, want, trial.is_given):
                    self._leads[trial].add(name)
                agreed += 1
        self._count += bool(agreed)
        return agreed == len(self._names)

    def _agrees(self, trial: Trial, name: str, want: Any, got: Any) -> bool:
        """False if this trial cannot tell."""

        def run(feed: Mapping[str, Any]) -> Any:
            return self._expect(feed)[self._names.index(name)]

        def difference(result: Any, noise: float = 0) -> str | None:
            return comparison.difference([name], [want], [result], self._least, noise)

        if not difference(got):
            return True
        evidence, sources = self._evidence[name], self._ours.outputs[name]
        reruns = _RERUNS if comparison.elements(want).size < 64 else 1
        if any(difference(run(trial.feed)) for _ in range(reruns)):
            evidence.is_random = True
            return False
        sensitivity = Sensitivity(run, trial.feed, want, sources.roundings)
        noise = sensitivity.noise()
        if not (found := difference(got, noise)):
            return True
        if comparison.layout(want) == comparison.layout(got):
            differs = comparison.differing(want, got, self._least[name], noise)
            if trial.is_probe and (numbers := comparison.elements(want)).dtype.kind in "fc":
                differs &= np.isfinite(numbers)  # what overflows depends on the order of a sum
            if not differs.any():
                return True
            if sources.roundings and sensitivity.explains(got, differs, trial.is_probe):
                evidence.is_unstable = True
                return False
        raise MismatchError(
            f"{self._other.name} differs from {self._original.name} on {trial}: {found}"
        )

    def _verdict(self, has_given: bool) -> Verification:
        evidence = self._evidence.values()
        if not self._count and not any(e.is_random or e.is_unstable for e in evidence):
            cause = f"no valid input could be made up ({self._trials.obstacle})"
            return Verification(False, f"Not verified: {cause}. {_HOW_TO_SUPPLY.format('one')}")
        gaps = defaultdict(list)
        for name, shown in self._evidence.items():
            if shown.gap:
                gaps[shown.gap].append(name)
        if gaps:
            causes = "; ".join(f"{_listed(names)} {gap}" for gap, names in gaps.items())
            supply = _HOW_TO_SUPPLY.format("telling inputs")
            return Verification(
                False, f"Not verified: no difference was found, but {causes}. {supply}"
            )
        judge = "ONNX Runtime"
        if self._judge.uses_strew:
            both = "either" if self._other_judge.uses_strew else self._original.name
            judge = f"Strew, as ONNX Runtime cannot run {both}"
        among = ", the given one among them" if has_given else ""
        detail = f"Verified on {self._count} sets of inputs{among}, against {judge}."
        if random := [name for name, shown in self._evidence.items() if shown.is_random]:
            detail += f" On other inputs, {_listed(random)} is random."
        return Verification(True, detail)


def _listed(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    if len(quoted) == 1:
        return f"output {quoted[0]}"
    rest = f" and {len(quoted) - _MAX_NAMED} more" * (len(quoted) > _MAX_NAMED)
    return f"each of the outputs {', '.join(quoted[:_MAX_NAMED])}{rest}"
