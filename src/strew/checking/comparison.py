"""Whether two runs gave the same results, up to the rounding of reordered sums."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from strew.ir import dtypes
from strew.ir.dtypes import Array, DType

_TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float64": 1e-9, "complex128": 1e-9}
# Roundings add up over many layers, and ONNX Runtime leaves out some of them.
_OF_WHOLE_MODELS = {"float16": 0.05, "bfloat16": 0.12}
_DEFAULT_TOLERANCE = 1e-3
_SAMPLE = 100_000


def least_tolerance(roundings: Mapping[DType, int]) -> float:
    """A result is no more exact than the types that it was rounded to on its way, and how often."""
    each = (
        min(
            _TOLERANCES.get(dtype.name, _DEFAULT_TOLERANCE) * math.sqrt(count),
            _OF_WHOLE_MODELS.get(dtype.name, _DEFAULT_TOLERANCE),
        )
        for dtype, count in roundings.items()
    )
    return max(each, default=0)


def difference(
    names: Sequence[str],
    expected: Sequence[Any],
    actual: Sequence[Any],
    least: Mapping[str, float] | None = None,
    noise: float = 0,
) -> str | None:
    """The first disagreement in words, or None.

    `least` has floors for outputs' relative tolerances, and `noise` is one for the absolute.
    """
    for name, want, got in zip(names, expected, actual, strict=True):
        if found := _difference(want, got, (least or {}).get(name, 0), noise):
            return f"output {name!r} {found}"
    return None


def elements(result: Any) -> Array:
    """All that a tensor, a sequence or a map holds, as a vector of one of NumPy's own types."""
    if isinstance(result, dict):
        return _array([result[key] for key in sorted(result)])
    if isinstance(result, list):
        return np.concatenate([*map(elements, result)] or [np.empty(0)])
    return np.empty(0) if result is None else _native(_array(result)).reshape(-1)


def layout(result: Any) -> object:
    """All that there is to a result but its elements."""
    if isinstance(result, dict):
        return sorted(result)
    if isinstance(result, list):
        return tuple(map(layout, result))
    return None if result is None else (_array(result).dtype, np.shape(result))


def _array(value: Any) -> Array:
    """ONNX Runtime gives a map's float32 values as Python's floats."""
    array = np.asarray(value)
    if array.dtype.kind == "U":
        return array.astype(object)
    is_python = array.dtype == dtypes.FLOAT64 and not isinstance(value, np.ndarray | np.generic)
    return array.astype(np.float32) if is_python else array


def _native(array: Array) -> Array:
    if dtypes.is_native(array.dtype) and not dtypes.is_half(array.dtype):
        return array
    with contextlib.suppress(ValueError):  # not an integer type
        return array.astype(np.min_scalar_type(-ml_dtypes.iinfo(array.dtype).max - 1))
    return array.astype(np.float32)


def _difference(want: Any, got: Any, least: float, noise: float) -> str | None:
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return f"has {len(got)} items, expected {len(want)}"
        if not any(isinstance(item, dict) for item in want[:1]):
            found = (_difference(*pair, least, noise) for pair in zip(want, got, strict=True))
            return next(filter(None, found), None)
    if not all(isinstance(side, np.ndarray) for side in (want, got)):
        if layout(want) != layout(got):
            return "has other keys, or is another kind of value"
        if want is None or isinstance(want, list | dict):
            want, got = elements(want), elements(got)
    want, got = np.asarray(want), np.asarray(got)
    if want.shape != got.shape or want.dtype != got.dtype:
        return f"is {got.dtype} {list(got.shape)}, expected {want.dtype} {list(want.shape)}"
    agrees = _is_close(want, got, least, noise)
    if agrees.all():
        return None
    first = np.unravel_index(np.argmin(agrees), want.shape)
    return (
        f"differs in {agrees.size - np.count_nonzero(agrees):,} of {agrees.size:,} elements, "
        f"first at {list(map(int, first))}: {got[first]}, expected {want[first]}"
    )


def typical_size(array: Array) -> float:
    """A sum that cancels is only as exact as its terms, whose size a typical element stands for.

    Fills and masked scores, however many and however large, must not count as typical.
    """
    sample = np.abs(array.flat[:: max(1, array.size // _SAMPLE)])
    sizes, counts = np.unique(sample[np.isfinite(sample) & (sample > 0)], return_counts=True)
    sizes = sizes[counts <= max(1, sample.size // 20)]
    if not sizes.size:
        return 0
    lowest, median = np.quantile(sizes, [0.01, 0.5], method="lower")
    return min(float(median), 50 * float(lowest))  # about the same, for normal values


def _is_close(want: Array, got: Array, least: float = 0, noise: float = 0) -> Array:
    """For each element of two arrays of one shape and type."""
    dtype, want, got = want.dtype, _native(want), _native(got)
    is_same = np.asarray((want == got) | ((want != want) & (got != got)))
    if dtypes.kind(dtype) not in ("float", "complex") or is_same.all():
        return is_same
    tolerance = max(_TOLERANCES.get(dtype.name, _DEFAULT_TOLERANCE), least)
    with np.errstate(all="ignore"):
        absolute = max(tolerance * typical_size(want), noise)
        return np.asarray(is_same | np.isclose(got, want, tolerance, absolute))


def differing(want: Any, got: Any, least: float, noise: float) -> Array:
    """For each of the `elements` of two results with one `layout`."""
    if isinstance(want, list) and want and not isinstance(want[0], dict):
        pairs = zip(want, got, strict=True)
        return np.concatenate([differing(*pair, least, noise) for pair in pairs])
    if not isinstance(want, np.ndarray):
        want, got = elements(want), elements(got)
    return ~_is_close(want, got, least, noise).reshape(-1)
