"""What PyTorch and Dask are doing with a call's arguments. Neither is imported here."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from strew.errors import InputError


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def has_lazy(*values: object) -> bool:
    """Whether one of these is a Dask array."""
    dask = sys.modules.get("dask.array")
    return dask is not None and any(isinstance(value, dask.Array) for value in values)


def is_watched(values: Iterable[Any]) -> bool:
    """Whether PyTorch must see a call on these: to record it, or for its gradient."""
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    if torch.compiler.is_dynamo_compiling():
        return any(map(is_torch, values))
    tensor, has_tensor = torch.Tensor, False
    for value in values:
        if (kind := type(value)) is np.ndarray:
            continue
        if kind is tensor or kind is torch.nn.Parameter:
            if value.requires_grad and torch.is_grad_enabled():
                return True
            has_tensor = True
        elif isinstance(value, tensor):
            return True
    return has_tensor and is_recording(torch)


def is_triton_forced() -> bool:
    name = os.environ.get("STREW_BACKEND", "")
    if name not in ("", "triton"):
        raise InputError(f"STREW_BACKEND must be triton or not set, got {name!r}")
    return bool(name)


def is_on_device(value: Any) -> bool:
    return (
        type(value) is not np.ndarray
        and is_torch(value)
        and (not value.is_cpu or is_triton_forced())
    )


def is_recording(torch: Any) -> bool:
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


@functools.cache
def torch_openmp() -> ctypes.CDLL | None:
    """The OpenMP library that PyTorch's operators run on, if they do."""
    torch = sys.modules["torch"]
    library = ctypes.CDLL(torch._C.__file__)  # a search here covers all that it loaded
    return library if hasattr(library, "GOMP_parallel") else None


def is_symbolic(number: Any) -> bool:
    """Whether a number may be one that a trace follows, and so must not be looked at."""
    torch = sys.modules.get("torch")
    return torch is not None and (
        torch.compiler.is_dynamo_compiling() or isinstance(number, torch.SymInt)
    )
