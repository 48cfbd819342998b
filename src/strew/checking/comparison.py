"""Whether two runs gave the same results, up to the rounding of reordered sums."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir

from strew.errors import StrewError
from strew.ir import dtypes

_TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float64": 1e-9, "complex128": 1e-9}
# Roundings add up over many layers, and ONNX Runtime leaves out some of them.
_OF_WHOLE_MODELS = {onnx_ir.DataType.FLOAT16: 0.05, onnx_ir.DataType.BFLOAT16: 0.12}
_DEFAULT_TOLERANCE = 1e-3
_SAMPLE = 100_000
_NOISE_MARGIN = 10
_MAX_NOISE = 0.01  # of a typical input; more is not rounding


def least_tolerance(model: onnx_ir.Model) -> float:
    """A model that computes in 16 bits is no more exact than that, whatever its outputs' type."""
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    codes = {node.attributes.get_int("to") for node in casts} | {
        v.dtype for v in model.graph.inputs
    }
    return max((least for code, least in _OF_WHOLE_MODELS.items() if code in codes), default=0)


def difference(
    names: Sequence[str],
    expected: Sequence[Any],
    actual: Sequence[Any],
    least: float = 0,
    noise: Sequence[float] = (),
) -> str | None:
    """The first disagreement in words, or None.

    `least` is a floor for the relative tolerance of floats, and `noise` for each output's absolute.
    """
    for name, want, got, floor in zip(
        names, expected, actual, noise or [0] * len(names), strict=True
    ):
        if found := _difference(want, got, least, floor):
            return f"output {name!r} {found}"
    return None


def rounding_noise(
    run: Callable[[Mapping[str, Any]], Sequence[Any]],
    feed: Mapping[str, Any],
    results: Sequence[Any],
) -> list[float]:
    """How far each output moves when the inputs' last bits do. One that cancels is all noise."""
    rng = np.random.default_rng(0)
    scale = max((_typical_size(a.astype(float)) for a in feed.values() if _is_float(a)), default=0)

    def nudged(array: Any) -> Any:
        if not _is_float(array):
            return array
        steps = rng.integers(-2, 3, array.shape) * float(ml_dtypes.finfo(array.dtype).eps)
        is_whole = np.floor(array) == array  # such a number is exact, and may be an index
        return np.asarray(array * (1 + steps * ~is_whole), array.dtype)

    def spread(before: Any, after: Any) -> float:
        if not _is_float(before) or before.shape != after.shape:
            return 0
        moves = np.abs(before.astype(float) - after.astype(float))
        moves = moves[np.isfinite(moves)]
        # Not the largest: a few elements jump where the nudge breaks a tie.
        usual = float(np.quantile(moves, 0.9, method="lower")) if moves.size else 0
        return min(_NOISE_MARGIN * usual, _MAX_NOISE * scale)

    with np.errstate(all="ignore"), contextlib.suppress(StrewError):
        return list(map(spread, results, run({name: nudged(a) for name, a in feed.items()})))
    return []


def _is_float(value: Any) -> bool:
    return isinstance(value, np.ndarray) and dtypes.kind(value.dtype) == "float"


def _difference(want: Any, got: Any, least: float, noise: float = 0) -> str | None:
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return f"has {len(got)} tensors, expected {len(want)}"
        return next(filter(None, map(_difference, want, got, [least] * len(want))), None)
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = list(want.values()), [got[key] for key in want]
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


def _typical_size(array: dtypes.Array) -> float:
    """A sum that cancels is only as exact as its terms, whose size a typical element stands for.

    Fills and masked scores, however many and however large, must not count as typical.
    """
    sample = np.abs(array.flat[:: max(1, array.size // _SAMPLE)])
    sizes, counts = np.unique(sample[np.isfinite(sample) & (sample > 0)], return_counts=True)
    sizes = sizes[counts <= max(1, sample.size // 20)]
    if not sizes.size:
        return 0
    lowest, median = np.quantile(sizes, [0.01, 0.5], method="lower")
    return float(min(median, 50 * lowest))  # about the same, for normally distributed values


def _is_close(want: dtypes.Array, got: dtypes.Array, least: float, noise: float) -> dtypes.Array:
    if dtypes.kind(want.dtype) not in ("float", "complex"):
        return np.asarray((want == got) | ((want != want) & (got != got)))
    tolerance = max(_TOLERANCES.get(want.dtype.name, _DEFAULT_TOLERANCE), least)
    if dtypes.is_half(want.dtype):
        want, got = want.astype(np.float32), got.astype(np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(
            np.isclose(
                got, want, tolerance, max(tolerance * _typical_size(want), noise), equal_nan=True
            )
        )
