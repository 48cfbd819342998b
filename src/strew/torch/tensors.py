"""PyTorch's tensors as NumPy arrays, in the same memory."""

import numpy as np
import torch

from strew.ir import dtypes
from strew.ir.dtypes import Array


def as_array(tensor: torch.Tensor) -> Array:
    """Copies only a tensor that is on another device, or conjugated lazily."""
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = np.dtype(name)  # ml_dtypes uses PyTorch's names
    if dtypes.is_native(dtype):
        return tensor.numpy(force=True)
    return tensor.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy(force=True).view(dtype)
