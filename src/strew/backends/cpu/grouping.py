"""A scatter's updates, sorted by destination. Scatters with the same ids share the sort."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from strew.backends.cpu import sorting
from strew.backends.cpu.actions import Action, perform
from strew.backends.cpu.kernel import Filler, Machine
from strew.ir import algebra, host
from strew.ir.dtypes import INT64, Array, DType
from strew.ir.expr import ONE, Buffer, Expr, const, load, variables
from strew.ir.host import Env
from strew.ir.polynomial import product, total
from strew.ir.rows import Rows
from strew.ir.statements import Gather

# Where one group has too large a share of the updates for threads to balance, long groups are
# reduced in pieces of this many.
PIECE = 512
_MIN_HUB = 4096
_HUB_SHARE = 1 / 8


class Form(NamedTuple):
    """What a run's ids turned out to be like. Each form has its own kernels."""

    is_sorted: bool
    has_hubs: bool


class Grouping:
    def __init__(self, updates: Rows, dtype: DType, machine: Machine) -> None:
        (extents, key, rows), self._known = updates.identity, updates.groups
        self._extents, self._dtype, self._machine = extents, dtype, machine
        self.count = product(*extents)
        offsets, order = self._known or (None, None)
        self.offsets = offsets or Buffer("offsets", dtype, [total(rows, ONE)])
        self.order = order or Buffer("order", dtype, [self.count])
        slots = total(algebra.floordiv(self.count, const(PIECE)), ONE)
        # The start, stop and key of the whole piece that starts in each stretch of PIECE updates.
        self.pieces = Buffer("pieces", dtype, [slots, const(3)])
        self._keys = Gather(Buffer("keys", dtype, extents), algebra.cast(key, dtype))
        self._sizes = host.evaluator([self.count, rows])
        self._columns: dict[tuple[Expr, Form], Column] = {}

    @functools.cached_property
    def _fill_keys(self) -> Filler:
        return Filler(self._keys, self._machine)

    def known_form(self, sizes: Env) -> Form | None:
        """For updates that come sorted, and are too few to hold a hub."""
        if self._known and self._sizes(sizes)[0] <= _MIN_HUB:
            return Form(self._known.order is None, has_hubs=False)
        return None

    def bind(self, sizes: Env) -> Callable[[Env], Form]:
        """A function that sorts the updates, unless this run has done so already."""
        count, rows = self._sizes(sizes)
        sort = self._given if self._known else self._sorter(sizes)
        longest = max(_MIN_HUB, int(count * _HUB_SHARE))
        has_hub = sorting.hub_test(rows, longest, self.offsets.dtype, self._machine)

        def prepare(env: Env) -> Form:
            if self not in env:
                offsets, order = sort(env)
                env[self.offsets], env[self.order] = offsets, order
                env[self] = Form(order is None, count > longest and bool(has_hub(*[offsets] * 4)))
                if env[self].has_hubs:
                    env[self.pieces] = self._find_pieces(offsets)
            form: Form = env[self]
            return form

        return prepare

    def _given(self, env: Env) -> tuple[Array, Array | None]:
        assert self._known is not None
        return env[self._known.offsets], env.get(self._known.order)

    def _sorter(self, sizes: Env) -> Callable[[Env], tuple[Array, Array | None]]:
        fill_keys, (count, rows) = self._fill_keys.bind(sizes), self._sizes(sizes)
        sort = sorting.Sorter(count, rows, self._dtype, self._machine)

        def run(env: Env) -> tuple[Array, Array | None]:
            perform(fill_keys, env)
            return sort(env.pop(self._keys.out))

        return run

    def _find_pieces(self, offsets: Array) -> Array:
        # A whole piece that starts in a stretch covers that stretch's last update.
        lasts = np.arange(PIECE - 1, offsets[-1], PIECE, dtype=offsets.dtype)
        keys = np.searchsorted(offsets, lasts, "right") - 1
        starts = lasts - (lasts - offsets[keys]) % PIECE
        stops = np.where(offsets[keys + 1] - starts >= PIECE, starts + PIECE, starts)
        pieces = np.zeros((len(lasts) + 1, 3), self._dtype)
        pieces[:-1] = np.stack([starts, stops, keys], 1)
        return pieces

    def scratch(self) -> list[object]:
        """What a run holds for as long as a scatter needs the sort."""
        columns = [column.out for column in list(self._columns.values())]
        return [self, self.pieces, *columns, *(() if self._known else (self.offsets, self.order))]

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
