"""Reads what `flow.save(graph, folder)` writes: a job in MLIR's text, and its weights."""

import ast
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from strew.errors import ModelError
from strew.frontends.foreign.graph import Operator, Type
from strew.ir import dtypes
from strew.ir.dtypes import Array

PROGRAM = "model.mlir"

_TYPES = {"bf16": "bfloat16", "ui8": "uint8", "i1": "bool"}
_TYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_TYPES |= {f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (8, 32, 64)}
_BOOL_CODE = 12
_OPERATOR = re.compile(
    r'\s*(?:([^="]*) = )?"(\w+)\.(\w+)"\(([^)]*)\)(?: \{(.*)\})? : \([^)]*\) -> (.*)'
)
_ATTRIBUTE = re.compile(r'(\w+) = ("[^"]*"|dense<[^>]*>|#\S+<.*?>(?=, \w+ = |$)|\[[^\]]*\]|[^,]*)')
_NUMBER_TYPE = re.compile(r" : (?:[su]?i|b?f)\d+")
_STRUCTURE = re.compile(r"\s*(module|oneflow\.job|oneflow\.return|\}|$)")
_GIVES_BOOL = re.compile(r"logical|less|greater|equal|isnan|isinf|reduce_a(ny|ll)")


def read(folder: Path) -> list[Operator]:
    path = folder / PROGRAM
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    if not any(line.strip().startswith("oneflow.return") for line in lines):
        raise ModelError(f"{path} is not a graph that flow.save wrote, or is cut short")
    masks: set[str] = set()
    operators = [_operator(line, masks, folder) for line in lines if not _STRUCTURE.match(line)]
    others = (operator for operator in operators if operator.name not in ("input", "output"))
    return [*_in_order(operators, "input"), *others, *_in_order(operators, "output")]


def _in_order(operators: list[Operator], name: str) -> list[Operator]:
    """As `build` has them, which only the number at the end of their names shows."""
    found = [operator for operator in operators if operator.name == name]
    found.sort(key=lambda operator: int(operator.attributes["op_name"].rpartition("_")[2]))
    for position, operator in enumerate(found):
        operator.attributes["position"] = position
    return found


def _operator(line: str, masks: set[str], folder: Path) -> Operator:
    found = _OPERATOR.fullmatch(line)
    if found is None:
        raise ModelError(
            f"{folder / PROGRAM} has a line that cannot be read: {line.strip()[:80]!r}"
        )
    named, dialect, name, operands, text, types = found.groups("")
    attributes = {key: _value(value) for key, value in _ATTRIBUTE.findall(text)}
    inputs, results = (
        re.findall(r"%[\w#]+", operands),
        list(map(_type, re.findall(r"tensor<(\w+)>", types))),
    )
    names = re.findall(r"%\w+", named)
    names = (
        names if len(names) == len(results) else [f"{names[0]}#{k}" for k in range(len(results))]
    )
    # Booleans are typed as bytes, so they are known by where they come from.
    code = attributes.get("data_type", attributes.get("dtype"))
    is_mask = (
        code == _BOOL_CODE
        if code
        else _GIVES_BOOL.search(name) or masks.intersection(inputs[name == "where" :])
    )
    if is_mask and results[0].dtype == dtypes.INT8:
        results[0] = Type(dtypes.BOOL, results[0].shape)
        masks.add(names[0])
    if name == "input":
        inputs.clear()
    elif name == "variable":
        attributes["value"] = _weight(folder, attributes["op_name"], results[0])
    name = name if dialect == "oneflow" else f"{dialect}.{name}"
    return Operator(name, inputs, dict(zip(names, results, strict=True)), attributes)


def _type(text: str) -> Type:
    *shape, element = text.split("x")
    return Type(np.dtype(_TYPES[element]), tuple(map(int, shape)))


def _value(text: str) -> Any:
    if bits := re.fullmatch(r"0x(\w+) : f(32|64)", text):  # an infinity or NaN
        return float(np.frombuffer(bytes.fromhex(bits[1]), f">f{int(bits[2]) // 8}")[0])
    plain = _NUMBER_TYPE.sub("", text).removeprefix("dense<").removesuffix(">")
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(plain, plain))
    except (ValueError, SyntaxError):  # of a kind that no converter reads
        return text


def _weight(folder: Path, name: str, type_: Type) -> Array:
    path = folder / name / "out"
    if name.startswith("FreeEagerTensor") and not path.exists():
        raise ModelError(
            f"OneFlow did not save the constant {name}: make it a buffer of the module, or an input"
        )
    if Path(name).name != name or name == ".." or not path.is_file():
        raise ModelError(f"the weights of {name!r} are missing: {folder} has no such folder")
    weight = np.fromfile(path, type_.dtype)
    if weight.size != math.prod(shape := [extent or 0 for extent in type_.shape]):
        raise ModelError(f"{path} is cut short, or holds another graph's weights")
    return weight.reshape(shape)
