"""A scatter's updates, sorted by destination. Scatters with the same ids share the sort."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strew.backends.cpu import sorting
from strew.backends.cpu.kernel import Action, Filler, Machine, perform
from strew.ir import algebra, host
from strew.ir.dtypes import INT64, Array, DType
from strew.ir.expr import ONE, Buffer, Expr, Shape, const, load, variables
from strew.ir.host import Env
from strew.ir.polynomial import product, total
from strew.ir.statements import Gather

# Where one group has too large a share of the updates for threads to balance, long groups are
# reduced in pieces of this many.
PIECE = 4096
_HUB_SHARE = 1 / 8


class Form(NamedTuple):
    """What a run's ids turned out to be like. Each form has its own kernels."""

    is_sorted: bool
    has_hubs: bool


class Grouping:
    """`key`, over the variables of `extents`, is an update's row, and lies in [0, rows)."""

    def __init__(
        self, extents: Shape, key: Expr, rows: Expr, dtype: DType, machine: Machine
    ) -> None:
        self._extents, self._dtype, self._machine = extents, dtype, machine
        self.count = product(*extents)
        self.offsets = Buffer("offsets", dtype, [total(rows, ONE)])
        self.order = Buffer("order", dtype, [self.count])
        slots = total(algebra.floordiv(self.count, const(PIECE)), ONE)
        # Where the whole piece that starts in each stretch of PIECE updates lies, if there is one.
        self.pieces = Buffer("pieces", dtype, [slots, const(2)])
        self._keys = Gather(Buffer("keys", dtype, extents), algebra.cast(key, dtype))
        self._sizes = host.evaluator([self.count, rows])
        self._columns: dict[tuple[Expr, Form], Column] = {}

    @functools.cached_property
    def _fill_keys(self) -> Filler:
        return Filler(self._keys, self._machine)

    def bind(self, sizes: Env) -> Callable[[Env], Form]:
        """A function that sorts the updates, unless this run has done so already."""
        fill_keys = self._fill_keys.bind(sizes)
        count, rows = self._sizes(sizes)
        longest = max(PIECE, count * _HUB_SHARE)
        sort = sorting.Sorter(count, rows, self._dtype, self._machine)

        def prepare(env: Env) -> Form:
            if self not in env:
                perform(fill_keys, env)
                offsets, order = sort(env.pop(self._keys.out))
                env[self.offsets], env[self.order] = offsets, order
                lengths = offsets[1:] - offsets[:-1]
                env[self] = Form(order is None, has_hubs=bool(lengths.max() > longest))
                if env[self].has_hubs:
                    env[self.pieces] = self._find_pieces(offsets, lengths)
            form: Form = env[self]
            return form

        return prepare

    def _find_pieces(self, offsets: Array, sizes: Array) -> Array:
        pieces = np.zeros((int(offsets[-1]) // PIECE + 1, 2), self._dtype)
        hubs = np.flatnonzero(sizes >= PIECE)
        counts = sizes[hubs] // PIECE
        within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        starts = np.repeat(offsets[hubs], counts) + within * PIECE
        pieces[starts // PIECE] = starts[:, None] + [0, PIECE]
        return pieces

    def release(self, env: Env) -> None:
        columns = [column.out for column in list(self._columns.values())]
        for key in (self, self.offsets, self.order, self.pieces, *columns):
            env.pop(key, None)

    def at_rank(self, expr: Expr, rank: Expr, form: Form) -> Expr:
        """An expression over the updates' variables, for the update at this place in the order."""
        position = rank if form.is_sorted else algebra.cast(load(self.order, [rank]), INT64)
        coords = algebra.unflatten(position, self._extents)
        return algebra.substitute(expr, dict(zip(variables(self._extents), coords, strict=True)))

    def column(self, index: Expr, form: Form) -> "Column":
        """A checked index, put in order once for all the scatters that use it."""
        if (index, form) not in self._columns:
            out = Buffer("column", self._dtype, [self.count])
            value = algebra.cast(self.at_rank(index, variables(out.shape)[0], form), self._dtype)
            self._columns.setdefault(
                (index, form), Column(out, Filler(Gather(out, value), self._machine))
            )
        return self._columns[index, form]


@dataclass(frozen=True)
class Column:
    out: Buffer
    fill: Filler

    def bind(self, sizes: Env) -> list[Action]:
        fill = self.fill.bind(sizes)
        return [lambda env: perform(() if self.out in env else fill, env)]
