"""Takes an exported model to the opset that was asked for, or says which operator prevents that.

The exporter reaches opsets 18 to 25. For any other it tries ONNX's converter, which knows neither
our placeholders nor most operators, and on a failure it hands back another opset.
"""

from collections.abc import Callable, Sequence

import numpy as np
import onnx
import onnx_ir
import onnxscript.optimizer
from onnx_ir import Node, Value
from onnx_ir.passes.common import CheckerPass

from strew.backends.onnx.builder import INT32_MAX, MIN_OPSET, Builder
from strew.errors import InputError, ModelError, root_cause
from strew.frontends.onnx import editing
from strew.ir import dtypes

_OLDEST_EXPORTED, _NEWEST_EXPORTED = 18, 25
# Up to here, a node that is valid in both this opset and that one means the same in both.
_NEWEST = 29


class _Inexpressible(Exception):
    """Says what about a node the older opset lacks."""


def for_exporter(asked: int | None) -> int | None:
    """The nearest opset that the exporter reaches."""
    if asked is None:
        return None
    newest = min(_NEWEST, onnx.defs.onnx_opset_version())
    if not MIN_OPSET <= asked <= newest:
        raise InputError(f"opset_version must be from {MIN_OPSET} to {newest}, got {asked}")
    return min(max(asked, _OLDEST_EXPORTED), _NEWEST_EXPORTED)


def convert(model: onnx_ir.Model, opset: int) -> None:
    """Placeholders stay as they are, and are lowered at the new opset later."""
    is_older = opset < _OLDEST_EXPORTED
    if is_older:  # what is an input today was often an attribute, and so must be known
        onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
        editing.remove_dead(model.graph)
    model.opset_imports[""] = opset
    build = Builder(model, editing.all_names(model), declares=True)
    for node in list(model.graph.all_nodes()):
        if not node.domain:
            node.version = None
            try:
                if is_older:
                    _downgrade(node, build)
            except _Inexpressible as lack:
                raise ModelError(
                    f"opset {opset} has no {node.op_type}{lack}, which node {node.name!r} needs. "
                    "Ask for a later opset_version"
                ) from None
    if is_older:
        editing.remove_dead(model.graph)
        model.graph.sort()


def check(model: onnx_ir.Model) -> None:
    """Most often it is an element type that an operator takes only in another opset."""
    try:
        CheckerPass(full_check=True)(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = " ".join(str(root_cause(error)).split())
        opset = model.opset_imports[""]
        raise ModelError(f"the model is not valid at opset {opset}: {cause}") from error


def _downgrade(node: Node, build: Builder) -> None:
    since, rewrite = _CHANGES.get(node.op_type, (0, None))
    if rewrite and build.opset < since:
        build.move_before(node)
        if results := rewrite(node, build):
            for old, new in zip(node.outputs, results, strict=False):
                if new.shape is None:  # the next node may need its rank
                    new.type, new.shape = old.type, old.shape
                if old.is_graph_output():
                    editing.take_place(build.copy(new), old)
                else:
                    onnx_ir.convenience.replace_all_uses_with(old, new)
            editing.detach(node)
            return
    if not onnx.defs.has(node.op_type, build.opset):
        raise _Inexpressible
    schema = onnx.defs.get_schema(node.op_type, build.opset)
    defaults = onnx.defs.get_schema(node.op_type, _OLDEST_EXPORTED).attributes
    for name in node.attributes.keys() - schema.attributes.keys():
        value, default = node.attributes.pop(name).value, defaults[name].default_value
        if not default.type or value != onnx_ir.serde.deserialize_attribute(default).value:
            raise _Inexpressible(f" with {name}={value!r}")
    if any(node.inputs[schema.max_input :]):
        raise _Inexpressible(f" with {len(node.inputs)} inputs")
    node.resize_inputs(min(len(node.inputs), schema.max_input))


def _operand(node: Node, position: int) -> Value:
    value = node.inputs[position]
    assert value is not None
    return value


def _dtype(value: Value) -> dtypes.DType:
    if value.dtype is None:
        raise _Inexpressible(" for an unknown type")
    return value.dtype.numpy()


def _rank(value: Value) -> int:
    if value.shape is None:
        raise _Inexpressible(" for an unknown rank")
    return len(value.shape)


def _to_attribute(node: Node, name: str) -> None:
    """The second input, where there is one."""
    if any(node.inputs[1:]):
        if (known := onnx_ir.convenience.get_const_tensor(_operand(node, 1))) is None:
            raise _Inexpressible(f" whose input {name!r} is computed")
        if known.size:
            node.attributes.add(onnx_ir.AttrInt64s(name, known.numpy().ravel().tolist()))
    node.resize_inputs(1)


def _axes(node: Node, build: Builder) -> Sequence[Value] | None:
    _to_attribute(node, "axes")
    skips = node.attributes.get_int("noop_with_empty_axes", 0)
    if "axes" in node.attributes:
        node.attributes.pop("noop_with_empty_axes", None)
    elif node.op_type == "Unsqueeze" or (skips and node.op_type in _PLAIN_REDUCTIONS):
        return [_operand(node, 0)]
    return None


def _split(node: Node, build: Builder) -> Sequence[Value] | None:
    if node.attributes.pop("num_outputs", None):  # the last part may be shorter since opset 18
        data, count = _operand(node, 0), len(node.outputs)
        axis = node.attributes.get_int("axis", 0)
        size = build("Div", build("Add", build.length(data, axis), count - 1), count)
        ends = [build("Mul", size, part) for part in range(count + 1)]
        return [build("Slice", data, *ends[part : part + 2], [axis]) for part in range(count)]
    if build.opset < 13:
        _to_attribute(node, "split")
    return None


def _reshape(node: Node, build: Builder) -> Sequence[Value] | None:
    if not node.attributes.get_int("allowzero", 0):
        return None
    shape = _operand(node, 1)
    known = onnx_ir.convenience.get_const_tensor(shape)
    return [build.reshape(_operand(node, 0), build.constant(known.numpy()) if known else shape)]


def _shape(node: Node, build: Builder) -> Sequence[Value] | None:
    if not node.attributes:
        return None
    start, end = (
        node.attributes.get_int("start", 0),
        node.attributes.get_int("end", INT32_MAX),
    )
    return [build("Slice", build("Shape", _operand(node, 0)), [start], [end])]


def _along_last_axis(node: Node, build: Builder) -> Sequence[Value]:
    """Softmax and its kin once took all axes from `axis` on as one."""
    data, axis = _operand(node, 0), node.attributes.get_int("axis", -1)
    if axis == -1:
        return [build(node.op_type, data, axis=-1)]
    order = list(range(_rank(data)))
    order[axis], order[-1] = order[-1], order[axis]
    return [build.transpose(build(node.op_type, build.transpose(data, order), axis=-1), order)]


def _layer_norm(node: Node, build: Builder) -> Sequence[Value]:
    data, axis = _operand(node, 0), node.attributes.get_int("axis", -1)
    axes, dtype = range(axis if axis < 0 else axis - _rank(data), 0), _dtype(data)
    wide = dtypes.FLOAT32 if dtypes.is_half(dtype) else dtype
    data = build.cast(data, dtype, wide)
    mean = build.along("ReduceMean", data, axes)
    centred = build("Sub", data, mean)
    variance = build.along("ReduceMean", build("Mul", centred, centred), axes)
    epsilon = build.constant(node.attributes.get_float("epsilon", 1e-5), wide)
    inverse = build("Reciprocal", build("Sqrt", build("Add", variance, epsilon)))
    result = build(
        "Mul", build.cast(build("Mul", centred, inverse), wide, dtype), _operand(node, 1)
    )
    if any(node.inputs[2:]):
        result = build("Add", result, _operand(node, 2))
    return [result, *(build.cast(value, wide, dtypes.FLOAT32) for value in (mean, inverse))]


def _or_equal(node: Node, build: Builder) -> Sequence[Value]:
    """Not the opposite comparison, which is wrong for a NaN."""
    pair = _operand(node, 0), _operand(node, 1)
    return [build("Or", build(node.op_type.removesuffix("OrEqual"), *pair), build("Equal", *pair))]


def _cast_like(node: Node, build: Builder) -> Sequence[Value]:
    to = onnx_ir.DataType.from_numpy(_dtype(_operand(node, 1)))
    return [build("Cast", _operand(node, 0), to=int(to))]


def _hard_swish(node: Node, build: Builder) -> Sequence[Value]:
    data = _operand(node, 0)
    return [build("Mul", data, build("HardSigmoid", data, alpha=1 / 6, beta=0.5))]


def _constant(node: Node, build: Builder) -> None:
    known = onnx_ir.convenience.get_const_tensor(node.outputs[0])
    assert known is not None
    node.attributes.clear()
    node.attributes.add(onnx_ir.AttrTensor("value", known))


def _resize(node: Node, build: Builder) -> None:
    """Its optional inputs were once required, and empty where unused."""
    for position in (1, 2):
        if node.inputs[position] is None:
            node.replace_input_with(position, build.constant(np.empty(0), dtypes.FLOAT32))


def _roi_align(node: Node, build: Builder) -> None:
    mode = node.attributes.pop("coordinate_transformation_mode", None)
    if mode is None or mode.value != "output_half_pixel":
        raise _Inexpressible(" with aligned corners")


def _per_tensor(node: Node, build: Builder) -> None:
    if _rank(_operand(node, 1)):
        raise _Inexpressible(" with a scale for each channel")
    node.attributes.pop("axis", None)


_PLAIN_REDUCTIONS = ["ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"]
_REDUCTIONS = ["ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare"]

# The opset in which an operator came or changed, and how to spell it before that: either the new
# results, or None after a change to the node itself. Every other change up to opset 18 only adds
# types, optional inputs, or attributes whose default is the old behaviour.
_CHANGES: dict[str, tuple[int, Callable[[Node, Builder], Sequence[Value] | None]]] = {
    **dict.fromkeys([*_PLAIN_REDUCTIONS, *_REDUCTIONS], (18, _axes)),
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, _axes)),
    **dict.fromkeys(["Hardmax", "LogSoftmax", "Softmax"], (13, _along_last_axis)),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], (13, _per_tensor)),
    **dict.fromkeys(["GreaterOrEqual", "LessOrEqual"], (12, _or_equal)),
    "CastLike": (15, _cast_like),
    "Constant": (12, _constant),
    "HardSwish": (14, _hard_swish),
    "LayerNormalization": (17, _layer_norm),
    "Reshape": (14, _reshape),
    "Resize": (13, _resize),
    "RoiAlign": (16, _roi_align),
    "Shape": (15, _shape),
    "Split": (18, _split),
}
