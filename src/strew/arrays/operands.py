"""Turns what callers pass into arrays. PyTorch is touched only if it is already imported."""

import functools
import operator
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from strew.errors import DTypeError, InputError
from strew.frontends.numpy.arguments import check_conversion
from strew.ir import bounds, dtypes
from strew.ir.dtypes import Array, DType

# A NumPy array or a PyTorch tensor. As an argument, also whatever NumPy makes an array of.
Tensor = Any


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def operand(value: object, name: str) -> Tensor:
    if type(value) is np.ndarray or is_torch(value):
        return value
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise DTypeError(f"{name} must be a plain array, got a masked one; use its filled()")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be an array, or convert to one: {error}") from None


def index(value: object, name: str) -> Tensor:
    array = operand(value, name)
    is_empty_list = isinstance(value, list | tuple | range) and not array.size
    return array.astype(np.int64) if is_empty_list else array


def values_for(data: Tensor, value: object, name: str, assigns: bool = False) -> Tensor:
    """Python's numbers take the type of the data. As in NumPy, an assignment may truncate them."""
    if hasattr(value, "dtype"):
        return operand(value, name)
    given, dtype = operand(value, name), dtype_of(data)
    is_whole = dtypes.is_integer(given.dtype) and dtypes.is_integer(dtype)
    if not (is_whole or (assigns and given.dtype.kind in "biuf") or not given.size):
        check_conversion(given.dtype, dtype, name)
    try:
        return np.asarray(value, dtype)
    except (OverflowError, ValueError) as error:
        raise InputError(f"{name} must fit in {dtype}: {error}") from None


def dtype_of(tensor: Tensor) -> DType:
    if isinstance(tensor, np.ndarray):
        dtype: DType = tensor.dtype
        return dtype
    return _named(tensor.dtype)


@functools.cache
def _named(torch_dtype: Hashable) -> DType:
    dtype: DType = np.dtype(str(torch_dtype).removeprefix("torch."))  # ml_dtypes uses these names
    return dtype


def integer(value: Any, name: str) -> int:
    try:
        return value if type(value) is int else operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} must be an integer, got {value!r}") from None


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise DTypeError(f"{name} must be a string, got {value!r}")
    return value


def extent(value: Any, name: str) -> int:
    number = integer(value, name)
    if not 0 <= number <= bounds.MAX_EXTENT:
        raise InputError(f"{name} must be from 0 to 2**48, got {number}")
    return number


def addressable(array: Array, name: str) -> Array:
    """The array itself, unless its bytes are swapped or its strides split an element."""
    dtype = array.dtype
    is_number = dtype.kind in "biufc" or not dtypes.is_native(dtype)
    if not is_number or dtype.char in "gG":
        raise DTypeError(f"{name} must hold booleans or numbers of up to 64 bits, got {dtype}")
    if dtype.isnative and not any(stride % dtype.itemsize for stride in array.strides):
        return array
    return array.astype(dtype.newbyteorder("="), order="C")


def as_array(tensor: Tensor, name: str = "a tensor") -> Array:
    """In the same memory. Only a tensor that is conjugated or negated lazily is copied."""
    if not is_torch(tensor):
        return np.asarray(tensor)
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided:
        found = f"{tensor.layout} on {tensor.device}"
        raise InputError(f"{name} must be a dense tensor on the CPU, got {found}")
    dtype = dtype_of(tensor)
    if not dtypes.is_native(dtype):
        tensor = tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    array: Array = tensor.numpy(force=True).view(dtype)
    return array


def as_tensor(array: Array) -> Tensor:
    torch = sys.modules["torch"]
    if dtypes.is_native(array.dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))
