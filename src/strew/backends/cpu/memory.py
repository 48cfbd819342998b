"""Arrays for kernels. Large ones are recycled: fresh pages cost more than most kernels."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from strew import process
from strew.ir.dtypes import Array, DType

_ALIGNMENT = 64
_SMALL = 128 * 1024  # the system allocator recycles these well enough
_MAX_BLOCKS = 64

_lock = process.Lock()


class Block:
    def __init__(self, size: int) -> None:
        self.memory = np.empty(size + _ALIGNMENT, np.uint8)
        self.offset, self.size = -self.memory.ctypes.data % _ALIGNMENT, size

    def is_idle(self) -> bool:
        return _references(self) == _UNUSED

    def is_intact(self) -> bool:
        """Whether it can be used again once it is idle."""
        return True


def _references(block: Block) -> int:
    return sys.getrefcount(block.memory)


# Every view of a block, however indirect, refers to it. At this count there is none.
_UNUSED = _references(Block(0))


class Memory:
    """A block is handed out again only when no array uses it, so results are never overwritten."""

    _slack = 1 / 2  # the share by which a block may be longer than its array

    def __init__(self, recycles: bool = True) -> None:
        self._recycles = recycles
        self._blocks: list[Block] = []  # the most recently used, and so the warmest, is last
        self._most_used = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        if not self._recycles:
            block = self._block(size, varies=False)
            return np.ndarray(shape, dtype, block.memory, block.offset)
        return _lock.call(self._recycled, shape, dtype, size)

    def maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        is_small = math.prod(shape) * dtype.itemsize < _SMALL
        return functools.partial(np.empty if is_small else self.empty, shape, dtype)

    def result_maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        return self.maker(shape, dtype)

    def release(self) -> None:
        """Forget every block. One that is in use lives on in its arrays."""
        _lock.call(self._blocks.clear)
        self._most_used = 0

    def _block(self, size: int, varies: bool) -> Block:
        """`varies` says that an idle block was just too short."""
        return Block(size + size // 16)  # sizes that depend on data vary a little from run to run

    def _recycled(self, shape: tuple[int, ...], dtype: DType, size: int) -> Array:
        longest = size * (1 + self._slack)
        for block in reversed(self._blocks):
            if size <= block.size <= longest and block.is_idle() and block.is_intact():
                self._blocks.remove(block)
                break
        else:
            block = self._allocate(size)
        self._blocks.append(block)
        return np.ndarray(shape, dtype, block.memory, block.offset)

    def _allocate(self, size: int) -> Block:
        """A new block. Idle ones go first, until they hold no more than was ever in use at once."""
        self._blocks[:] = [block for block in self._blocks if block.is_intact()]
        idle = [block for block in self._blocks if block.is_idle()]
        varies = any(size * (1 - self._slack) < block.size < size for block in idle)
        spare = sum(block.size for block in idle)
        in_use = sum(block.size for block in self._blocks) - spare + size
        self._most_used = max(self._most_used, in_use)
        while spare > self._most_used:
            spare -= idle[0].size
            self._blocks.remove(idle.pop(0))
        del self._blocks[: 1 - _MAX_BLOCKS]
        return self._block(size, varies)
