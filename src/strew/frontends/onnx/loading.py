"""Opens a model from a path, bytes or a proto, or says why it cannot."""

import graphlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.external_data_helper
import onnx_ir
from google.protobuf.message import DecodeError

from strew.errors import ModelError, root_cause
from strew.frontends import downloads
from strew.frontends.onnx import editing, maps
from strew.frontends.onnx.graphs import subgraphs
from strew.frontends.onnx.weights import attach, external_tensors, weights_folder

ModelSource = str | os.PathLike[str] | bytes | onnx.ModelProto

MAX_SUBGRAPH_DEPTH = 24
MAX_CALL_DEPTH = 100
MAX_NODES = 1_000_000  # with every function inlined
MAX_DENSE_BYTES = 2**31 - 2**24  # a model is one protobuf message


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
    try:
        _make_dense(proto.graph)
        maps.hide(proto)
        model = onnx_ir.serde.deserialize_model(proto)
        model.graph.sort()
    except (ValueError, TypeError, IndexError, onnx_ir.serde.SerdeError) as error:
        raise ModelError(f"{subject} is not a valid ONNX model: {root_cause(error)}") from error
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    _check_depth([model.graph, *(function.graph for function in model.functions.values())], subject)
    _check_calls(model, subject)
    _check_names(model, subject)
    for tensor in external_tensors(model):
        attach(tensor, folder)
    return model


def _subject(source: ModelSource) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "the model"


def _make_dense(graph: onnx.GraphProto) -> None:
    graph.initializer.extend(map(_dense, graph.sparse_initializer))
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        _make_dense(attribute.g)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    values, places = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    if math.prod(sparse.dims) * values.itemsize > MAX_DENSE_BYTES:
        raise ValueError(f"the sparse tensor {sparse.values.name!r} would take more than 2 GB")
    dense = np.zeros(sparse.dims, values.dtype)
    dense.flat[places if places.ndim == 1 else np.ravel_multi_index(places.T, dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _parse(proto: onnx.ModelProto, data: bytes, subject: str) -> None:
    downloads.check_content(data, subject)
    if not data:
        raise ModelError(f"{subject} is empty")
    try:
        proto.ParseFromString(data)
    except DecodeError as error:
        raise ModelError(f"{subject} is not an ONNX model, or is cut short") from error


def _check_depth(level: list[onnx_ir.Graph], subject: str) -> None:
    for _ in range(MAX_SUBGRAPH_DEPTH + 1):
        level = [inner for outer in level for node in outer for inner in subgraphs(node)]
    if level:
        raise ModelError(f"{subject} nests subgraphs more than {MAX_SUBGRAPH_DEPTH} deep")


def _check_calls(model: onnx_ir.Model, subject: str) -> None:
    """A few functions that each call the next twice stand for more nodes than memory holds."""
    bodies: dict[Any, onnx_ir.Function | onnx_ir.Graph] = {None: model.graph}
    bodies.update(model.functions)
    used = {
        key: [node.op_identifier() for node in body.all_nodes()] for key, body in bodies.items()
    }
    calls = {key: [op for op in ops if op in bodies] for key, ops in used.items()}
    sizes: dict[object, int] = {}
    depths: dict[object, int] = {}
    try:
        for key in graphlib.TopologicalSorter(calls).static_order():
            sizes[key] = sum(sizes.get(op, 1) for op in used[key])
            depths[key] = max((depths[op] + 1 for op in calls[key]), default=0)
    except graphlib.CycleError as error:
        raise ModelError(f"{subject}: the function {error.args[1][0][1]!r} calls itself") from None
    if depths[None] > MAX_CALL_DEPTH:
        raise ModelError(f"{subject} nests functions more than {MAX_CALL_DEPTH} deep")
    if sizes[None] > MAX_NODES:
        raise ModelError(
            f"{subject} has more than {MAX_NODES:,} nodes, with those of its functions"
        )


def _check_names(model: onnx_ir.Model, subject: str) -> None:
    """Protobuf gives bytes for a string that is not UTF-8."""
    names: list[object] = [*editing.all_names(model)]
    for node in model.graph.all_nodes():
        names += (node.op_type, node.domain, *node.attributes)
    if damaged := [name for name in names if isinstance(name, bytes)]:
        raise ModelError(f"{subject} is damaged: the name {min(damaged)!r} is not UTF-8")
