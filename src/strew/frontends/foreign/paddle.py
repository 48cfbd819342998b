"""Paddle's dense operators, as ONNX's."""

import functools
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir
from onnx_ir import Value

from strew.frontends.foreign import layers, paddle_file, reductions
from strew.frontends.foreign.graph import (
    Attributes,
    Converter,
    Graph,
    Unsupported,
    dtype_of,
    extent_of,
    fixed,
    may_be_empty,
    rank_of,
    typed,
)
from strew.frontends.foreign.layers import as_list, direct, plain, promoted
from strew.frontends.foreign.paddle_images import SPATIAL
from strew.frontends.foreign.paddle_indexing import INDEXING, Numbers, listed, vector
from strew.frontends.foreign.paddle_segments import SEGMENTS
from strew.ir import dtypes
from strew.ir.dtypes import BOOL, INT64

_MAX_FOLDED = 64  # elements of a filled tensor that is written out
_EQUAL_WITHIN = 1e-15  # Paddle takes two floats that are closer than this to be equal
_LOWEST_LOGIT = -64  # relative to the highest. Paddle's log_softmax raises lower ones to this.


def load(path: Path) -> onnx_ir.Model:
    return Graph("Paddle").convert(paddle_file.read(path), _OPERATORS)


def _scalar(g: Graph, value: Value) -> Any:
    """In the result's type, and without axes."""
    if value.const_value is not None:
        return g.constant(fixed(value)[0].astype(g.result.dtype))
    return g("Reshape", g.cast(value), [])


def _full(g: Graph, a: Attributes) -> Any:
    value = g.constant(np.array(a["value"]).astype(g.result.dtype))
    if math.prod(a["shape"]) > _MAX_FOLDED:
        return g("Expand", value, a["shape"])
    return g.constant(np.full(a["shape"], fixed(value)[0]))


def _scale(g: Graph, a: Attributes, x: Value, factor: Value) -> Any:
    steps = [("Mul", _scalar(g, factor)), *[("Add", a["bias"])] * bool(a["bias"])]
    for op, operand in steps if a["bias_after_scale"] else reversed(steps):
        x = g(op, x, operand)
    return x


def _expand(g: Graph, a: Attributes, x: Value, shape: Numbers) -> Any:
    wanted = vector(g, shape)  # -1 keeps an extent
    if wanted.const_value is None:
        return g("Expand", x, g("Abs", wanted))
    sizes = as_list(wanted)
    units = [k for k in range(-rank_of(x), 0) if sizes[k] == 1 and x.meta["extents"][k] is None]
    if units:  # ONNX would keep a larger extent
        is_larger = g("Greater", g("Gather", g("Shape", x), units), [1])
        x = g.guarded(x, is_larger, "an extent cannot be expanded to 1")
    return g("Expand", x, [abs(size) for size in sizes])


def _flatten(g: Graph, a: Attributes, x: Value) -> Any:
    first, last = (a[name] % max(rank_of(x), 1) for name in ("start_axis", "stop_axis"))
    joined = g("ReduceProd", g("Shape", x, start=first, end=last + 1))
    parts = g("Shape", x, end=first), joined, g("Shape", x, start=last + 1)
    return g("Reshape", x, g("Concat", *parts, axis=0), allowzero=1)


def _squeeze(g: Graph, a: Attributes, x: Value, axes: Numbers) -> Any:
    """An axis whose extent is not 1 stays. A run fails if that changes the declared rank."""
    rank, extents = rank_of(x), x.meta["extents"]
    asked = sorted({axis % rank for axis in as_list(axes)} or range(rank)) if rank else []
    dropped = [axis for axis in asked if extents[axis] == 1]
    dynamic = [axis for axis in asked if extents[axis] is None]
    if len(dropped) < rank - len(g.result.shape):
        dropped = sorted(dropped + dynamic)
    elif dynamic:
        is_one = g("Equal", g("Gather", g("Shape", x), dynamic), [1])
        x = g.guarded(x, is_one, "a dynamic extent is 1, so name the axes to squeeze")
    if len(dropped) != rank - len(g.result.shape):
        raise Unsupported("with a rank that depends on dynamic extents")
    return g("Squeeze", x, dropped) if dropped else g("Identity", x)


def _unsqueeze(g: Graph, a: Attributes, x: Value, axes: Numbers) -> Any:
    """Each axis counts in the result of those before it."""
    return functools.reduce(lambda y, axis: g("Unsqueeze", y, [axis]), as_list(axes), x)


def _split(g: Graph, a: Attributes, x: Value, sections: Numbers, axis: Value) -> Any:
    sizes, (along,) = vector(g, sections), as_list(axis)
    count = len(sections) if isinstance(sections, list) else len(fixed(sizes))
    extent = g("Gather", g("Shape", x), [along])
    rest = g("Sub", g("Sub", extent, g("ReduceSum", sizes)), [1])  # for the one that is -1
    sizes = g("Where", g("Less", sizes, [0]), rest, sizes)
    return g("Split", x, sizes, outputs=count, axis=along)


def _split_evenly(g: Graph, a: Attributes, x: Value, axis: Value) -> Any:
    """With sizes, since Split would otherwise make a last part that is shorter."""
    (along,) = as_list(axis)
    sizes = g("Div", g("Gather", g("Shape", x), [along] * a["num"]), [a["num"]])
    return g("Split", x, sizes, outputs=a["num"], axis=along)


def _full_like_batch(g: Graph, a: Attributes, x: Value) -> Any:
    shape, axis = a["shape"], a["output_dim_idx"]
    batch = g("Gather", g("Shape", x), [a["input_dim_idx"]])
    value = g.constant(np.array(a["value"]).astype(g.result.dtype))
    return g("Expand", value, g("Concat", shape[:axis], batch, shape[axis + 1 :], axis=0))


def _tile(g: Graph, a: Attributes, x: Value, repeats: Numbers) -> Any:
    rank = len(g.result.shape)
    counts = g(
        "Slice", g("Concat", [1] * rank, vector(g, repeats), axis=0), [-rank], [dtypes.INT64_MAX]
    )
    return g("Tile", g("Expand", x, [1] * rank), counts)


def _reduce(op: str) -> Converter:
    def convert(g: Graph, a: Attributes, x: Value, axes: Numbers | None = None) -> Any:
        along = a["axis"] if axes is None else as_list(axes)
        reduced = (along or list(range(rank_of(x)))) if rank_of(x) else []
        if op in ("ReduceMax", "ReduceMin") and may_be_empty(x, reduced):
            is_empty = g("Equal", g("Gather", g("Shape", x), reduced), [0])
            x = g.guarded(x, is_empty, "a reduced axis is empty")
        return reductions.reduce(g, op, x, along, a["keepdim"])

    return convert


def _truth(op: str) -> Converter:
    """The result is boolean, although the program declares the operand's type."""
    return lambda g, a, x: typed(
        reductions.truth(g, op, x, a["axis"], a["keepdim"]), BOOL, len(g.result.shape)
    )


def _arg(op: str) -> Converter:
    def convert(g: Graph, a: Attributes, x: Value, axis: Value) -> Any:
        if a["flatten"]:
            return g.cast(g("Reshape", g(op, g("Reshape", x, [-1])), [1] * len(g.result.shape)))
        return g.cast(g(op, x, axis=as_list(axis)[0], keepdims=int(a["keepdims"])))

    return convert


def _cumsum(g: Graph, a: Attributes, x: Value, axis: Value) -> Any:
    x = g("Reshape", g.cast(x), [-1]) if a["flatten"] else g.cast(x)
    modes = {name: int(a[name]) for name in ("exclusive", "reverse")}
    return g("CumSum", x, g.constant(as_list(axis)[0], INT64), **modes)


def _logical(op: str, bitwise: str = "") -> Converter:
    return lambda g, a, *xs: g(op, *map(g.cast, xs)) if g.result.dtype == BOOL else g(bitwise, *xs)


def _compare(op: str, negates: bool = False) -> Converter:
    def convert(g: Graph, a: Attributes, x: Value, y: Value) -> Any:
        types = sorted(
            map(dtype_of, (x, y)), key=lambda t: (not dtypes.is_exact(t), t != BOOL, t.itemsize)
        )
        dtype = dtypes.INT32 if types[-1] == BOOL and op != "Equal" else types[-1]
        x, y = g.cast(x, dtype), g.cast(y, dtype)
        result = g(op, x, y)
        if op == "Equal" and dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
            distance = g("Abs", g("Sub", x, y))
            result = g("Or", result, g("Less", distance, g.constant(_EQUAL_WITHIN, dtype)))
        return g("Not", result) if negates else result

    return convert


def _round(g: Graph, a: Attributes, x: Value) -> Any:
    decimals = a.get("decimals", 0)
    if not decimals or dtypes.is_exact(dtype_of(x)):
        return layers.rounding("Round")(g, a, x)
    there, back = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    scale = 10.0 ** abs(decimals)
    return g(back, g("Round", g(there, x, scale)), scale)


def _log_softmax(g: Graph, a: Attributes, x: Value) -> Any:
    shifted = g("Sub", x, g("ReduceMax", x, [a["axis"]]))
    logits = g("Max", shifted, _LOWEST_LOGIT)
    return g("Sub", logits, g("Log", g("ReduceSum", g("Exp", logits), [a["axis"]])))


def _layer_norm(g: Graph, a: Attributes, x: Value, scale: Value | None, bias: Value | None) -> Any:
    shape = g("Shape", x, start=a["begin_norm_axis"])
    scale = g("Expand", 1, shape) if scale is None else g("Reshape", scale, shape)
    return g(
        "LayerNormalization",
        x,
        scale,
        bias and g("Reshape", bias, shape),
        axis=a["begin_norm_axis"],
        epsilon=a["epsilon"],
    )


def _dropout(g: Graph, a: Attributes, x: Value, seed: Value | None, share: Value) -> Any:
    if not a["is_test"]:
        raise Unsupported("in training mode")
    return g("Identity", x) if a["mode"] == "upscale_in_train" else g("Mul", x, 1 - fixed(share)[0])


def _broadcast(g: Graph, a: Attributes, xs: list[Value]) -> Any:
    shape = g("Shape", functools.reduce(lambda x, y: g("Expand", x, g("Shape", y)), xs))
    return [g("Expand", x, shape) for x in xs]


def _unbind(g: Graph, a: Attributes, x: Value) -> Any:
    count = extent_of(x, a["axis"])
    return [g("Gather", x, g.constant(k, INT64), axis=a["axis"]) for k in range(count)]


def _meshgrid(g: Graph, a: Attributes, xs: list[Value]) -> Any:
    lines = [layers.per_channel(g, x, len(xs), axis) for axis, x in enumerate(xs)]
    return _broadcast(g, a, lines)


def _norm(g: Graph, a: Attributes, x: Value) -> Any:
    if a["porder"] not in (1, 2):
        raise Unsupported(f"of order {a['porder']}")
    axes = [] if a["asvector"] else [a["axis"]]
    return reductions.reduce(g, f"ReduceL{int(a['porder'])}", x, axes, a["keepdim"])


def _sort(g: Graph, a: Attributes, x: Value) -> Any:
    count = g("Gather", g("Shape", x), [a["axis"]])
    return g("TopK", x, count, outputs=2, axis=a["axis"], largest=int(a["descending"]))


def _roll(g: Graph, a: Attributes, x: Value, shifts: Numbers) -> Any:
    if not a["axis"]:
        rolled = _roll(g, {"axis": [0]}, g("Reshape", x, [-1]), shifts)
        return g("Reshape", rolled, g("Shape", x), allowzero=1)
    for position, axis in enumerate(a["axis"]):
        extent = g("Gather", g("Shape", x), [axis])
        cut = g("Mod", g("Neg", g("Gather", vector(g, shifts), [position])), g("Max", extent, [1]))
        x = g(
            "Concat", g("Slice", x, cut, extent, [axis]), g("Slice", x, [0], cut, [axis]), axis=axis
        )
    return x


def _one_hot(g: Graph, a: Attributes, x: Value, depth: Value) -> Any:
    classes = g.constant(np.arange(as_list(depth)[0]), dtype_of(x))
    is_outside = g("Or", g("Less", x, 0), g("GreaterOrEqual", x, as_list(depth)[0]))
    x = g.guarded(x, is_outside, "a class is out of range")
    return g.cast(g("Equal", g("Unsqueeze", x, [-1]), classes))


_OPERATORS: dict[str, Converter] = {
    **layers.COMMON,
    **INDEXING,
    **SEGMENTS,
    **SPATIAL,
    **direct("assign:Identity numel:Size share_data:Identity"),
    **{
        name: promoted(op)
        for name, op in {
            "add": "Add",
            "subtract": "Sub",
            "multiply": "Mul",
            "divide": "Div",
            "maximum": "Max",
            "minimum": "Min",
            "elementwise_pow": "Pow",
        }.items()
    },
    **{
        f"{kind}_{op.lower()}": _logical(op, f"Bitwise{op}")
        for kind in ("bitwise", "logical")
        for op in ("And", "Or", "Xor", "Not")
    },
    **{name: _reduce(f"Reduce{name.title()}") for name in ("sum", "mean", "max", "min", "prod")},
    **dict.fromkeys(["shape", "shape64"], lambda g, a, x: g.cast(g("Shape", x))),
    "add_n": lambda g, a, xs: layers.added(g, *xs),
    "amax": _reduce("ReduceMax"),
    "amin": _reduce("ReduceMin"),
    "argsort": _sort,
    "einsum": lambda g, a, xs: g("Einsum", *xs, equation=a["equation"]),
    "logsigmoid": lambda g, a, x: g("Neg", g("Softplus", g("Neg", x))),
    "logsumexp": _reduce("ReduceLogSumExp"),
    "meshgrid": _meshgrid,
    "one_hot": _one_hot,
    "p_norm": _norm,
    "pad": lambda g, a, x, value: g(
        "Pad", x, a["paddings"][::2] + a["paddings"][1::2], _scalar(g, value)
    ),
    "roll": _roll,
    "unstack": _unbind,
    "all": _truth("ReduceMin"),
    "any": _truth("ReduceMax"),
    "arange": lambda g, a, *bounds: g("Range", *(_scalar(g, bound) for bound in bounds)),
    "argmax": _arg("ArgMax"),
    "argmin": _arg("ArgMin"),
    "assign_value": lambda g, a, *_: listed(g, a),
    "bmm": plain("MatMul"),
    "broadcast_tensors": _broadcast,
    "builtin.combine": lambda g, a, *xs: list(xs),
    "builtin.slice": lambda g, a, xs: xs[a["index"]],
    "builtin.split": lambda g, a, xs: xs,
    "clip": lambda g, a, x, low, high: g("Clip", x, _scalar(g, low), _scalar(g, high)),
    "concat": lambda g, a, xs, axis: g("Concat", *xs, axis=as_list(axis)[0]),
    "cumsum": _cumsum,
    "data": lambda g, a: g.input(a["name"]),
    "dropout": _dropout,
    "equal": _compare("Equal"),
    "expand": _expand,
    "expand_as": lambda g, a, x, like: g("Expand", x, g("Shape", like)),
    "fetch": lambda g, a, x: g.output(a["name"], x),
    "flatten": _flatten,
    "flip": lambda g, a, x: layers.flip(g, x, a["axis"]),
    "floor_divide": layers.floor_divide,
    "full": _full,
    "full_batch_size_like": _full_like_batch,
    "full_int_array": lambda g, a: g.constant(a["value"], g.result.dtype),
    "full_like": lambda g, a, x, value: g("Expand", _scalar(g, value), g("Shape", x)),
    "full_with_tensor": lambda g, a, value, shape: g("Expand", _scalar(g, value), vector(g, shape)),
    "gelu": lambda g, a, x: g("Gelu", x, approximate="tanh" if a["approximate"] else "none"),
    "greater_equal": _compare("GreaterOrEqual"),
    "greater_than": _compare("Greater"),
    "hardsigmoid": plain("HardSigmoid", alpha="slope", beta="offset"),
    "hardtanh": lambda g, a, x: g("Clip", x, a["t_min"], a["t_max"]),
    "instance_norm": lambda g, a, x, scale, bias: layers.affine(
        g, layers.normalized(g, x, 2, a["epsilon"]), scale, bias, rank_of(x)
    ),
    "layer_norm": _layer_norm,
    "leaky_relu": plain("LeakyRelu", alpha="negative_slope"),
    "less_equal": _compare("LessOrEqual"),
    "less_than": _compare("Less"),
    "log_softmax": _log_softmax,
    "masked_fill": lambda g, a, x, mask, value: layers.where(g, a, mask, g.cast(value), x),
    "matmul": lambda g, a, x, y: layers.matmul(g, x, y, a["transpose_x"], a["transpose_y"]),
    "nonzero": lambda g, a, x: g("Transpose", g("NonZero", g.cast(x, BOOL))),
    "not_equal": _compare("Equal", negates=True),
    "parameter": lambda g, a: g.constant(a["value"]),
    "pow": lambda g, a, x: g("Pow", x, a["y"]),
    "relu6": lambda g, a, x: g("Clip", x, 0, 6),
    "remainder": layers.remainder,
    "reshape": lambda g, a, x, shape: g("Reshape", x, vector(g, shape)),
    "round": _round,
    "scale": _scale,
    "selu": plain("Selu", alpha="alpha", gamma="scale"),
    "softmax": plain("Softmax", axis="axis"),
    "split": _split,
    "split_with_num": _split_evenly,
    "squeeze": _squeeze,
    "stack": lambda g, a, xs: layers.stack(g, a, *xs),
    "swish": layers.COMMON["silu"],
    "tile": _tile,
    "topk": lambda g, a, x, k: g(
        "TopK", x, vector(g, k), outputs=2, axis=a["axis"], largest=int(a["largest"])
    ),
    "unbind": _unbind,
    "unsqueeze": _unsqueeze,
}
