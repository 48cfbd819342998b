"""Memory for results that are tensors. PyTorch allocates it, so a result can be resized."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from strew.arrays import operands
from strew.backends.cpu.memory import Block, Memory
from strew.ir.dtypes import Array, DType

# From this size on, a block gets huge pages, as in NumPy. Below it, malloc recycles a result.
_LARGE = 4 << 20


class _Storage:
    """A storage that NumPy can look into. `Tensor.numpy` would forbid resizing it for good."""

    def __init__(self, size: int) -> None:
        try:
            self.storage = torch.UntypedStorage(size)
        except RuntimeError as error:
            raise MemoryError(f"cannot allocate {size:,} bytes") from error
        self.address, self.size = self.storage.data_ptr(), size
        data = self.address, False
        self.__array_interface__ = {"shape": (size,), "typestr": "|u1", "data": data, "version": 3}
        if size >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
            skipped = -self.address % mmap.PAGESIZE
            start, length = ctypes.c_void_p(self.address + skipped), ctypes.c_size_t(size - skipped)
            _libc().madvise(start, length, mmap.MADV_HUGEPAGE)

    def references(self) -> tuple[int, int]:
        """From tensors, and from Python."""
        return torch._C._storage_Use_Count(self.storage._cdata), sys.getrefcount(self.storage)


_libc = functools.cache(lambda: ctypes.CDLL(None))
_UNUSED = _Storage(0).references()


class _TensorBlock(Block):
    def __init__(self, size: int) -> None:
        self._owner = _Storage(size)
        self.memory, self.offset, self.size = np.asarray(self._owner), 0, size

    def is_idle(self) -> bool:
        return super().is_idle() and self._owner.references() == _UNUSED

    def is_intact(self) -> bool:
        """A caller may have resized it, shared it with another process, or given it to NumPy."""
        storage = self._owner.storage
        is_same = (storage.data_ptr(), storage.nbytes()) == (self._owner.address, self.size)
        return is_same and storage.resizable() and not storage.is_shared()


class TensorMemory(Memory):
    """`torch.save` writes a whole storage, so a block is never much longer than its tensor."""

    _slack = 1 / 8

    def _block(self, size: int, varies: bool) -> Block:
        return _TensorBlock(size + size // 16 * varies)

    def result_maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        if math.prod(shape) * dtype.itemsize >= _LARGE:
            return self.maker(shape, dtype)
        like = torch.empty((), dtype=operands.torch_dtype(dtype), device="cpu")
        return functools.partial(like.new_empty, shape)


def result_of(array: Array | torch.Tensor) -> torch.Tensor:
    """A tensor that takes over a result's block. A small result has none, and is copied."""
    if not isinstance(array, np.ndarray):
        return array
    owner = getattr(array.base, "base", None)
    if not isinstance(owner, _Storage):
        tensor: torch.Tensor = operands.as_tensor(array)
        return tensor.clone()
    ctypes.memset(owner.address + array.nbytes, 0, owner.size - array.nbytes)  # an earlier result
    tensor = torch.empty(0, dtype=operands.torch_dtype(array.dtype), device="cpu")
    return tensor.set_(owner.storage, 0, array.shape, ())  # without strides, it is row-major


memory = TensorMemory()
fresh_memory = TensorMemory(recycles=False)
