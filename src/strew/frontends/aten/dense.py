"""Elementwise work, views and sums, which fuse into the indexing around them.

Each lowering is told the result's shape and type, which PyTorch has worked out already.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from strew.frontends.aten.arguments import Number, number
from strew.ir import algebra, dtypes, indexing, movement, subscripts
from strew.ir.algebra import (
    add,
    cast,
    equal,
    less,
    less_equal,
    maximum,
    minimum,
    mul,
    negate,
    where,
)
from strew.ir.composer import Composer
from strew.ir.dtypes import BOOL, DType
from strew.ir.expr import ONE, Buffer, Expr, Op, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.movement import Read, normalize_axis


class Result(NamedTuple):
    shape: Shape
    dtype: DType
    common: DType  # what its operands are promoted to


Lowering = Callable[..., Buffer]


def _broadcast(compose: Composer, source: Buffer, shape: Shape) -> Expr:
    trailing = shape[len(shape) - source.rank :]
    own = tuple(
        ONE if n is ONE else extent for n, extent in zip(source.shape, trailing, strict=True)
    )
    domain = variables(shape)[len(shape) - source.rank :]
    return load(compose.conform(source, own), domain)


def _elementwise(
    compute: Callable[..., Expr], masks: Sequence[int] = (), factor: int | None = None
) -> Lowering:
    """As in PyTorch, operands take one type, and 16-bit floats are then computed in float32.

    `masks` are the boolean operands. A single number at `factor` is not rounded to 16 bits first.
    """

    def lower(compose: Composer, out: Result, *args: Any, **kwargs: Any) -> Buffer:
        common = out.dtype if out.dtype != BOOL else out.common
        wide = dtypes.computing(common)

        def operand(value: Any, position: int = -1) -> Expr | None:
            if value is None:
                return None
            is_tensor = isinstance(value, Buffer)
            is_single = not is_tensor or all(extent is ONE for extent in value.shape)
            dtype = (
                BOOL if position in masks else wide if position == factor and is_single else common
            )
            own = (
                cast(_broadcast(compose, value, out.shape), dtype)
                if is_tensor
                else const(value, dtype)
            )
            return own if position in masks else cast(own, wide)

        values = [operand(arg, position) for position, arg in enumerate(args)]
        value = compute(*values, **{name: operand(arg) for name, arg in kwargs.items()})
        return compose.read(Read(out.shape, cast(value, out.dtype)))

    return lower


def _like(value: Expr, constant: float) -> Expr:
    return const(constant, value.dtype)


def _scaled(value: Expr, alpha: Expr | None) -> Expr:
    return value if alpha is None else mul(value, alpha)


def _clamp(value: Expr, min: Expr | None = None, max: Expr | None = None) -> Expr:
    value = value if min is None else maximum(value, min)
    return value if max is None else minimum(value, max)


def _leaky(value: Expr, sign: Expr, slope: Expr | None) -> Expr:
    return where(less(_like(sign, 0), sign), value, mul(value, slope or _like(value, 0.01)))


def _unary(op: Op) -> Callable[[Expr], Expr]:
    return functools.partial(algebra.apply, op)


_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    "abs.default": _unary(Op.ABS),
    "add.Tensor add.Scalar": lambda a, b, alpha=None: add(a, _scaled(b, alpha)),
    "clamp.default clamp_min.default": _clamp,
    "div.Tensor div.Scalar": algebra.div,
    "eq.Tensor eq.Scalar": equal,
    "exp.default": _unary(Op.EXP),
    "ge.Tensor ge.Scalar": lambda a, b: less_equal(b, a),
    "gt.Tensor gt.Scalar": lambda a, b: less(b, a),
    "le.Tensor le.Scalar": less_equal,
    "leaky_relu.default": lambda a, negative_slope=None: _leaky(a, a, negative_slope),
    "leaky_relu_backward.default": lambda slope, a, factor, _: _leaky(slope, a, factor),
    "lt.Tensor lt.Scalar": less,
    "maximum.default": maximum,
    "minimum.default": minimum,
    "mul.Tensor mul.Scalar": mul,
    "ne.Tensor ne.Scalar": lambda a, b: negate(equal(a, b)),
    "neg.default": _unary(Op.NEG),
    "pow.Tensor_Scalar": lambda a, power: mul(a, a) if power is _like(a, 2) else a,
    "relu.default": lambda a: maximum(a, _like(a, 0)),
    "sigmoid.default": algebra.sigmoid,
    "sigmoid_backward.default": lambda slope, y: mul(mul(slope, algebra.sub(_like(y, 1), y)), y),
    "silu.default": lambda a: mul(a, algebra.sigmoid(a)),
    "sqrt.default": _unary(Op.SQRT),
    "sub.Tensor sub.Scalar": lambda a, b, alpha=None: algebra.sub(a, _scaled(b, alpha)),
    "threshold_backward.default": lambda slope, a, low: where(
        less_equal(a, low), _like(a, 0), slope
    ),
}


_FACTORS = {
    **dict.fromkeys("div.Scalar div.Tensor leaky_relu.default mul.Scalar mul.Tensor".split(), 1),
    **dict.fromkeys(["leaky_relu_backward.default", "threshold_backward.default"], 2),
}


def _convert(compose: Composer, out: Result, self: Buffer, **_: Any) -> Buffer:
    return compose.map(lambda value: cast(value, out.dtype), self)


def _cat(compose: Composer, out: Result, tensors: list[Buffer], dim: int = 0) -> Buffer:
    parts = [_convert(compose, out, part) for part in tensors if part.rank == len(out.shape)]
    return compose.read(movement.concatenate(parts, normalize_axis(dim, len(out.shape))))


def _sum(
    compose: Composer, out: Result, self: Buffer, dim: list[int], keepdim: bool = False, **_: Any
) -> Buffer:
    """Over trailing axes."""
    write = indexing.summed(
        variables(self.shape), self.rank - len(dim), cast(element(self), out.dtype)
    )
    return compose.reshape(compose.write(write), out.shape)


COMPUTING: dict[str, Lowering] = {
    **{
        name: _elementwise(f, factor=_FACTORS.get(name))
        for names, f in _ARITHMETIC.items()
        for name in names.split()
    },
    "_to_copy.default": _convert,
    "cat.default": _cat,
    "clone.default": _convert,
    "masked_fill.Scalar": _elementwise(lambda a, mask, value: where(mask, value, a), [1]),
    "sum.dim_IntList": _sum,
    "where.self": _elementwise(where, [0]),
}


def _reshape(compose: Composer, out: Result, self: Buffer, *_: Any) -> Buffer:
    return compose.reshape(self, out.shape)


def _expand(compose: Composer, out: Result, self: Buffer, *_: Any, **__: Any) -> Buffer:
    return compose.read(Read(out.shape, _broadcast(compose, self, out.shape)))


def _permute(compose: Composer, out: Result, self: Buffer, dims: list[int]) -> Buffer:
    return compose.read(movement.transpose(self, [normalize_axis(d, self.rank) for d in dims]))


def _transpose(
    compose: Composer, out: Result, self: Buffer, dim0: int = 0, dim1: int = -1
) -> Buffer:
    dims = list(range(self.rank))
    if dims:
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _permute(compose, out, self, dims)


def _select(compose: Composer, out: Result, self: Buffer, dim: int, index: Number) -> Buffer:
    axis, coords = normalize_axis(dim, self.rank), list(variables(out.shape))
    source = compose.conform(self, (*out.shape[:axis], self.shape[axis], *out.shape[axis:]))
    place, extent = number(compose, index), self.shape[axis]
    is_inside = minimum(less_equal(algebra.apply(Op.NEG, extent), place), less(place, extent))
    compose.require(is_inside, "index {} is out of range for an extent of {}", place, extent)
    coords.insert(axis, where(less(place, const(0)), add(place, extent), place))
    return compose.read(Read(out.shape, load(source, coords), narrows=True))


def _slice(
    compose: Composer,
    out: Result,
    self: Buffer,
    dim: int = 0,
    start: Number | None = None,
    end: Number | None = None,
    step: Number = 1,
) -> Buffer:
    axis = normalize_axis(dim, self.rank)
    first, stop, stride = (n if n is None else number(compose, n) for n in (start, end, step))
    span = subscripts.Slice(first, stop, stride or ONE).span(self.shape[axis])
    return compose.read(movement.take_spans(self, {axis: span}))


class Fill(NamedTuple):
    """The value is the argument at a position, or else the constant."""

    position: int | None
    constant: int = 0

    def value(self, args: Sequence[Any]) -> Any:
        return self.constant if self.position is None else args[self.position]

    def __call__(self, compose: Composer, out: Result, *args: Any, **_: Any) -> Buffer:
        value = self.value(args)
        value = element(value) if isinstance(value, Buffer) else const(value, out.dtype)
        return compose.read(Read(out.shape, cast(value, out.dtype)))


VIEWS: dict[str, Lowering] = {
    **dict.fromkeys(
        """_unsafe_view.default alias.default detach.default squeeze.default squeeze.dim
        squeeze.dims unsqueeze.default view.default""".split(),
        _reshape,
    ),
    "expand.default": _expand,
    "permute.default": _permute,
    "select.int": _select,
    "slice.Tensor": _slice,
    "t.default": _transpose,
    "transpose.int": _transpose,
}
# These read no tensor, though some take one for its type.
FILLS: dict[str, Fill] = {
    **dict.fromkeys(["zeros.default", "new_zeros.default", "zeros_like.default"], Fill(None)),
    **dict.fromkeys(["ones.default", "new_ones.default", "ones_like.default"], Fill(None, 1)),
    "full.default": Fill(1),
    "full_like.default": Fill(1),
    "new_full.default": Fill(2),
    "scalar_tensor.default": Fill(0),
}
LOWERINGS: dict[str, Lowering] = dict(COMPUTING | VIEWS, **FILLS)
