"""Element types. They are NumPy's, with bfloat16 and the narrow formats from ml_dtypes."""

from typing import Any, Literal

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType = np.dtype[Any]
Array = npt.NDArray[Any]
Kind = Literal["bool", "signed", "unsigned", "float", "complex", "bits"]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1

_KINDS: dict[str, Kind] = {
    "b": "bool",
    "i": "signed",
    "u": "unsigned",
    "f": "float",
    "c": "complex",
}


def kind(dtype: DType) -> Kind:
    """The family of a type. "bits" (float8, int4 and the like) can be moved but not computed on."""
    if dtype == BFLOAT16:
        return "float"
    return _KINDS.get(dtype.kind, "bits") if is_native(dtype) else "bits"


def is_native(dtype: DType) -> bool:
    """Whether the type is NumPy's own, and so crosses any library's NumPy interface."""
    return dtype.isbuiltin != 2


def is_integer(dtype: DType) -> bool:
    return kind(dtype) in ("signed", "unsigned")


def is_exact(dtype: DType) -> bool:
    return kind(dtype) in ("signed", "unsigned", "bool")


def is_half(dtype: DType) -> bool:
    return dtype in (FLOAT16, BFLOAT16)


def computing(dtype: DType) -> DType:
    """The type that sums and products of these values are kept in."""
    return FLOAT32 if is_half(dtype) else dtype


def counting(largest: int) -> DType:
    """For positions up to this one, with room for a kernel to step past the last."""
    return INT32 if largest < 2**31 - 2**16 else INT64


def limits(dtype: DType) -> tuple[int, int]:
    """The smallest and the largest value of an integer or boolean type."""
    if dtype == BOOL:
        return 0, 1
    bits = 8 * dtype.itemsize
    return (0, 2**bits - 1) if dtype.kind == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def wrap_integer(value: int, dtype: DType) -> int:
    """What two's complement arithmetic in `dtype` makes of an integer."""
    low, high = limits(dtype)
    return (value - low) % (high - low + 1) + low
