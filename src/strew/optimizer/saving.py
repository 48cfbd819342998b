"""Saves a model whose weights may lie in external files, without loading them."""

import contextlib
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir

from strew import files
from strew.errors import InputError
from strew.frontends.onnx.loading import load_model
from strew.frontends.onnx.weights import external_tensors, stored_tensors

# ONNX Runtime maps a weight straight from its file if it starts on such a boundary.
_ALIGNMENT, _ALIGNED_FROM = 2**16, 2**20


def save(proto: onnx.ModelProto, weights_folder: Path, source: Path | None, path: Path) -> None:
    """External weights are copied to PATH.data, unless the model replaces its `source`."""
    model = load_model(proto, weights_folder)
    tensors = list(external_tensors(model))
    data = path.with_name(f"{path.name}.data")
    in_use = {Path(tensor.path).resolve() for tensor in tensors}
    # Rewriting the files that the source reads would break it, and there is no need to.
    is_beside = path.absolute().parent.resolve() == weights_folder.resolve()
    shares = is_beside and (
        data.resolve() in in_use or (source and source.resolve() == path.resolve())
    )
    if path.resolve() in in_use or (data.resolve() in in_use and not shares):
        raise InputError(f"saving to {path} would overwrite the model's own weights")
    with contextlib.ExitStack() as stack:  # the weights land first, and only if all was written
        stream = stack.enter_context(files.replacing(path))
        if tensors and not shares:
            proto = onnx_ir.serde.serialize_model(model)
            places = _copy(tensors, stack.enter_context(files.replacing(data)))
            for tensor in stored_tensors(proto):
                _repoint(tensor, places, data.name)
        stream.write(proto.SerializeToString())
        stream.flush()


Place = tuple[str, int]  # a file and an offset


def _copy(tensors: list[onnx_ir.ExternalTensor], stream: BinaryIO) -> dict[Place, int]:
    """Gives each weight's new offset."""
    offsets: dict[Place, int] = {}
    for tensor in sorted(tensors, key=lambda tensor: -tensor.nbytes):
        place = str(tensor.location), tensor.offset or 0
        if place not in offsets:
            alignment = _ALIGNMENT if tensor.nbytes >= _ALIGNED_FROM else 64
            stream.write(bytes(-stream.tell() % alignment))
            offsets[place] = stream.tell()
            tensor.tofile(stream)
    return offsets


def _repoint(tensor: onnx.TensorProto, offsets: dict[Place, int], location: str) -> None:
    old = onnx_ir.serde.deserialize_tensor(tensor)
    assert isinstance(old, onnx_ir.ExternalTensor)
    offset = offsets[str(old.location), old.offset or 0]
    tensor.ClearField("external_data")
    for key, value in (("location", location), ("offset", offset), ("length", old.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
