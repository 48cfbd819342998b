"""A node that holds a call of a PyTorch operator or an array function, inside an ONNX graph."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir

DOMAIN = "strew.aten"
OWN_PREFIX = "strew::"  # of the array functions


def encode(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[onnx_ir.Value], str]:
    """A call's tensors, and the text that says the rest."""
    inputs: list[onnx_ir.Value] = []

    def describe(value: object) -> object:
        if isinstance(value, complex):
            return {"real": value.real, "imag": value.imag}
        assert isinstance(value, onnx_ir.Value) and value.shape is not None
        inputs.append(value)
        labels = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
        return {"input": len(inputs) - 1, "type": value.dtype, "shape": labels}

    return inputs, json.dumps([args, kwargs], default=describe)


def node(
    name: str, inputs: list[onnx_ir.Value], text: str, outputs: list[onnx_ir.Value]
) -> onnx_ir.Node:
    attributes = {"operator": name, "arguments": text}
    return onnx_ir.node("Call", inputs, attributes, domain=DOMAIN, outputs=outputs, version=1)
