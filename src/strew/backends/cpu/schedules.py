"""Picks a schedule for each loop on each run.

The choice depends on sizes alone and never on the thread count, so neither do the bits.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from strew.backends.cpu import direct, threads
from strew.backends.cpu.actions import Action, Alias, Release
from strew.backends.cpu.grouped import Grouped
from strew.backends.cpu.grouping import PIECE, Grouping
from strew.backends.cpu.kernel import Filler, Kernel, Machine, Nest
from strew.backends.cpu.memory import Memory
from strew.ir import algebra, dtypes, facts, host, interpreter
from strew.ir.dtypes import DType
from strew.ir.expr import Buffer, Expr, Op, Shape, find, loaded
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.program import elements_of
from strew.ir.rows import Rows
from strew.ir.statements import Gather, Loop, Offsets, Positions, Sweep


class Runner(Protocol):
    def bind(self, sizes: Env) -> list[Action]:
        """The actions that add a loop's result to a run whose symbols have these values."""


# Below so many updated elements, one plain loop beats any preparation.
TINY = 16384
_WIDE_ROW_BYTES = 64
# Sorting costs time for every row of the result, so it needs this share of them updated.
_MAX_ROWS_PER_UPDATE = 4
# A private copy must stay in a core's cache, and take many more updates than it has elements.
_MAX_COPY_BYTES = 256 * 1024
_UPDATES_PER_COPY = 16
_MAX_CHUNKS = 32
# Larger copies still pay where nothing else lets threads share the work.
_UPDATES_PER_LARGE_COPY = 4
_MAX_LARGE_CHUNKS = 4


@dataclass
class _Ids:
    """The scatters of one program that send their updates to the same rows."""

    users: list["_ScatterRunner"] = field(default_factory=list)
    groupings: dict[DType, Grouping] = field(default_factory=dict)

    def __iter__(self) -> Iterator[object]:
        for grouping in list(self.groupings.values()):
            yield from grouping.scratch()


class Compiler:
    """Compiles the loops of one program. Give it them in the order in which they will run."""

    def __init__(self, thread_count: int, memory: Memory | None = None) -> None:
        self.machine = Machine(threads.pool(thread_count), memory or Memory())
        self._ids: dict[tuple[Shape, Expr, Expr], _Ids] = {}

    def compile(
        self, loop: Loop, epilogue: Gather | None = None, spare: frozenset[Buffer] = frozenset()
    ) -> Runner:
        """The loop may overwrite the `spare` buffers."""
        if isinstance(loop, Gather):
            return _gather_runner(loop, spare, self.machine)
        if isinstance(loop, Sweep):
            return _Sweeper(loop, self.machine)
        rows = Rows.of(direct.in_memory_order(loop))
        ids = self._ids.setdefault(rows.identity, _Ids())
        ids.users.append(_ScatterRunner(rows, epilogue, spare, ids, self.machine))
        return ids.users[-1]


def _gather_runner(gather: Gather, spare: frozenset[Buffer], machine: Machine) -> Runner:
    out = gather.out
    if out.rank == 1 and (elements := elements_of(gather.value, *gather.domain)):
        return _Vector(out, elements)
    position = algebra.flatten(gather.domain, out.shape)
    reads = find(Op.LOAD, gather.value)
    for donor in loaded(gather.value) if not gather.value.has(Op.CHECKED) else ():
        own = [read for read in reads if read.payload is donor]
        aligned = all(algebra.flatten(read.args, donor.shape) is position for read in own)
        fits = donor.dtype == out.dtype and product(*donor.shape) is product(*out.shape)
        if donor in spare and aligned and fits:
            in_place = algebra.Rewriter(dict.fromkeys(own, facts.element(out)))
            return _Overwriter(gather.rewritten(in_place), donor, machine)
    return Filler(gather, machine)


class _Vector:
    """A short vector that dimensions alone decide needs no kernel."""

    def __init__(self, out: Buffer, elements: list[Expr]) -> None:
        self._out, self._values = out, host.evaluator(elements)

    def bind(self, sizes: Env) -> list[Action]:
        out, vector = self._out, np.array(self._values(sizes), self._out.dtype)
        return [lambda env: env.update({out: vector.copy()})]


class _Sweeper:
    """Computes the values in a kernel. NumPy's pass over them runs at the speed of memory."""

    def __init__(self, sweep: Sweep, machine: Machine) -> None:
        self._out = sweep.out
        self._values = Buffer("values", sweep.value.dtype, (var.extent for var in sweep.domain))
        self._fill = Filler(Gather(self._values, sweep.value), machine)
        self._finish = self._list if isinstance(sweep, Positions) else self._sum
        self._end = host.evaluator([sweep.end]) if isinstance(sweep, Offsets) else None

    def bind(self, sizes: Env) -> list[Action]:
        finish = functools.partial(self._check, self._end(sizes)[0]) if self._end else self._finish
        return [*self._fill.bind(sizes), finish]

    def _check(self, end: int, env: Env) -> None:
        env[self._out] = env.pop(self._values)
        interpreter.check_offsets(env[self._out], end)

    def _list(self, env: Env) -> None:
        mask = env.pop(self._values)
        flat = np.flatnonzero(mask)
        env[self._out] = (
            flat[None] if mask.ndim == 1 else np.stack(np.unravel_index(flat, mask.shape))
        )

    def _sum(self, env: Env) -> None:
        values = env.pop(self._values)
        env[self._out] = np.cumsum(values, -1, out=values)


class _Overwriter:
    """Computes an elementwise result in the memory of an operand that nobody needs any more."""

    def __init__(self, gather: Gather, donor: Buffer, machine: Machine) -> None:
        self._out, self._donor = gather.out, donor
        self._shape = host.evaluator(gather.out.shape)
        is_reshape = gather.value is facts.element(gather.out)
        self._kernel = None if is_reshape else Kernel(Nest.of(gather), machine)

    def bind(self, sizes: Env) -> list[Action]:
        shape = self._shape(sizes)

        def take_over(env: Env) -> None:
            env[self._out] = env[self._donor].reshape(shape)

        start = Alias(self._out, self._donor) if self._donor.shape == self._out.shape else take_over
        return [start, *([] if self._kernel is None else self._kernel.bind(sizes))]


class _ScatterRunner:
    def __init__(
        self,
        rows: Rows,
        epilogue: Gather | None,
        spare: frozenset[Buffer],
        ids: _Ids,
        machine: Machine,
    ) -> None:
        self._rows, self._epilogue, self._ids, self._machine = rows, epilogue, ids, machine
        self._scatter = scatter = rows.scatter
        self._donor = facts.copied(scatter.base, scatter.out.shape)
        later = [
            *scatter.coords,
            *find(Op.CHECKED, scatter.value),
            *([epilogue.value] if epilogue else []),
        ]
        if self._donor not in spare or self._donor in loaded(*later):
            self._donor = None
        self._is_injective = facts.is_injective(scatter)
        self._is_single_step = facts.combines_in_place(scatter)
        self._has_rows = scatter.out.rank - 1 in rows.axes.values() or not rows.axes
        extents, _, count = rows.identity
        self._sizes = host.evaluator(
            [product(*extents), count, rows.width, product(*scatter.out.shape), rows.is_whole]
        )
        self._reach = host.evaluator([index.args[1] for index in rows.lookups])
        self._grouped: dict[DType, Grouped] = {}

    def bind(self, sizes: Env) -> list[Action]:
        is_last = self is self._ids.users[-1]
        return [*self._schedule(sizes), *([Release(self._ids)] if is_last else [])]

    def _schedule(self, sizes: Env) -> list[Action]:
        updates, rows, width, size, is_whole = self._sizes(sizes)
        points, scatter = updates * width, self._scatter
        largest = max(updates, rows, *self._reach(sizes))
        counting = dtypes.INT32 if largest < 2**31 - PIECE else dtypes.INT64
        if self._rows.groups and self._rows.groups.order is None:
            return self._grouped_by(counting).bind(sizes)
        if self._is_injective or points < TINY or not size:
            return self._direct(sizes)
        chunks = min(_MAX_CHUNKS, points // max(TINY, size * _UPDATES_PER_COPY))
        fits_in_cache = size * scatter.out.dtype.itemsize <= _MAX_COPY_BYTES
        if chunks > 1 and fits_in_cache and scatter.reduce.combine:
            return self._private.bind(sizes, chunks)
        is_dense = rows <= updates * _MAX_ROWS_PER_UPDATE
        if self._has_rows and is_whole and is_dense and self._sorts(width):
            return self._grouped_by(counting).bind(sizes)
        chunks = min(_MAX_LARGE_CHUNKS, points // max(TINY, size * _UPDATES_PER_LARGE_COPY))
        if chunks > 1 and scatter.reduce.combine and not direct.has_parallel_loop(scatter):
            return self._private.bind(sizes, chunks)
        return self._direct(sizes)

    def _sorts(self, width: int) -> bool:
        """Wide rows pay for a sort, and then it is there for the narrow ones too."""
        return width * self._scatter.out.dtype.itemsize >= _WIDE_ROW_BYTES or self._has_wide_peer

    @functools.cached_property
    def _has_wide_peer(self) -> bool:
        return any(
            user._rows.width.op is Op.CONST
            and user._rows.width.payload * user._scatter.out.dtype.itemsize >= _WIDE_ROW_BYTES
            for user in self._ids.users
        )

    def _grouped_by(self, dtype: DType) -> Grouped:
        if dtype not in self._grouped:
            fresh = Grouping(self._rows, dtype, self._machine)
            grouping = self._ids.groupings.setdefault(dtype, fresh)
            self._grouped[dtype] = Grouped(self._rows, self._epilogue, grouping, self._machine)
        return self._grouped[dtype]

    def _direct(self, sizes: Env) -> list[Action]:
        if not self._is_single_step:
            return self._private.bind(sizes)
        actions = self._in_place.bind(sizes)
        if self._epilogue is not None:
            actions += [*self._finish.bind(sizes), Release([self._scatter.out])]
        return actions

    @functools.cached_property
    def _private(self) -> direct.Private:
        return direct.Private(self._scatter, self._epilogue, self._machine)

    @functools.cached_property
    def _in_place(self) -> direct.InPlace:
        return direct.InPlace(self._scatter, self._donor, self._machine)

    @functools.cached_property
    def _finish(self) -> Runner:
        assert self._epilogue is not None
        return _gather_runner(self._epilogue, frozenset([self._scatter.out]), self._machine)
