"""Opens a model from a path, bytes or a proto, or says why it cannot."""

import os
from pathlib import Path

import numpy as np
import onnx
import onnx.external_data_helper
import onnx_ir
from google.protobuf.message import DecodeError

from strew.errors import ModelError
from strew.frontends.onnx.graphs import subgraphs
from strew.frontends.onnx.weights import attach, external_tensors, weights_folder

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

MAX_SUBGRAPH_DEPTH = 24


def read_proto(source: ModelSource, folder: Path | None = None) -> tuple[onnx.ModelProto, Path]:
    """A private copy of the model, and the folder that its external weights' paths start from.

    That is the file's own folder, and otherwise `folder`, by default the working directory.
    """
    proto, folder = onnx.ModelProto(), folder or Path.cwd()
    if isinstance(source, onnx.ModelProto):
        proto.CopyFrom(source)
    elif isinstance(source, bytes):
        _parse(proto, source, _subject(source))
    elif isinstance(source, str | os.PathLike):
        _parse(proto, Path(source).read_bytes(), _subject(source))
        folder = weights_folder(proto, Path(source))
    else:
        raise TypeError(
            f"expected a path, bytes or an onnx.ModelProto, got {type(source).__name__}"
        )
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph outputs"
        raise ModelError(f"{_subject(source)} is not a complete ONNX model: it has no {missing}")
    return proto, folder


def load_model(source: ModelSource, folder: Path | None = None) -> onnx_ir.Model:
    """A private, sorted copy of the model. External weights stay on disk."""
    (proto, folder), subject = read_proto(source, folder), _subject(source)
    proto.graph.initializer.extend(map(_dense, proto.graph.sparse_initializer))
    try:
        model = onnx_ir.serde.deserialize_model(proto)
        model.graph.sort()
    except (ValueError, onnx_ir.serde.SerdeError) as error:
        raise ModelError(f"{subject} is not a valid ONNX model: {_root_cause(error)}") from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _check_depth(model.graph, subject)
    for tensor in external_tensors(model):
        attach(tensor, folder)
    return model


def _subject(source: ModelSource) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the model"


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _parse(proto: onnx.ModelProto, data: bytes, subject: str) -> None:
    if data.startswith(b"version https://git-lfs"):
        raise ModelError(f"{subject} is a Git LFS pointer, not a model: run `git lfs pull`")
    if not data:
        raise ModelError(f"{subject} is empty")
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        raise ModelError(f"{subject} is not an ONNX model, or is cut short") from error


def _root_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _root_cause(error.__cause__)


def _check_depth(graph: onnx_ir.Graph, subject: str) -> None:
    level = [graph]
    for _ in range(MAX_SUBGRAPH_DEPTH + 1):
        level = [inner for outer in level for node in outer for inner in subgraphs(node)]
    if level:
        raise ModelError(f"{subject} nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep")
