"""Emits the instructions for expressions over flat buffers, for one tile of a loop nest.

Some loop variables are spread over the lanes of a vector. A value has lanes only for the variables
that it depends on, so work that is the same along a row is done once.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from strew.backends.cpu import arithmetic
from strew.backends.cpu.arithmetic import Arithmetic, element_type, shuffle, vector_type
from strew.backends.cpu.assembler import Assembler
from strew.ir import algebra, bounds, dtypes, facts, polynomial
from strew.ir.dtypes import BOOL, INT64
from strew.ir.expr import Buffer, Expr, Op, Shape, find, loaded
from strew.ir.reductions import identity_of

FAULT = "fault"  # the block that reports a bad index
# A strided read fetches the whole stretch and picks from it, if it skips no more than this.
MAX_DENSE_STRIDE = 4

_CACHE_LINE = 64
_ROWS_AHEAD = 16
_MAX_AHEAD = 128  # elements of a row that is summed
_TOTAL_LANES = (16, 4, 1)


class Emitter:
    def __init__(
        self,
        code: Assembler,
        pointers: Mapping[Buffer, str],
        params: Sequence[str],
        written: set[Buffer],
        prefetches: bool,
    ) -> None:
        self._code, self._pointers, self._params = code, pointers, params
        self._written, self._prefetches = written, prefetches
        self.masked_lanes = 0  # so many at the end of a vector must not touch memory
        self._values: dict[Expr, str] = {}
        self._firsts: dict[Expr, str] = {}  # each variable's value, in the first lane if spread
        self._counts: dict[Expr, int] = {}  # the lanes of each spread variable, outermost first

    @contextlib.contextmanager
    def scope(
        self, bound: Mapping[Expr, str] | None = None, counts: Mapping[Expr, int] | None = None
    ) -> Iterator[None]:
        """A block of code, with some variables bound. Its values are forgotten afterwards."""
        saved = self._values, self._firsts, self._counts
        bound = bound or {}
        self._values = {e: v for e, v in self._values.items() if e.variables.isdisjoint(bound)}
        self._firsts = {**self._firsts, **bound}
        self._counts = {var: count for var, count in self._counts.items() if var not in bound}
        self._counts.update((var, count) for var, count in (counts or {}).items() if count > 1)
        yield
        self._values, self._firsts, self._counts = saved

    def hoist(self, expr: Expr, unbound: Shape) -> None:
        """Compute now whatever is sure to be needed and does not depend on these variables."""
        # What is read from the output changes from one step to the next.
        if expr.variables.isdisjoint(unbound) and self._written.isdisjoint(loaded(expr)):
            self.value(expr)
        elif expr.op not in (Op.CASE, Op.FOLD, Op.VAR):
            for arg in expr.args:
                self.hoist(arg, unbound)

    def value(self, expr: Expr) -> str:
        if expr not in self._values:
            self._values[expr] = self._compute(expr)
        return self._values[expr]

    def store(self, target: Expr, value: Expr) -> None:
        """Write a value to where the load `target` would read. The lanes are adjacent there."""
        lanes = self._lanes(target)
        text = self._spread(value, lanes)
        stored = self._stored_type(target, self._width(lanes))
        if target.dtype == BOOL:
            text = self._code(f"zext {self._math(lanes).type(BOOL)} {text} to {stored}")
        address = self._first_address(target)
        if lanes and self.masked_lanes:
            self._masked("store", "void", self._width(lanes), (stored, text), ("ptr", address))
        else:
            self._code.do(f"store {stored} {text}, ptr {address}, align 1")

    def _masked(self, access: str, result: str, width: int, *args: tuple[str, str]) -> str:
        flags = (f"i1 {int(lane < width - self.masked_lanes)}" for lane in range(width))
        mask = f"<{width} x i1>", f"<{', '.join(flags)}>"
        vector, rest = (
            (args[0][0], []) if access == "store" else (result, [(result, "zeroinitializer")])
        )
        suffix = (
            vector.strip("<>").replace(" x ", "").replace("float", "f32").replace("double", "f64")
        )
        return self._code.call(result, f"llvm.masked.{access}.v{suffix}.p0", *args, mask, *rest)

    def prefetch(self, expr: Expr, var: Expr) -> None:
        """Ask for the rows that a later step of `var` will look up."""
        rows = [load for load in _unconditional_loads(expr) if _can_look_ahead(load, var)]
        if not rows or not self._prefetches:
            return
        code = self._code
        later = code(f"add i64 {self._firsts[var]}, {_ROWS_AHEAD}")
        last = code(f"sub i64 {self.value(var.extent)}, 1")
        later = code.call("i64", "llvm.smin.i64", ("i64", later), ("i64", last))
        lasts = {row: max(max(self._offsets(row) or [0]) - self.masked_lanes, 0) for row in rows}
        spans = {row: last * row.dtype.itemsize for row, last in lasts.items()}
        with self.scope({**{lane: self._firsts[lane] for lane in self._counts}, var: later}):
            for row, span in spans.items():
                # A prefetch cannot fault, so its address needs no check.
                unchecked = algebra.Rewriter({}, facts.unchecked)
                first = self._address(row, self.value(unchecked(row.args[0])))
                # A row that does not start on a line ends in one more.
                for offset in sorted({*range(0, span, _CACHE_LINE), span}):
                    line = ("ptr", code.address("i8", first, offset))
                    code.call("void", "llvm.prefetch.p0", line, ("i32", 0), ("i32", 3), ("i32", 1))

    def _lanes(self, expr: Expr) -> Shape:
        return tuple(var for var in self._counts if var in expr.variables)

    def _width(self, lanes: Shape) -> int:
        return math.prod(self._counts[var] for var in lanes)

    def _math(self, lanes: Shape) -> Arithmetic:
        return Arithmetic(self._code, self._width(lanes))

    def _steps(self, lanes: Shape, strides: Mapping[Expr, int]) -> list[int]:
        """For each lane, the sum of each variable's offset from the first lane times its stride."""
        axes = ([k * strides.get(var, 0) for k in range(self._counts[var])] for var in lanes)
        return [sum(offsets) for offsets in itertools.product(*axes)]

    def _spread(self, expr: Expr, lanes: Shape) -> str:
        """The value, repeated along those of `lanes` that it does not depend on."""
        own = self._lanes(expr)
        picks = self._steps(lanes, {var: self._width(own[k + 1 :]) for k, var in enumerate(own)})
        return shuffle(
            self._code, element_type(expr.dtype), self.value(expr), self._width(own), picks
        )

    def _compute(self, expr: Expr) -> str:
        op, lanes = expr.op, self._lanes(expr)
        if op is Op.CONST:
            return arithmetic.literal(expr)
        if op in (Op.PARAM, Op.TASK):
            return "%task" if op is Op.TASK else self._params[expr.payload[0]]
        if op is Op.VAR:
            return self._variable(expr)
        if op in (Op.LOAD, Op.CASE, Op.FOLD):
            emit = {Op.LOAD: self._load, Op.CASE: self._case, Op.FOLD: self._fold}[op]
            return emit(expr, lanes)
        compute = self._math(lanes)
        args = [self._spread(arg, lanes) for arg in expr.args]
        if op is Op.SUM:
            coefficients, constant = expr.payload
            result = compute.number(dtypes.wrap_integer(constant, INT64), INT64)
            for arg, scale in zip(args, coefficients, strict=True):
                term = compute.binary("mul", INT64, arg, dtypes.wrap_integer(scale, INT64))
                result = compute.binary("add", INT64, result, term)
            return result
        if op is Op.PRODUCT:
            while len(args) > 1:
                args.append(compute.binary("mul", INT64, args.pop(), args.pop()))
            return args[0]
        if op is Op.CHECKED:
            return self._checked(lanes, expr.payload, *args)
        if op is Op.CAST:
            return compute.cast(args[0], expr.args[0].dtype, expr.dtype)
        if op is Op.WHERE:
            return compute.select(args[0], expr.dtype, *args[1:])
        if op in (Op.FLOORDIV, Op.MOD) and min(bounds.interval(a)[0] for a in expr.args) >= 0:
            return compute.divide(op, expr.dtype, *args, signed=False)
        return compute.apply(op, expr.args[0].dtype, *args)

    def _variable(self, var: Expr) -> str:
        if var not in self._counts:
            return self._firsts[var]
        count = self._counts[var]
        first = shuffle(self._code, "i64", self._firsts[var], 1, [0] * count)
        steps = ", ".join(f"i64 {step}" for step in range(count))
        return self._code(f"add <{count} x i64> {first}, <{steps}>")

    def _checked(self, lanes: Shape, wraps: bool, index: str, extent: str) -> str:
        code, compute, width = self._code, self._math(lanes), self._width(lanes)

        def any_outside(value: str) -> str:
            outside = compute.binary("icmp uge", INT64, value, extent)
            if width > 1:
                mask = code(f"bitcast <{width} x i1> {outside} to i{width}")
                outside = code(f"icmp ne i{width} {mask}, 0")
            return code.call("i1", "llvm.expect.i1", ("i1", outside), ("i1", 0))

        if not wraps:
            code.exit_if(any_outside(index), FAULT)
            return index
        result = code.variable(compute.type(INT64), index)
        with code.when(any_outside(index)):
            is_negative = compute.binary("icmp slt", INT64, index, 0)
            wrapped = compute.binary(
                "add", INT64, index, compute.select(is_negative, INT64, extent, 0)
            )
            code.exit_if(any_outside(wrapped), FAULT)
            result.set(wrapped)
        return result.get()

    def _case(self, expr: Expr, lanes: Shape) -> str:
        code, (condition, *sides) = self._code, expr.args
        assert not self._lanes(condition)
        result = code.variable(self._math(lanes).type(expr.dtype), "poison")
        taken = self.value(condition)
        for test, side in zip((taken, code(f"xor i1 {taken}, 1")), sides, strict=True):
            with code.when(test), self.scope():
                result.set(self._spread(side, lanes))
        return result.get()

    def _fold(self, expr: Expr, lanes: Shape) -> str:
        if expr.payload[1]:
            return self._total(expr)
        initial, var, start, stop, term = expr.args
        compute = self._math(lanes)
        total = self._code.variable(compute.type(expr.dtype), self._spread(initial, lanes))
        with self._code.count(self.value(start), self.value(stop)) as step, self.scope({var: step}):
            self.prefetch(term, var)
            addend = self._spread(term, lanes)
            total.set(compute.apply(expr.payload[0], expr.dtype, total.get(), addend))
        return total.get()

    def _total(self, expr: Expr) -> str:
        """Each lane takes its own terms, and then halves are combined until one number is left."""
        code = self._code
        (initial, var, start, stop, term) = expr.args
        dtype = expr.dtype
        op, identity = expr.payload[0], identity_of(expr.payload[0], dtype)
        result = code.variable(element_type(dtype), self.value(initial))
        position, end = code.variable("i64", self.value(start)), self.value(stop)
        with code.when(code(f"icmp slt i64 {position.get()}, {end}")), self.scope():
            self.hoist(term, (var,))
            ahead = min(stop.payload, _MAX_AHEAD) if stop.op is Op.CONST else _MAX_AHEAD // 4
            with self.scope({var: "0"}, {var: ahead}):
                for outer in sorted(expr.variables, key=lambda outer: outer.payload)[:1]:
                    self.prefetch(term, outer)
            for width in _TOTAL_LANES:
                compute = Arithmetic(code, width)
                sums = code.variable(
                    compute.type(dtype),
                    shuffle(code, element_type(dtype), self.value(identity), 1, [0] * width),
                )
                with code.advance(position, end, width) as at, self.scope({var: at}, {var: width}):
                    addend = self._spread(term, (var,) * (width > 1))
                    sums.set(compute.apply(op, dtype, sums.get(), addend))
                lanes = sums.get()
                while width > 1:
                    halves = (range(width // 2), range(width // 2, width))
                    sides = [shuffle(code, element_type(dtype), lanes, width, [*h]) for h in halves]
                    width //= 2
                    lanes = Arithmetic(code, width).apply(op, dtype, *sides)
                result.set(Arithmetic(code, 1).apply(op, dtype, result.get(), lanes))
        return result.get()

    def _offsets(self, load: Expr) -> list[int] | None:
        """Each lane's distance from the first lane's element, if that is fixed."""
        lanes = self._lanes(load)
        slopes = {var: polynomial.slope(load.args[0], var) for var in lanes}
        strides = {var: s.payload for var, s in slopes.items() if s and s.op is Op.CONST}
        return self._steps(lanes, strides) if len(strides) == len(lanes) else None

    def _stored_type(self, load: Expr, width: int) -> str:
        return vector_type(element_type(load.dtype, in_memory=True), width)

    def _address(self, load: Expr, position: str) -> str:
        return self._code.address(
            self._stored_type(load, 1), self._pointers[load.payload], position
        )

    def _first_address(self, load: Expr) -> str:
        with self.scope({var: self._firsts[var] for var in self._counts}):
            return self._address(load, self.value(load.args[0]))

    def _load(self, load: Expr, lanes: Shape) -> str:
        code = self._code
        width = self._width(lanes)
        element = self._stored_type(load, 1)
        # Only the output changes while a kernel runs.
        suffix = "align 1" if load.payload in self._written else "align 1, !invariant.load !{}"
        offsets = self._offsets(load)
        if not lanes:
            result = code(
                f"load {element}, ptr {self._address(load, self.value(load.args[0]))}, {suffix}"
            )
        elif self.masked_lanes:
            first = "ptr", self._first_address(load)
            result = self._masked("load", vector_type(element, width), width, first)
        elif offsets and (span := max(offsets) - min(offsets) + 1) <= MAX_DENSE_STRIDE * width:
            lowest = code.address(element, self._first_address(load), min(offsets))
            stretch = code(f"load {vector_type(element, span)}, ptr {lowest}, {suffix}")
            result = shuffle(code, element, stretch, span, [k - min(offsets) for k in offsets])
        else:
            positions, result = self.value(load.args[0]), "poison"
            for lane in range(width):
                address = self._address(load, shuffle(code, "i64", positions, width, [lane]))
                one = f"{element} {code(f'load {element}, ptr {address}, {suffix}')}"
                result = code(f"insertelement <{width} x {element}> {result}, {one}, i32 {lane}")
        if load.dtype == BOOL:
            return self._math(lanes).cast(result, dtypes.INT8, BOOL)
        return result


def _unconditional_loads(expr: Expr) -> list[Expr]:
    if expr.op in (Op.CASE, Op.FOLD) or not expr.has(Op.LOAD):
        return []
    inner = [load for arg in expr.args for load in _unconditional_loads(arg)]
    return list(dict.fromkeys([expr, *inner] if expr.op is Op.LOAD else inner))


def _can_look_ahead(load: Expr, var: Expr) -> bool:
    """Whether the position comes from indices that are safe to read at any step of `var`."""
    (position,) = load.args
    indices = find(Op.LOAD, position)
    if position.has(Op.CASE) or not any(var in index.variables for index in indices):
        return False
    return not any(index.args[0].has(Op.LOAD, Op.CHECKED) for index in indices)
