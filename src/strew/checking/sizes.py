"""Chooses the dynamic dimensions of a model's inputs so that the graph's conditions hold."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from strew.ir import algebra, host
from strew.ir.expr import ONE, Buffer, Expr, Op, find, loaded, symbols, walk
from strew.ir.facts import conjuncts
from strew.ir.program import Program
from strew.ir.statements import Scatter, described

_NEARBY = 32
_MAX_REPAIRS = 40


@dataclass(frozen=True)
class Scale:
    """The size to aim for, by what a dimension is for."""

    updates: int  # the length of an index that a reduction scatters by
    rows: int  # the extent of what is indexed
    batch: int  # the first axis of a tensor with three or more
    other: int


class Sizer:
    """`names` are the model's own: dimensions with one name get one size."""

    def __init__(self, program: Program, names: Mapping[Expr, str]) -> None:
        self._inputs = set(program.inputs)
        exprs = [expr for statement in program.statements for expr in described(statement)]
        shapes = [extent for value in program.inputs for extent in getattr(value, "shape", ())]
        self._leaders = {
            symbol: symbol for symbol in symbols(*shapes, *exprs) if self.is_known(symbol)
        }
        conditions = [r.condition for statement in program.statements for r in statement.requires]
        conditions += [fit for check in find(Op.CHECKED, *exprs) for fit in _fits(check)]
        parts = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
        self._conditions = [part for part in parts if self.is_known(part)]
        self._holds = host.evaluator(self._conditions)
        by_name: dict[str, list[Expr]] = {}
        for extent, name in names.items():
            by_name.setdefault(name, []).append(extent)
        equalities = [part.args for part in self._conditions if part.op is Op.EQ]
        for tied in (*by_name.values(), *equalities, *(b.args for b in find(Op.BROADCAST, *exprs))):
            leaders = [self._leader(symbol) for symbol in tied if symbol in self._leaders]
            self._leaders.update((leader, leaders[0]) for leader in leaders)
        scatters = [s for s in program.statements if isinstance(s, Scatter)]
        reducing = [s for s in scatters if s.reduce.combine]
        targets = [c.args[1] for s in reducing for c in s.coords if c.op is Op.CHECKED]
        self._rows = self._leaders_in(targets)
        self._updates = self._index_lengths(program, reducing)
        firsts = [b.shape[0] for b in program.inputs if isinstance(b, Buffer) and b.rank > 2]
        self._batches = set(self._leaders_in(firsts)) - set(self._index_lengths(program, scatters))

    def _index_lengths(self, program: Program, scatters: list[Scatter]) -> list[Expr]:
        sources = loaded(*(program.resolve(coord) for s in scatters for coord in s.coords))
        return self._leaders_in([n for b in sources if b in self._inputs for n in b.shape])

    def is_known(self, expr: Expr) -> bool:
        """Whether the inputs alone decide it."""
        return host.is_computable(expr) and all(s.payload[0] in self._inputs for s in symbols(expr))

    def choose(self, scale: Scale) -> dict[Expr, int]:
        """A value for each symbol. A trial run shows if some condition is still unmet."""
        leaders = list(dict.fromkeys(map(self._leader, self._leaders)))
        sizes = {leader: self._aim(leader, scale) for leader in leaders}
        for _ in range(_MAX_REPAIRS):
            broken = self._broken(sizes)
            repairs = (trial for part in broken for trial in self._changes(part, sizes))
            better = next(
                (trial for trial in repairs if len(self._broken(trial)) < len(broken)), None
            )
            if better is None:
                break
            sizes = better
        return self._spread(sizes)

    def _aim(self, leader: Expr, scale: Scale) -> int:
        if leader in self._rows:
            return scale.rows
        if leader in self._updates:
            return scale.updates
        if leader.op is Op.ITEM:
            return 1 + int(leader.payload[1])
        return scale.batch if leader in self._batches else scale.other

    def _changes(self, condition: Expr, sizes: dict[Expr, int]) -> Iterator[dict[Expr, int]]:
        """Sizes that differ in one symbol of the condition, the smallest changes first."""
        parts = list(walk(condition))
        seen = set(host.evaluator(parts)(self._spread(sizes)))
        aimed = {*self._rows, *self._updates}
        leaders = self._leaders_in([condition])
        for leader in sorted(leaders, key=lambda s: (s in aimed, -s.payload[0].serial)):
            now = sizes[leader]
            options = {
                *seen,
                *(n + 1 for n in seen),
                *range(now - _NEARBY, now + _NEARBY),
                now * 2,
                now // 2,
            }
            options |= {a * b for a in seen for b in (2, 3, 4)} | {
                a // b for a in seen for b in (2, 3, 4)
            }
            for size in sorted(options, key=lambda size: (size == 1, abs(size - now), size)):
                if 0 < size < 2**31:
                    yield {**sizes, leader: size}

    def _broken(self, sizes: dict[Expr, int]) -> list[Expr]:
        held = self._holds(self._spread(sizes))
        return [part for part, holds in zip(self._conditions, held, strict=True) if not holds]

    def _spread(self, sizes: dict[Expr, int]) -> dict[Expr, int]:
        return {symbol: sizes[self._leader(symbol)] for symbol in self._leaders}

    def _leader(self, symbol: Expr) -> Expr:
        while self._leaders[symbol] is not symbol:
            symbol = self._leaders[symbol]
        return symbol

    def _leaders_in(self, exprs: Sequence[Expr]) -> list[Expr]:
        return list(dict.fromkeys(self._leader(s) for s in symbols(*exprs) if s in self._leaders))


def _fits(check: Expr) -> list[Expr]:
    """That the last of a run of indices is in range, if dimensions alone decide it."""
    index, extent = check.args
    last = algebra.substitute(index, {v: algebra.sub(v.extent, ONE) for v in index.variables})
    return [algebra.less(last, extent)] if last.is_invariant else []
