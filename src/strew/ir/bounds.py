"""Proofs of inequalities between int64 expressions. "False" means "not proved".

All that is assumed: a dimension lies in [0, MAX_EXTENT], and a variable is below its extent.
Arithmetic on dimensions is exact. Arithmetic on loaded values wraps, and is reasoned
about only where it cannot overflow.
"""

import functools
import math

from strew.ir import dtypes, polynomial
from strew.ir.dtypes import INT64, INT64_MAX, INT64_MIN
from strew.ir.expr import ONE, ZERO, Expr, Op, const
from strew.ir.polynomial import combination, difference, product, total

MAX_EXTENT = 2**48
_SEARCH_DEPTH = 7
_SEARCH_TERMS = 16

Interval = tuple[int, int]


def interval(expr: Expr) -> Interval:
    """Numbers between which an integer or boolean expression always lies."""
    if expr.interval is None:
        fits = not _may_wrap(expr)
        expr.interval = _exact_interval(expr) if fits else dtypes.limits(expr.dtype)
    return expr.interval


def is_exact(expr: Expr) -> bool:
    """Whether an int64 expression is the true integer that its terms spell."""
    return expr.dtype == INT64 and not _may_wrap(expr)


def at_most(left: Expr, right: Expr) -> bool:
    if left is right or interval(left)[1] <= interval(right)[0]:
        return True
    return is_exact(left) and is_exact(right) and _nonnegative(difference(right, left))


def below(left: Expr, right: Expr) -> bool:
    if interval(left)[1] < interval(right)[0]:
        return True
    gap = combination([(right, 1), (left, -1), (ONE, -1)])
    return is_exact(left) and is_exact(right) and _nonnegative(gap)


def same(left: Expr, right: Expr) -> bool:
    return at_most(left, right) and at_most(right, left)


def within(index: Expr, extent: Expr) -> bool:
    return at_most(ZERO, index) and below(index, extent)


def _may_wrap(expr: Expr) -> bool:
    if expr.op not in (Op.SUM, Op.PRODUCT) or not expr.has(Op.LOAD):
        return False
    low, high = _exact_interval(expr)
    return low < INT64_MIN or high > INT64_MAX or any(map(_may_wrap, expr.args))


def _exact_interval(expr: Expr) -> Interval:
    op, args = expr.op, expr.args
    if op is Op.CONST:
        return expr.payload, expr.payload
    if op is Op.DIM:
        return 0, MAX_EXTENT
    if op is Op.PARAM:
        return (0 if expr.payload[1] else INT64_MIN), INT64_MAX
    if expr.limit is not None:
        return 0, max(min(interval(expr.limit)[1], MAX_EXTENT) - 1, 0)
    if op is Op.CAST and dtypes.is_exact(args[0].dtype):
        (low, high), (least, most) = interval(args[0]), dtypes.limits(expr.dtype)
        return (low, high) if least <= low and high <= most else (least, most)
    if expr.dtype != INT64:
        return dtypes.limits(expr.dtype)
    if op is Op.SUM:
        coefficients, constant = expr.payload
        scaled = [_times(interval(m), (c, c)) for m, c in zip(args, coefficients, strict=True)]
        return constant + sum(s[0] for s in scaled), constant + sum(s[1] for s in scaled)
    if op is Op.PRODUCT:
        return functools.reduce(_times, map(interval, args))
    if op in (Op.MIN, Op.MAX):
        lows, highs = zip(*map(interval, args), strict=True)
        return (min(lows), min(highs)) if op is Op.MIN else (max(lows), max(highs))
    if op in (Op.WHERE, Op.CASE, Op.BROADCAST):
        lows, highs = zip(*map(interval, args if op is Op.BROADCAST else args[1:]), strict=True)
        return min(lows), max(highs)
    if op in (Op.FLOORDIV, Op.MOD) and interval(args[1])[0] >= 0:
        (low, high), (least, most) = interval(args[0]), interval(args[1])
        if op is Op.MOD:
            return 0, max(most - 1, 0)
        # Division by zero gives zero.
        corners = [n // d if d else 0 for n in (low, high) for d in (least, max(least, 1), most)]
        return min(corners), max(corners)
    return INT64_MIN, INT64_MAX


def _times(left: Interval, right: Interval) -> Interval:
    corners = [a * b for a in left for b in right]
    return min(corners), max(corners)


@functools.lru_cache(maxsize=4096)
def _nonnegative(expr: Expr, depth: int = _SEARCH_DEPTH) -> bool:
    """Replace one atom by a bound on it, and try again."""
    expr = _lowest_terms(expr)
    low, high = _exact_interval(expr)
    if low >= 0 or high < 0 or depth == 0 or len(expr.args) > _SEARCH_TERMS:
        return low >= 0
    atoms = {atom for monomial in polynomial.terms(expr) for atom in polynomial.factors(monomial)}
    bounded = [atom for atom in atoms if atom.op in _BOUNDED or atom.limit]
    if not bounded:
        return False
    # Outermost first: its bounds may cancel against the other atoms.
    atom = max(bounded, key=lambda a: (not a.is_invariant, a.size, a.order))
    parts = polynomial.linear_in(expr, atom)
    if parts is None:
        return False
    slope, rest = parts

    def holds(candidate: Expr) -> bool:
        return _nonnegative(candidate, depth - 1)

    def holds_at(bound: Expr) -> bool:
        return is_exact(bound) and holds(total(product(slope, bound), rest))

    rising = holds(slope)
    falling = not rising and holds(difference(ZERO, slope))
    if atom.op in (Op.MIN, Op.MAX) and (falling if atom.op is Op.MIN else rising):
        return any(map(holds_at, atom.args))
    if atom.op in (Op.MIN, Op.MAX, Op.BROADCAST):
        return all(map(holds_at, atom.args))
    if atom.op in (Op.WHERE, Op.CASE):
        return all(map(holds_at, atom.args[1:]))
    if not (rising or falling):
        return False
    if atom.op is Op.FLOORDIV:
        return any(map(holds, _without_division(atom, slope, rest, rising)))
    if atom.op is Op.MOD and interval(atom.args[1])[0] < (0 if rising else 1):
        return False
    if atom.op is Op.CAST:
        return holds_at(const(interval(atom)[0 if rising else 1]))
    return holds_at(ZERO if rising else difference(_occupied(atom.limit or atom.args[1]), ONE))


_BOUNDED = (Op.MIN, Op.MAX, Op.BROADCAST, Op.WHERE, Op.CASE, Op.FLOORDIV, Op.MOD, Op.CAST)


def _lowest_terms(expr: Expr) -> Expr:
    """Over the integers, `k*x + c >= 0` says the same as `x + c // k >= 0`."""
    if expr.op is not Op.SUM or (shared := math.gcd(*expr.payload[0])) == 1:
        return expr
    return polynomial.from_terms({m: c // shared for m, c in polynomial.terms(expr).items()})


def _occupied(extent: Expr) -> Expr:
    """An extent that is known to hold an index, and so is not clamped at zero."""
    if extent.op is Op.MAX and ZERO in extent.args:
        return extent.args[extent.args[0] is ZERO]
    return extent


def _without_division(atom: Expr, slope: Expr, rest: Expr, rising: bool) -> list[Expr]:
    """Expressions, any of which being nonnegative proves `slope * (n // d) + rest >= 0`."""
    dividend, divisor = atom.args
    if divisor.op is not Op.CONST or divisor.payload < 1 or not is_exact(dividend):
        return [rest] if rising and interval(atom)[0] >= 0 else []
    slack = difference(divisor, ONE)
    nearest = difference(dividend, slack) if rising else dividend
    return [total(product(slope, nearest), product(rest, divisor), slack)]
