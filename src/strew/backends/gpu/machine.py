"""A device that Triton compiles for. PyTorch holds its memory, and does its sorts and scans."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from strew.backends.gpu.kernel import Kernel
from strew.backends.gpu.schedules import GpuScatter
from strew.backends.shared.actions import Job, Runner
from strew.backends.shared.machine import Levels, Machine, Sorter
from strew.backends.shared.nests import Nest
from strew.ir.dtypes import Array, DType

_MAX_FOLD = 256  # steps that one point takes by itself

# Offsets are ours and never change, so a prepared graph waits for this number only once.
_longest_groups = WeakTensorKeyDictionary()


@dataclass(frozen=True)
class _Memory:
    device: torch.device

    def empty(self, shape: tuple[int, ...], dtype: DType) -> torch.Tensor:
        return self.maker(shape, dtype)()

    def maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], torch.Tensor]:
        return functools.partial(
            torch.empty, shape, dtype=getattr(torch, dtype.name), device=self.device
        )

    result_maker = maker


@dataclass(unsafe_hash=True)
class Gpu(Machine):
    device: torch.device
    piece = 64

    def __post_init__(self) -> None:
        self.memory = _Memory(self.device)

    def kernel(self, nest: Nest) -> Runner:
        return Kernel(nest)

    def scatter_runner(self) -> Callable[..., Any]:
        return GpuScatter

    def sorter(self, count: int, groups: int, dtype: DType) -> Sorter:
        def sort(keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
            keys, order = keys.view(-1), None
            if (keys[1:] < keys[:-1]).any():
                keys, order = keys.sort(stable=True)
                order = order.to(keys.dtype)
            firsts = torch.arange(groups + 1, dtype=keys.dtype, device=self.device)
            return torch.searchsorted(keys, firsts, out_int32=dtype.itemsize == 4), order

        return sort

    def piece_levels(self, count: int, groups: int, dtype: DType) -> Levels | None:
        def levels(offsets: torch.Tensor) -> tuple[int, bool]:
            if offsets not in _longest_groups:
                _longest_groups[offsets] = int(offsets.diff().max())
            longest = _longest_groups[offsets]
            found = next(level for level in range(64) if longest <= _MAX_FOLD * self.piece**level)
            return found, found > 0

        return levels if count > _MAX_FOLD else None

    def piece_keys(self, offsets: torch.Tensor, count: int, size: int) -> torch.Tensor:
        lasts = torch.arange(
            size - 1, max(count, size - 1), size, dtype=offsets.dtype, device=self.device
        )
        return torch.searchsorted(offsets[1:], lasts, right=True)

    def owners(self, count: int, groups: int, dtype: DType) -> Job:
        def job(keys: torch.Tensor, offsets: torch.Tensor, *_: torch.Tensor) -> int:
            keys.copy_(self.piece_keys(offsets, count, 1))
            return 0

        return job

    def positions(self, mask: torch.Tensor) -> torch.Tensor:
        return mask.nonzero().T.contiguous()

    def running_sum(self, values: torch.Tensor) -> torch.Tensor:
        return values.cumsum_(-1)

    def on_host(self, array: torch.Tensor) -> Array:
        return array.numpy(force=True)

    def copy_of(self, array: torch.Tensor | Array) -> torch.Tensor:
        return torch.as_tensor(array).to(self.device, copy=True)
