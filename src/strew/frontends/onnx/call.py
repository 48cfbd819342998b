"""One ONNX node, as the functions that lower it see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir

from strew.errors import ModelError
from strew.ir.expr import Buffer, Expr, Op, Shape, Value
from strew.ir.indexing import Write
from strew.ir.movement import Read
from strew.ir.program import Program

_REQUIRED = object()


class NotDescribed(Exception):
    """Too little is known before run time to put this node into the IR."""

    def __init__(self, rank: int | None = None) -> None:
        self.rank = rank  # of the output, where that much is known


@dataclass(frozen=True)
class Call:
    node: onnx_ir.Node
    opset: int
    inputs: Sequence[Value | None]
    program: Program

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def tensor(self, position: int) -> Buffer:
        if not self.has(position):
            raise ModelError(f"input {position} is missing")
        value = self.inputs[position]
        if not isinstance(value, Buffer):
            raise NotDescribed
        return value

    def tensors(self) -> list[Buffer]:
        return [self.tensor(position) for position in range(len(self.inputs))]

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name in self.node.attributes:
            if self.node.attributes[name].is_ref():
                raise NotDescribed
            return self.node.attributes[name].value
        if default is _REQUIRED:
            raise ModelError(f"the attribute {name!r} is missing")
        return default

    def numbers(self, position: int) -> Shape:
        """The elements of a short integer input."""
        found = self.program.scalars(self.tensor(position))
        if found is None:
            raise NotDescribed
        return found

    def axes(self, position: int, name: str) -> list[int] | None:
        """Fixed integers that older opsets give as an attribute, and newer ones as an input."""
        if self.has(position):
            return [fixed(number) for number in self.numbers(position)]
        listed = self.attribute(name, None)
        return None if listed is None else list(listed)


def fixed(number: Expr) -> int:
    if number.op is not Op.CONST:
        raise NotDescribed
    return int(number.payload)


Lowering = Callable[[Call], Read | Write | Sequence[Read]]


def label_of(node: onnx_ir.Node) -> str:
    if node.name or not node.outputs:
        return f"{node.op_type} node {node.name!r}"
    return f"the {node.op_type} node that makes {node.outputs[0].name!r}"
