"""Turns what callers pass into arrays."""

import functools
import operator
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from strew.arrays.frameworks import (
    is_symbolic,
    is_torch,
)
from strew.errors import DTypeError, InputError
from strew.frontends.numpy.arguments import check_conversion
from strew.ir import bounds, dtypes
from strew.ir.dtypes import Array, DType

# A NumPy array or a PyTorch tensor. As an argument, also whatever NumPy makes an array of.
Tensor = Any


# The arguments that hold elements for the first argument. All others are indices.
VALUES = frozenset(["updates", "values", "weight"])


def converted(value: Any, name: str, earlier: Sequence[Array], assigns: bool = False) -> Array:
    """An argument as an array. `earlier` are those before it."""
    try:
        array: Array = value.numpy()  # the usual tensor, at the least cost
    except (AttributeError, RuntimeError, TypeError):
        if not earlier or hasattr(value, "dtype"):
            return as_array(value, name)
        if name in VALUES:
            dtype = earlier[0].dtype
            return _numbers(
                value, name, dtypes.computing(dtype) if name == "weight" else dtype, assigns
            )
        return as_array(index(value, name), name)
    return array


def tensor_like(first: Tensor, value: Any, name: str, assigns: bool) -> Tensor:
    """A list, a number or an array that comes after a tensor, as a tensor on the CPU."""
    array = converted(value, name, [np.empty(0, dtype_of(first.dtype))], assigns)
    array = addressable(array, name)
    return as_tensor(array if array.flags.carray else array.copy())


def operand(value: object, name: str) -> Tensor:
    """Something with a shape."""
    return value if type(value) is np.ndarray or is_torch(value) else as_array(value, name)


def index(value: object, name: str) -> Tensor:
    array = operand(value, name)
    is_empty_list = array is not value and not hasattr(value, "dtype") and not array.size
    return array.astype(np.int64) if is_empty_list else array


def _numbers(value: object, name: str, dtype: DType, assigns: bool) -> Array:
    """Python's numbers take the type of the data. As in NumPy, an assignment may truncate them."""
    given = as_array(value, name)
    is_whole = dtypes.is_integer(given.dtype) and dtypes.is_integer(dtype)
    if not (is_whole or (assigns and given.dtype.kind in "biuf") or not given.size):
        check_conversion(given.dtype, dtype, name)
    try:
        return np.asarray(value, dtype)
    except (OverflowError, ValueError) as error:
        raise InputError(f"{name} must fit in {dtype}: {error}") from None


@functools.cache
def dtype_of(torch_dtype: Hashable) -> DType:
    dtype: DType = np.dtype(str(torch_dtype).removeprefix("torch."))  # ml_dtypes uses these names
    return dtype


def integer(value: Any, name: str) -> Any:
    if type(value) is not int and is_torch(value) and not value.is_floating_point():
        value = value.item()
    if is_symbolic(value):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} must be an integer, got {value!r}") from None


def extent(value: Any, name: str) -> int:
    number: int = value if type(value) is int else integer(value, name)
    if not is_symbolic(number) and not 0 <= number <= bounds.MAX_EXTENT:
        raise InputError(f"{name} must be from 0 to 2**48, got {number}")
    return number


def addressable(array: Array, name: str) -> Array:
    """The array itself, unless its bytes are swapped or its strides split an element."""
    dtype = array.dtype
    is_number = dtype.kind in "biufc" or not dtypes.is_native(dtype)
    if not is_number or dtype.char in "gG":
        raise DTypeError(f"{name} must hold booleans or numbers of up to 64 bits, got {dtype}")
    return array if is_addressable(array) else array.astype(dtype.newbyteorder("="), order="C")


def is_addressable(array: Array) -> bool:
    is_whole = array.flags.forc or not any(stride % array.itemsize for stride in array.strides)
    return is_whole and array.dtype.isnative


def as_array(tensor: Tensor, name: str = "a tensor") -> Array:
    """In the same memory. Only a tensor that is conjugated or negated lazily is copied."""
    if not is_torch(tensor):
        return _plain(tensor, name)
    torch = sys.modules["torch"]
    if not tensor.is_cpu or tensor.layout != torch.strided:
        found = f"{tensor.layout} on {tensor.device}"
        raise InputError(f"{name} must be a dense tensor on the CPU, got {found}")
    dtype = dtype_of(tensor.dtype)
    if not dtypes.is_native(dtype):
        tensor = tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}"))
    array: Array = tensor.numpy(force=True).view(dtype)
    return array


def _plain(value: object, name: str) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise DTypeError(f"{name} must be a plain array, got a masked one; use its filled()")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be an array, or convert to one: {error}") from None


def as_tensor(array: Array) -> Tensor:
    torch = sys.modules["torch"]
    if dtypes.is_native(array.dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))
