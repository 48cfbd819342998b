"""A model's inputs and outputs as it declares them, and the check of what a caller feeds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir

from strew.errors import DTypeError, InputError, ModelError
from strew.frontends.onnx import maps
from strew.frontends.onnx.call import label_of
from strew.frontends.onnx.graphs import fed_inputs
from strew.ir.dtypes import DType


@dataclass(frozen=True)
class NodeArg:
    """As in ONNX Runtime: `type` reads "tensor(float)", and a dynamic extent is a name or None."""

    name: str
    type: str
    shape: list[int | str | None]

    @staticmethod
    def of(value: onnx_ir.Value) -> "NodeArg":
        dims = value.shape or ()
        shape = [(dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in dims]
        declared = maps.hidden_type(value) or onnx_ir.serde.serialize_value(value).type
        return NodeArg(value.name or "", _type_name(declared), shape)


def _type_name(declared: onnx.TypeProto) -> str:
    def element(code: int) -> str:
        return onnx_ir.DataType(code).name.lower()

    match declared.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({element(declared.tensor_type.elem_type)})"
        case "sparse_tensor_type":
            return f"sparse_tensor({element(declared.sparse_tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            pairs = declared.map_type
            return f"map({element(pairs.key_type)},{_type_name(pairs.value_type)})"
    return "undefined"


class Input:
    def __init__(self, value: onnx_ir.Value) -> None:
        self.declared = NodeArg.of(value)
        self.has_default = value.const_value is not None
        self.is_optional = isinstance(value.type, onnx_ir.OptionalType)
        self.dtype: DType | None = None
        if isinstance(value.type, onnx_ir.TensorType):
            if value.type.dtype == onnx_ir.DataType.UNDEFINED:
                raise ModelError(f"input {value.name!r} has no element type")
            self.dtype = value.type.dtype.numpy()
        self._rank = None if value.shape is None else len(value.shape)
        self._fixed = [
            (axis, n) for axis, n in enumerate(self.declared.shape) if isinstance(n, int)
        ]
        users = sorted(value.consumers(), key=lambda node: node.op_type in ("Shape", "Size"))
        self.subject = f"input {value.name!r}" + (f" of {label_of(users[0])}" if users else "")

    def accept(self, given: Any) -> Any:
        """What kernels can read: a contiguous array of the declared type and shape."""
        if self.dtype is None:
            return given
        array = given if type(given) is np.ndarray else self._converted(given)
        if array.dtype != self.dtype:
            is_text = self.dtype.hasobject and array.dtype.kind == "U"
            if array.dtype.newbyteorder("=") != self.dtype and not is_text:
                raise DTypeError(f"{self.subject} must be {self.dtype}, but is {array.dtype}")
            array = array.astype(self.dtype)
        shape = array.shape
        if self._rank is not None and (
            len(shape) != self._rank or any(shape[axis] != n for axis, n in self._fixed)
        ):
            expected = ", ".join(str("?" if n is None else n) for n in self.declared.shape)
            raise InputError(f"{self.subject} must have shape [{expected}], but has {list(shape)}")
        flags = array.flags
        return array if flags.c_contiguous and flags.aligned else array.copy()

    def _converted(self, given: Any) -> Any:
        assert self.dtype is not None
        try:
            array = _as_array(given)
        except (TypeError, ValueError, RuntimeError, BufferError) as error:
            raise DTypeError(f"{self.subject} must be an array: {error}") from error
        # Python's numbers have no width of their own, so they take the model's.
        is_python = isinstance(given, list | tuple | int | float) and not isinstance(
            given, np.generic
        )
        if is_python and (np.can_cast(array.dtype, self.dtype, "same_kind") or not array.size):
            try:
                return np.array(given, self.dtype)
            except OverflowError as error:
                raise DTypeError(f"{self.subject} must be {self.dtype}: {error}") from error
        return array


def _as_array(given: Any) -> Any:
    if hasattr(given, "untyped_storage"):  # NumPy's usual way would forbid resizing the tensor
        return np.from_dlpack(given)
    return np.asarray(given.numpy() if hasattr(given, "is_tensor") else given)


def inputs_of(model: onnx_ir.Model) -> dict[str, Input]:
    return {value.name or "": Input(value) for value in fed_inputs(model)}


def accept_all(inputs: Mapping[str, Input], feed: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(feed, Mapping):
        raise InputError(f"expected a dictionary of inputs by name, got {type(feed).__name__}")
    accepted = {}
    for name, expected in inputs.items():
        if name in feed:
            accepted[name] = expected.accept(feed[name])
        elif expected.is_optional:
            accepted[name] = None
        elif not expected.has_default:
            given = ", ".join(map(repr, feed)) or "nothing"
            raise InputError(f"{expected.subject} is missing; got {given}")
    for name in feed:
        if name not in inputs:
            raise InputError(
                f"the model has no input {name!r}; it has {', '.join(map(repr, inputs))}"
            )
    return accepted
