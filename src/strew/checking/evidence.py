"""Whether the agreement of two models on an output shows anything.

Any two models agree where both give NaN, nothing at all, or the same numbers whatever comes in.
"""

import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from strew.checking import comparison
from strew.checking.dependence import Sources
from strew.ir.dtypes import Array


class Evidence:
    """For one output. A result is added once the two models have agreed on it."""

    def __init__(self, sources: Sources) -> None:
        self._must_move, self._is_fill = bool(sources.values), sources.is_fill
        self._first: dict[Hashable, int] = {}  # a checksum, for each set of input shapes
        self._has_elements = False
        # The least and the greatest number of each result.
        self._given: tuple[Any, Any] | None = None
        self._made_up: set[tuple[Any, Any]] = set()
        self.is_enough = sources.is_fixed
        self.is_random = self.is_unstable = False

    def is_news(self, shapes: Hashable, result: Any) -> bool:
        """Whether this result would add anything."""
        numbers = _finite(result)
        return bool(numbers.size) and self._first.get(shapes) != _checksum(numbers)

    def add(self, shapes: Hashable, result: Any, is_given: bool) -> bool:
        """Gives whether it is made up, and the first with numbers for its shapes."""
        if self.is_enough:
            return False
        self._has_elements |= bool(comparison.elements(result).size)
        if not (numbers := _finite(result)).size:
            self.is_enough = self._is_fill and self._has_elements
            return False
        if is_given:
            self._given = numbers.min(), numbers.max()
        elif self._given is not None:
            self._made_up.add((numbers.min(), numbers.max()))
        checksum, is_first = _checksum(numbers), shapes not in self._first
        has_moved = self._first.setdefault(shapes, checksum) != checksum
        self.is_enough = has_moved or not self._must_move
        return is_first and not is_given

    @property
    def gap(self) -> str | None:
        """Why nothing is shown, once all inputs have been tried."""
        if self.is_enough or self._given_tells():
            return None
        if self.is_random:
            return "is random"
        if self.is_unstable:
            return "magnifies rounding too much to be compared"
        if self._first:
            return "never changed with the inputs"
        return "was always NaN or infinite" if self._has_elements else "was always empty"

    def _given_tells(self) -> bool:
        """The user's inputs count by themselves, unless they give zeros or what any others do."""
        if self._given is None or self._given in self._made_up:
            return False
        return any(self._given) or bool(self._made_up)


def _finite(result: Any) -> Array:
    values = comparison.elements(result)
    return values[np.isfinite(values)] if values.dtype.kind in "fc" else values


def _checksum(numbers: Array) -> int:
    if numbers.dtype.hasobject:
        return hash(tuple(numbers))
    return zlib.crc32((numbers + 0).data)  # the sum makes -0.0 equal to 0.0
