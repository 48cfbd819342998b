"""`fill` and `masked_fill`, with the very number that eager PyTorch would write.

The exporter's own translations round a Python number to float32 first, whatever the tensor's type.
"""

from collections.abc import Callable
from typing import Any

import onnx_ir
import torch
from onnx_ir import tensor_adapters

from strew.arrays.operands import as_array
from strew.backends.onnx.builder import computing_type
from strew.errors import InputError
from strew.ir import dtypes

# What ONNX Runtime's Where takes.
_SELECTABLE = frozenset(["float16", "float32", "float64", "int32", "int64", "uint8"])


def fill(op: Any, copy: Callable[..., Any], self: Any, value: Any) -> Any:
    return copy(self, _element(op, value, self.dtype, torch.fill))


def masked_fill(op: Any, self: Any, mask: Any, value: Any) -> Any:
    dtype = self.dtype.numpy()
    value = masked(op, self, value)
    if dtype.name in _SELECTABLE:
        return op.Where(mask, value, self)
    wide = dtypes.INT64 if dtype == dtypes.UINT64 else computing_type(dtype)
    sides = (op.Cast(side, to=onnx_ir.DataType.from_numpy(wide)) for side in (value, self))
    return op.Cast(op.Where(mask, *sides), to=self.dtype)


def masked(op: Any, self: Any, value: Any) -> Any:
    """The element that `masked_fill` writes."""
    return _element(op, value, self.dtype, lambda x, v: x.masked_fill(torch.tensor(True), v))


def _element(op: Any, value: Any, dtype: onnx_ir.DataType, write: Callable[..., Any]) -> Any:
    """Each operator has its own rule for a number that does not fit, so PyTorch is asked."""
    if isinstance(value, onnx_ir.Value):
        result = op.Cast(value, to=dtype)
    else:
        try:
            written = write(torch.zeros((), dtype=tensor_adapters.to_torch_dtype(dtype)), value)
        except RuntimeError as error:
            raise InputError(
                f"the value {value} is refused for {dtype.numpy()}: {error}"
            ) from error
        result = op.Constant(value=onnx_ir.Tensor(as_array(written)))
    result.dtype, result.shape = dtype, onnx_ir.Shape([])
    return result
