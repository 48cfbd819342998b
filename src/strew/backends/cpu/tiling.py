"""Cuts a loop that transposes into tiles, so that it uses a cache line before losing it."""

from dataclasses import replace

from strew.backends.shared.nests import Nest
from strew.ir import algebra, host, loops, polynomial
from strew.ir.expr import ONE, ZERO, Expr, Op, const, find
from strew.ir.polynomial import difference, product

TILE = 64
# A run along the innermost loop that touches fewer lines than this stays in the nearest cache.
MIN_LINES = 512
_LINE_BYTES = 64


def crossings(nest: Nest) -> list[tuple[int, Expr]]:
    """Outer loops, each with a condition under which a load is dense along it alone."""
    if nest.independent < max(len(nest.domain), 2) or nest.tasks is not ZERO or nest.tally:
        return []
    *outer, inner = nest.domain
    found = []
    for read in find(Op.LOAD, nest.value):
        position = algebra.address(read)
        leap = polynomial.slope(position, inner)
        if leap is None or not host.is_computable(leap):
            continue
        is_far = algebra.less_equal(
            const(_LINE_BYTES // read.dtype.itemsize), algebra.apply(Op.ABS, leap)
        )
        for axis, var in enumerate(outer):
            step = polynomial.slope(position, var)
            if step is not None and host.is_computable(step):
                is_long = algebra.less_equal(const(MIN_LINES), inner.extent)
                found.append((axis, algebra.all_of([is_far, is_long, algebra.equal(step, ONE)])))
    return [(axis, test) for axis, test in found if test.op is not Op.CONST or test.payload]


def tiled(nest: Nest, axis: int) -> list[Nest]:
    """The whole tiles, each of which runs all the loops from `axis` on, and then the rest."""
    last, extent = len(nest.domain) - 1, nest.domain[-1].extent
    count = algebra.floordiv(extent, const(TILE))
    whole = product(count, const(TILE))
    domain, exprs = loops.restrict(nest.domain, nest.expressions, last, ZERO, whole)
    domain, exprs = loops.split(domain, exprs, last, count, const(TILE))
    order = [*domain[:axis], domain[last], *domain[axis:last], domain[-1]]
    rest = loops.restrict(nest.domain, nest.expressions, last, whole, difference(extent, whole))
    return [
        replace(nest, domain=domain, target=target, value=value, independent=len(domain))
        for domain, (target, value) in (loops.reorder(domain, exprs, order), rest)
    ]
