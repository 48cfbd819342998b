"""What each output of a graph depends on: which inputs, which roundings and which constants."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir
from onnx_ir import DataType

from strew.checking.comparison import least_tolerance
from strew.frontends.onnx.graphs import is_op, subgraphs
from strew.frontends.onnx.indexing import GATHERS, SCATTERS
from strew.frontends.onnx.movement import MEASURES, MOVEMENTS
from strew.frontends.onnx.reader import Reader
from strew.frontends.onnx.weights import array_of
from strew.ir import dtypes
from strew.ir.dtypes import DType
from strew.ir.expr import ZERO, Buffer

# The operands whose size decides how much memory or time an operator takes.
_SIZES = {
    **dict.fromkeys(["ConstantOfShape", "Range", "Loop"], slice(None)),
    **dict.fromkeys(["HannWindow", "HammingWindow", "BlackmanWindow"], slice(None)),
    **dict.fromkeys(["Expand", "Tile", "OneHot", "Pad", "Upsample", "DFT"], slice(1, 2)),
    **dict.fromkeys(["Resize", "Col2Im", "AffineGrid", "CenterCropPad", "STFT"], slice(1, None)),
    "MelWeightMatrix": slice(0, 2),
    "MaxUnpool": slice(2, None),
    "RoiAlign": slice(1, 2),
}
# Those whose values decide the shape of its result.
_SHAPES = {
    **_SIZES,
    **dict.fromkeys(["NonZero", "Unique", "NonMaxSuppression"], slice(None)),
    **dict.fromkeys(["Compress", "Slice", "Reshape", "Split", "TopK"], slice(1, None)),
    "If": slice(0, 1),
}
_MOVES = {*MOVEMENTS, *GATHERS} - {"Range", "ReduceSum"}
_TESTS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "IsInf"}
_ROUNDED = {DataType[name] for name in "FLOAT16 BFLOAT16 FLOAT DOUBLE COMPLEX64 COMPLEX128".split()}
_LOOP_TRIPS = 25  # not known, and enough to reach the widest tolerance
_MAX_CONSTANT_SIZE, _MAX_CONSTANTS = 1024, 4


@dataclass(frozen=True)
class Sources:
    """Of one value. A set of inputs has a bit for each."""

    values: int = 0  # the inputs whose elements it depends on
    extents: int = 0  # those whose elements its shape depends on
    magnitudes: int = 0  # those that it may grow with
    is_fixed: bool = True  # not even an input's shape matters
    is_fill: bool = True  # that may decide how many elements it has, but not what they are
    roundings: Mapping[DType, int] = field(default_factory=dict)  # the most on any path, by type
    constants: tuple[float, ...] = ()  # that it is made of, if no input's elements matter

    def __or__(self, other: "Sources") -> "Sources":
        roundings = {**self.roundings}
        for dtype, count in other.roundings.items():
            roundings[dtype] = max(count, roundings.get(dtype, 0))
        return Sources(
            self.values | other.values,
            self.extents | other.extents,
            self.magnitudes | other.magnitudes,
            self.is_fixed and other.is_fixed,
            self.is_fill and other.is_fill,
            roundings,
            (*self.constants, *other.constants)[:_MAX_CONSTANTS],
        )


class Dependence:
    """`types` are element types that inference has found. They go before the declared ones."""

    def __init__(
        self, graph: onnx_ir.Graph, types: Mapping[onnx_ir.Value, DataType] | None = None
    ) -> None:
        self._types: dict[onnx_ir.Value, DataType | None] = {**(types or {})}
        inputs = [value for value in graph.inputs if value.const_value is None]
        self._sources = {v: _of_input(1 << k) for k, v in enumerate(inputs)}
        self._sizing = 0
        self.constants: dict[float, None] = {}  # that the inputs' elements meet, in order
        self._walk(graph, 1)
        self.outputs = {value.name or "": self._of(value) for value in graph.outputs}
        self.sizing_inputs = {v.name or "" for k, v in enumerate(inputs) if self._sizing >> k & 1}

    @staticmethod
    def of(reader: Reader) -> "Dependence":
        buffers = {declared: v for declared, v in reader.values.items() if isinstance(v, Buffer)}
        types = {declared: DataType.from_numpy(v.dtype) for declared, v in buffers.items()}
        found = Dependence(reader.model.graph, types)
        for output in reader.model.graph.outputs:
            if output in buffers and ZERO in buffers[output].shape:  # empty for all inputs
                found.outputs[output.name or ""] = Sources()
        return found

    def tolerances(self) -> dict[str, float]:
        """The least relative one for each output."""
        return {name: least_tolerance(s.roundings) for name, s in self.outputs.items()}

    def _walk(self, graph: onnx_ir.Graph, trips: int) -> None:
        for node in graph:
            operands = node.inputs[:1] if is_op(node, ["CastLike"]) else node.inputs
            whole = self._joined(operands)
            if is_op(node, _SHAPES):
                shaping = self._joined(node.inputs[_SHAPES[node.op_type]]).values
                whole = replace(whole, extents=whole.extents | shaping)
            if is_op(node, _SIZES):
                self._sizing |= self._joined(node.inputs[_SIZES[node.op_type]]).magnitudes
            if node.domain not in ("", "ai.onnx.ml"):  # any integer may be a length to it
                counts = (v for v in node.inputs if (t := self._type_of(v)) and t.is_integer())
                self._sizing |= self._joined(counts).magnitudes
            bodies = list(subgraphs(node))
            for body in bodies:
                self._sources.update(dict.fromkeys(body.inputs, whole))
                self._walk(body, _LOOP_TRIPS if body.inputs else trips)
            if bodies:
                self._leave(node, bodies, whole)
            else:
                for output in node.outputs:
                    self._sources[output] = self._through(node, output, whole, trips)

    def _leave(self, node: onnx_ir.Node, bodies: list[onnx_ir.Graph], whole: Sources) -> None:
        for k, output in enumerate(node.outputs):
            part = slice(k, k + 1) if is_op(node, ["If"]) else slice(None)
            results = [value for body in bodies for value in list(body.outputs)[part]]
            self._sources[output] = sources = whole | self._joined(results)
            if is_op(node, ["Loop"]):  # its body decides when it ends
                self._sizing |= sources.values

    def _through(
        self, node: onnx_ir.Node, output: onnx_ir.Value, whole: Sources, trips: int
    ) -> Sources:
        if is_op(node, MEASURES):
            return Sources(whole.extents, is_fixed=whole.is_fixed, is_fill=whole.is_fixed)
        dtype = self._types[output] = self._type_of(output) or self._guessed_type(node)
        moves = is_op(node, _MOVES)
        if not whole.values:
            data = self._joined(node.inputs[:1]) if moves and node.op_type != "Concat" else whole
            data = Sources() if is_op(node, ["ConstantOfShape"]) else data
            constants = (*_attribute_constants(node), *data.constants)
            return replace(whole, is_fill=data.is_fill, constants=constants)
        if not moves and not is_op(node, SCATTERS):
            self.constants.update(dict.fromkeys((*whole.constants, *_attribute_constants(node))))
        roundings = {**whole.roundings}
        if dtype is None:
            roundings.setdefault(dtypes.FLOAT64, 0)
        elif dtype.is_integer() or dtype == DataType.BOOL:  # an error changes it wholly, or not
            roundings = dict.fromkeys(roundings, 0)
        elif dtype in _ROUNDED and not moves and not self._widens(node, dtype):
            roundings[dtype.numpy()] = roundings.get(dtype.numpy(), 0) + trips
        magnitudes = 0 if dtype == DataType.BOOL else whole.magnitudes
        return Sources(whole.values, whole.extents, magnitudes, False, False, roundings)

    def _widens(self, node: onnx_ir.Node, dtype: DataType) -> bool:
        before = self._type_of(node.inputs[0]) if is_op(node, ["Cast", "CastLike"]) else None
        return before is not None and np.can_cast(before.numpy(), dtype.numpy())

    def _type_of(self, value: onnx_ir.Value | None) -> DataType | None:
        if value is None:
            return None
        is_tensor = isinstance(value.type, onnx_ir.TensorType)
        return self._types.get(value) or (value.dtype if is_tensor else None) or None

    def _guessed_type(self, node: onnx_ir.Node) -> DataType | None:
        """Where inference does not reach, as in a subgraph."""
        if is_op(node, ["Cast"]):
            return next((t for t in DataType if t == node.attributes.get_int("to")), None) or None
        if is_op(node, _TESTS):
            return DataType.BOOL
        operands = node.inputs[is_op(node, ["CastLike", "Where"]) :]
        return self._type_of(operands[0]) if operands else None

    def _joined(self, values: Iterable[onnx_ir.Value | None]) -> Sources:
        parts = [self._of(value) for value in values if value is not None]
        return functools.reduce(Sources.__or__, parts) if parts else Sources()

    def _of(self, value: onnx_ir.Value) -> Sources:
        if value not in self._sources:
            self._sources[value] = Sources(constants=_extremes(value.const_value))
        return self._sources[value]


def _of_input(bit: int) -> Sources:
    return Sources(values=bit, magnitudes=bit, is_fixed=False, is_fill=False)


def _attribute_constants(node: onnx_ir.Node) -> Iterator[float]:
    for attribute in node.attributes.values():
        value = attribute.value
        if attribute.type is onnx_ir.AttributeType.TENSOR:
            yield from _extremes(value)
        elif attribute.type is onnx_ir.AttributeType.FLOAT and math.isfinite(value):
            yield value
        elif attribute.name in ("value_int", "value_ints", "value_floats") and value:
            yield from _extremes(onnx_ir.tensor(np.asarray(value)))


def _extremes(tensor: onnx_ir.TensorProtocol | None) -> tuple[float, ...]:
    """The ends of a constant that is small enough to be a threshold or an offset."""
    if tensor is None or isinstance(tensor, onnx_ir.ExternalTensor):
        return ()
    is_real = tensor.dtype.is_floating_point() or tensor.dtype.is_integer()
    if not is_real or tensor.size > _MAX_CONSTANT_SIZE:
        return ()
    numbers = array_of(tensor).astype(float)
    numbers = numbers[np.isfinite(numbers)]
    return tuple(sorted({float(numbers.min()), float(numbers.max())})) if numbers.size else ()
