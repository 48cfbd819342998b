"""The dense operators that frameworks have in common. Only their attributes' names differ."""

import functools
from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from strew.frontends.foreign.graph import (
    Attributes,
    Converter,
    Graph,
    Unsupported,
    dtype_of,
    extent_of,
    fixed,
    rank_of,
    typed,
)
from strew.ir import dtypes

_ON_MASKS = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}


def plain(op: str, **names: str) -> Converter:
    """ONNX's operator on the same operands. `names` has the framework's name for each attribute."""
    return lambda g, a, *xs: g(op, *xs, **{ours: a[theirs] for ours, theirs in names.items()})


def promoted(op: str) -> Converter:
    def convert(g: Graph, a: Attributes, *xs: Value) -> Any:
        own = _ON_MASKS.get(op, op) if g.result.dtype == dtypes.BOOL else op
        return g(own, *(x if dtype_of(x) == g.result.dtype else g.cast(x) for x in xs))

    return convert


def where(g: Graph, a: Attributes, mask: Value, x: Value, y: Value) -> Any:
    mask = g.cast(mask, dtypes.BOOL)
    if g.result.dtype == dtypes.BOOL:  # ONNX Runtime has no Where for these
        return g("Or", g("And", mask, x), g("And", g("Not", mask), y))
    return g("Where", mask, x, y)


def added(g: Graph, *xs: Any) -> Any:
    return functools.reduce(functools.partial(g, "Add"), xs)


def stack(g: Graph, a: Attributes, *xs: Value) -> Any:
    return g("Concat", *(g("Unsqueeze", x, [a["axis"]]) for x in xs), axis=a["axis"])


def flip(g: Graph, x: Value, axes: list[int]) -> Any:
    back = [-1] * len(axes)
    return g("Slice", x, back, [dtypes.INT64_MIN] * len(axes), axes, back)


def resize(g: Graph, x: Value, size: Any, is_nearest: bool, mode: str, factors: Any = None) -> Any:
    """Of the last two axes: to a size, or else by factors."""
    rounding = "round_prefer_ceil" if mode == "align_corners" else "floor"
    options: Attributes = {"nearest_mode": rounding, "coordinate_transformation_mode": mode}
    options["mode"] = "nearest" if is_nearest else "linear"
    if size is None:
        return g("Resize", x, None, g.constant([1, 1, *factors], dtypes.FLOAT32), **options)
    return g("Resize", x, None, None, g("Concat", g("Shape", x, end=2), size, axis=0), **options)


def direct(names: str) -> dict[str, Converter]:
    """From words of the form `theirs:Ours`."""
    return {theirs: plain(ours) for theirs, ours in (pair.split(":") for pair in names.split())}


def remainder(g: Graph, a: Attributes, x: Value, y: Value) -> Any:
    """With the sign of the divisor."""
    if dtypes.is_integer(g.result.dtype):
        return g("Mod", x, y)
    rest = g("Mod", x, y, fmod=1)
    return g("Where", g("Less", g("Mul", g("Sign", rest), y), 0), g("Add", rest, y), rest)


def floor_divide(g: Graph, a: Attributes, x: Value, y: Value) -> Any:
    if dtypes.is_integer(g.result.dtype):
        return g("Div", g("Sub", x, g("Mod", x, y)), y)
    return g("Floor", g("Div", x, y))


def matmul(g: Graph, x: Value, y: Value, *transposes: bool) -> Any:
    def turned(operand: Value, is_turned: bool) -> Any:
        *batch, rows, columns = range(max(rank_of(operand), 2))
        is_turned &= rank_of(operand) > 1
        return g("Transpose", operand, perm=[*batch, columns, rows]) if is_turned else operand

    return g("MatMul", *map(turned, (x, y), transposes))


def reduce(g: Graph, op: str, x: Value, axes: Sequence[int], keeps: bool) -> Any:
    """Over all axes, if none is given."""
    is_mask = g.result.dtype == dtypes.BOOL
    x = g.cast(x, dtypes.INT32 if is_mask else None)
    result = g(op, x, list(axes) or None, keepdims=int(keeps))
    return g.cast(result) if is_mask else result


def per_channel(g: Graph, vector: Value, rank: int, axis: int = 1) -> Any:
    return g("Reshape", vector, [-1, *[1] * (rank - 1 - axis)])


def channels_first(g: Graph, x: Value, is_last: bool, layer: Any) -> Any:
    """A layer's result, for an input in either layout."""
    rank = rank_of(x)
    if not is_last:
        return layer(x)
    first = typed(g("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]), dtype_of(x), rank)
    extents = x.meta["extents"]
    first.meta["extents"] = extents[0], extents[-1], *extents[1:-1]
    return g("Transpose", layer(first), perm=[0, *range(2, rank), 1])


def adaptive_pool(g: Graph, kind: str, x: Value, size: Sequence[int]) -> Any:
    if set(size) == {1}:
        return g(f"Global{kind}Pool", x)
    if all(extent_of(x, axis) in (1, n) for axis, n in enumerate(size, 2)):
        return g("Expand", x, list(size))
    windows = [divmod(extent_of(x, axis), n) for axis, n in enumerate(size, 2)]
    if any(rest for _, rest in windows):
        raise Unsupported("with an output size that does not divide the input's")
    return g(
        f"{kind}Pool", x, kernel_shape=[n for n, _ in windows], strides=[n for n, _ in windows]
    )


def affine(g: Graph, x: Any, scale: Value | None, bias: Value | None, rank: int) -> Any:
    for op, vector in (("Mul", scale), ("Add", bias)):
        x = x if vector is None else g(op, x, per_channel(g, vector, rank))
    return x


def normalized(g: Graph, x: Value, axis: int, epsilon: float) -> Any:
    """Over the axes from this one on."""
    one = g("Expand", 1, g("Shape", x, start=axis))
    return g("LayerNormalization", x, one, axis=axis, epsilon=epsilon)


def group_norm(g: Graph, x: Value, groups: int, epsilon: float) -> Any:
    return g("Reshape", normalized(g, g("Reshape", x, [0, groups, -1]), 2, epsilon), g("Shape", x))


def softplus(g: Graph, a: Attributes, x: Value) -> Any:
    scaled = g("Mul", x, a["beta"])
    return g(
        "Where", g("Greater", scaled, a["threshold"]), x, g("Div", g("Softplus", scaled), a["beta"])
    )


def as_list(value: Value | list[Value]) -> list[int]:
    return [int(number) for number in fixed(value)]


# Under the names that both frameworks use.
COMMON: dict[str, Converter] = {
    **direct(
        """
        abs:Abs acos:Acos asin:Asin atan:Atan ceil:Ceil cos:Cos cosh:Cosh erf:Erf exp:Exp
        floor:Floor hardswish:HardSwish isinf:IsInf isnan:IsNaN log:Log mish:Mish
        reciprocal:Reciprocal relu:Relu sigmoid:Sigmoid sign:Sign sin:Sin sinh:Sinh
        softsign:Softsign sqrt:Sqrt tan:Tan tanh:Tanh
        """
    ),
    "cast": lambda g, a, x: g.cast(x),
    "elu": plain("Elu", alpha="alpha"),
    "logical_not": lambda g, a, x: g("Not", g.cast(x)),
    "rsqrt": lambda g, a, x: g("Reciprocal", g("Sqrt", x)),
    "silu": lambda g, a, x: g("Mul", x, g("Sigmoid", x)),
    "softplus": softplus,
    "square": lambda g, a, x: g("Mul", x, x),
    "transpose": lambda g, a, x: g("Transpose", x, perm=[axis % rank_of(x) for axis in a["perm"]]),
    "where": where,
    "tril": lambda g, a, x: g("Trilu", x, g.constant(a["diagonal"], dtypes.INT64), upper=0),
    "triu": lambda g, a, x: g("Trilu", x, g.constant(a["diagonal"], dtypes.INT64)),
}
