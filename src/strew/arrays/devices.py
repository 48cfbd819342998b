"""Runs a lowering on tensors, with Triton's kernels."""

import contextlib
from typing import Any

import numpy as np
import torch

from strew.arrays import operands
from strew.arrays.plans import Bound, Form, Lowering, recent, remember
from strew.errors import InputError, StrewError

try:
    import triton

    from strew.backends.gpu.machine import Gpu
except ModuleNotFoundError as missing:
    raise StrewError("tensors on a GPU need Triton: pip install triton") from missing


def run(
    lowering: Lowering,
    options: tuple[Any, ...],
    numbers: tuple[int, ...],
    given: dict[str, Any],
    in_place: bool,
) -> Any:
    first = next(iter(given.values()))
    tensors = [beside(first, value, name, "replace" in options) for name, value in given.items()]
    key = [lowering, options, numbers, in_place, first.device]
    for name, tensor in zip(given, tensors, strict=True):
        key += name, tensor.dtype, tensor.shape, tensor.stride()
    if (bound := recent.get(tuple(key))) is None:
        forms = dict(zip(given, map(_form, tensors), strict=True))
        bound = remember(
            tuple(key), Bound(lowering, options, numbers, forms, in_place, machine(first))
        )
    with _current(first):
        results = (bound.replay and bound.replay(tensors)) or bound(tensors)
    return results[0] if bound.results == 1 else tuple(results[: bound.results])


def machine(tensor: torch.Tensor) -> Gpu:
    if not tensor.is_cuda and not (tensor.is_cpu and triton.knobs.runtime.interpret):
        raise InputError(
            f"Triton needs a CUDA or ROCm device, or TRITON_INTERPRET=1; got {tensor.device}"
        )
    return Gpu(tensor.device)


def beside(first: torch.Tensor, value: Any, name: str, assigns: bool = False) -> torch.Tensor:
    """An argument on the first one's device. As in PyTorch, one on the CPU may be moved there."""
    if not isinstance(value, torch.Tensor):
        value = operands.tensor_like(first, value, name, assigns)
    tensor: torch.Tensor = value
    if tensor.layout != torch.strided or (tensor.device != first.device and not tensor.is_cpu):
        found = f"{tensor.layout} on {tensor.device}"
        raise InputError(f"{name} must be a dense tensor on {first.device}, got {found}")
    if tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor if tensor.device == first.device else tensor.to(first.device)


def _form(tensor: torch.Tensor) -> Form:
    strides = None if tensor.is_contiguous() else tensor.stride()
    return Form(operands.dtype_of(tensor.dtype), tuple(tensor.shape), strides)


def _current(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device. Its interpreter computes masked lanes in NumPy."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else np.errstate(all="ignore")
