"""Generates the kernel for a loop nest: picks the vector shape, and writes the loops."""

import functools
import math

from strew.backends.cpu import jit
from strew.backends.cpu.assembler import Variable
from strew.backends.cpu.emitter import FAULT, MAX_DENSE_STRIDE, Emitter
from strew.backends.shared.nests import FlatNest, simplified
from strew.ir import polynomial
from strew.ir.expr import Expr, Op, Shape, find, walk

# Eight 256-bit registers: a row of this size is summed without touching memory.
_ROW_BYTES = 256
_STREAM_BYTES = 64
_VECTOR_BYTES = 32
# A fixed extent above this is long enough to be divided among threads.
_MAX_FIXED_ROW = 4096
_CACHED_KERNELS = 1024


@functools.lru_cache(maxsize=_CACHED_KERNELS)
def compile_nest(nest: FlatNest) -> jit.Compiled:
    return jit.Compiled(_Generator(simplified(nest)).text())


class _Generator:
    """A task's points are walked in runs along one loop, with the fixed row inside it."""

    def __init__(self, nest: FlatNest) -> None:
        self._nest = nest
        self._code, pointers, params = jit.begin_kernel(len(nest.buffers), nest.params)
        addresses = dict(zip(nest.buffers, pointers, strict=True))
        written = {target.payload for target in nest.expressions[::2]}
        self._emit = Emitter(self._code, addresses, params, written, nest.prefetches)
        self._can_mask = False
        self._widths = self._tile_widths()
        self._row = self._fixed_row() if self._widths else ()
        self._walked = nest.domain[: len(nest.domain) - len(self._row)]

    def text(self) -> str:
        code = self._code
        if self._walked:
            self._walk_task()
        else:
            with code.when(code("icmp eq i64 %task, 0")):
                self._point()
        code.do("ret i32 0")
        code.begin(FAULT)
        code.do("ret i32 1")
        return code.text()

    def _strides(self, var: Expr) -> list[int | None] | None:
        """Each access's stride along a loop, the target's first. None if control flow uses it."""
        nest = self._nest
        for part in walk(nest.target, nest.value):
            steering = {Op.CASE: part.args[:1], Op.FOLD: part.args[2:4]}.get(part.op, ())
            is_total = part.op is Op.FOLD and part.payload[1]  # it has lanes of its own
            if any(var in expr.variables for expr in ((part,) if is_total else steering)):
                return None
        accesses = [nest.target, *find(Op.LOAD, nest.value)]
        slopes = [polynomial.slope(access.args[0], var) for access in accesses]
        return [s.payload if s is not None and s.op is Op.CONST else None for s in slopes]

    def _tile_widths(self) -> list[int]:
        """The vector lengths for the innermost loop, longest first. Empty if it runs on scalars."""
        nest = self._nest
        strides = self._strides(nest.domain[-1]) if nest.independent else None
        if strides is None or strides[0] != 1:
            return []
        varying = [part for part in walk(nest.value) if nest.domain[-1] in part.variables]
        data = [part for part in varying if part.op is Op.LOAD or part.dtype.kind != "i"]
        size = max(part.dtype.itemsize for part in [nest.target, *data])
        narrow = min(_VECTOR_BYTES // size, 8)
        is_costly = any(part.op in (Op.EXP, Op.SQRT, Op.DIV) for part in varying)
        if any(stride is None or abs(stride) > MAX_DENSE_STRIDE for stride in strides):
            return [narrow] if is_costly else []  # lanes are then loaded one by one
        is_row = nest.value.has(Op.FOLD) or nest.domain[-1].extent.op is Op.CONST
        is_simple = not nest.value.has(Op.EXP) and all(stride in (0, 1) for stride in strides)
        if not is_row or not is_simple:
            return [min(_STREAM_BYTES // size, 64), narrow]
        is_fixed_fold = nest.value.has(Op.FOLD) and nest.domain[-1].extent.op is Op.CONST
        if is_fixed_fold and size >= 4 and jit.has_feature("avx512f"):
            self._can_mask = True
            return [4 * _ROW_BYTES // size, narrow]
        return [min(_ROW_BYTES // size, 64), narrow]

    def _fixed_row(self) -> Shape:
        """The trailing loops of fixed extent: the last, and others that fit in its vector."""
        nest = self._nest
        row: Shape = ()
        for var in reversed(nest.domain[len(nest.domain) - nest.independent :]):
            if var.extent.op is not Op.CONST or var.extent.payload > _MAX_FIXED_ROW:
                break
            size, strides = _points(row), self._strides(var)
            fits = size * var.extent.payload <= self._widths[0]
            if row and not (fits and strides and strides[0] == size and None not in strides):
                break
            row = (var, *row)
        return row

    def _walk_task(self) -> None:
        code, emit = self._code, self._emit
        extents = [emit.value(var.extent) for var in self._walked]
        points = functools.reduce(lambda left, right: code(f"mul i64 {left}, {right}"), extents)
        grain = code(f"udiv i64 {emit.value(self._nest.grain)}, {_points(self._row)}")
        grain = code.call("i64", "llvm.umax.i64", ("i64", grain), ("i64", 1))
        units = jit.task_range(code, code(f"udiv i64 {points}, {grain}"))
        start, stop = (code(f"mul i64 {unit}, {grain}") for unit in units)
        left = code.variable("i64", code(f"sub i64 {stop}, {start}"))
        counters: list[Variable] = []
        for extent in reversed(extents):
            counters.insert(0, code.variable("i64", code(f"urem i64 {start}, {extent}")))
            start = code(f"udiv i64 {start}, {extent}")
        with code.repeat() as finished:
            code.exit_if(code(f"icmp eq i64 {left.get()}, 0"), finished)
            first = counters[-1].get()
            end = code(f"add i64 {first}, {left.get()}")
            end = code.call("i64", "llvm.umin.i64", ("i64", end), ("i64", extents[-1]))
            left.set(code(f"sub i64 {left.get()}, {code(f'sub i64 {end}, {first}')}"))
            with emit.scope(
                {var: c.get() for var, c in zip(self._walked[:-1], counters, strict=False)}
            ):
                self._run(first, end)
            counters[-1].set(0)
            carry = "1"
            for counter, extent in reversed(list(zip(counters, extents, strict=True))[:-1]):
                following = code(f"add i64 {counter.get()}, {carry}")
                wraps = code(f"icmp eq i64 {following}, {extent}")
                counter.set(code(f"select i1 {wraps}, i64 0, i64 {following}"))
                carry = code(f"zext i1 {wraps} to i64")

    def _run(self, start: str, stop: str) -> None:
        code, emit, var = self._code, self._emit, self._walked[-1]
        self._hoist((var, *self._row))
        if self._nest.independent > len(self._row):
            self._tally_at_start(start)
        position = code.variable("i64", start)
        for width in [1] if self._row else dict.fromkeys([*self._widths, 1]):
            with code.advance(position, stop, width) as at, emit.scope({var: at}, {var: width}):
                self._point()

    def _point(self) -> None:
        """One step of the walked loops: the whole fixed row, in tiles."""
        if self._nest.independent == len(self._row):
            self._tally()
        if not self._row:
            return self._assign()
        code, (*outer, last) = self._code, self._row
        self._hoist(self._row)
        extent: int = last.extent.payload
        width = min(self._widths[0], extent)
        whole = extent - extent % width

        def tile(first: str, count: int) -> None:
            # LLVM handles a long vector badly unless its length is a power of two.
            lanes = (
                1 << (count - 1).bit_length()
                if self._can_mask and count > 16 and not outer
                else count
            )
            counts = {**{var: var.extent.payload for var in outer}, last: lanes}
            with self._emit.scope({**dict.fromkeys(outer, "0"), last: first}, counts):
                self._emit.masked_lanes = lanes - count
                self._assign()
                self._emit.masked_lanes = 0

        if whole == width:
            tile("0", width)
        else:
            with code.advance(code.variable("i64", 0), whole, width) as first:
                tile(first, width)
        if whole < extent:
            tile(str(whole), extent - whole)

    def _tally(self) -> None:
        if tally := self._nest.expressions[2:]:
            self._emit.store(*tally)

    def _tally_at_start(self, start: str) -> None:
        """Where conflict-free loops are walked, the tally belongs to their first step."""
        code, nest = self._code, self._nest
        for var in self._walked[len(nest.domain) - nest.independent : -1]:
            start = code(f"or i64 {start}, {self._emit.value(var)}")
        with code.when(code(f"icmp eq i64 {start}, 0")), self._emit.scope():
            self._tally()

    def _hoist(self, unbound: Shape) -> None:
        for expr in (self._nest.target.args[0], self._nest.value):
            self._emit.hoist(expr, unbound)

    def _assign(self) -> None:
        nest = self._nest
        if self._row and self._walked and _points(self._row) * nest.target.dtype.itemsize >= 32:
            for expr in (
                (nest.value,) if nest.target in walk(nest.value) else (nest.target, nest.value)
            ):
                self._emit.prefetch(expr, self._walked[-1])
        self._emit.store(nest.target, nest.value)


def _points(row: Shape) -> int:
    return math.prod(var.extent.payload for var in row)
