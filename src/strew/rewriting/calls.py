"""Calls of PyTorch operators, held in an ONNX graph until the whole graph can be read.

No exporter pass knows such a node, so none can decompose it or fold it away.
"""

import json
from collections.abc import Callable
from typing import Any

import onnx_ir

from strew.errors import StrewError, at_node
from strew.frontends.aten.operators import INDEXING, lower_array_function
from strew.frontends.onnx.call import Call
from strew.frontends.placeholders import DOMAIN, OWN_PREFIX
from strew.ir import movement
from strew.ir.composer import Composer
from strew.ir.dtypes import DType
from strew.ir.expr import Buffer, Expr, Op, const, load
from strew.ir.program import Program

Label = int | str | None  # of an extent. PyTorch traced extents with one label as equal.
# Gives the mask of a `masked_fill` as it is. Like any call, it checks the labels of both tensors.
MASK_OF_FILL = "masked_fill.default"
_LOWERINGS = INDEXING | {MASK_OF_FILL: lambda _, tensor, mask: mask}


def is_call(node: onnx_ir.Node | None) -> bool:
    return node is not None and node.domain == DOMAIN


def _decode(text: str, tensor: Callable[[int, DType, list[Label]], object]) -> Any:
    def restore(entry: dict[str, Any]) -> object:
        if entry.keys() == {"real", "imag"}:
            return complex(entry["real"], entry["imag"])
        if entry.keys() == {"input", "type", "shape"}:
            return tensor(entry["input"], onnx_ir.DataType(entry["type"]).numpy(), entry["shape"])
        return entry

    return json.loads(text, object_hook=restore)


def _lower(compose: Composer, name: str, args: list[Any], kwargs: dict[str, Any]) -> list[Buffer]:
    if name.startswith(OWN_PREFIX):
        return lower_array_function(compose, *args)
    try:
        results = _LOWERINGS[name](compose, *args, **kwargs)
    except StrewError as error:
        raise at_node(error, f"aten.{name.removesuffix('.default')}") from None
    return [results] if isinstance(results, Buffer) else list(results)


def result_types(name: str, text: str) -> list[DType]:
    """Raises if the arguments can never be valid."""
    program = Program()

    def tensor(position: int, dtype: DType, labels: list[Label]) -> Buffer:
        shape = (const(label) if isinstance(label, int) else None for label in labels)
        return program.buffer(f"argument{position}", dtype, shape)

    return [out.dtype for out in _lower(Composer(program, name), name, *_decode(text, tensor))]


def _operand_types(node: onnx_ir.Node) -> list[tuple[DType, int]]:
    types = []
    text = node.attributes.get_string("arguments", "")
    _decode(text, lambda _, dtype, labels: types.append((dtype, len(labels))))
    return types


class Calls:
    """Teaches the ONNX reader these nodes."""

    def __init__(self) -> None:
        self.equal: list[tuple[Expr, Expr]] = []  # extents, each with the one used in its place

    def takes(self, node: onnx_ir.Node) -> bool:
        return is_call(node)

    def type_of(self, value: onnx_ir.Value) -> tuple[DType, int] | None:
        for node, position in value.uses():
            if is_call(node):
                return _operand_types(node)[position]
        return None

    def lower(self, call: Call) -> list[Buffer]:
        name = call.attribute("operator")
        compose = Composer(call.program, name, call.node)
        extents: dict[Label, Expr] = {}

        def tensor(position: int, _: DType, labels: list[Label]) -> Buffer:
            source = call.tensor(position)
            shape = []
            for label, own in zip(labels, source.shape, strict=True):
                is_fixed = isinstance(label, int) and (own.op is Op.DIM or not label)
                common = extents.setdefault(label, const(label) if is_fixed else own)
                shape.append(own if label is None or own.op is Op.CONST else common)
                self.equal += [(own, shape[-1])] * (own is not shape[-1])
            if tuple(shape) == source.shape:
                return source
            message = "a tensor has shape {}, but the program was exported for {}"
            fits = movement.same_shape(source.shape, shape)
            compose.require(fits, message, source.shape, tuple(shape))
            return compose.tabulate(tuple(shape), lambda *place: load(source, place))

        results = _lower(compose, name, *_decode(call.attribute("arguments"), tensor))
        # Each output needs a statement of its own, to be emitted in its place.
        return [compose.copy(result) for result in results]
