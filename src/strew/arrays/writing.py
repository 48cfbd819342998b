"""`out=`: the result goes to the caller's own memory, which its operands may share."""

import sys
from collections.abc import Hashable, Sequence

import numpy as np

from strew.arrays import frameworks, operands
from strew.arrays.calls import call, run
from strew.arrays.operands import Tensor
from strew.arrays.plans import Lowering
from strew.errors import DTypeError, InputError
from strew.ir.dtypes import Array


def scatter(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    tensors: dict[str, Tensor],
    out: Tensor | None,
) -> Tensor:
    if out is None:
        return call(lowering, options, numbers, tensors)
    if frameworks.is_watched([out, *tensors.values()]):
        return _recorded(lowering, options, numbers, tensors, out)
    return write(lowering, options, numbers, tensors, out)


def write(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    tensors: dict[str, Tensor],
    out: Tensor,
) -> Tensor:
    """Unseen by PyTorch."""
    if type(out) is not np.ndarray and _are_tensors(tensors["data"], out):
        return _to_tensor(lowering, options, numbers, tensors, out)
    arrays: dict[str, Array] = {}
    for name, value in tensors.items():
        if type(value) is not np.ndarray:
            value = operands.converted(value, name, [*arrays.values()], "replace" in options)
        arrays[name] = value
    data, is_data = arrays["data"], tensors["data"] is out
    target = _writable(out, data, is_data)
    if not operands.is_addressable(target):
        target[...] = run(lowering, options, numbers, arrays)
        return out
    in_place = is_data or _is_same_view(data, target)
    for name, array in arrays.items():
        if not (in_place and name == "data") and np.may_share_memory(array, target):
            arrays[name] = _copy(array)
    arrays["out"] = target
    run(lowering, options, numbers, arrays, in_place)
    if target is not out and frameworks.is_torch(out):
        sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def _recorded(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    tensors: dict[str, Tensor],
    out: Tensor,
) -> Tensor:
    """As a result and a copy, which PyTorch can follow."""
    if not frameworks.is_torch(out):
        raise DTypeError(f"out must be a tensor for PyTorch to follow it, got {type(out).__name__}")
    if any(reduce in options for reduce in ("prod", "min", "max")):  # their gradients read these
        tensors = {name: t.clone() if frameworks.is_torch(t) else t for name, t in tensors.items()}
    result = call(lowering, options, numbers, tensors)
    _check_fit(out, result)
    return out.copy_(result)


def _are_tensors(data: Tensor, out: Tensor) -> bool:
    is_plain = operands.is_plain_tensor
    return (is_plain(out) and (data is out or is_plain(data))) or frameworks.is_on_device(data)


def _to_tensor(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    tensors: dict[str, Tensor],
    out: Tensor,
) -> Tensor:
    data = tensors["data"]
    if data is not out:
        if not frameworks.is_torch(out) or out.device != data.device:
            raise DTypeError(f"out must be a tensor on {data.device}, as data is")
        _check_fit(out, data)
    if out.is_conj() or out.is_neg():
        raise InputError("out must be writable, got a lazy view")
    if not out.is_contiguous() and _overlaps_itself(out.shape, out.stride(), 1):
        raise InputError(f"out must not overlap itself, got the strides {list(out.stride())}")
    in_place = data is out or (
        (data.data_ptr(), data.stride()) == (out.data_ptr(), out.stride())
        and not (data.is_conj() or data.is_neg())
    )
    given, (low, high) = dict(tensors), _span(out)
    for name, value in tensors.items():
        if in_place and name == "data":
            continue
        if frameworks.is_torch(value):
            start, stop = _span(value) if value.layout is out.layout else (0, 0)
            if start < high and low < stop:
                given[name] = value.clone()
        elif hasattr(value, "__array__"):
            start, stop = np.lib.array_utils.byte_bounds(array := operands.as_array(value, name))
            if start < high and low < stop:
                given[name] = _copy(array)
    run(lowering, options, numbers, {**given, "out": out}, in_place)
    sys.modules["torch"].autograd.graph.increment_version(out)
    return out


def _span(tensor: Tensor) -> tuple[int, int]:
    """The addresses between which its elements lie."""
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _check_fit(out: Tensor, data: Tensor) -> None:
    if out.dtype != data.dtype:
        raise DTypeError(f"out must be {data.dtype}, as data is, got {out.dtype}")
    if out.shape != data.shape:
        raise InputError(f"out must have data's shape {list(data.shape)}, got {list(out.shape)}")


def _writable(out: Tensor, data: Array, is_data: bool) -> Array:
    if not isinstance(out, np.ndarray) and not frameworks.is_torch(out):
        raise DTypeError(f"out must be an array or a tensor, got {type(out).__name__}")
    target = data if is_data else out if type(out) is np.ndarray else operands.as_array(out, "out")
    if not is_data:
        _check_fit(target, data)
    is_lazy = not isinstance(out, np.ndarray) and (out.is_conj() or out.is_neg())
    flags = target.flags
    if not flags.writeable or is_lazy:
        raise InputError("out must be writable, got a read-only array or a lazy view")
    if not flags.forc and _overlaps_itself(target.shape, target.strides, target.itemsize):
        raise InputError(f"out must not overlap itself, got the strides {list(target.strides)}")
    return target


def _overlaps_itself(shape: Sequence[int], strides: Sequence[int], reach: int) -> bool:
    for step, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and step < reach:
            return True
        reach += step * (extent - 1)
    return False


def _is_same_view(left: Array, right: Array) -> bool:
    return left.strides == right.strides and left.ctypes.data == right.ctypes.data


def _copy(array: Array) -> Array:
    """A broadcast axis stays broadcast."""
    distinct = array[(*(slice(None if step else 1) for step in array.strides), ...)]
    return np.broadcast_to(distinct.copy(), array.shape)
