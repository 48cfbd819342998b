"""The scatters and gathers that ONNX also has, under the same names."""

from strew.arrays.calls import call
from strew.arrays.operands import Tensor, operand
from strew.arrays.writing import scatter
from strew.frontends.numpy import elements as lowerings


def scatter_elements(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduce: str = "replace",
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """A copy of `data` with `result[indices[i, j], j] reduce= updates[i, j]`, for axis 0."""
    options = axis, reduce, include_self
    tensors = {"data": data, "indices": indices, "updates": updates}
    return scatter(lowerings.scatter_elements, options, (), tensors, out)


def scatter_nd(
    data: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduce: str = "replace",
    include_self: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """A copy of `data` with `result[*indices[i], ...] reduce= updates[i, ...]`."""
    tensors = {"data": data, "indices": indices, "updates": updates}
    options = _tuple_length(indices), reduce, include_self
    return scatter(lowerings.scatter_nd, options, (), tensors, out)


def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """`result[i, j] = data[indices[i, j], j]`, for axis 0."""
    tensors = {"data": data, "indices": indices}
    return call(lowerings.gather_elements, (axis,), (), tensors)


def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """`result[batch..., i, ...] = data[batch..., *indices[batch..., i], ...]`"""
    tensors = {"data": data, "indices": indices}
    options = _tuple_length(indices), batch_dims
    return call(lowerings.gather_nd, options, (), tensors)


def take(data: Tensor, indices: Tensor, axis: int | None = 0) -> Tensor:
    """`data[indices]` along an axis, or from the flattened data for None."""
    tensors = {"data": data, "indices": indices}
    return call(lowerings.take, (axis,), (), tensors)


def _tuple_length(indices: Tensor) -> int:
    shape = operand(indices, "indices").shape
    return int(shape[-1]) if shape else 0
