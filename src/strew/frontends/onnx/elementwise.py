"""The elementwise ONNX operators that can run inside an indexing loop."""

import functools
import math
from collections.abc import Callable

import ml_dtypes
import onnx_ir

from strew.frontends.onnx.call import Call, Lowering, NotDescribed
from strew.ir import algebra, bounds, dtypes, host, movement
from strew.ir.algebra import apply, div, less, less_equal, maximum, minimum, mul, where
from strew.ir.dtypes import DType, Kind
from strew.ir.expr import ZERO, Expr, Op, const
from strew.ir.movement import Read
from strew.ir.statements import Requirement

_FLOAT: tuple[Kind, ...] = ("float",)
_INTEGER: tuple[Kind, ...] = ("signed", "unsigned")
_NUMBER: tuple[Kind, ...] = (*_FLOAT, *_INTEGER)
_BOOL: tuple[Kind, ...] = ("bool",)
REAL: tuple[Kind, ...] = (*_NUMBER, *_BOOL)

# Before this opset, broadcasting had attributes and rules of its own.
_NUMPY_BROADCASTING = 7


def _operands(call: Call) -> tuple[Read, list[Expr]]:
    """The broadcast shape, and each input's element at a point of it."""
    tensors = [call.tensor(i) for i in range(len(call.inputs)) if call.has(i)]
    if call.opset < _NUMPY_BROADCASTING or not tensors:
        raise NotDescribed
    shape, fits = movement.broadcast_shapes(*(tensor.shape for tensor in tensors))
    values = [call.program.expand(movement.stretched(tensor, shape)) for tensor in tensors]
    if any(dtypes.kind(value.dtype) not in REAL for value in values):
        raise NotDescribed
    return Read(shape, ZERO, (fits,)), values


def _pointwise(kinds: tuple[Kind, ...] | None, compute: Callable[..., Expr]) -> Lowering:
    """`compute(call, *elements)`. With `kinds`, all inputs have one type of those kinds."""

    def lower(call: Call) -> Read:
        frame, values = _operands(call)
        if kinds is not None and (
            len({value.dtype for value in values}) > 1 or dtypes.kind(values[0].dtype) not in kinds
        ):
            raise NotDescribed
        return Read(frame.shape, compute(call, *values), frame.requires)

    return lower


def _plain(kinds: tuple[Kind, ...], compute: Callable[..., Expr]) -> Lowering:
    return _pointwise(kinds, lambda _, *values: compute(*values))


def _chain(kinds: tuple[Kind, ...], op: Op) -> Lowering:
    return _plain(kinds, lambda *values: functools.reduce(functools.partial(apply, op), values))


def _unary(kinds: tuple[Kind, ...], op: Op) -> Lowering:
    return _plain(kinds, lambda value: apply(op, value))


def _in_float32(compute: Callable[[Expr], Expr], value: Expr) -> Expr:
    """One operator rounds once, however many steps it takes."""
    return algebra.cast(compute(algebra.widened(value)), value.dtype)


def _reciprocal(value: Expr) -> Expr:
    return div(const(1, value.dtype), value)


def _leaky_relu(call: Call, value: Expr) -> Expr:
    alpha = dtypes.FLOAT32.type(call.attribute("alpha", 0.01))
    return _in_float32(
        lambda x: where(less(x, const(0, x.dtype)), mul(x, const(alpha, x.dtype)), x), value
    )


def _root(value: Expr) -> Expr:
    """`value ** 0.5`, which differs from a square root at -0 and -inf."""
    infinity = const(float("inf"), value.dtype)
    is_lowest = algebra.equal(value, apply(Op.NEG, infinity))
    return where(is_lowest, infinity, apply(Op.ABS, apply(Op.SQRT, value)))


_POWERS: dict[float, Callable[[Expr], Expr]] = {
    1: lambda x: x,
    2: lambda x: mul(x, x),
    3: lambda x: mul(mul(x, x), x),
    -1: _reciprocal,
    0.5: _root,
    -0.5: lambda x: _reciprocal(_root(x)),
}


def _power(_: Call, base: Expr, exponent: Expr) -> Expr:
    known = exponent.op is Op.CONST and float(exponent.scalar) in _POWERS
    if not known or dtypes.kind(base.dtype) != "float":
        raise NotDescribed
    return _in_float32(_POWERS[float(exponent.scalar)], base)


def _clip(call: Call, value: Expr, *limits: Expr) -> Expr:
    if call.opset < 11:
        raise NotDescribed
    # A missing limit is the type's last finite number.
    is_float = dtypes.kind(value.dtype) == "float"
    largest = ml_dtypes.finfo(value.dtype).max if is_float else 0
    defaults = (-largest, largest) if is_float else dtypes.limits(value.dtype)
    given = iter(limits)
    low, high = (
        next(given) if call.has(k) else const(defaults[k - 1], value.dtype) for k in (1, 2)
    )
    if is_float:  # ONNX Runtime ignores a limit that is NaN
        low, high = (
            where(algebra.is_nan(limit), const(far, value.dtype), limit)
            for limit, far in ((low, -math.inf), (high, math.inf))
        )
    return minimum(maximum(value, low), high)


def _cast(value: Expr, dtype: DType) -> Expr:
    # What a float becomes in a narrow or unsigned integer depends on the runtime.
    to_odd_integer = dtypes.is_integer(dtype) and dtype not in (dtypes.INT32, dtypes.INT64)
    if dtypes.kind(dtype) not in REAL or (dtypes.kind(value.dtype) == "float" and to_odd_integer):
        raise NotDescribed
    return algebra.cast(value, dtype)


def _cast_like(call: Call) -> Read:
    source = call.tensor(0)
    if dtypes.kind(source.dtype) not in REAL:
        raise NotDescribed
    return Read(source.shape, _cast(movement.stretched(source, source.shape), call.tensor(1).dtype))


def _where(_: Call, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if condition.dtype != dtypes.BOOL or then.dtype != otherwise.dtype:
        raise NotDescribed
    return where(condition, then, otherwise)


def _division(call: Call) -> Read:
    frame, (dividend, divisor) = _operands(call)
    is_mod, kind = call.node.op_type == "Mod", dtypes.kind(dividend.dtype)
    if dividend.dtype != divisor.dtype or kind not in (_INTEGER if is_mod else _NUMBER):
        raise NotDescribed
    requires = frame.requires
    if kind != "float":
        # The IR divides by zero without complaint, so the divisor must be known beforehand.
        if not host.is_computable(divisor):
            raise NotDescribed
        nonzero = algebra.negate(algebra.equal(divisor, const(0, divisor.dtype)))
        requires += (Requirement(nonzero, "integer division by zero"),)
    if not is_mod:
        return Read(frame.shape, div(dividend, divisor), requires)
    if call.attribute("fmod", 0) and min(bounds.interval(v)[0] for v in (dividend, divisor)) < 0:
        return Read(
            frame.shape, algebra.sub(dividend, mul(div(dividend, divisor), divisor)), requires
        )
    return Read(frame.shape, algebra.mod(dividend, divisor), requires)


ELEMENTWISE: dict[str, Lowering] = {
    "Abs": _unary(_NUMBER, Op.ABS),
    "Add": _chain(_NUMBER, Op.ADD),
    "And": _chain(_BOOL, Op.MIN),
    "Cast": _pointwise(
        None, lambda call, value: _cast(value, onnx_ir.DataType(call.attribute("to")).numpy())
    ),
    "CastLike": _cast_like,
    "Clip": _pointwise(_NUMBER, _clip),
    "Div": _division,
    "Equal": _plain(REAL, algebra.equal),
    "Exp": _unary(_FLOAT, Op.EXP),
    "Greater": _plain(_NUMBER, lambda a, b: less(b, a)),
    "GreaterOrEqual": _plain(_NUMBER, lambda a, b: less_equal(b, a)),
    "IsNaN": _plain(_FLOAT, algebra.is_nan),
    "LeakyRelu": _pointwise(_FLOAT, _leaky_relu),
    "Less": _plain(_NUMBER, less),
    "LessOrEqual": _plain(_NUMBER, less_equal),
    "Max": _chain(_NUMBER, Op.MAX),
    "Min": _chain(_NUMBER, Op.MIN),
    "Mod": _division,
    "Mul": _chain(_NUMBER, Op.MUL),
    "Neg": _unary(_NUMBER, Op.NEG),
    "Not": _unary(_BOOL, Op.NOT),
    "Or": _chain(_BOOL, Op.MAX),
    "Pow": _pointwise(None, _power),
    "Reciprocal": _plain(_FLOAT, _reciprocal),
    "Relu": _plain(_NUMBER, lambda x: maximum(x, const(0, x.dtype))),
    "Sigmoid": _plain(_FLOAT, functools.partial(_in_float32, algebra.sigmoid)),
    "Sqrt": _unary(_FLOAT, Op.SQRT),
    "Sub": _chain(_NUMBER, Op.SUB),
    "Sum": _chain(_FLOAT, Op.ADD),
    "Where": _pointwise(None, _where),
    "Xor": _plain(_BOOL, lambda a, b: algebra.negate(algebra.equal(a, b))),
}
