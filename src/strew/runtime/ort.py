"""Everything that Strew asks of ONNX Runtime."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnx_ir
import onnxruntime
from onnxruntime.capi import _pybind_state

from strew.errors import BadIndexError, InputError, ModelError, StrewError
from strew.frontends.onnx.inference import element_type
from strew.frontends.onnx.loading import ModelSource
from strew.ir import dtypes
from strew.ir.dtypes import Array
from strew.runtime import forking

# Its errors share no base class.
ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    *(c for c in vars(_pybind_state).values() if isinstance(c, type) and issubclass(c, Exception)),
)

# The last is for a path that is not UTF-8.
_OPENING_ERRORS: tuple[type[Exception], ...] = (*ERRORS, TypeError)
_TYPE_CODES = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
_FATAL_ONLY = 4
# Every supported release takes this opset and this file format, which holds all operators.
_SAFE_OPSET, _IR_VERSION = 22, 10
_BAD_INDEX = re.compile(r"out of data bounds|invalid ind(ex|ice)|out of range value", re.IGNORECASE)
_NO_KERNEL = re.compile(
    r"not supported with|could not find an implementation|MLDataType for: \S+ is not", re.IGNORECASE
)
_FAILED_NODE = re.compile(r"running (\S+) node\. Name:'(.*?)' Status Message: (.*)", re.DOTALL)
_SOURCE_LOCATION = re.compile(r"/\S+\.(?:cc|h):\d+ .*? was false\. ")


def options(threads: int) -> onnxruntime.SessionOptions:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, _FATAL_ONLY
    return settings


def _open(
    model: bytes | Path, settings: onnxruntime.SessionOptions
) -> onnxruntime.InferenceSession:
    try:
        session = onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    except _OPENING_ERRORS as error:
        raise ModelError(f"ONNX Runtime cannot load the model: {_plain(error)}") from error
    session.disable_fallback()
    session._model_bytes = None  # kept only for that fallback, and a second copy of every weight
    forking.owners_of_threads.add(session)
    return session


def share_processors(settings: onnxruntime.SessionOptions) -> None:
    """For one of several sessions that take turns with our kernels."""
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    # A new pool spins until its first run, which would starve the sessions being built after it.
    settings.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    # One arena for all of them, or each would keep its own peak. Weights stay out of it.
    _register_shared_arena()
    settings.add_session_config_entry("session.use_env_allocators", "1")
    settings.add_session_config_entry("session.use_device_allocator_for_initializers", "1")


@functools.cache
def _register_shared_arena() -> None:
    kind = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR
    memory = onnxruntime.OrtMemType.DEFAULT
    with contextlib.suppress(*ERRORS):  # the program has registered one already, which serves
        onnxruntime.create_and_register_allocator(
            onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory), None
        )


def assemble(graph: onnx.GraphProto, opsets: Mapping[str, int]) -> onnx.ModelProto:
    """A model around the graph, at an opset that the installed ONNX Runtime takes."""
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    model = onnx.ModelProto(graph=graph, opset_import=imports, ir_version=_IR_VERSION)
    return with_supported_opset(model)


def with_supported_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    opset = next((entry.version for entry in model.opset_import if entry.domain == ""), 0)
    if takes_opset(opset):
        return model
    try:
        return onnx.version_converter.convert_version(model, _newest_opset())
    except (
        RuntimeError,
        onnx.version_converter.ConvertError,
        onnx.shape_inference.InferenceError,
    ) as error:
        cause = str(error).split("failed: ")[-1]
        raise ModelError(
            f"ONNX Runtime takes opsets up to {_newest_opset()}, and the part of this opset "
            f"{opset} model that it must run cannot be converted: {cause}"
        ) from error


def takes_opset(opset: int) -> bool:
    return opset <= _SAFE_OPSET or opset <= _newest_opset()


def lacks_kernel(error: StrewError) -> bool:
    """Whether ONNX Runtime failed on a valid node, for want of an implementation."""
    return bool(_NO_KERNEL.search(str(error)))


@functools.cache
def _newest_opset() -> int:
    """Found by trying, since a release also knows the schemas of opsets that it refuses."""
    for opset in range(onnx.defs.onnx_opset_version(), _SAFE_OPSET, -1):
        header = f'<ir_version: {_IR_VERSION}, opset_import: ["": {opset}]>'
        model = onnx.parser.parse_model(f"{header} g (float x) => (float y) {{ y = Neg(x) }}")
        with contextlib.suppress(ModelError):
            _open(model.SerializeToString(), options(1))
            return opset
    return _SAFE_OPSET


def to_value(array: Array) -> onnxruntime.OrtValue:
    """The array's own memory, as ONNX Runtime sees it."""
    if dtypes.is_native(array.dtype):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    tensor = onnx_ir.Tensor(array)
    if tensor.dtype.bitwidth < 8:  # NumPy spends a byte on each element, and ONNX packs them
        packed = np.zeros(array.shape, np.uint8)
        packed.flat[: tensor.nbytes] = np.frombuffer(tensor.tobytes(), np.uint8)
    else:
        packed = array.view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(
        packed, element_type(array.dtype)
    )


def _from_value(value: onnxruntime.OrtValue) -> Array:
    code = onnx_ir.DataType(value.element_type())
    if dtypes.is_native(code.numpy()):
        array: Array = value.numpy()
        return array
    if not value.tensor_size_in_bytes():
        return np.empty(value.shape(), code.numpy())
    memory = (ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    memory.owner = value
    if code.bitwidth < 8:
        return onnx_ir.PackedTensor(np.asarray(memory), code, shape=value.shape()).numpy()
    return np.frombuffer(memory, code.numpy()).reshape(value.shape())


class Runner:
    """A session, called with NumPy arrays of any type and raising Strew's errors."""

    def __init__(
        self, model: bytes | Path, settings: onnxruntime.SessionOptions, borrowed: object = None
    ) -> None:
        """`borrowed` holds memory that the session reads, and so must live as long."""
        self._session = session = _open(model, settings)
        self._borrowed = borrowed
        self._run = session._sess.run  # without a layer that checks the names again
        self.output_names = [output.name for output in session.get_outputs()]
        declared = (*session.get_inputs(), *session.get_outputs())
        codes = filter(None, (_TYPE_CODES.get(value.type) for value in declared))
        self._is_plain = all(dtypes.is_native(onnx_ir.DataType(code).numpy()) for code in codes)

    def run(self, feed: Mapping[str, Any]) -> list[Any]:
        try:
            if self._is_plain:
                results: list[Any] = self._run(self.output_names, feed, None)
                return results
            values = {name: to_value(array) for name, array in feed.items()}
            results = self._session.run_with_ort_values(self.output_names, values)
            return [_from_value(value) for value in results]
        except ERRORS as error:
            raise _translated(error) from error


def set_weights_folder(
    settings: onnxruntime.SessionOptions, folder: str | os.PathLike[str]
) -> None:
    """Where a model that is given as bytes has its external weights."""
    key = "session.model_external_initializers_file_folder_path"
    settings.add_session_config_entry(key, os.fsencode(folder))


def reference(model: ModelSource, threads: int = 1) -> Runner:
    """A whole model in stock ONNX Runtime. On several threads its ScatterND loses updates."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return Runner(source if isinstance(source, bytes) else Path(source), options(threads))


def _translated(error: Exception) -> StrewError:
    text = _plain(error)
    if failed := _FAILED_NODE.search(text):
        text = f"{failed[1]} node {failed[2]!r}: {failed[3]}"
    return BadIndexError(text) if _BAD_INDEX.search(text) else InputError(text)


def _plain(error: Exception) -> str:
    return " ".join(_SOURCE_LOCATION.sub("", str(error)).split(" : ", 3)[-1].split())


class Prober:
    """Asks ONNX Runtime for the output types of its own operators, which ONNX does not know."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = {**opsets, "": min(opsets.get("", _SAFE_OPSET), _SAFE_OPSET)}

    def __call__(
        self, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]
    ) -> dict[str, onnx.TypeProto]:
        inputs = [onnx.helper.make_value_info(name, type_) for name, type_ in types.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        model = assemble(onnx.helper.make_graph([node], "probe", inputs, outputs), self._opsets)
        settings = options(1)
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            found = _open(model.SerializeToString(), settings).get_outputs()
        except ModelError:  # reported, if it matters, when the whole segment is loaded
            return {}
        # An empty shape stands for both a scalar and an unknown rank.
        return {
            out.name: onnx.helper.make_tensor_type_proto(_TYPE_CODES[out.type], out.shape or None)
            for out in found
            if out.type in _TYPE_CODES
        }
