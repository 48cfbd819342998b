"""Constructors that simplify as they build, and substitution, which rebuilds with them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

from strew.ir import bounds, dtypes, operations, polynomial
from strew.ir.bounds import at_most, below
from strew.ir.dtypes import BOOL, INT64, DType
from strew.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Op, Shape, const, load, node
from strew.ir.polynomial import difference, product, total


def apply(op: Op, *args: Expr) -> Expr:
    """Any elementwise operation except a cast."""
    if op in (Op.WHERE, Op.CASE):
        return _select(op, *args)
    dtype = _RESULT_TYPES.get(op, args[0].dtype)
    if args[0].dtype == INT64 and op in _INTEGER_RULES:
        simpler = _INTEGER_RULES[op](*args)
    elif all(arg.op is Op.CONST for arg in args):
        simpler = const(operations.compute(op, [arg.scalar for arg in args], dtype), dtype)
    else:
        simpler = _drop_neutral(op, args)
    return simpler or node(op, args, dtype)


add = functools.partial(apply, Op.ADD)
sub = functools.partial(apply, Op.SUB)
mul = functools.partial(apply, Op.MUL)
div = functools.partial(apply, Op.DIV)
floordiv = functools.partial(apply, Op.FLOORDIV)
mod = functools.partial(apply, Op.MOD)
minimum = functools.partial(apply, Op.MIN)
maximum = functools.partial(apply, Op.MAX)
less = functools.partial(apply, Op.LT)
less_equal = functools.partial(apply, Op.LE)
equal = functools.partial(apply, Op.EQ)
negate = functools.partial(apply, Op.NOT)
where = functools.partial(apply, Op.WHERE)
case = functools.partial(apply, Op.CASE)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(minimum, conditions, TRUE)


def any_of(conditions: Iterable[Expr]) -> Expr:
    return functools.reduce(maximum, conditions, FALSE)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype == dtype:
        return value
    if dtypes.kind(value.dtype) == "float" and dtypes.is_integer(dtype) and dtype not in _TRUNCATED:
        return _truncated(value, dtype)
    if value.op is Op.CONST:
        return const(operations.compute(Op.CAST, [value.scalar], dtype), dtype)
    if (
        value.op is Op.CAST
        and dtypes.is_exact(value.dtype)
        and dtypes.is_exact(value.args[0].dtype)
    ):
        (low, high) = bounds.interval(value.args[0])
        (least, most) = dtypes.limits(value.dtype)
        if least <= low and high <= most and dtypes.is_exact(dtype):
            return cast(value.args[0], dtype)
    return node(Op.CAST, (value,), dtype)


def _truncated(value: Expr, dtype: DType) -> Expr:
    """A float as a narrow or unsigned integer. As in PyTorch, it becomes an int64, which wraps."""
    whole = cast(cast(value, INT64), dtype)
    if dtype != dtypes.UINT64:
        return whole
    wide = widened(value)
    half = const(2.0**63, wide.dtype)
    upper = add(cast(cast(sub(wide, half), INT64), dtype), const(2**63, dtype))
    return where(less_equal(half, wide), upper, whole)


def widened(value: Expr) -> Expr:
    """In the type that its sums and products are kept in."""
    return cast(value, dtypes.computing(value.dtype))


def is_nan(value: Expr) -> Expr:
    return negate(equal(value, value))


def sigmoid(value: Expr) -> Expr:
    one = const(1, value.dtype)
    return div(one, add(one, apply(Op.EXP, apply(Op.NEG, value))))


def as_index(index: Expr) -> Expr:
    """Any integer as an int64. The top half of uint64 stays too large, and never turns negative."""
    if index.dtype == dtypes.UINT64:
        index = minimum(index, const(dtypes.INT64_MAX, index.dtype))
    return cast(index, INT64)


def checked(index: Expr, extent: Expr, wraps: bool = True) -> Expr:
    """An index as users give it, which raises if it is out of range.

    With `wraps`, a negative one counts from the end. Without, it is out of range.
    """
    index = as_index(index)
    if bounds.within(index, extent):
        return index
    if wraps and below(index, ZERO) and at_most(ZERO, wrapped := total(index, extent)):
        return wrapped
    return node(Op.CHECKED, (index, extent), INT64, wraps)


def broadcast(*extents: Expr) -> Expr:
    """The common extent, given that the extents are equal wherever they are not 1."""
    members = {member for extent in extents for member in broadcast_members(extent)} - {ONE}
    ordered = sorted(members, key=lambda member: (_may_be_one(member), member.order))
    fixed = [member for member in ordered if member.op is Op.CONST]
    if fixed or len(ordered) < 2 or not _may_be_one(ordered[0]):
        return (fixed or ordered or [ONE])[0]
    return node(Op.BROADCAST, tuple(ordered), INT64)


def _may_be_one(extent: Expr) -> bool:
    is_shown = extent.op is Op.DIM and extent.payload[0].shows_units
    return not is_shown and bounds.interval(extent)[0] <= 1


def broadcast_members(extent: Expr) -> tuple[Expr, ...]:
    return extent.args if extent.op is Op.BROADCAST else (extent,)


def flatten(coords: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The row-major position of an element."""
    position = ZERO
    for coord, extent in zip(coords, shape, strict=True):
        position = total(product(position, extent), coord)
    return _rejoin(position)


def address(read: Expr) -> Expr:
    """How many elements after a buffer's first one a load reads."""
    buffer = read.payload
    if buffer.strides is None:
        return flatten(read.args, buffer.shape)
    # A coordinate that moves nothing must still be checked.
    steps = zip(read.args, buffer.strides, strict=True)
    return total(*(mod(at, ONE) if step is ZERO else product(at, step) for at, step in steps))


def unflatten(position: Expr, shape: Sequence[Expr]) -> Shape:
    """The coordinates of a row-major position that lies inside the shape."""
    coords = []
    for extent in reversed(shape[1:]):
        coords.append(mod(position, extent))
        position = floordiv(position, extent)
    return (position, *reversed(coords)) if shape else ()


def fold(
    op: Op, initial: Expr, var: Expr, start: Expr, stop: Expr, term: Expr, in_lanes: bool = False
) -> Expr:
    """`initial` combined with `term` for each value of `var` in [start, stop).

    In that order, or with `in_lanes` in a fixed order that suits vectors.
    """
    return node(Op.FOLD, (initial, var, start, stop, term), initial.dtype, (op, in_lanes))


def rebuild(expr: Expr, args: Sequence[Expr]) -> Expr:
    """The same operation on other operands."""
    op = expr.op
    if op is Op.SUM:
        coefficients, constant = expr.payload
        return polynomial.combination([*zip(args, coefficients, strict=True), (ONE, constant)])
    if op is Op.PRODUCT:
        return product(*args)
    if op is Op.LOAD:
        return load(expr.payload, args)
    if op is Op.CAST:
        return cast(args[0], expr.dtype)
    if op is Op.CHECKED:
        return checked(args[0], args[1], expr.payload)
    if op is Op.BROADCAST:
        return broadcast(*args)
    if op in (Op.VAR, Op.FOLD):
        return node(op, tuple(args), expr.dtype, expr.payload)
    return apply(op, *args)


class Rewriter:
    """Rebuilds expressions from the leaves up.

    A node in `replacements` is swapped whole, and its replacement is left as it is.
    `after` sees every other node that is not invariant, once its operands are done.
    """

    def __init__(
        self, replacements: Mapping[Expr, Expr], after: Callable[[Expr], Expr] | None = None
    ) -> None:
        self._done = dict(replacements)
        self._after = after
        # Spelled-out dimensions can be large, and few rewrites touch them.
        self._keeps_invariants = not any(key.is_invariant for key in replacements)

    def __call__(self, expr: Expr) -> Expr:
        if self._keeps_invariants and expr.is_invariant:
            return expr
        result = self._done.get(expr)
        if result is None:
            is_lazy = expr.op is Op.CASE or (expr.op is Op.WHERE and not expr.has(Op.CHECKED))
            if is_lazy and (condition := self(expr.args[0])).op is Op.CONST:
                # The other side may be out of range here, so it is not even built.
                return self(expr.args[1 if condition.payload else 2])
            args = tuple(map(self, expr.args))
            result = expr if args == expr.args else rebuild(expr, args)
            if self._after is not None and expr.op is result.op:
                result = self._after(result)
            self._done[expr] = result
        return result


def substitute(expr: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return Rewriter(replacements)(expr)


def _rejoin(position: Expr) -> Expr:
    """Turn `(x // d) * d + x % d` back into `x`."""
    if not position.has(Op.MOD):
        return position
    atoms = {atom for m in polynomial.terms(position) for atom in polynomial.factors(m)}
    for atom in sorted(atoms, key=lambda atom: (-atom.size, atom.order)):
        if atom.op is Op.MOD and (parts := polynomial.linear_in(position, atom)):
            (slope, rest), (dividend, divisor) = parts, atom.args
            spelled = difference(dividend, product(floordiv(dividend, divisor), divisor))
            joined = total(rest, product(slope, spelled))
            if joined.size < position.size and not bounds.interval(divisor)[0] < 0:
                return _rejoin(joined)
    return position


def _select(op: Op, condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    if then is otherwise and not condition.has(Op.CHECKED):
        return then
    if condition.op is Op.CONST:
        taken, dropped = (then, otherwise) if condition.payload else (otherwise, then)
        if op is Op.CASE or not dropped.has(Op.CHECKED):
            return taken
    if condition.op is Op.EQ and then.dtype == INT64 and not then.has(Op.LOAD):
        # `b if a == k else c` is just `c` when both sides agree at `a == k`.
        left, right = condition.args
        if right.op is Op.CONST and left.op is not Op.CONST:
            known = Rewriter({left: right})
            if known(then) is known(otherwise):
                return otherwise
    return node(op, (condition, then, otherwise), then.dtype)


def _drop_neutral(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    dtype = args[0].dtype
    if op is Op.NOT and args[0].op is Op.NOT:
        return args[0].args[0]
    for known, other in (args, args[::-1]) if len(args) == 2 else ():
        if dtype == BOOL and op in (Op.MIN, Op.MAX, Op.ADD, Op.MUL) and known.op is Op.CONST:
            if known.payload == (op in (Op.MIN, Op.MUL)):
                return other
            return None if other.has(Op.CHECKED) else known
        if op is Op.MUL and dtypes.kind(dtype) == "float" and known is const(1, dtype):
            return other
    return None


def _split(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr] | None:
    """(quotient, rest) such that only the rest still needs dividing."""
    if not bounds.is_exact(dividend) or not at_most(ZERO, divisor):
        return None
    quotient, rest = polynomial.divide(dividend, divisor)
    # Dividing by zero gives zero, so a quotient may come out only if that cannot happen.
    # A variable below the divisor shows that it cannot.
    if quotient is ZERO or below(ZERO, divisor) or bounds.within(rest, divisor):
        return quotient, rest
    return ZERO, dividend


def _floordiv(dividend: Expr, divisor: Expr) -> Expr | None:
    if divisor.op is Op.CONST and (dividend.op is Op.CONST or divisor is ZERO):
        return const(dividend.payload // divisor.payload if divisor.payload else 0)
    if divisor is ONE:
        return dividend
    if (parts := _split(dividend, divisor)) is None:
        return None
    quotient, rest = parts
    if rest is ZERO or (bounds.within(rest, divisor) and not rest.has(Op.CHECKED)):
        return quotient
    if rest.op is Op.FLOORDIV and at_most(ZERO, rest.args[1]):
        return total(quotient, floordiv(rest.args[0], product(rest.args[1], divisor)))
    if (reduced := _cancel(rest, divisor)) is not None:
        return total(quotient, reduced)
    return total(quotient, node(Op.FLOORDIV, (rest, divisor), INT64))


def _cancel(dividend: Expr, divisor: Expr) -> Expr | None:
    """`(a*k + r) // (b*k)` is `a // b` when `0 <= r < k`."""
    if divisor.op is not Op.CONST:
        return None
    for step in sorted({abs(c) for c in polynomial.terms(dividend).values()}, reverse=True):
        if 1 < step < divisor.payload and divisor.payload % step == 0:
            quotient, rest = polynomial.divide(dividend, const(step))
            if bounds.within(rest, const(step)) and not rest.has(Op.CHECKED):
                return floordiv(quotient, const(divisor.payload // step))
    return None


def _mod(dividend: Expr, divisor: Expr) -> Expr | None:
    if divisor.op is Op.CONST and (dividend.op is Op.CONST or divisor is ZERO):
        return const(dividend.payload % divisor.payload if divisor.payload else 0)
    if (parts := _split(dividend, divisor)) is None:
        return None
    quotient, rest = parts
    if quotient.has(Op.CHECKED):
        rest = dividend
    if rest is ZERO or bounds.within(rest, divisor):
        return rest
    return node(Op.MOD, (rest, divisor), INT64)


def _truncating_div(dividend: Expr, divisor: Expr) -> Expr | None:
    if at_most(ZERO, dividend) and at_most(ZERO, divisor):
        return floordiv(dividend, divisor)
    if dividend.op is divisor.op is Op.CONST:
        return const(operations.compute(Op.DIV, [dividend.scalar, divisor.scalar], INT64))
    return None


def _extreme(op: Op, left: Expr, right: Expr) -> Expr | None:
    if left.has(Op.CHECKED) or right.has(Op.CHECKED):
        return None
    for low, high in ((left, right), (right, left)):
        if at_most(low, high):
            return low if op is Op.MIN else high
    return node(op, tuple(sorted((left, right), key=polynomial.by_order)), INT64)


def _decided(true: bool, false: bool, *operands: Expr) -> Expr | None:
    if any(operand.has(Op.CHECKED) for operand in operands):
        return None
    return TRUE if true else FALSE if false else None


def _equal(left: Expr, right: Expr) -> Expr | None:
    if left.op is Op.CONST and right.op is not Op.CONST:
        return equal(right, left)
    differs = below(left, right) or below(right, left) or (right is ONE and not _may_be_one(left))
    return _decided(left is right, differs, left, right)


_TRUNCATED = (dtypes.INT32, INT64)  # what a float becomes in one step
_RESULT_TYPES = {
    Op.LT: BOOL,
    Op.LE: BOOL,
    Op.EQ: BOOL,
    Op.BITS: dtypes.UINT32,
    Op.FLOAT: dtypes.FLOAT32,
}
_INTEGER_RULES: dict[Op, Callable[..., Expr | None]] = {
    Op.ADD: total,
    Op.SUB: difference,
    Op.MUL: product,
    Op.NEG: lambda value: difference(ZERO, value),
    Op.ABS: lambda value: maximum(value, difference(ZERO, value)),
    Op.DIV: _truncating_div,
    Op.FLOORDIV: _floordiv,
    Op.MOD: _mod,
    Op.MIN: functools.partial(_extreme, Op.MIN),
    Op.MAX: functools.partial(_extreme, Op.MAX),
    Op.LT: lambda a, b: _decided(below(a, b), at_most(b, a), a, b),
    Op.LE: lambda a, b: _decided(at_most(a, b), below(b, a), a, b),
    Op.EQ: _equal,
}
