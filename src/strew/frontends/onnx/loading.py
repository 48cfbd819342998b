"""Opens a model from a path, bytes or a proto, or says why it cannot."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.external_data_helper
import onnx_ir
from google.protobuf.message import DecodeError

from strew.errors import ModelError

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
        folder = _weights_folder(proto, Path(source))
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
        _attach(tensor, folder)
    return model


def fed_inputs(model: onnx_ir.Model) -> list[onnx_ir.Value]:
    """From IR version 4 on, an initializer that is also an input is only that input's default."""
    return [v for v in model.graph.inputs if v.const_value is None or model.ir_version >= 4]


def subgraphs(node: onnx_ir.Node) -> Iterator[onnx_ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.is_ref():
            continue
        if attribute.type is onnx_ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type is onnx_ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def nested_nodes(node: onnx_ir.Node) -> Iterator[onnx_ir.Node]:
    """The nodes in a node's subgraphs, at any depth."""
    for graph in subgraphs(node):
        yield from graph.all_nodes()


def captured(node: onnx_ir.Node) -> list[onnx_ir.Value]:
    """The outer values that a node's subgraphs use."""
    inner = [graph for owner in (node, *nested_nodes(node)) for graph in subgraphs(owner)]
    used = [value for child in nested_nodes(node) for value in child.inputs if value is not None]
    used += [value for graph in inner for value in graph.outputs]
    local = {value for graph in inner for value in (*graph.inputs, *graph.initializers.values())}
    local.update(value for child in nested_nodes(node) for value in child.outputs)
    return [value for value in dict.fromkeys(used) if value not in local]


def external_tensors(model: onnx_ir.Model) -> Iterator[onnx_ir.ExternalTensor]:
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        tensors = [v.const_value for g in (top, *top.subgraphs()) for v in g.initializers.values()]
        tensors += [a.value for node in top.all_nodes() for a in node.attributes.values()]
        yield from (tensor for tensor in tensors if isinstance(tensor, onnx_ir.ExternalTensor))


def stored_tensors(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    """The tensors whose data lies in another file."""
    tensors = onnx.external_data_helper._get_all_tensors(proto)
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _subject(source: ModelSource) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the model"


def _weights_folder(proto: onnx.ModelProto, path: Path) -> Path:
    """In a download cache, a model and its weights are links to files that lie together."""
    folder, real = path.absolute().parent, path.resolve().parent
    if not path.is_symlink():
        return folder
    entries = [e for t in stored_tensors(proto) for e in t.external_data if e.key == "location"]
    targets = [(folder / entry.value).resolve() for entry in entries]
    if not targets or not all(target.is_relative_to(real) for target in targets):
        return folder
    for entry, target in zip(entries, targets, strict=True):
        entry.value = target.relative_to(real).as_posix()
    return real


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


def _attach(tensor: onnx_ir.ExternalTensor, folder: Path) -> None:
    tensor.base_dir = folder
    path = (folder / tensor.location).resolve()
    subject = f"the weights of {tensor.name!r}"
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(f"{subject} lie outside the model's folder, in {path}")
    if not path.is_file():
        raise ModelError(f"{subject} are missing: there is no file {path}")
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"{subject} are cut short in {path}")
