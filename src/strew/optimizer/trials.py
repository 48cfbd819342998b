"""Chooses the inputs that two models are compared on."""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from strew.checking import spreads
from strew.checking.samples import Feed, Sampler
from strew.checking.sizes import Scale
from strew.checking.spreads import Spread
from strew.errors import ModelError, StrewError
from strew.optimizer.subjects import Run

# Many updates for each row make indices repeat. The second is large enough for every fast form.
_SCALES = [
    Scale(updates=300, rows=37, batch=2, other=12),
    Scale(updates=9000, rows=700, batch=1, other=64),
    Scale(updates=8, rows=8, batch=8, other=8),
    Scale(updates=1, rows=1, batch=1, other=1),
]
_SMALL_SCALES = [_SCALES[0], *_SCALES[2:]]
# Tried when too few of those fit, as for a network that halves an image many times. The last has
# few indices, which stay inside a small table and leave some of its rows unwritten.
_FALLBACK_SCALES = [Scale(9000, 700, 1, 224), Scale(300, 37, 1, 256), Scale(4, 4, 4, 4)]
_ENOUGH_SIZES = 2
_MAX_SUSPECTS = 4


@dataclass(frozen=True, eq=False)
class Trial:
    """Inputs on which the original runs."""

    feed: Mapping[str, Any]
    expected: list[Any]
    is_given: bool = False
    is_probe: bool = False  # its numbers are unusual, and may well overflow

    @property
    def shapes(self) -> Hashable:
        return tuple(getattr(value, "shape", None) for value in self.feed.values())

    def __str__(self) -> str:
        if self.is_given:
            return "the given inputs"
        shapes = (f"{name} {list(np.shape(array))}" for name, array in self.feed.items())
        return f"made-up inputs ({', '.join(shapes)})"


class Trials:
    """`sizing` are the inputs that must stay small."""

    def __init__(self, sampler: Sampler, run: Run, sizing: Collection[str]) -> None:
        self._sampler, self._run, self._sizing = sampler, run, sizing
        self._fitting: dict[Hashable, Scale] = {}  # by the inputs' shapes
        self._untried = list(_FALLBACK_SCALES)
        self._seed = 0
        self._is_hopeless = False
        self.obstacle = sampler.obstacle or "it would be too large"

    def usual(self, constants: Collection[float], suspects: Collection[float]) -> Iterator[Trial]:
        """At several sizes, and then with other numbers. Each of `suspects` gets a trial."""
        for scale in _SCALES:
            yield from self._at(scale)
        while self._untried and len(self._fitting) < _ENOUGH_SIZES:
            yield from self._at(self._untried.pop(0))
        closer = map(spreads.near, spreads.unusual_first(suspects)[:_MAX_SUSPECTS])
        for spread in (spreads.POSITIVE, spreads.WIDE, spreads.among(constants), *closer):
            yield from self._probe(spread)

    def further(self, constants: Collection[float], is_over: Callable[[], bool]) -> Iterator[Trial]:
        """For outputs that have shown nothing yet."""
        for spread in spreads.searching(constants):
            if is_over():
                return
            yield from self._probe(spread)
        while self._untried and not is_over():
            yield from self._at(self._untried.pop(0))
        for scale in list(self._fitting.values())[1:]:  # the first may leave an index no choice
            if not is_over():
                yield from self._at(scale)

    def beside(self, trial: Trial) -> Iterator[Trial]:
        """Nearby floats and the same integers, which may be the few that are valid."""
        rng = np.random.default_rng(self._next_seed())
        feed = {name: spreads.beside(array, rng) for name, array in trial.feed.items()}
        return self._valid(iter([feed]), is_probe=True)

    def _at(self, scale: Scale) -> Iterator[Trial]:
        """A large size gets the second, plain feed too: there the fast forms look at the data."""
        feeds = self._sampler.attempts([scale], self._next_seed(), negative=True)
        for trial in itertools.islice(self._valid(feeds), 1 if scale in _SMALL_SCALES else None):
            self._fitting.setdefault(trial.shapes, scale)
            yield trial

    def _probe(self, spread: Spread) -> Iterator[Trial]:
        """At the first size that fits. If none has, the numbers may have been at fault."""
        scale = next(iter(self._fitting.values()), _SCALES[0])
        feeds = self._sampler.attempts([scale], self._next_seed(), False, spread, self._sizing)
        if trial := next(self._valid(feeds, is_probe=True), None):
            yield trial

    def _valid(self, feeds: Iterator[Feed], is_probe: bool = False) -> Iterator[Trial]:
        for feed in () if self._is_hopeless else feeds:
            try:
                expected = self._run(feed)
            except StrewError as error:
                self._is_hopeless = isinstance(error, ModelError)
                self.obstacle = f"the last try gave: {error}"
            else:
                yield Trial(feed, expected, is_probe=is_probe)

    def _next_seed(self) -> int:
        self._seed += 1
        return self._seed - 1
