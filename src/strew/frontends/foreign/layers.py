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
_FLOAT_FUNCTIONS = "Acos Asin Atan Cos Cosh Erf Exp Log Reciprocal Sigmoid Sin Sinh Sqrt Tan Tanh"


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
    op = "Or" if g.result.dtype == dtypes.BOOL else "Add"
    return functools.reduce(functools.partial(g, op), xs)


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
    """As in Python: `1.0 // 0.1` is 9, although the rounded quotient is 10."""
    dtype = dtypes.computing(g.result.dtype)
    x, y = g.cast(x, dtype), g.cast(y, dtype)
    quotient = g("Div", x, y)
    if dtypes.is_integer(dtype):
        is_rounded_up = g("Not", g("Equal", g("Mul", quotient, y), g("Sub", x, g("Mod", x, y))))
        return g("Sub", quotient, g.cast(is_rounded_up))
    rest, zero = g("Mod", x, y, fmod=1), g.constant(0, dtype)
    is_rounded_up = g("Less", g("Mul", g("Sign", rest), y), zero)
    near = g("Sub", g("Div", g("Sub", x, rest), y), g.cast(is_rounded_up, dtype))
    below = g("Floor", near)
    is_short = g("Greater", g("Sub", near, below), g.constant(0.5, dtype))
    whole = g("Add", below, g.cast(is_short, dtype))
    return g.cast(g("Where", g("Equal", y, zero), quotient, whole))


def rounding(op: str) -> Converter:
    """Integers stay as they are."""
    return lambda g, a, x: g.cast(x) if dtypes.is_exact(dtype_of(x)) else g(op, x)


def _float_test(op: str) -> Converter:
    return lambda g, a, x: g(op, g.cast(x, dtypes.FLOAT32) if dtypes.is_exact(dtype_of(x)) else x)


def _float_function(op: str) -> Converter:
    """That of integers is float32, whatever the program declares."""

    def convert(g: Graph, a: Attributes, x: Value) -> Any:
        if not dtypes.is_exact(dtype_of(x)):
            return g(op, x)
        dtype = dtypes.FLOAT32 if dtypes.is_exact(g.result.dtype) else g.result.dtype
        return typed(g(op, g.cast(x, dtype)), dtype, rank_of(x))

    return convert


def matmul(g: Graph, x: Value, y: Value, *transposes: bool) -> Any:
    def turned(operand: Value, is_turned: bool) -> Any:
        *batch, rows, columns = range(max(rank_of(operand), 2))
        is_turned &= rank_of(operand) > 1
        return g("Transpose", operand, perm=[*batch, columns, rows]) if is_turned else operand

    return g("MatMul", *map(turned, (x, y), transposes))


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
    **direct("abs:Abs hardswish:HardSwish mish:Mish relu:Relu sign:Sign softsign:Softsign"),
    **{op.lower(): _float_function(op) for op in _FLOAT_FUNCTIONS.split()},
    **{op.lower(): rounding(op) for op in ("Ceil", "Floor", "Round")},
    **{op.lower(): _float_test(op) for op in ("IsInf", "IsNaN")},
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
