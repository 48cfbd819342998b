"""A scatter's updates, sorted by destination. Scatters with the same ids share the sort."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from strew.backends.shared.actions import Action, perform
from strew.backends.shared.machine import Filler, Machine
from strew.ir import algebra, host
from strew.ir.dtypes import INT64, Array, DType
from strew.ir.expr import ONE, Buffer, Expr, const, load, variables
from strew.ir.host import Env
from strew.ir.polynomial import product, total
from strew.ir.rows import Rows
from strew.ir.statements import Gather


class Form(NamedTuple):
    """What a run's ids turned out to be like. Each form has its own kernels."""

    is_sorted: bool
    levels: int = 0  # of pieces, which a kernel of their own reduces first
    is_long: bool = False  # some group is too long to be summed in order


class Grouping:
    def __init__(self, updates: Rows, dtype: DType, machine: Machine) -> None:
        (extents, key, rows), self._known = updates.identity, updates.groups
        self._extents, self._dtype, self._machine = extents, dtype, machine
        self.count = product(*extents)
        offsets, order = self._known or (None, None)
        self.offsets = offsets or Buffer("offsets", dtype, [total(rows, ONE)])
        self.order = order or Buffer("order", dtype, [self.count])
        self._pieces: dict[int, Buffer] = {}
        self._keys = Gather(Buffer("keys", dtype, extents), algebra.cast(key, dtype))
        self._sizes = host.evaluator([self.count, rows])
        self._columns: dict[tuple[Expr, Form], Column] = {}

    @functools.cached_property
    def _fill_keys(self) -> Filler:
        return Filler(self._keys, self._machine)

    def pieces(self, level: int) -> Buffer:
        """The key of the last update in each stretch that is as long as this level's pieces."""
        slots = algebra.floordiv(self.count, const(self._machine.piece**level))
        return self._pieces.setdefault(level, Buffer("pieces", INT64, [slots]))

    def known_form(self, sizes: Env) -> Form | None:
        """For updates that come sorted, and are too few to hold a hub."""
        count, rows = self._sizes(sizes)
        if self._known and not self._machine.piece_levels(count, rows, self.offsets.dtype):
            return Form(self._known.order is None)
        return None

    def bind(self, sizes: Env) -> Callable[[Env], Form]:
        """A function that sorts the updates, unless this run has done so already."""
        (count, rows), machine = self._sizes(sizes), self._machine
        sort = self._given if self._known else self._sorter(sizes)
        levels = machine.piece_levels(count, rows, self.offsets.dtype)

        def prepare(env: Env) -> Form:
            if self not in env:
                offsets, order = sort(env)
                env[self.offsets], env[self.order] = offsets, order
                env[self] = Form(order is None, *(levels(offsets) if levels else ()))
                for level in range(1, env[self].levels + 1):
                    env[self.pieces(level)] = machine.piece_keys(
                        offsets, count, machine.piece**level
                    )
            form: Form = env[self]
            return form

        return prepare

    def _given(self, env: Env) -> tuple[Array, Array | None]:
        assert self._known is not None
        return env[self._known.offsets], env.get(self._known.order)

    def _sorter(self, sizes: Env) -> Callable[[Env], tuple[Array, Array | None]]:
        fill_keys, (count, rows) = self._fill_keys.bind(sizes), self._sizes(sizes)
        sort = self._machine.sorter(count, rows, self._dtype)

        def run(env: Env) -> tuple[Array, Array | None]:
            perform(fill_keys, env)
            return sort(env.pop(self._keys.out))

        return run

    def scratch(self) -> list[object]:
        """What a run holds for as long as a scatter needs the sort."""
        columns = [column.out for column in list(self._columns.values())]
        return [
            self,
            *list(self._pieces.values()),
            *columns,
            *(() if self._known else (self.offsets, self.order)),
        ]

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
