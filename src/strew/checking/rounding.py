"""Tells a difference from rounding, by how far a result moves when the inputs' last bits do."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ml_dtypes
import numpy as np

from strew.checking import comparison
from strew.errors import StrewError
from strew.ir import dtypes
from strew.ir.dtypes import Array, DType

_NUDGES = 6
_USUAL_MARGIN, _OWN_MARGIN = 10, 4
_MAX_NOISE = 0.01  # of a typical input; more is not rounding


class Sensitivity:
    """Of one output on one feed. `rounded` are the types that it passes through."""

    def __init__(
        self,
        run: Callable[[Mapping[str, Any]], Any],
        feed: Mapping[str, Any],
        result: Any,
        rounded: Iterable[DType] = (),
    ) -> None:
        self._run, self._feed, self._result = run, feed, result
        self._floats = {name: array for name, array in feed.items() if _is_inexact(array)}
        self._step = max(map(_epsilon, rounded), default=0)
        self._rng = np.random.default_rng(0)

    def noise(self) -> float:
        """How far any element may be off. An output that cancels is all noise."""
        moves = self._moves()
        moves = moves[np.isfinite(moves)]
        if not moves.size:
            return 0
        sizes = (comparison.typical_size(comparison.elements(a)) for a in self._floats.values())
        # Not the largest: a few elements jump where the nudge breaks a tie.
        usual = float(np.quantile(moves, 0.9, method="lower"))
        return min(_USUAL_MARGIN * usual, _MAX_NOISE * max(sizes, default=0))

    def explains(self, other: Any, differs: Array, is_mixed: bool) -> bool:
        """Whether each element that differs is one that rounding alone moves about as far.

        With `is_mixed`, whole numbers of all sizes meet in sums, and those are never nudged.
        """
        want, got = comparison.elements(self._result), comparison.elements(other)
        if want.dtype.hasobject:
            return False
        errors, allowed = _distance(want[differs], got[differs]), np.zeros(1)
        if is_mixed and want.dtype.kind in "fc":
            steps = (
                float(np.abs(comparison.elements(a)).max(initial=0)) * _epsilon(a.dtype)
                for a in self._floats.values()
            )
            allowed += _OWN_MARGIN * max(steps, default=0)
        for _ in range(_NUDGES):
            moves = self._moves()[differs]
            jumps = np.where(moves > 0, np.inf, 0)
            allowed = np.maximum(allowed, _OWN_MARGIN * moves if want.dtype.kind in "fc" else jumps)
            if (errors <= allowed).all():
                return True
        return False

    def _moves(self) -> Array:
        before = comparison.elements(self._result)
        if self._floats and not before.dtype.hasobject:
            with contextlib.suppress(StrewError):
                nudged = {name: self._nudged(array) for name, array in self._floats.items()}
                after = self._run({**self._feed, **nudged})
                if comparison.layout(after) == comparison.layout(self._result):
                    return _distance(before, comparison.elements(after))
        return np.zeros(before.shape)

    def _nudged(self, array: Array) -> Array:
        steps = self._rng.integers(-2, 3, array.shape) * max(_epsilon(array.dtype), self._step)
        with np.errstate(all="ignore"):
            is_whole = np.round(array) == array  # such a number is exact, and may be an index
            return np.asarray(array * (1 + steps * ~is_whole), array.dtype)


def _distance(a: Array, b: Array) -> Array:
    """Infinite where only one is a number."""
    with np.errstate(all="ignore"):
        gaps = np.abs(a.astype(np.promote_types(a.dtype, float)) - b)
    is_same = (a == b) | ((a != a) & (b != b))
    # Two large integers can be one float.
    return np.asarray(np.where(is_same, 0, np.where(gaps > 0, gaps, np.inf)))


def _epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


def _is_inexact(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.kind(value.dtype) in ("float", "complex")
