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


def converted(value: Any, name: str, earlier: Sequence[Tensor], assigns: bool = False) -> Array:
    """An argument as an array. `earlier` are those before it."""
    if not earlier or hasattr(value, "dtype"):
        return as_array(value, name)
    if name in VALUES:
        dtype = dtype_of(earlier[0].dtype) if is_torch(earlier[0]) else earlier[0].dtype
        return _numbers(
            value, name, dtypes.computing(dtype) if name == "weight" else dtype, assigns
        )
    return as_array(index(value, name), name)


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
    name = str(torch_dtype).removeprefix("torch.")  # ml_dtypes uses these names too
    if name not in np.sctypeDict:
        raise DTypeError(f"tensors of {torch_dtype} are not supported")
    dtype: DType = np.dtype(name)
    return dtype


@functools.cache
def torch_dtype(dtype: DType) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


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


def is_plain_tensor(value: Any) -> bool:
    """Whether it is a tensor whose elements lie in the CPU's memory just as its strides say."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and isinstance(value, torch.Tensor)
        and value.is_cpu
        and value.layout is torch.strided
        and not (value.is_neg() or value.is_conj() or value.is_nested)
    )


def as_array(tensor: Tensor, name: str = "a tensor") -> Array:
    """In the same memory. Only a tensor whose elements are worked out lazily is copied."""
    if is_plain_tensor(tensor):
        return viewed(tensor)
    if not is_torch(tensor):
        return _plain(tensor, name)
    if not tensor.is_cpu or tensor.is_nested or tensor.layout != sys.modules["torch"].strided:
        found = f"{'a nested one' if tensor.is_nested else tensor.layout} on {tensor.device}"
        raise InputError(f"{name} must be a dense tensor on the CPU, got {found}")
    return viewed(tensor.detach().clone())


class _Elements:
    """Shows a tensor to NumPy. `Tensor.numpy` would forbid resizing it for good."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Tensor, dtype: DType) -> None:
        self.tensor, size = tensor, dtype.itemsize
        strides = None if tensor.is_contiguous() else tuple([size * n for n in tensor.stride()])
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tensor.shape,
            "strides": strides,
            "typestr": dtype.str if dtypes.is_native(dtype) else f"V{size}",
        }


def viewed(tensor: Tensor) -> Array:
    """A plain tensor's own memory."""
    dtype = dtype_of(tensor.dtype)
    if not tensor.data_ptr():
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        if not tensor._is_zerotensor():  # autograd's zeros need none
            raise InputError(f"a tensor of shape {list(tensor.shape)} has no memory")
        torch, layout = sys.modules["torch"], (tensor.shape, tensor.stride())
        tensor = torch.empty_strided(*layout, dtype=tensor.dtype, device="cpu").zero_()
    array = np.asarray(_Elements(tensor, dtype))
    return array if array.dtype is dtype else array.view(dtype)


def _plain(value: object, name: str) -> Array:
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise DTypeError(f"{name} must be a plain array, got a masked one; use its filled()")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise InputError(f"{name} must be an array, or convert to one: {error}") from None


def as_tensor(array: Array) -> Tensor:
    """In the same memory."""
    torch = sys.modules["torch"]
    if dtypes.is_native(array.dtype):
        return torch.from_numpy(array)
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(torch_dtype(array.dtype))
