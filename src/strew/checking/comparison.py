"""Whether two runs gave the same results, up to the rounding of reordered sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir

from strew.ir import dtypes

_TOLERANCES = {"float16": 1e-2, "bfloat16": 6e-2, "float64": 1e-9, "complex128": 1e-9}
# Roundings add up over many layers, and ONNX Runtime leaves out some of them.
_OF_WHOLE_MODELS = {onnx_ir.DataType.FLOAT16: 0.05, onnx_ir.DataType.BFLOAT16: 0.12}
_DEFAULT_TOLERANCE = 1e-3
_SAMPLE = 100_000


def least_tolerance(model: onnx_ir.Model) -> float:
    """A model that computes in 16 bits is no more exact than that, whatever its outputs' type."""
    casts = (node for node in model.graph.all_nodes() if node.op_type == "Cast")
    codes = {node.attributes.get_int("to") for node in casts} | {
        v.dtype for v in model.graph.inputs
    }
    return max((least for code, least in _OF_WHOLE_MODELS.items() if code in codes), default=0)


def difference(
    names: Sequence[str], expected: Sequence[Any], actual: Sequence[Any], least: float = 0
) -> str | None:
    """The first disagreement in words, or None. `least` is a floor for the tolerance of floats."""
    for name, want, got in zip(names, expected, actual, strict=True):
        if found := _difference(want, got, least):
            return f"output {name!r} {found}"
    return None


def _difference(want: Any, got: Any, least: float) -> str | None:
    if isinstance(want, list) and isinstance(got, list):
        if len(want) != len(got):
            return f"has {len(got)} tensors, expected {len(want)}"
        return next(filter(None, map(_difference, want, got, [least] * len(want))), None)
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        want, got = list(want.values()), [got[key] for key in want]
    want, got = np.asarray(want), np.asarray(got)
    if want.shape != got.shape or want.dtype != got.dtype:
        return f"is {got.dtype} {list(got.shape)}, expected {want.dtype} {list(want.shape)}"
    agrees = _is_close(want, got, least)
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


def _is_close(want: dtypes.Array, got: dtypes.Array, least: float) -> dtypes.Array:
    if dtypes.kind(want.dtype) not in ("float", "complex"):
        return np.asarray((want == got) | ((want != want) & (got != got)))
    tolerance = max(_TOLERANCES.get(want.dtype.name, _DEFAULT_TOLERANCE), least)
    if dtypes.is_half(want.dtype):
        want, got = want.astype(np.float32), got.astype(np.float32)
    with np.errstate(all="ignore"):
        return np.asarray(
            np.isclose(got, want, tolerance, tolerance * _typical_size(want), equal_nan=True)
        )
