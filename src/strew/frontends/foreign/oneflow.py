"""OneFlow's operators. Its graphs have fixed shapes."""

import math
from pathlib import Path
from typing import Any

import onnx_ir
from onnx_ir import Value

from strew.frontends.foreign import layers, oneflow_file, reductions
from strew.frontends.foreign.graph import (
    Attributes,
    Converter,
    Graph,
    Unsupported,
    dtype_of,
    extent_of,
    rank_of,
    typed,
)
from strew.frontends.foreign.layers import direct, plain, promoted
from strew.ir import dtypes
from strew.ir.dtypes import INT64

_ARITHMETIC = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "div": "Div",
    "pow": "Pow",
    "maximum": "Max",
    "minimum": "Min",
}
_COMPARISONS = {"equal": "Equal", "greater": "Greater", "less": "Less"}
_COMPARISONS |= {"greater_equal": "GreaterOrEqual", "less_equal": "LessOrEqual"}


def load(folder: Path) -> onnx_ir.Model:
    return Graph("OneFlow").convert(oneflow_file.read(folder), _OPERATORS)


def _filled(g: Graph, value: Any = 0) -> Value:
    return typed(g("Expand", value, list(g.result.shape)), g.result.dtype, len(g.result.shape))


def _dim_scatter(overload: str, *reduce: str) -> Converter:
    def convert(g: Graph, a: Attributes, x: Value, index: Value, src: Value | None = None) -> Value:
        return g.aten(f"scatter.{overload}", x, a["dim"], index, src or a["src_scalar"], *reduce)

    return convert


def _scatter_nd(g: Graph, reduce: str, x: Value, indices: Value, updates: Value) -> Value:
    return g.function(
        "scatter_nd",
        (extent_of(indices, -1), reduce, True),
        data=x,
        indices=indices,
        updates=updates,
    )


def _slice_update(g: Graph, a: Attributes, x: Value, values: Value) -> Value:
    form = tuple((True, True, step) for step in a["step"])
    bounds = [bound for pair in zip(a["start"], a["stop"], strict=True) for bound in pair]
    return g.function("update", (form, "replace", True), bounds, data=x, values=values)


def _segment_sum(g: Graph, a: Attributes, data: Value, ids: Value, *_: Value) -> Value:
    form = (*[(False, False, 1)] * a["axis"], "ids")
    return g.function("update", (form, "sum", True), data=_filled(g), values=data, ids=ids)


_INDEXING: dict[str, Converter] = {
    "dim_gather": plain("GatherElements", axis="dim"),
    "dim_scatter_add": _dim_scatter("reduce", "add"),
    "dim_scatter_add_like": lambda g, a, like, index, src: g.aten(
        "scatter_add.default", _filled(g), a["dim"], index, src
    ),
    "dim_scatter_add_scalar": _dim_scatter("value_reduce", "add"),
    "dim_scatter_mul": _dim_scatter("reduce", "multiply"),
    "dim_scatter_mul_scalar": _dim_scatter("value_reduce", "multiply"),
    "dim_scatter_update": _dim_scatter("src"),
    "dim_scatter_update_scalar": _dim_scatter("value"),
    "embedding": plain("Gather"),
    "gather": plain("Gather", axis="axis"),
    "gather_nd": lambda g, a, x, indices: g("GatherND", x, g.cast(indices, INT64)),
    "narrow": lambda g, a, x: g("Slice", x, [a["start"]], [a["start"] + a["length"]], [a["dim"]]),
    "scatter_nd": lambda g, a, indices, updates: _scatter_nd(
        g, "sum", _filled(g), indices, updates
    ),
    "scatter_nd_like": lambda g, a, like, indices, updates: _scatter_nd(
        g, "sum", _filled(g), indices, updates
    ),
    "slice": lambda g, a, x: g("Slice", x, a["start"], a["stop"], None, a["step"]),
    "slice_update": _slice_update,
    "tensor_scatter_nd_add": lambda g, a, x, updates, indices: _scatter_nd(
        g, "sum", x, indices, updates
    ),
    "tensor_scatter_nd_update": lambda g, a, x, updates, indices: _scatter_nd(
        g, "replace", x, indices, updates
    ),
    "unsorted_segment_sum": _segment_sum,
    "unsorted_segment_sum_like": _segment_sum,
}


def _with_scalar(op: str) -> Converter:
    def convert(g: Graph, a: Attributes, x: Value) -> Any:
        number = a["float_operand" if a["has_float_operand"] else "int_operand"]
        is_fraction = isinstance(number, float) and dtypes.is_exact(dtype_of(x))
        return g(
            op,
            g.cast(x, dtypes.FLOAT64) if is_fraction and op in _COMPARISONS.values() else x,
            number,
        )

    return convert


def _compare(op: str) -> Converter:
    return lambda g, a, *xs: g(
        op, *(g.cast(x, dtypes.INT32) if dtype_of(x) == dtypes.BOOL else x for x in xs)
    )


def _negated(convert: Converter) -> Converter:
    return lambda g, a, *xs: g("Not", convert(g, a, *xs))


def _reduce(op: str) -> Converter:
    return lambda g, a, x: reductions.reduce(g, op, x, a["axis"], a["keepdims"])


def _matmul(g: Graph, a: Attributes, x: Value, y: Value, *added: Value) -> Any:
    product = layers.matmul(g, x, y, a["transpose_a"], a["transpose_b"])
    return layers.added(g, product if a["alpha"] == 1 else g("Mul", product, a["alpha"]), *added)


def _spatial(layer: Converter) -> Converter:
    def convert(g: Graph, a: Attributes, x: Value, *others: Any) -> Any:
        is_last = a.get("data_format") == "channels_last"
        if is_last and others:
            raise Unsupported("with channels_last")
        return layers.channels_first(g, x, is_last, lambda first: layer(g, a, first, *others))

    return convert


def _conv(op: str) -> Converter:
    def convert(g: Graph, a: Attributes, *xs: Value) -> Any:
        extra = {"output_padding": a["output_padding"]} if op == "ConvTranspose" else {}
        window = {
            "strides": a["strides"],
            "pads": a["padding_before"] * 2,
            "dilations": a["dilation_rate"],
        }
        return g(op, *xs[:3], group=a["groups"], **window, **extra)

    return _spatial(convert)


def _pool(g: Graph, a: Attributes, x: Value) -> Any:
    window = {
        "kernel_shape": a["kernel_size"],
        "strides": a["stride"],
        "pads": a["padding"] * 2,
        "ceil_mode": int(a["ceil_mode"]),
    }
    if "dilation" in a:
        return g("MaxPool", x, dilations=a["dilation"], **window)
    if a["divisor_override"]:
        raise Unsupported("with divisor_override")
    return g("AveragePool", x, count_include_pad=int(a["count_include_pad"]), **window)


def _batch_norm(
    g: Graph,
    a: Attributes,
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value,
    bias: Value,
    *added: Value,
) -> Any:
    if a["training"]:
        raise Unsupported("in training mode")
    result = layers.channels_first(
        g,
        x,
        a["axis"] != 1,
        lambda first: g(
            "BatchNormalization", first, scale, bias, mean, variance, epsilon=a["epsilon"]
        ),
    )
    return layers.added(g, result, *added)


def _variance(g: Graph, a: Attributes, x: Value) -> Any:
    distance = g("Sub", x, reductions.reduce(g, "ReduceMean", x, a["dim"], True))
    typed(distance, dtype_of(x), rank_of(x))
    squares = reductions.reduce(g, "ReduceSumSquare", distance, a["dim"], a["keepdim"])
    count = math.prod(extent_of(x, axis) for axis in a["dim"] or range(rank_of(x)))
    return g("Div", squares, count - a["unbiased"])


def _clip(g: Graph, a: Attributes, x: Value) -> Any:
    kind = "integral" if dtypes.is_exact(g.result.dtype) else "floating"
    return g("Clip", x, a.get(f"{kind}_min"), a.get(f"{kind}_max"))


def _arange(g: Graph, a: Attributes) -> Any:
    kind = "integer" if dtypes.is_exact(g.result.dtype) else "float"
    return g("Range", *(a[f"{kind}_{part}"] for part in ("start", "limit", "delta")))


def _upsample(g: Graph, a: Attributes, x: Value) -> Any:
    is_nearest = "align_corners" not in a
    mode = "asymmetric" if is_nearest else "align_corners" if a["align_corners"] else "half_pixel"
    size = a.get("output_size") or (list(g.result.shape[2:]) if a.get("align_corners") else None)
    return layers.resize(g, x, size, is_nearest, mode, [a["height_scale"], a["width_scale"]])


def _pad(g: Graph, a: Attributes, x: Value) -> Any:
    kind = "integral" if dtypes.is_exact(g.result.dtype) else "floating"
    return g("Pad", x, a["padding_before"] + a["padding_after"], a[f"{kind}_constant_value"])


def _masked_fill(g: Graph, a: Attributes, x: Value, mask: Value) -> Any:
    value = next(
        a[f"{kind}_operand"] for kind in ("float", "int", "bool") if a[f"has_{kind}_operand"]
    )
    return layers.where(g, a, mask, g.constant(value, g.result.dtype), x)


_OPERATORS: dict[str, Converter] = {
    **layers.COMMON,
    **_INDEXING,
    **direct(
        """
        gelu:Gelu identity:Identity log_softmax:LogSoftmax negative:Neg selu:Selu
        sigmoid_v2:Sigmoid softmax:Softmax
        """
    ),
    **{
        f"{kind}{name}": promoted(op)
        for name, op in _ARITHMETIC.items()
        for kind in ("", "broadcast_", "elementwise_")
    },
    **{f"scalar_{name}": _with_scalar(op) for name, op in _ARITHMETIC.items()},
    **{f"scalar_{name}_by_tensor": promoted(op) for name, op in _ARITHMETIC.items()},
    **{f"broadcast_{name}": _compare(op) for name, op in _COMPARISONS.items()},
    **{f"scalar_logical_{name}": _with_scalar(op) for name, op in _COMPARISONS.items()},
    **{f"broadcast_logical_{op.lower()}": promoted(op) for op in ("And", "Or", "Xor")},
    **{
        f"reduce_{name}": _reduce(f"Reduce{name.title()}") for name in ("sum", "prod", "max", "min")
    },
    **{f"conv{rank}d": _conv("Conv") for rank in (1, 2, 3)},
    **{f"deconv{rank}d": _conv("ConvTranspose") for rank in (1, 2, 3)},
    **{f"{kind}_pool_{rank}d": _spatial(_pool) for kind in ("max", "avg") for rank in (1, 2, 3)},
    **{
        f"adaptive_avg_pool{rank}d": lambda g, a, x: layers.adaptive_pool(
            g, "Average", x, a["output_size"]
        )
        for rank in (1, 2, 3)
    },
    **dict.fromkeys(["add_n", "add_n2"], lambda g, a, *xs: layers.added(g, *xs)),
    **dict.fromkeys(["matmul", "batch_matmul", "broadcast_matmul"], _matmul),
    **dict.fromkeys(["normalization", "normalization_infer"], _batch_norm),
    **dict.fromkeys(["clip_by_scalar", "clip_by_scalar_min", "clip_by_scalar_max"], _clip),
    **dict.fromkeys(
        ["expand", "broadcast_like"], lambda g, a, x, *_: g("Expand", x, list(g.result.shape))
    ),
    **dict.fromkeys(
        ["expand_dims", "flatten", "reshape", "reshape_like", "squeeze"],
        lambda g, a, x, *_: g("Reshape", x, list(g.result.shape), allowzero=1),
    ),
    "arange": _arange,
    "argmax": lambda g, a, x: g.cast(g("ArgMax", x, axis=-1, keepdims=0)),
    "bias_add": lambda g, a, x, bias: g(
        "Add", x, layers.per_channel(g, bias, rank_of(x), a["axis"])
    ),
    "broadcast_not_equal": _negated(plain("Equal")),
    "concat": plain("Concat", axis="axis"),
    "constant": lambda g, a: _filled(
        g, a["floating_value" if a["is_floating_value"] else "integer_value"]
    ),
    "cumsum": lambda g, a, x: g("CumSum", x, g.constant(a["dim"], INT64)),
    "hardsigmoid": lambda g, a, x: g("HardSigmoid", x, alpha=1 / 6),
    "hardtanh": lambda g, a, x: g("Clip", x, a["min_val"], a["max_val"]),
    "input": lambda g, a: g.input(f"input_{a['position']}"),
    "leaky_relu": plain("LeakyRelu", alpha="alpha"),
    "ones_like": lambda g, a, x: _filled(g, 1),
    "output": lambda g, a, x: g.output(f"output_{a['position']}", x),
    "reduce_all": _reduce("ReduceMin"),
    "reduce_any": _reduce("ReduceMax"),
    "scalar_logical_not_equal": _negated(_with_scalar("Equal")),
    "stack": layers.stack,
    "flip": lambda g, a, x: layers.flip(g, x, a["dims"]),
    "masked_fill": _masked_fill,
    "pad": _pad,
    "prelu": lambda g, a, x, slope: g("PRelu", x, layers.per_channel(g, slope, rank_of(x))),
    "upsample_bilinear_2d": _upsample,
    "upsample_nearest_2d": _upsample,
    "var": _variance,
    "variable": lambda g, a: g.constant(a["value"]),
    "zero_like": lambda g, a, x: _filled(g),
}
