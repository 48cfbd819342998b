"""Adds nodes to a model at its own opset. A node that was added before is used again."""

import contextlib
import itertools
import re
import textwrap
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
import onnx_ir
from onnx_ir import Value

from strew.ir import dtypes
from strew.ir.dtypes import FLOAT32, INT32, INT64, DType

# The first opset in which Slice, Range and TopK take their arguments as tensors.
MIN_OPSET = 11
# Several runtimes compute int64 as int32. As the end of a Slice, this means "to the end".
INT32_MAX = 2**31 - 1
_PREFIX = "strew_"
_MAX_MESSAGE = 200

Detour = Literal["slowness", "lost_nan"]
Operand = Value | int | Sequence[int]  # plain integers become int64 constants


def computing_type(dtype: DType) -> DType:
    """A type that holds every value of `dtype`, and that runtimes have arithmetic for."""
    if dtypes.is_half(dtype):
        return FLOAT32
    if dtypes.kind(dtype) == "bits":
        return INT32 if "int" in dtype.name else FLOAT32
    if dtypes.is_exact(dtype) and dtype not in (INT32, dtypes.UINT64):
        return INT32 if dtype.itemsize < 4 else INT64
    return dtype


def needs_widening(dtype: DType) -> bool:
    """Whether ONNX Runtime's scatters refuse to reduce in this type."""
    return dtypes.is_half(dtype) or dtype == dtypes.BOOL


def is_emitted(node: onnx_ir.Node) -> bool:
    return re.search(rf"(^|/){_PREFIX}{node.op_type}_\d+$", node.name or "") is not None


def is_detour(node: onnx_ir.Node, avoiding: Iterable[Detour]) -> bool:
    plain = node.attributes.get_graph("else_branch") if node.op_type == "If" else None
    marks = tuple(_PREFIX + fault for fault in avoiding)
    return plain is not None and is_emitted(node) and (plain.name or "").startswith(marks)


def _may_have_zeros(shape: Value) -> bool:
    """Whether more than one of these extents may be zero."""
    if shape.const_value is not None:
        return bool(np.count_nonzero(shape.const_value.numpy() == 0) > 1)
    node = shape.producer()
    if node is None or node.op_type != "Concat":
        return node is None or node.op_type in ("Shape", "Slice")
    tensors = (part.const_value for part in node.inputs if part is not None)
    return sum(tensor is None or not tensor.numpy().all() for tensor in tensors) > 1


class Builder:
    def __init__(
        self, model: onnx_ir.Model, taken_names: set[str | None], declares: bool = True
    ) -> None:
        """With `declares`, constants get a declaration too, which an exporter's passes read."""
        self._declares = declares
        self.opset: int = model.opset_imports.get("", 1)
        self._has_free_initializers = model.ir_version >= 4  # before, each had to be an input too
        self.made: set[onnx_ir.Node] = set()
        self._main = self.graph = model.graph  # `graph` is the one that it is at
        self._taken = taken_names
        self._serials = itertools.count()
        self._owner = ""
        self._constants: dict[Hashable, Value] = {}
        self._memos: dict[onnx_ir.Graph, dict[Hashable, Any]] = defaultdict(dict)
        self._memo: ChainMap[Hashable, Any] = ChainMap()
        self._place: Callable[[onnx_ir.Node], None] = model.graph.append

    def move_before(self, node: onnx_ir.Node) -> None:
        """Add the next nodes here. Sort the graph at the end, since nodes are shared."""
        graph = node.graph
        assert graph is not None
        self.graph = graph
        if node not in self.made:  # so that a runtime's errors name it
            self._owner = f"{node.name}/" if node.name else ""
        self._place = lambda new: graph.insert_before(node, new)
        self._memo = ChainMap(self._memos[graph])

    def forget_removed(self) -> None:
        """After dead nodes and constants were dropped, so that none is used again."""
        self._memos.clear()
        self._constants = {key: v for key, v in self._constants.items() if v.uses()}

    def explain(self, value: Value, message: str) -> None:
        """Put a message into the name of a new node, where a runtime's error will show it."""
        node = value.producer()
        assert node is not None
        node.name = f"{textwrap.shorten(message, _MAX_MESSAGE)}/{value.name}"

    def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for this key before, if that is visible from here."""
        if key not in self._memo:
            self._memo[key] = make()
        found: T = self._memo[key]
        return found

    def __call__(self, op: str, *inputs: Operand, **attributes: Any) -> Value:
        return self.several(op, 1, *inputs, **attributes)[0]

    def several(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> Sequence[Value]:
        values = [x if isinstance(x, Value) else self.constant(x) for x in inputs]

        def make() -> Sequence[Value]:
            outputs = [Value(name=self._name(op)) for _ in range(count)]
            name = f"{self._owner}{outputs[0].name}"
            node = onnx_ir.node(op, values, attributes, outputs=outputs, name=name)
            self._place(node)
            self.made.add(node)
            return outputs

        return self.once((op, *values, *attributes.items()), make)

    def constant(self, value: Any, dtype: DType = INT64) -> Value:
        array = np.asarray(value, dtype)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            tensor = onnx_ir.Tensor(array, name=self._name("c"))
            self._constants[key] = made = Value(name=tensor.name, const_value=tensor)
            if self._declares:
                made.type, made.shape = onnx_ir.TensorType(tensor.dtype), tensor.shape
            if self._has_free_initializers:
                self._main.register_initializer(self._constants[key])
            else:
                node = onnx_ir.node(
                    "Constant", [], {"value": tensor}, outputs=[self._constants[key]]
                )
                self._main.append(node)
        return self._constants[key]

    def _name(self, stem: str) -> str:
        names = (f"{_PREFIX}{stem}_{serial}" for serial in self._serials)
        return next(name for name in names if name not in self._taken)

    def copy(self, value: Value) -> Value:
        """An Identity that nothing else shares."""
        with self._inside(None):
            return self("Identity", value)

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        if source == target:
            return value
        code = onnx_ir.DataType.from_numpy(target)
        keeps_infinities = {"saturate": 0} if code.name.startswith("FLOAT8") else {}
        return self("Cast", value, to=int(code), **keeps_infinities)

    def along(self, op: str, value: Value, axes: Sequence[int], **attributes: Any) -> Value:
        """An operator whose axes were an attribute in older opsets."""
        if self.opset >= (13 if op in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self(op, value, list(axes), **attributes)
        return self(op, value, axes=tuple(axes), **attributes)

    def unsqueeze(self, value: Value, *axes: int) -> Value:
        return self.along("Unsqueeze", value, axes) if axes else value

    def squeeze(self, value: Value, *axes: int) -> Value:
        return self.along("Squeeze", value, axes) if axes else value

    def transpose(self, value: Value, axes: Sequence[int]) -> Value:
        return value if list(axes) == sorted(axes) else self("Transpose", value, perm=tuple(axes))

    def concat(self, parts: Sequence[Operand], axis: int = 0) -> Value:
        if len(parts) == 1 and isinstance(parts[0], Value):
            return parts[0]
        return self("Concat", *parts, axis=axis)

    def reshape(self, value: Value, shape: Operand) -> Value:
        shape = shape if isinstance(shape, Value) else self.constant(shape)
        if shape.const_value is not None and shape.const_value.numpy().all():
            return self("Reshape", value, shape)
        if self.opset >= 14:
            return self("Reshape", value, shape, allowzero=1)
        # A zero would copy the input's extent. The extent that -1 stands for is then zero.
        is_zero = self("Equal", shape, 0)
        if not _may_have_zeros(shape):
            return self("Reshape", value, self("Where", is_zero, -1, shape))
        # There can be only one -1. The other empty axes get an element, which Slice cuts off.
        is_first = self("Equal", self("CumSum", self.cast(is_zero, dtypes.BOOL, INT64), 0), 1)
        stand_in = self("Where", is_zero, self("Where", is_first, -1, 1), shape)
        return self("Slice", self("Reshape", value, stand_in), self("Mul", shape, 0), shape)

    def where(
        self, condition: Value, then: Operand, otherwise: Operand, dtype: DType = INT64
    ) -> Value:
        wide = computing_type(dtype) if dtype != dtypes.UINT64 else INT64
        sides = (
            self.cast(x, dtype, wide) if isinstance(x, Value) else x for x in (then, otherwise)
        )
        return self.cast(self("Where", condition, *sides), wide, dtype)

    def extreme(self, op: str, left: Operand, right: Operand) -> Value:
        """Min or Max of integers."""
        if self.opset >= 12:
            return self(op, left, right)
        return self("Where", self("Less" if op == "Min" else "Greater", left, right), left, right)

    def any(self, mask: Value) -> Value:
        """Whether any element is set, as a scalar. Rounding cannot turn a sum of ones into zero."""
        zero, flags = self.constant([0], FLOAT32), self.cast(mask, dtypes.BOOL, FLOAT32)
        # OpenVINO's sum of no elements is whatever its memory held.
        hits = self("ReduceSum", self.concat([self.reshape(flags, [-1]), zero]), keepdims=0)
        return self("Greater", hits, self.constant(0, FLOAT32))

    def length(self, value: Value, axis: int = 0) -> Value:
        """One extent, as a vector of one element. All scalars that meet shapes have that form."""
        return self("Gather", self("Shape", value), [axis])

    def pick(self, vector: Value, positions: Value) -> Value:
        """`vector[positions]` for two vectors. Gather takes five times as long in ONNX Runtime."""
        return self("GatherElements", vector, positions)

    def count_to(self, stop: Value) -> Value:
        if stop.const_value is not None:
            return self("Range", 0, int(stop.const_value.numpy().item()), 1)
        return self("Range", 0, self.squeeze(stop, 0), 1)

    def slice(
        self, value: Value, start: Operand, stop: Operand = (INT32_MAX,), axis: int = 0
    ) -> Value:
        return self("Slice", value, start, stop, [axis])

    def branch(
        self,
        condition: Value | bool,
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
        avoids: Detour | None = "slowness",
    ) -> Sequence[Value]:
        """Whatever a side builds is computed only when that side is taken.

        `otherwise` is right for any condition, in a runtime without the fault that `then` avoids.
        """
        if isinstance(condition, bool):
            return then() if condition else otherwise()
        sides = [self._subgraph([], make) for make in (then, otherwise)]
        if avoids:
            sides[1].name = self._name(avoids)
        count = len(sides[0].outputs)
        return self.several("If", count, condition, then_branch=sides[0], else_branch=sides[1])

    def repeat(
        self,
        condition: Value,
        state: Sequence[tuple[Value, DType]],
        step: Callable[..., Sequence[Value]],
    ) -> Sequence[Value]:
        """While the condition holds, `condition, *state = step(*state)`."""
        types = [INT64, dtypes.BOOL, *(dtype for _, dtype in state)]
        inputs = [
            Value(name=self._name("state"), type=onnx_ir.TensorType(onnx_ir.DataType.from_numpy(t)))
            for t in types
        ]
        inputs[0].shape = inputs[1].shape = onnx_ir.Shape([])
        body = self._subgraph(inputs, lambda: step(*inputs[2:]))
        initial = (value for value, _ in state)
        return self.several("Loop", len(state), INT32_MAX, condition, *initial, body=body)

    def _subgraph(self, inputs: list[Value], make: Callable[[], Sequence[Value]]) -> onnx_ir.Graph:
        graph = onnx_ir.Graph(inputs, [], nodes=[], name=self._name("graph"))
        with self._inside(graph):
            for result in make():
                is_own = result.producer() is not None and result.graph is graph
                graph.outputs.append(
                    result if is_own and result not in graph.outputs else self.copy(result)
                )
        return graph

    @contextlib.contextmanager
    def _inside(self, graph: onnx_ir.Graph | None) -> Iterator[None]:
        """Nodes that are added in this block, to this graph or the current one, are not shared."""
        saved = self._place, self._memo
        self._place = self._place if graph is None else graph.append
        self._memo = self._memo.new_child()
        try:
            yield
        finally:
            self._place, self._memo = saved
