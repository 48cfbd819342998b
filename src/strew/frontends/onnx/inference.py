"""Types and shapes of the values that the IR does not describe.

A file's `value_info` can be stale, so it is never read. ONNX's own rules run on one node at a
time, with each symbolic extent passed through under a name that stands for nothing else.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import onnx
import onnx_ir

from strew.ir.dtypes import DType
from strew.ir.expr import Buffer, Expr, Op, const

# The output types of a node outside the standard, from the types of its inputs.
Probe = Callable[[onnx.NodeProto, Mapping[str, onnx.TypeProto]], Mapping[str, onnx.TypeProto]]

# The operators whose inferred extents hold in every runtime. For any other, only the rank is taken:
# runtimes round, pad or broadcast in their own ways, or a subgraph's declarations decide.
_EXACT = frozenset(
    """
    Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast CastLike Ceil Celu Clip Concat
    ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumSum DepthToSpace DequantizeLinear Div
    Dropout DynamicQuantizeLinear Elu Equal Erf Exp Expand Flatten Floor Gather GatherElements
    GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample
    GroupNormalization HardSigmoid HardSwish Hardmax Identity InstanceNormalization IsInf IsNaN
    LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization MatMul
    MatMulInteger Max MaxPool Mean Min Mish Mod Mul Neg NonZero Not OneHot Or PRelu Pad Pow
    QLinearConv QLinearMatMul QuantizeLinear RMSNormalization Reciprocal ReduceL1 ReduceL2
    ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
    Relu Reshape RoiAlign Round Scatter ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh
    Size Softmax Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum Swish Tan Tanh
    TensorScatter Tile TopK Transpose Trilu Unsqueeze Where Xor
    """.split()
)
_TYPE_ONLY = frozenset(["Loop", "Scan", "SequenceMap"])


def element_type(dtype: DType) -> int:
    return int(onnx_ir.DataType.from_numpy(dtype))


def dtype_of(declared: onnx.TypeProto) -> DType | None:
    """The element type of a numeric tensor."""
    code = declared.tensor_type.elem_type
    if code in (onnx.TensorProto.UNDEFINED, onnx.TensorProto.STRING):
        return None
    dtype: DType = onnx_ir.DataType(code).numpy()
    return dtype


class ExtentNames:
    """Gives symbolic extents names, and reads them back."""

    def __init__(self, given: Mapping[Expr, str] | None = None) -> None:
        self._names = dict(given or {})

    def type_of(self, buffer: Buffer) -> onnx.TypeProto:
        shape = [
            n.payload
            if n.op is Op.CONST
            else self._names.setdefault(n, f"extent#{len(self._names)}")
            for n in buffer.shape
        ]
        return onnx.helper.make_tensor_type_proto(element_type(buffer.dtype), shape)

    def shape_of(self, declared: onnx.TypeProto) -> list[Expr | None] | None:
        if not declared.tensor_type.HasField("shape"):
            return None
        known = {name: extent for extent, name in self._names.items()}
        return [
            const(dim.dim_value)
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else known.get(dim.dim_param)
            for dim in declared.tensor_type.shape.dim
        ]


def infer(
    node: onnx.NodeProto,
    types: Mapping[str, onnx.TypeProto],
    data: Mapping[str, onnx.TensorProto],
    opsets: Mapping[str, int],
    probe: Probe | None,
    functions: Sequence[onnx.FunctionProto] = (),
) -> Mapping[str, onnx.TypeProto]:
    """The types of as many outputs as can be known for certain."""
    if any(name and name not in types for name in node.input):
        return {}
    if (node.domain, node.op_type) in {(f.domain, f.name) for f in functions}:
        return _infer_call(node, types, opsets, functions)
    if not onnx.defs.has(node.op_type, opsets.get(node.domain, 1), node.domain):
        found = {} if probe is None else probe(node, types)
        return {name: without_extents(declared) for name, declared in found.items()}
    _forget_declarations([attribute.g for attribute in node.attribute if attribute.HasField("g")])
    schema = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
    imports = [onnx.helper.make_opsetid(*item) for item in opsets.items()]
    found = {}
    # A node that breaks its schema is left for the runtime to report.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        found = onnx.shape_inference.infer_node_outputs(
            schema, node, dict(types), dict(data), opset_imports=imports
        )
    rounds = any(
        (a.name == "ceil_mode" and a.i) or (a.name == "auto_pad" and a.s.startswith(b"SAME"))
        for a in node.attribute
    )
    for declared in found.values():
        if node.op_type in _TYPE_ONLY and declared.HasField("tensor_type"):
            declared.tensor_type.ClearField("shape")
        elif node.op_type not in _EXACT or rounds:
            without_extents(declared)
    return found


def _infer_call(
    node: onnx.NodeProto,
    types: Mapping[str, onnx.TypeProto],
    opsets: Mapping[str, int],
    functions: Sequence[onnx.FunctionProto],
) -> dict[str, onnx.TypeProto]:
    make = onnx.helper
    graph = make.make_graph([node], "call", [make.make_value_info(*t) for t in types.items()], [])
    imports = [make.make_opsetid(*item) for item in opsets.items()]
    model = make.make_model(graph, opset_imports=imports, functions=functions)
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {value.name: without_extents(value.type) for value in inferred}


def without_extents(declared: onnx.TypeProto) -> onnx.TypeProto:
    for dim in declared.tensor_type.shape.dim:
        dim.Clear()
    return declared


def _forget_declarations(graphs: Sequence[onnx.GraphProto]) -> None:
    for graph in graphs:
        graph.ClearField("value_info")
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")
        _forget_declarations([a.g for n in graph.node for a in n.attribute if a.HasField("g")])
