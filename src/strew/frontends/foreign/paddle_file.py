"""Reads what `paddle.jit.save` writes: a program in JSON, and its weights in `.pdiparams`."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from strew.errors import ModelError
from strew.frontends import downloads
from strew.frontends.foreign.graph import Operator, Type
from strew.ir.dtypes import Array

_TYPES = {
    "bool": "bool",
    "bf16": "bfloat16",
    "ui8": "uint8",
    "c64": "complex64",
    "c128": "complex128",
}
_TYPES |= {
    f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "float") for bits in (8, 16, 32, 64)
}
_PARAMETER = "p"
# Before each weight: a version, its number of offset tables, another version, and a header's size.
_PREFIX = struct.Struct("<IQIi")


def read(path: Path) -> list[Operator]:
    text = path.read_bytes()
    downloads.check_content(text, path)
    try:
        program = json.loads(text)
        is_program = program["base_code"]["magic"] == "pir"
    except (ValueError, KeyError, TypeError, RecursionError):
        is_program = False
    if not is_program:
        raise ModelError(f"{path} is not a program that paddle.jit.save wrote, or is cut short")
    entries = program["program"]["regions"][0]["blocks"][0]["ops"]
    declared = {
        entry["A"][3]: _type(entry["O"]["TT"]) for entry in entries if entry["#"] == _PARAMETER
    }
    stored = path.with_suffix(".pdiparams")
    if not stored.exists() and path.suffix.isupper():
        stored = path.with_suffix(".PDIPARAMS")
    weights = dict(_weights(stored, declared)) if declared else {}
    return [_operator(entry, weights) for entry in entries]


def _operator(entry: dict[str, Any], weights: dict[str, Array]) -> Operator:
    if entry["#"] == _PARAMETER:
        outputs = {str(entry["O"]["%"]): _type(entry["O"]["TT"])}
        return Operator("parameter", [], outputs, {"value": weights[entry["A"][3]]})
    dialect, _, name = entry["#"].removesuffix("_").partition(".")
    return Operator(
        f"builtin.{name}" if dialect == "0" else name,
        [str(operand["%"]) if operand["%"] else None for operand in entry["I"]],
        {str(result["%"]): _type(result["TT"]) for result in entry["O"]},
        {attribute["N"]: _value(attribute["AT"]) for attribute in entry["A"]},
        is_in_place=entry["#"].endswith("_") and name != "batch_norm",  # that updates statistics
    )


def _type(described: dict[str, Any]) -> Type | None:
    if described["#"] != "0.t_dtensor":
        return None
    element, shape, *_ = described["D"]
    dtype = np.dtype(_TYPES[element["#"].removeprefix("0.t_")])
    return Type(dtype, tuple(None if extent < 0 else extent for extent in shape))


def _value(attribute: dict[str, Any]) -> Any:
    if "VD" in attribute:  # an infinity or NaN
        return float(attribute["VD"])
    value = attribute.get("D")
    return list(map(_value, attribute["D"])) if attribute["#"] == "0.a_array" else value


def _weights(path: Path, declared: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    """They lie in the order of their names."""
    if not path.is_file():
        raise ModelError(f"the program's weights are missing: there is no file {path}")
    data, position = path.read_bytes(), 0
    downloads.check_content(data, path)
    misfit = ModelError(f"{path} is cut short, or holds another program's weights")
    for name, type_ in sorted(declared.items()):
        try:
            *versions, header = _PREFIX.unpack_from(data, position)
            position += _PREFIX.size + header
            weight = np.frombuffer(data, type_.dtype, math.prod(type_.shape), position)
        except (struct.error, ValueError):
            raise misfit from None
        if any(versions):
            raise misfit
        position += weight.nbytes
        yield name, weight.reshape(type_.shape)
    if position != len(data):
        raise misfit
