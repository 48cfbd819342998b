"""A loop nest, and its flat form: tensors become flat buffers, and symbols become arguments."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from strew.ir import algebra, bounds, dtypes, host, loops, polynomial, words
from strew.ir.dtypes import FLOAT64, INT64, DType
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, loaded, node
from strew.ir.facts import element
from strew.ir.statements import Gather


@dataclass(frozen=True)
class Nest:
    """`target = value` at each point of the domain, in order. The value may read the target."""

    domain: Shape
    target: Expr
    value: Expr
    independent: int  # so many trailing loops are free of conflicts
    grain: Expr = ONE  # points that must stay in one task
    work: Expr | None = None  # how often the value's innermost part runs, if not once a point
    # Another target and its value, assigned once for each point of the loops that have conflicts.
    tally: tuple[Expr, ...] = ()
    tasks: Expr = ZERO  # if not 0, it is cut into exactly so many

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.target, self.value, *self.tally

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys([self.target.payload, *loaded(*self.expressions)]))

    @staticmethod
    def of(gather: Gather, work: Expr | None = None) -> "Nest":
        domain, exprs = gather.domain, [element(gather.out), gather.value]
        if gather.out.order:
            domain, (*exprs,) = loops.reorder(domain, exprs, [domain[a] for a in gather.out.order])
        return Nest(domain, exprs[0], exprs[1], gather.out.rank, work=work)


@dataclass(frozen=True)
class FlatNest:
    """`target = value` at each point of the domain. Nests that differ only in names are equal."""

    domain: Shape
    expressions: Shape  # the target, its value, and those of a tally
    independent: int  # so many trailing loops are free of conflicts
    grain: Expr  # a task takes a multiple of so many points
    buffers: tuple[Buffer, ...]
    params: int
    prefetches: bool = False

    @property
    def target(self) -> Expr:
        return self.expressions[0]

    @property
    def value(self) -> Expr:
        return self.expressions[1]

    def over(self, domain: Shape, expressions: Shape) -> "FlatNest":
        return replace(self, domain=domain, expressions=expressions)


@functools.cache
def _slot(number: int, dtype: DType) -> Buffer:
    return Buffer(f"b{number}", dtype, [None], number)


def flatten(nest: Nest) -> tuple[FlatNest, list[Expr]]:
    """The nest without names, and the expressions that its parameters stand for."""
    buffers = nest.buffers
    slots = {buffer: _slot(number, buffer.dtype) for number, buffer in enumerate(buffers)}

    offsets: dict[Expr, Expr] = {}

    def unfixed(position: Expr) -> Expr:
        """A fixed offset is an argument too, or each step of an unrolled loop would be compiled."""
        offset = polynomial.terms(position).get(ONE, 0)
        stand_in = node(Op.ITEM, (), INT64, (slots[buffers[0]], offset)) if offset else ZERO
        offsets[stand_in] = const(offset)
        return polynomial.total(position, const(-offset), stand_in)

    def lowered(part: Expr) -> Expr:
        if part.op is Op.CHECKED:
            return algebra.checked(unfixed(part.args[0]), part.args[1], part.payload)
        if part.op is Op.CAST and dtypes.is_half(part.dtype) and part.args[0].dtype == FLOAT64:
            return algebra.cast(words.rounded_to_odd(part.args[0]), part.dtype)
        if part.op is not Op.LOAD:
            return part
        return load(slots[part.payload], [unfixed(algebra.address(part))])

    roots = [*nest.domain, nest.grain, *map(algebra.Rewriter({}, lowered), nest.expressions)]
    atoms = list(dict.fromkeys(_invariant_atoms(roots, set())))
    params = {}
    for number, atom in enumerate(atoms):
        param = node(Op.PARAM, (), INT64, (number, bounds.interval(atom)[0] >= 0))
        params[atom] = algebra.cast(param, atom.dtype)
    renamed, rank = tuple(map(algebra.Rewriter(params), roots)), len(nest.domain)
    flat = FlatNest(
        renamed[:rank],
        renamed[rank + 1 :],
        nest.independent,
        renamed[rank],
        tuple(slots.values()),
        len(atoms),
    )
    return flat, [offsets.get(atom) or algebra.cast(atom, INT64) for atom in atoms]


def _invariant_atoms(exprs: Sequence[Expr], seen: set[Expr]) -> Iterator[Expr]:
    """The largest parts that Python can work out. Sums and products stay: they show strides."""
    for expr in exprs:
        if expr not in seen and expr.op is not Op.CONST:
            seen.add(expr)
            if expr.op not in (Op.SUM, Op.PRODUCT) and host.is_computable(expr):
                yield expr
            else:
                yield from _invariant_atoms(expr.args, seen)


def simplified(nest: FlatNest) -> FlatNest:
    """Without loops of one step or divisions that a split removes, and with long inner loops."""
    domain, exprs = nest.domain, nest.expressions
    ordered = len(domain) - nest.independent  # the loops before this position keep their order
    while found := loops.find_flattened(domain, exprs):
        domain, exprs = loops.split(domain, exprs, *found)
        ordered += found[0] < ordered
    ordered -= sum(var.extent is ONE for var in domain[:ordered])
    domain, exprs = loops.reorder(domain, exprs, [var for var in domain if var.extent is not ONE])
    for at in reversed(range(ordered, len(domain) - 1)):
        domain, exprs = loops.merge(domain, exprs, at) or (domain, exprs)
    return replace(nest.over(domain, exprs), independent=len(domain) - ordered)
