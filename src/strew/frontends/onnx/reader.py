"""Walks an ONNX graph and builds the program that it means."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import onnx
import onnx_ir

from strew.errors import ModelError, StrewError, at_node, root_cause
from strew.frontends.onnx import bodies, editing, inference, maps
from strew.frontends.onnx.call import Call, Lowering, NotDescribed, label_of
from strew.frontends.onnx.elementwise import ELEMENTWISE, REAL
from strew.frontends.onnx.graphs import captured, fed_inputs, is_op, subgraphs
from strew.frontends.onnx.indexing import GATHERS, SCATTERS
from strew.frontends.onnx.movement import MEASURES, MOVEMENTS
from strew.frontends.onnx.weights import array_of
from strew.ir import dtypes
from strew.ir.dtypes import Array
from strew.ir.expr import Buffer, Expr, Op, Value, const
from strew.ir.indexing import Write
from strew.ir.movement import Read
from strew.ir.program import MAX_EXPRESSION, Program
from strew.ir.statements import Opaque
from strew.ir.vectors import MAX_VECTOR

INDEXING: dict[str, Lowering] = {**GATHERS, **SCATTERS}
_LOWERINGS: dict[str, Lowering] = {**ELEMENTWISE, **MEASURES, **MOVEMENTS, **INDEXING}

MAX_RANK = 32
# An extent that takes more nodes than this to spell gets a symbol instead.
_MAX_EXTENT_SIZE = 150


class Extension(Protocol):
    """Lowers the nodes that an exporter left for Strew.

    With one, inputs' dimensions with one name are read as equal: see `Reader.twins`.
    """

    def takes(self, node: onnx_ir.Node) -> bool: ...

    def type_of(self, value: onnx_ir.Value) -> tuple[dtypes.DType, int] | None:
        """The element type and the rank of a value, if one of its nodes uses it and knows."""

    def lower(self, call: Call) -> Sequence[Buffer]:
        """Add the node's statements to the program, and give its results."""


class Twin(NamedTuple):
    """An input's axis that was given the extent of another input's, which a run must confirm."""

    input: onnx_ir.Value
    axis: int
    extent: Expr


class Reader:
    """Reads a model's graph. An If whose condition is known is replaced by its branch.

    `rewrites` picks the scatters that are to be rewritten as ONNX. With it, the others stay opaque,
    and the statements of subgraphs are read too, each before its node's own.
    """

    def __init__(
        self,
        model: onnx_ir.Model,
        probe: inference.Probe | None = None,
        rewrites: Callable[[onnx_ir.Node], bool] | None = None,
        extension: Extension | None = None,
    ) -> None:
        self._extension = extension
        self.program = Program(is_for_graph=rewrites is not None)
        self.rewrites, self._loop_depth = rewrites, 0
        self._functions = [onnx_ir.serde.serialize_function(f) for f in model.functions.values()]
        self.values: dict[onnx_ir.Value, Value] = {}
        self.tensors: dict[Value, onnx_ir.TensorProtocol] = {}  # constants, and inputs' defaults
        self.twins: list[Twin] = []
        self.model, self._probe = model, probe
        self._types: dict[Value, onnx.TypeProto] = {}  # of the values that are not buffers
        self._read_graph(model.graph)

    def type_of(self, value: Value, names: inference.ExtentNames) -> onnx.TypeProto | None:
        return names.type_of(value) if isinstance(value, Buffer) else self._types.get(value)

    def declared_names(self) -> dict[Expr, str]:
        """What the model calls its inputs' dimensions. Two with one name may still differ."""
        return {
            extent: name
            for declared in self.model.graph.inputs
            if isinstance(buffer := self.values[declared], Buffer)
            for extent, name in _dimension_names(declared, buffer).items()
        }

    def _read_graph(self, graph: onnx_ir.Graph) -> None:
        named: dict[Expr, str] = {}
        for declared in fed_inputs(self.model):
            value = self._declare(declared, _declared_type(declared), inference.ExtentNames(named))
            if self._extension and isinstance(value, Buffer):
                axes = enumerate(value.shape)
                self.twins += [Twin(declared, axis, n) for axis, n in axes if n in named]
                named |= _dimension_names(declared, value)
            self.program.inputs.append(value)
            if declared.const_value is not None:
                self.tensors[value] = declared.const_value
        self._read_nodes(graph)
        self.program.outputs = [
            self._lookup(value, "the graph's outputs") for value in graph.outputs
        ]

    def _read_nodes(self, graph: onnx_ir.Graph) -> None:
        for declared in graph.initializers.values():
            if declared not in self.values and declared.const_value is not None:
                self._add_constant(declared, declared.const_value)
        for node in graph:
            try:
                self._read_node(node)
            except (StrewError, MemoryError, OSError):
                raise
            except Exception as error:  # a damaged file can put any value in any place
                raise ModelError(f"{label_of(node)} is malformed: {root_cause(error)}") from error

    def _read_body(self, call: Call, graph: onnx_ir.Graph) -> list[Value]:
        """Read a subgraph, and give its outputs.

        A loop's state is taken to keep its first rank, unless the body says otherwise.
        """
        shapes, carried = bodies.inputs_of(call, graph)
        outer, start = self.program.scope, len(self.program.statements)
        self._loop_depth += bool(graph.inputs)
        while True:
            self.program.scope = object()
            for declared, known in zip(graph.inputs, shapes, strict=True):
                if known is None:
                    self._declare(
                        declared, _declared_type(declared, False), inference.ExtentNames()
                    )
                else:
                    self._buffer(declared, *known)
            self._read_nodes(graph)
            outputs = [self._lookup(value, label_of(call.node)) for value in graph.outputs]
            changed = [
                k
                for k, position in carried.items()
                if (known := shapes[k])
                and getattr(outputs[position], "rank", None) != len(known[1])
            ]
            if not changed:
                break
            del self.program.statements[start:]
            shapes = [None if k in changed else known for k, known in enumerate(shapes)]
        self._loop_depth -= bool(graph.inputs)
        self.program.scope = outer
        return outputs

    def _lookup(self, value: onnx_ir.Value, user: str) -> Value:
        if value not in self.values:
            raise ModelError(f"{user}: nothing in the model makes {value.name!r}")
        return self.values[value]

    def _declare(
        self, value: onnx_ir.Value, declared: onnx.TypeProto | None, names: inference.ExtentNames
    ) -> Value:
        dtype = None if declared is None else inference.dtype_of(declared)
        shape = None if declared is None else names.shape_of(declared)
        if dtype is not None and shape is not None:
            return self._buffer(value, dtype, shape)
        if self._extension and (known := self._extension.type_of(value)):
            return self._buffer(value, known[0], [None] * known[1])
        self.values[value] = Value(value.name or "")
        if declared is not None:
            self._types[self.values[value]] = inference.without_extents(declared)
        return self.values[value]

    def _buffer(
        self, value: onnx_ir.Value, dtype: dtypes.DType, shape: Sequence[Expr | None]
    ) -> Buffer:
        if len(shape) > MAX_RANK:
            raise ModelError(f"{value.name!r} has rank {len(shape)}; the limit is {MAX_RANK}")
        self.values[value] = buffer = self.program.buffer(value.name or "", dtype, shape)
        return buffer

    def _add_constant(self, value: onnx_ir.Value, tensor: onnx_ir.TensorProtocol) -> None:
        declared = onnx.helper.make_tensor_type_proto(tensor.dtype, tensor.shape.numpy())
        constant = self._declare(value, declared, inference.ExtentNames())
        self.tensors[constant] = tensor
        self.program.constants[constant] = functools.partial(array_of, tensor)

    def _read_node(self, node: onnx_ir.Node) -> None:
        label = label_of(node)
        if is_op(node, ["Constant"]) and "sparse_value" not in node.attributes:
            tensor = onnx_ir.convenience.get_const_tensor(node.outputs[0])
            if tensor is not None:
                return self._add_constant(node.outputs[0], tensor)
        inputs = [None if value is None else self._lookup(value, label) for value in node.inputs]
        call = Call(node, self.model.opset_imports.get("", 1), inputs, self.program)
        if self._extension and self._extension.takes(node):
            return self.values.update(zip(node.outputs, self._extension.lower(call), strict=True))
        # What is known in a loop's body rests on ranks that are confirmed only afterwards.
        may_splice = is_op(node, ["If"]) and not self._loop_depth
        if may_splice and (condition := self._fixed_data(inputs[0])) is not None:
            return self._splice(node, "then_branch" if condition.all() else "else_branch")
        mask = inputs[0] if is_op(node, ["NonZero"]) and inputs else None
        if isinstance(mask, Buffer) and mask.rank and dtypes.kind(mask.dtype) in REAL:
            count = self.program.count_of(mask)
            out = self._buffer(node.outputs[0], dtypes.INT64, [const(mask.rank), count])
            return self.program.add_positions(out, mask, label, node)
        rank = None
        if is_op(node, SCATTERS):
            node.attributes.get_string("reduction")  # raises for another type
        is_checked = node.op_type in INDEXING and node.graph is self.model.graph
        is_skipped = is_op(node, SCATTERS) and self.rewrites is not None and not self.rewrites(node)
        if is_op(node, _LOWERINGS) and not is_skipped:
            try:
                return self._add_lowered(call, _LOWERINGS[node.op_type](call))
            except NotDescribed as unknown:
                rank = unknown.rank
            except StrewError as error:
                if is_checked:
                    raise at_node(error, label) from None
            except (TypeError, ValueError):
                if is_checked:
                    raise
        # Any other node that breaks its rules is left for the runtime to report.
        return self._add_opaque(call, rank)

    def _add_lowered(self, call: Call, lowered: Read | Write | Sequence[Read]) -> None:
        node = call.node
        results = [lowered] if isinstance(lowered, Read | Write) else lowered
        if len(results) != len(node.outputs):
            raise ModelError(f"it has {len(node.outputs)} outputs, expected {len(results)}")
        for result in results:
            self.program.check(result.requires)
            oversized = result.value.size > MAX_EXPRESSION or any(
                extent.size > _MAX_EXTENT_SIZE for extent in result.shape
            )
            if oversized and node.op_type not in INDEXING:
                raise NotDescribed(len(result.shape))
        operands = tuple(value for value in call.inputs if value is not None)
        for value, result in zip(node.outputs, results, strict=True):
            out = self._buffer(value, result.value.dtype, result.shape)
            if isinstance(result, Write):
                self.program.add_write(out, result, label_of(node), operands, node)
            else:
                measures = node.op_type in MEASURES
                self.program.add_read(out, result, label_of(node), operands, node, measures)

    def _add_opaque(self, call: Call, rank: int | None) -> None:
        node, label = call.node, label_of(call.node)
        inner = list(subgraphs(node)) if self.rewrites else []
        results = [result for graph in inner for result in self._read_body(call, graph)]
        used = [value for value in call.inputs if value is not None]
        operands = tuple(dict.fromkeys([*used, *(self._lookup(v, label) for v in captured(node))]))
        names = inference.ExtentNames()
        types = {o.name: known for o in operands if (known := self.type_of(o, names)) is not None}
        data = {
            operand.name: onnx.numpy_helper.from_array(array)
            for operand in used
            if (array := self._fixed_data(operand)) is not None
        }
        proto = onnx_ir.serde.serialize_node(node)
        inferred = inference.infer(
            proto, types, data, self.model.opset_imports, self._probe, self._functions
        )
        outputs = []
        for value in filter(lambda output: output.name, node.outputs):
            declared = inferred.get(value.name or "")
            if declared is None or not declared.ByteSize():
                declared = _declared_type(value, with_shape=False)
            if declared is not None and rank is not None and names.shape_of(declared) is None:
                declared = onnx.helper.make_tensor_type_proto(
                    declared.tensor_type.elem_type, [None] * rank
                )
            outputs.append(self._declare(value, declared, names))
        operands += tuple(results)
        self.program.add(Opaque(tuple(outputs), label=label, operands=operands, origin=node))

    def _fixed_data(self, value: Value | None) -> Array | None:
        """A small tensor's contents, if they are the same on every run."""
        if not isinstance(value, Buffer) or (shape := value.static_shape) is None:
            return None
        if value in self.program.constants:
            return self.program.constants[value]() if math.prod(shape) <= MAX_VECTOR else None
        numbers = self.program.scalars(value)
        if numbers is None or any(number.op is not Op.CONST for number in numbers):
            return None
        return (
            np.array([n.scalar for n in numbers], dtypes.INT64).astype(value.dtype).reshape(shape)
        )

    def _splice(self, node: onnx_ir.Node, name: str) -> None:
        """Put a branch's nodes after its If and drop the If. The walk reads them next."""
        for weight in editing.splice(node, name, self._taken_names):
            assert weight.const_value is not None
            self._add_constant(weight, weight.const_value)

    @functools.cached_property
    def _taken_names(self) -> editing.Names:
        return editing.count_names(self.model)


def _dimension_names(declared: onnx_ir.Value, buffer: Buffer) -> dict[Expr, str]:
    return {
        extent: dim.value
        for extent, dim in zip(buffer.shape, declared.shape or (), strict=False)
        if isinstance(dim, onnx_ir.SymbolicDim) and dim.value and extent.op is Op.DIM
    }


def _declared_type(value: onnx_ir.Value, with_shape: bool = True) -> onnx.TypeProto | None:
    if value.type is None:
        return maps.hidden_type(value)
    declared: onnx.TypeProto = onnx_ir.serde.serialize_value(value).type
    if declared.HasField("tensor_type") and not with_shape:
        declared.tensor_type.ClearField("shape")
    return declared
