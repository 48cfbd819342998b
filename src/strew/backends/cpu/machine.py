"""The processor, with its threads and its memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from strew.backends.cpu import schedules, sorting
from strew.backends.cpu.kernel import Kernel
from strew.backends.cpu.memory import Memory
from strew.backends.cpu.threads import Pool
from strew.backends.shared.actions import Job, Runner
from strew.backends.shared.machine import Levels, Machine, Sorter
from strew.backends.shared.nests import Nest
from strew.ir.dtypes import Array, DType

# A hub has too large a share of the updates for threads to balance.
_MIN_HUB = 4096
_HUB_SHARE = 1 / 8


@dataclass(unsafe_hash=True)
class Cpu(Machine):
    pool: Pool
    memory: Memory = field(default_factory=Memory)
    piece = 512
    doubles_long_sums = True
    long_group = 48

    def kernel(self, nest: Nest) -> Runner:
        return Kernel(nest, self.pool)

    def scatter_runner(self) -> Callable[..., Any]:
        return schedules.CpuScatter

    def sorter(self, count: int, groups: int, dtype: DType) -> Sorter:
        return sorting.Sorter(count, groups, dtype, self.pool, self.memory)

    def piece_levels(self, count: int, groups: int, dtype: DType) -> Levels | None:
        if count <= schedules.SHORT_SUM:
            return None
        is_long, is_hub = (
            sorting.hub_test(groups, length, dtype, self.pool)
            for length in (schedules.SHORT_SUM, max(_MIN_HUB, int(count * _HUB_SHARE)))
        )
        return lambda offsets: (
            (is_hub(*[offsets] * 4), True) if is_long(*[offsets] * 4) else (0, False)
        )

    def piece_keys(self, offsets: Array, count: int, size: int) -> Array:
        lasts = np.arange(size - 1, count, size, dtype=offsets.dtype)
        return np.searchsorted(offsets[1:], lasts, "right")

    def owners(self, count: int, groups: int, dtype: DType) -> Job:
        return sorting.owners(count, groups, dtype, self.pool)

    def positions(self, mask: Array) -> Array:
        flat = np.flatnonzero(mask)
        if mask.ndim == 1:
            return flat[None]
        # NumPy divides by one number in vectors, several times as fast as `unravel_index`.
        found = self.memory.empty((mask.ndim, len(flat)), flat.dtype)
        for axis in reversed(range(1, mask.ndim)):
            outer, own, extent = found[axis - 1], found[axis], mask.shape[axis]
            np.floor_divide(flat, extent, out=outer)
            np.subtract(flat, np.multiply(outer, extent, out=own), out=own)
            flat = outer.copy() if axis > 1 else outer
        return found

    def running_sum(self, values: Array) -> Array:
        return np.cumsum(values, -1, out=values)

    def on_host(self, array: Array) -> Array:
        return array

    def copy_of(self, array: Array) -> Array:
        return array.copy()
