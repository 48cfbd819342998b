"""Arrays for kernels. Large ones are recycled: fresh pages cost more than most kernels."""

import functools
import math
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from strew.ir.dtypes import Array, DType

_ALIGNMENT = 64
_SMALL = 128 * 1024  # the system allocator recycles these well enough
_MAX_BLOCKS = 64


_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@dataclass(eq=False)
class _Block:
    memory: Array
    offset: int
    size: int


def _references(block: _Block) -> int:
    return sys.getrefcount(block.memory)


# Every view of a block, however indirect, refers to it. At this count there is none.
_UNUSED = _references(_Block(np.empty(0), 0, 0))


class Memory:
    """A block is handed out again only when no array uses it, so results are never overwritten."""

    def __init__(self, recycles: bool = True) -> None:
        self._recycles = recycles
        self._blocks: list[_Block] = []  # the most recently used, and so the warmest, is last
        self._most_used = 0

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL:
            return np.empty(shape, dtype)
        if not self._recycles:
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)
        with _lock:
            for block in reversed(self._blocks):
                if size <= block.size <= size + size // 2 and _references(block) == _UNUSED:
                    self._blocks.remove(block)
                    break
            else:
                block = self._allocate(size)
            self._blocks.append(block)
            return np.ndarray(shape, dtype, block.memory, block.offset)

    def maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        is_small = math.prod(shape) * dtype.itemsize < _SMALL
        return functools.partial(np.empty if is_small else self.empty, shape, dtype)

    def release(self) -> None:
        """Forget every block. One that is in use lives on in its arrays."""
        with _lock:
            self._blocks, self._most_used = [], 0

    def _allocate(self, size: int) -> _Block:
        """A new block. Idle ones go first, until they hold no more than was ever in use at once."""
        idle = [block for block in self._blocks if _references(block) == _UNUSED]
        spare = sum(block.size for block in idle)
        in_use = sum(block.size for block in self._blocks) - spare + size
        self._most_used = max(self._most_used, in_use)
        while spare > self._most_used:
            spare -= idle[0].size
            self._blocks.remove(idle.pop(0))
        del self._blocks[: 1 - _MAX_BLOCKS]
        size += size // 16  # sizes that depend on data vary a little from run to run
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        return _Block(memory, -memory.ctypes.data % _ALIGNMENT, size)
