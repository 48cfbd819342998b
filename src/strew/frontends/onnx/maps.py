"""Carries map types, such as ZipMap's, past onnx_ir, which cannot read them.

While a model is open, such a value has no type, and its metadata holds the real one.
"""

from collections.abc import Iterator

import onnx
import onnx_ir

_KEY = "strew.type"

_Holder = onnx.ModelProto | onnx.GraphProto | onnx.FunctionProto


def hide(model: onnx.ModelProto) -> None:
    for value in _declarations(model):
        if _has_map(value.type):
            value.metadata_props.add(key=_KEY, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def restore(holder: _Holder) -> None:
    for value in _declarations(holder):
        for entry in [entry for entry in value.metadata_props if entry.key == _KEY]:
            value.type.ParseFromString(bytes.fromhex(entry.value))
            value.metadata_props.remove(entry)


def hidden_type(value: onnx_ir.Value) -> onnx.TypeProto | None:
    text = value.metadata_props.get(_KEY)
    return None if text is None else onnx.TypeProto.FromString(bytes.fromhex(text))


def _has_map(declared: onnx.TypeProto) -> bool:
    kind = declared.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _has_map(getattr(declared, kind).elem_type)
    return bool(kind == "map_type")


def _declarations(holder: _Holder) -> Iterator[onnx.ValueInfoProto]:
    if isinstance(holder, onnx.ModelProto):
        inner: list[_Holder] = [holder.graph, *holder.functions]
    else:
        yield from holder.value_info
        if isinstance(holder, onnx.GraphProto):
            yield from (*holder.input, *holder.output)
        inner = [a.g for node in holder.node for a in node.attribute if a.HasField("g")]
    for part in inner:
        yield from _declarations(part)
