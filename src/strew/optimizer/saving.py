"""Saves a model whose weights may lie in external files, without loading them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx

from strew import files
from strew.errors import InputError, ModelError
from strew.files import references
from strew.frontends.onnx.loading import ModelSource
from strew.frontends.onnx.weights import external_tensor
from strew.rewriting.importing import program_files

# ONNX Runtime maps a weight straight from its file if it starts on such a boundary.
_ALIGNMENT, _ALIGNED_FROM = 2**16, 2**20


@dataclass(frozen=True)
class Origin:
    """The files that a model came from."""

    path: Path | None
    folder: Path  # where its weights' locations start from
    weights: dict[Path, object]  # each file, with its version when the model was read
    program: list[Path]  # Paddle's or OneFlow's, which ONNX cannot stand in for

    @staticmethod
    def of(source: ModelSource, proto: onnx.ModelProto, folder: Path) -> "Origin":
        path = Path(source).absolute() if isinstance(source, str | os.PathLike) else None
        weights = {file: _version(file) for file in references.weight_files(proto, folder)}
        return Origin(path, folder, weights, [] if path is None else program_files(path))


def check_spared(output: Path, sources: dict[str, list[Path]]) -> None:
    """Refuse an output that is one of these files, which are listed by what they are."""
    for role, paths in sources.items():
        for path in paths:
            if output.exists() and path.exists() and output.samefile(path):
                raise InputError(f"writing {output} would overwrite {role}, {path}")


def save(proto: onnx.ModelProto, origin: Origin, path: Path) -> None:
    """External weights are copied to a data file, unless the model replaces its original."""
    check_spared(
        path, {"the model's weights": [*origin.weights], "part of the model": origin.program}
    )
    used = references.weight_files(proto, origin.folder)
    for file in used:
        if file in origin.weights and _version(file) != origin.weights[file]:
            raise ModelError(f"the weights in {file} have changed since the model was optimized")
    # Rewriting the files that the original reads would break it, and there is no need to.
    place = path.parent.resolve() / path.name
    replaces = origin.path is not None and origin.path.resolve() == place
    is_beside = place.parent == origin.folder.resolve()
    if not used or (is_beside and (replaces or Path(f"{place}.data").resolve() in used)):
        with files.replacing(path) as stream:
            stream.write(proto.SerializeToString())
        return
    moved = onnx.ModelProto()
    moved.CopyFrom(proto)
    with files.replacing_with_companions(path, {*origin.weights, *used}) as staged:
        with Path(f"{staged}.data").open("xb") as stream:
            _move_weights(moved, origin.folder, stream)
        staged.write_bytes(moved.SerializeToString())


def _version(file: Path) -> object:
    if not file.exists():
        return None
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def _move_weights(proto: onnx.ModelProto, folder: Path, stream: BinaryIO) -> None:
    offsets: dict[tuple[str, int], int] = {}  # by the old file and offset
    pairs = [(t, external_tensor(t, folder)) for t in references.stored_tensors(proto)]
    for tensor, old in sorted(pairs, key=lambda pair: -pair[1].nbytes):
        place = str(old.location), old.offset or 0
        if place not in offsets:
            alignment = _ALIGNMENT if old.nbytes >= _ALIGNED_FROM else 64
            stream.write(bytes(-stream.tell() % alignment))
            offsets[place] = stream.tell()
            old.tofile(stream)
        entries = {"location": Path(stream.name).name, "offset": offsets[place]}
        tensor.ClearField("external_data")
        for key, value in (*entries.items(), ("length", old.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
