"""Finds and reads weights, which may lie in files of their own."""

from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir

from strew.errors import ModelError, root_cause
from strew.files import references
from strew.frontends import downloads
from strew.ir.dtypes import Array


def external_tensors(model: onnx_ir.Model) -> Iterator[onnx_ir.ExternalTensor]:
    for top in (model.graph, *(function.graph for function in model.functions.values())):
        tensors = [v.const_value for g in (top, *top.subgraphs()) for v in g.initializers.values()]
        tensors += [a.value for node in top.all_nodes() for a in node.attributes.values()]
        yield from (tensor for tensor in tensors if isinstance(tensor, onnx_ir.ExternalTensor))


def external_tensor(proto: onnx.TensorProto, folder: Path) -> onnx_ir.ExternalTensor:
    try:
        tensor = onnx_ir.serde.deserialize_tensor(proto)
    except onnx_ir.serde.SerdeError as error:
        cause = root_cause(error)
        raise ModelError(f"the weights of {proto.name!r} cannot be read: {cause}") from error
    assert isinstance(tensor, onnx_ir.ExternalTensor)
    attach(tensor, folder)
    return tensor


def weights_folder(proto: onnx.ModelProto, path: Path) -> Path:
    """In a download cache, a model and its weights are links to files that lie together."""
    folder, real = path.absolute().parent, path.resolve().parent
    if not path.is_symlink():
        return folder
    entries = references.locations(proto)
    targets = [(folder / entry.value).resolve() for entry in entries]
    if not targets or not all(target.is_relative_to(real) for target in targets):
        return folder
    for entry, target in zip(entries, targets, strict=True):
        entry.value = target.relative_to(real).as_posix()
    return real


def attach(tensor: onnx_ir.ExternalTensor, folder: Path) -> None:
    tensor.base_dir = folder
    subject = f"the weights of {tensor.name!r}"
    if not isinstance(tensor.location, str) or "\0" in tensor.location:
        raise ModelError(f"{subject} are said to be in {tensor.location!r}, which is no file name")
    path = (folder / tensor.location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ModelError(f"{subject} lie outside the model's folder, in {path}")
    if not path.is_file():
        raise ModelError(f"{subject} are missing: there is no file {path}")
    downloads.check_file(path)
    if path.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise ModelError(f"{subject} are cut short in {path}")
    if tensor.length and tensor.length != tensor.nbytes:
        raise ModelError(f"{subject} take {tensor.nbytes} bytes, but {tensor.length} are declared")


def array_of(tensor: onnx_ir.TensorProtocol) -> Array:
    try:
        array: Array = tensor.numpy()
    except ValueError as error:  # too few bytes, or a file that onnx_ir will not open
        raise ModelError(f"the weights of {tensor.name!r} cannot be read: {error}") from error
    return array
