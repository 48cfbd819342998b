"""int64 sums and products in one normal form, so that equal polynomials are the same node."""

from collections.abc import Iterable
from operator import attrgetter

from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, ZERO, Expr, Op, const, node

# Monomial -> coefficient. The constant term is under ONE.
Terms = dict[Expr, int]

# A product that would expand to more terms than this stays a plain multiplication.
MAX_TERMS = 64

by_order = attrgetter("order")


def terms(expr: Expr) -> Terms:
    if expr.op is Op.CONST:
        return {ONE: expr.payload} if expr.payload else {}
    if expr.op is not Op.SUM:
        return {expr: 1}
    coefficients, constant = expr.payload
    found = dict(zip(expr.args, coefficients, strict=True))
    if constant:
        found[ONE] = constant
    return found


def factors(monomial: Expr) -> tuple[Expr, ...]:
    if monomial is ONE:
        return ()
    return monomial.args if monomial.op is Op.PRODUCT else (monomial,)


def from_factors(parts: Iterable[Expr]) -> Expr:
    ordered = tuple(sorted(parts, key=by_order))
    if len(ordered) < 2:
        return ordered[0] if ordered else ONE
    return node(Op.PRODUCT, ordered, INT64)


def from_terms(found: Terms) -> Expr:
    constant = found.get(ONE, 0)
    monomials = sorted((m for m, c in found.items() if c and m is not ONE), key=by_order)
    if not monomials:
        return const(constant)
    coefficients = tuple(found[monomial] for monomial in monomials)
    if coefficients == (1,) and not constant:
        return monomials[0]
    return node(Op.SUM, tuple(monomials), INT64, (coefficients, constant))


def combination(parts: Iterable[tuple[Expr, int]]) -> Expr:
    """The sum of each expression times its coefficient."""
    found: Terms = {}
    for part, scale in parts:
        for monomial, coefficient in terms(part).items():
            found[monomial] = found.get(monomial, 0) + scale * coefficient
    return from_terms(found)


def total(*parts: Expr) -> Expr:
    return combination((part, 1) for part in parts)


def difference(left: Expr, right: Expr) -> Expr:
    return combination([(left, 1), (right, -1)])


def product(*parts: Expr) -> Expr:
    result = ONE
    for part in parts:
        result = part if result is ONE else result if part is ONE else _multiply(result, part)
    return result


def _multiply(left: Expr, right: Expr) -> Expr:
    left_terms, right_terms = terms(left), terms(right)
    if len(left_terms) * len(right_terms) > MAX_TERMS:
        return node(Op.MUL, (left, right), INT64)
    found: Terms = {}
    for a, a_coefficient in left_terms.items():
        for b, b_coefficient in right_terms.items():
            monomial = from_factors(factors(a) + factors(b))
            found[monomial] = found.get(monomial, 0) + a_coefficient * b_coefficient
    return from_terms(found)


def divide(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """A (quotient, rest) with `dividend == quotient * divisor + rest`, by whole terms."""
    divisor_terms = terms(divisor)
    if not divisor_terms:
        return ZERO, dividend
    leading = max(divisor_terms, key=lambda monomial: (len(factors(monomial)), monomial.order))
    quotient: Terms = {}
    for monomial, coefficient in terms(dividend).items():
        remaining = _without(factors(monomial), factors(leading))
        if remaining is not None and coefficient % divisor_terms[leading] == 0:
            quotient[from_factors(remaining)] = coefficient // divisor_terms[leading]
    whole = from_terms(quotient)
    rest = difference(dividend, product(whole, divisor))
    # A divisor of several terms may match by its leading term alone, which helps nobody.
    return (whole, rest) if terms(rest).keys() <= terms(dividend).keys() else (ZERO, dividend)


def linear_in(expr: Expr, atom: Expr) -> tuple[Expr, Expr] | None:
    """(slope, rest) with `expr == slope * atom + rest`, unless the atom is squared."""
    slope: Terms = {}
    rest: Terms = {}
    for monomial, coefficient in terms(expr).items():
        others = _without(factors(monomial), (atom,))
        if others is None:
            rest[monomial] = coefficient
        elif atom in others:
            return None
        else:
            slope[from_factors(others)] = coefficient
    return from_terms(slope), from_terms(rest)


def slope(expr: Expr, var: Expr) -> Expr | None:
    """What one step of a variable adds to an expression, if that is the same at every step."""
    parts = linear_in(expr, var)
    if parts is None or var in parts[0].variables or var in parts[1].variables:
        return None
    return parts[0]


def _without(have: tuple[Expr, ...], drop: tuple[Expr, ...]) -> list[Expr] | None:
    remaining = list(have)
    for factor in drop:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return remaining
