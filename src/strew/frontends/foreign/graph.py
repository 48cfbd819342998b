"""Builds an ONNX graph from another framework's list of operators."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import Value

from strew.errors import ModelError
from strew.frontends import placeholders
from strew.frontends.numpy.recipes import Recipe
from strew.ir.dtypes import INT32, INT64, Array, DType

OPSET = 20
_IR_VERSION = 10
# The type of their first result does not follow from their operand's.
_OWN_TYPES = {"argmax", "argmin", "cast", "full_like", "nonzero", "numel", "shape", "shape64"}

Attributes = dict[str, Any]
# Takes a Graph, the attributes and the operands. Results that are never used may be left out.
Converter = Callable[..., Any]


class Unsupported(Exception):
    """A known operator, in a mode that is not covered."""


@dataclass(frozen=True)
class Type:
    dtype: DType
    shape: tuple[int | None, ...]


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: Sequence[str | None]
    outputs: Mapping[str, Type | None]  # None for a list of tensors
    attributes: Attributes
    is_in_place: bool = False  # later readers of its first operand see its result


class Graph:
    def __init__(self, framework: str) -> None:
        self._framework, self._label = framework, ""
        self._graph = onnx_ir.Graph([], [], nodes=[], name=framework, opset_imports={"": OPSET})
        self._values: dict[str, Any] = {}
        self._has_gaps = False  # an operator was refused, and so has no results
        self.result = Type(INT64, ())  # of the operator that is being converted

    def __call__(self, op: str, *inputs: Any, outputs: int | None = None, **attributes: Any) -> Any:
        """A Python number takes the type of the first tensor, and a list of them is int64."""
        like = next((x.dtype for x in inputs if isinstance(x, Value) and x.dtype), None)
        dtype = self.result.dtype if like is None else like.numpy()
        operands = [
            x
            if x is None or isinstance(x, Value)
            else self.constant(x, INT64 if isinstance(x, list) else dtype)
            for x in inputs
        ]
        node = self._add(onnx_ir.node(op, operands, attributes, num_outputs=outputs or 1))
        return node.outputs[0] if outputs is None else list(node.outputs)

    def _add(self, node: onnx_ir.Node) -> onnx_ir.Node:
        node.name = f"{self._label}_{len(self._graph)}"
        for position, output in enumerate(node.outputs):
            output.name = f"{node.name}:{position}"
        self._graph.append(node)
        return node

    def constant(self, value: Any, dtype: DType | None = None) -> Value:
        array = np.asarray(value, dtype)
        constant = Value(
            name=f"constant:{len(self._graph.initializers)}", const_value=onnx_ir.Tensor(array)
        )
        self._graph.register_initializer(typed(constant, array.dtype, array.ndim))
        constant.shape = onnx_ir.Shape(array.shape)
        return constant

    def cast(self, value: Value, dtype: DType | None = None) -> Value:
        dtype = dtype or self.result.dtype
        if value.const_value is not None:
            return self.constant(value.const_value.numpy().astype(dtype))
        result: Value = self("Cast", value, to=onnx_ir.DataType.from_numpy(dtype))
        result.dtype, result.shape = onnx_ir.DataType.from_numpy(dtype), value.shape
        return result

    def guarded(self, value: Value, is_wrong: Value, cause: str) -> Value:
        """The value, in a run that fails if any of `is_wrong` is true.

        ONNX has no assertion, so a Gather that is named after the cause goes out of range.
        A value without a type is taken to hold sizes.
        """
        highest = self("ReduceMax", self.cast(is_wrong, INT32), keepdims=0)
        fails = self("Greater", highest, self.constant(0, INT32))  # that of nothing is negative
        zero = self("Gather", [0], self.cast(fails, INT64))
        zero.producer().name += f": {cause}"
        if value.dtype in (None, onnx_ir.DataType.INT64):  # a size's own length must stay known
            result: Value = self("Add", value, zero)
        else:
            result = self("Reshape", value, self("Add", self("Shape", value), zero), allowzero=1)
        result.type, result.shape = value.type, value.shape
        return result

    def aten(self, name: str, *args: Any) -> Value:
        """Indexing, in the terms of the PyTorch operator that does the same."""
        inputs, text = placeholders.encode(args, {})
        return self._add(placeholders.node(name, inputs, text, [Value()])).outputs[0]

    def function(
        self, name: str, options: tuple[Any, ...], numbers: Iterable[Any] = (), **tensors: Value
    ) -> Value:
        """Indexing, in the terms of an array function."""
        text = Recipe(name, options, tuple(tensors)).text
        return self.aten(placeholders.OWN_PREFIX + name, [*tensors.values()], [*numbers], text)

    def input(self, name: str) -> Value:
        value = Value(name=name)
        value.dtype = onnx_ir.DataType.from_numpy(self.result.dtype)
        extents = enumerate(self.result.shape)
        value.shape = onnx_ir.Shape([f"{name}_{k}" if n is None else n for k, n in extents])
        self._graph.inputs.append(value)
        return value

    def output(self, name: str, value: Value) -> Value:
        result: Value = self("Identity", value)
        is_taken = any(name == other.name for other in (*self._graph.inputs, *self._graph.outputs))
        result.name = f"{name}_output_{len(self._graph.outputs)}" if is_taken else name
        self._graph.outputs.append(typed(result, self.result.dtype, len(self.result.shape)))
        return result

    def convert(
        self, operators: Iterable[Operator], table: Mapping[str, Converter]
    ) -> onnx_ir.Model:
        """One error names all that is not supported."""
        refused: dict[str, None] = {}
        for operator in operators:
            self._label = operator.name
            self._has_gaps = bool(refused)
            self.result = next(iter(operator.outputs.values()), None) or self.result
            try:
                if operator.name not in table:
                    raise Unsupported
                self._correct_result(operator)
                results = table[operator.name](
                    self, operator.attributes, *map(self._operand, operator.inputs)
                )
            except Unsupported as mode:
                refused[f"{operator.name} {mode}".strip()] = None
                results = [Value(name="refused") for _ in operator.outputs]
            except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
                if not refused:  # or else it may only have met what those left out
                    raise ModelError(
                        f"the {self._framework} operator {operator.name} is malformed: {error!r}"
                    ) from error
                results = [Value(name="refused") for _ in operator.outputs]
            self._name_results(operator, results)
            if operator.is_in_place and operator.inputs and (first := operator.inputs[0]):
                self._values[first] = self._values[next(iter(operator.outputs))]
        if refused:
            raise ModelError(
                f"these {self._framework} operators are not supported: {', '.join(refused)}. "
                "Rewrite that part of the model, or run it in its framework."
            )
        return onnx_ir.Model(self._graph, ir_version=_IR_VERSION, producer_name="strew")

    def _correct_result(self, operator: Operator) -> None:
        """Paddle declares `any` of floats a float, and what follows as if that were so."""
        for position, name in enumerate(operator.inputs):
            value = self._values.get(name or "")
            if not isinstance(value, Value) or operator.name in _OWN_TYPES:
                continue
            declared = value.meta.get("declared")
            if declared is not None and dtype_of(value) != declared == self.result.dtype:
                if position:
                    raise Unsupported("on a result whose declared type is not its real one")
                self.result = replace(self.result, dtype=dtype_of(value))

    def _operand(self, name: str | None) -> Any:
        if name is not None and name not in self._values and not self._has_gaps:
            raise Unsupported("on a further result of another operator")
        return None if name is None else self._values[name]

    def _name_results(self, operator: Operator, results: Any) -> None:
        is_one = list(operator.outputs.values()) == [None] or not isinstance(results, list)
        pairs = zip(operator.outputs.items(), [results] if is_one else results, strict=False)
        for position, ((name, type_), value) in enumerate(pairs):
            if type_ is not None and value.shape is None:
                typed(value, (type_ if position else self.result).dtype, len(type_.shape))
            self._values[name] = value
            if type_ is not None:
                value.meta.update(extents=type_.shape, declared=type_.dtype)


def typed(value: Value, dtype: DType, rank: int) -> Value:
    """Without extents: a framework's own inference of those is not relied on."""
    value.dtype = onnx_ir.DataType.from_numpy(dtype)
    value.shape = onnx_ir.Shape([None] * rank)
    return value


def dtype_of(value: Value) -> DType:
    assert value.dtype is not None
    return value.dtype.numpy()


def rank_of(value: Value) -> int:
    assert value.shape is not None
    return len(value.shape)


def extent_of(value: Value, axis: int) -> int:
    """One that decides which operators to use."""
    extent: int | None = value.meta["extents"][axis]
    if extent is None:
        raise Unsupported(f"with a dynamic axis {axis}")
    return extent


def may_be_empty(value: Value, axes: Iterable[int]) -> bool:
    extents = value.meta.get("extents")
    return any(not (extents and extents[axis]) for axis in axes)


def fixed(value: Value | list[Value]) -> Array:
    """The elements of an operand that must be known."""
    if isinstance(value, list):
        return np.concatenate(list(map(fixed, value)))
    if value.const_value is None:
        raise Unsupported("with an option that is computed at run time")
    return value.const_value.numpy().reshape(-1)
