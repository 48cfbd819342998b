"""The scatters and gathers that ONNX also has, under the same names."""

from strew.arrays.calls import call
from strew.arrays.operands import Tensor, index, integer, operand, text, values_for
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
    options = integer(axis, "axis"), text(reduce, "reduce"), bool(include_self)
    tensors = _operands(data, indices, updates, reduce)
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
    tensors = _operands(data, indices, updates, reduce)
    options = _tuple_length(tensors["indices"]), text(reduce, "reduce"), bool(include_self)
    return scatter(lowerings.scatter_nd, options, (), tensors, out)


def gather_elements(data: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """`result[i, j] = data[indices[i, j], j]`, for axis 0."""
    tensors = {"data": operand(data, "data"), "indices": index(indices, "indices")}
    return call(lowerings.gather_elements, (integer(axis, "axis"),), (), tensors)


def gather_nd(data: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    """`result[batch..., i, ...] = data[batch..., *indices[batch..., i], ...]`"""
    tensors = {"data": operand(data, "data"), "indices": index(indices, "indices")}
    options = _tuple_length(tensors["indices"]), integer(batch_dims, "batch_dims")
    return call(lowerings.gather_nd, options, (), tensors)


def take(data: Tensor, indices: Tensor, axis: int | None = 0) -> Tensor:
    """`data[indices]` along an axis, or from the flattened data for None."""
    tensors = {"data": operand(data, "data"), "indices": index(indices, "indices")}
    return call(lowerings.take, (None if axis is None else integer(axis, "axis"),), (), tensors)


def _operands(data: Tensor, indices: Tensor, updates: Tensor, reduce: str) -> dict[str, Tensor]:
    data = operand(data, "data")
    updates = values_for(data, updates, "updates", reduce == "replace")
    return {"data": data, "indices": index(indices, "indices"), "updates": updates}


def _tuple_length(indices: Tensor) -> int:
    return int(indices.shape[-1]) if indices.ndim else 0
