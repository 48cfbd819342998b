"""Finds out which files an ONNX model keeps its weights in."""

import contextlib
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

MAX_MODEL_BYTES = 2**31  # a model is one protobuf message
# The IR version, which is field 1, and the key of any later field of a ModelProto.
_MODEL_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")
_NOT_A_MODEL = (
    DecodeError,
    json_format.ParseError,
    text_format.ParseError,
    onnx.parser.ParseError,
    ValueError,
)


def messages(root: Message) -> Iterator[Any]:
    """A proto and all those inside it, without metadata, and up to tensors and declarations."""
    yield root
    if not isinstance(root, onnx.TensorProto | onnx.ValueInfoProto):
        for field, value in root.ListFields():
            if field.message_type not in (None, onnx.StringStringEntryProto.DESCRIPTOR):
                for part in [value] if isinstance(value, Message) else value:
                    yield from messages(part)


def stored_tensors(proto: Message) -> list[onnx.TensorProto]:
    """The tensors whose data lies in another file."""
    tensors = (part for part in messages(proto) if isinstance(part, onnx.TensorProto))
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def locations(proto: Message) -> list[onnx.StringStringEntryProto]:
    """The entries that name those files."""
    return [e for t in stored_tensors(proto) for e in t.external_data if e.key == "location"]


def weight_files(proto: Message, folder: Path) -> set[Path]:
    names = {os.fsdecode(entry.value) for entry in locations(proto)}
    return {(folder / name).resolve() for name in names if "\0" not in name}


def format_of(path: Path) -> str | None:
    """How the file is encoded, if it may be a model. The onnx package writes text by extension."""
    with path.open("rb") as stream:
        if _MODEL_START.match(stream.read(3)):
            return "protobuf"
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())


def files_used_by(path: Path, prefix: str, max_bytes: int = MAX_MODEL_BYTES) -> set[Path]:
    """The weight files of any file that is a model, unless no name in it has this prefix."""
    with contextlib.suppress(FileNotFoundError, PermissionError, *_NOT_A_MODEL):
        if path.is_file() and path.stat().st_size <= max_bytes and (encoding := format_of(path)):
            with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as m:
                is_named = m.find(os.fsencode(prefix)) >= 0
            if is_named:
                return weight_files(onnx.load(path, encoding, False), path.parent)
    return set()
