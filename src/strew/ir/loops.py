"""Changes of loop variables. Each takes a domain and expressions over it, and returns both anew."""

from collections.abc import Iterable, Sequence

from strew.ir import algebra, bounds, host, polynomial
from strew.ir.expr import ONE, ZERO, Expr, Op, Shape, const, variable, variables, walk
from strew.ir.polynomial import difference, product, total

Nest = tuple[Shape, tuple[Expr, ...]]


def reorder(domain: Shape, exprs: Iterable[Expr], order: Sequence[Expr]) -> Nest:
    """The loops in another order. Variables left out of `order` have extent 1 and are dropped."""
    fresh = variables(var.extent for var in order)
    mapping = dict.fromkeys(domain, ZERO) | dict(zip(order, fresh, strict=True))
    return fresh, tuple(map(algebra.Rewriter(mapping), exprs))


def split(domain: Shape, exprs: Iterable[Expr], at: int, outer: Expr, inner: Expr) -> Nest:
    """One loop as two, whose extents multiply to its own."""
    extents = [var.extent for var in domain]
    fresh = variables([*extents[:at], outer, inner, *extents[at + 1 :]])
    joined = total(product(fresh[at], inner), fresh[at + 1])
    mapping = dict(zip(domain, [*fresh[:at], joined, *fresh[at + 2 :]], strict=True))
    return fresh, tuple(map(algebra.Rewriter(mapping), exprs))


def find_flattened(domain: Shape, exprs: Iterable[Expr]) -> tuple[int, Expr, Expr] | None:
    """A loop that is several loops flattened, as its divisions show: arguments for `split`."""
    for part in walk(*exprs):
        if part.op in (Op.FLOORDIV, Op.MOD) and part.args[0] in domain:
            var, inner = part.args
            outer, rest = polynomial.divide(var.extent, inner)
            is_sound = inner.is_invariant and all(bounds.at_most(ZERO, n) for n in (outer, inner))
            if rest is ZERO and outer is not ONE and is_sound:
                return domain.index(var), outer, inner
    return None


def merge(domain: Shape, exprs: Sequence[Expr], at: int) -> Nest | None:
    """Loops `at` and `at + 1` as one, if the expressions use them only as a flat position."""
    outer, inner = domain[at : at + 2]
    extents = [var.extent for var in domain]
    fresh = variables([*extents[:at], product(outer.extent, inner.extent), *extents[at + 2 :]])
    # If the outer variable cancels out, only the flat position was ever used.
    position = difference(fresh[at], product(_PROBE, inner.extent))
    images = [*fresh[:at], _PROBE, position, *fresh[at + 1 :]]
    merged = tuple(map(algebra.Rewriter(dict(zip(domain, images, strict=True))), exprs))
    return None if any(_PROBE in expr.variables for expr in merged) else (fresh, merged)


def restrict(domain: Shape, exprs: Iterable[Expr], at: int, start: Expr, count: Expr) -> Nest:
    """Only `count` steps of one loop, from `start` on."""
    fresh = variables(count if k == at else var.extent for k, var in enumerate(domain))
    images = [total(var, start) if k == at else var for k, var in enumerate(fresh)]
    return fresh, tuple(map(algebra.Rewriter(dict(zip(domain, images, strict=True))), exprs))


def cut_of(case: Expr, domain: Shape) -> tuple[int, Expr] | None:
    """The loop on which a case changes sides, as a concatenation does, and the step where."""
    condition = case.args[0]
    for axis, var in enumerate(domain) if condition.op is Op.LT else ():
        limit = total(difference(*reversed(condition.args)), var)
        if var in condition.variables and host.is_computable(limit):
            return axis, algebra.minimum(algebra.maximum(limit, ZERO), var.extent)
    return None


_PROBE = variable(-2, const(bounds.MAX_EXTENT))
