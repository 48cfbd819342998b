"""Generates the Triton kernel for a loop nest. All of its points run at once.

A block has the innermost loop along its columns, and the others along its rows. A value has only
the axes that it depends on, so an index is read and checked once for each row.
"""

import contextlib
from collections.abc import Iterator

from strew.backends.gpu.arithmetic import Arithmetic, Source, Value
from strew.backends.shared.nests import FlatNest
from strew.ir import bounds, dtypes
from strew.ir.dtypes import BOOL, INT8
from strew.ir.expr import Expr, Op, const, find

TOTAL_LANES = 32  # fixed, since it decides the order of a dense sum
_UNROLLED = 4  # terms of a fold that are loaded before any is needed
_ATOMICS = {Op.ADD: "add", Op.MIN: "min", Op.MAX: "max"}


def has_lanes(nest: FlatNest) -> bool:
    """Whether the columns are those of a dense sum, which leaves the rows for all loops."""
    return any(fold.payload[1] for fold in find(Op.FOLD, nest.value))


def source_of(nest: FlatNest, atomic: Op | None) -> str:
    """`kernel(buffers..., fault, params..., R, C)`, for blocks of R x C."""
    code = Source()
    _Generator(code, nest).assign(atomic)
    pointers = [f"b{number}" for number in range(len(nest.buffers))]
    params = [f"p{number}: tl.int64" for number in range(nest.params)]
    arguments = ", ".join([*pointers, "fault", *params, "R: tl.constexpr", "C: tl.constexpr"])
    return "\n".join([f"def kernel({arguments}):", *code.lines, ""])


class _Generator:
    def __init__(self, code: Source, nest: FlatNest) -> None:
        self._code, self._nest, self._math = code, nest, Arithmetic(code)
        self._values: dict[Expr, Value] = {}
        self._inside: dict[Expr, str] = {}  # where each variable and checked index is in range
        self._guards: list[str] = []  # where the side of a case, or a step of a fold, is taken
        self._block = "[R, 1]" if has_lanes(nest) else "[R, C]"
        code.do("zero = tl.full([1, 1], 0, tl.int64)")
        code.do("columns = tl.arange(0, C).to(tl.int64)[None, :]")
        code.do("block = zero + tl.program_id(0).to(tl.int64)")
        self._live = self._place()

    def _place(self) -> str:
        """Gives each loop variable its values. Gives where all are in range."""
        code, outer = self._code, list(self._nest.domain)
        masks = []
        if outer and not has_lanes(self._nest):
            var = outer.pop()
            tiles = code(f"({self._one(var.extent)} + (C - 1)) // C")
            self._values[var] = (code(f"block % {tiles} * C + columns"),)
            self._inside[var] = code(f"{self._one(var)} < {self._one(var.extent)}")
            masks.append(self._inside[var])
            code.do(f"block = block // {tiles}")
        row = code("block * R + tl.arange(0, R).to(tl.int64)[:, None]")
        count = " * ".join([self._one(var.extent) for var in outer] or ["1"])
        masks.append(code(f"{row} < {count}"))
        for var in reversed(outer):
            self._inside[var], extent = masks[-1], self._one(var.extent)
            self._values[var] = (row if var is outer[0] else code(f"{row} % {extent}"),)
            row = row if var is outer[0] else code(f"{row} // {extent}")
        return code(" & ".join(masks))

    def assign(self, atomic: Op | None) -> None:
        code, target = self._code, self._nest.target
        value, pointers = self._value(self._nest.value), self._pointers(target)
        mask = f"{self._live} & {self._mask(target, self._nest.value)}"
        mask = code(f"tl.broadcast_to({mask}, {self._block})")
        for pointer, part in zip(pointers, value, strict=True):
            part = code(f"{part}.to(tl.int8)") if target.dtype == BOOL else part
            # A block of its own: the interpreter of Triton 3.6 cannot store a broadcast one.
            pointer = f"tl.broadcast_to({pointer}, {self._block})"
            part = f"tl.where({mask}, {part}, {part})"
            if atomic is None:
                code.do(f"tl.store({pointer}, {part}, {mask})")
            else:
                code.do(f'tl.atomic_{_ATOMICS[atomic]}({pointer}, {part}, {mask}, sem="relaxed")')

    def _mask(self, *exprs: Expr) -> str:
        """Where these mean something."""
        sources = [var for e in exprs for var in sorted(e.variables, key=lambda v: v.payload)]
        sources += find(Op.CHECKED, *exprs)
        masks = [*(self._inside[s] for s in sources if s in self._inside), *self._guards]
        return self._code(" & ".join(dict.fromkeys(masks)) or "zero == 0")

    @contextlib.contextmanager
    def _guarded(self, condition: str) -> Iterator[None]:
        """What is computed in here holds only under the condition, and is forgotten afterwards."""
        saved = dict(self._values), dict(self._inside)
        self._guards.append(condition)
        yield
        self._guards.pop()
        self._values, self._inside = saved

    def _one(self, expr: Expr) -> str:
        return self._value(expr)[0]

    def _value(self, expr: Expr) -> Value:
        if expr not in self._values:
            self._values[expr] = self._compute(expr)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Value:
        op, code, math = expr.op, self._code, self._math
        if op is Op.CONST:
            return math.literal(expr)
        if op is Op.PARAM:
            return (code(f"zero + p{expr.payload[0]}"),)
        if op in (Op.LOAD, Op.CHECKED, Op.CASE, Op.FOLD):
            special = {Op.LOAD: self._load, Op.CHECKED: self._checked, Op.CASE: self._case}
            return special.get(op, self._fold)(expr)
        args = list(map(self._value, expr.args))
        if op is Op.SUM:
            scales, constant = expr.payload
            pairs = zip(args, scales, strict=True)
            terms = [a if k == 1 else f"{a} * {self._one(const(k))}" for (a,), k in pairs]
            return (
                code(" + ".join([*terms, *([self._one(const(constant))] if constant else [])])),
            )
        if op is Op.PRODUCT:
            return (code(" * ".join(name for (name,) in args)),)
        if op is Op.CAST:
            return math.cast(args[0], expr.args[0].dtype, expr.dtype)
        if op is Op.WHERE:
            return math.select(args[0][0], *args[1:])
        if op is Op.FLOORDIV and min(bounds.interval(arg)[0] for arg in expr.args) >= 0:
            op = Op.DIV
        return math.apply(op, expr.args[0].dtype, *args)

    def _pointers(self, load: Expr) -> Value:
        base = f"b{self._nest.buffers.index(load.payload)}"
        position = self._one(load.args[0])
        if dtypes.kind(load.dtype) == "complex":
            return tuple(self._code(f"{base} + (2 * {position} + {part})") for part in (0, 1))
        return (self._code(f"{base} + {position}"),)

    def _load(self, load: Expr) -> Value:
        pointers, mask = self._pointers(load), self._mask(load)
        parts = (self._code(f"tl.load({pointer}, {mask}, other=0)") for pointer in pointers)
        return self._math.cast(tuple(parts), INT8, BOOL) if load.dtype == BOOL else tuple(parts)

    def _checked(self, expr: Expr) -> Value:
        """A bad index is reported, and masks all that depends on it."""
        code, (index, extent) = self._code, map(self._one, expr.args)
        wrapped = index
        if expr.payload:
            wrapped = code(f"tl.where({index} < 0, {index} + {extent}, {index})")
        inside = code(f"({wrapped} >= 0) & ({wrapped} < {extent})")
        is_bad = code(f"{self._mask(*expr.args)} & ({inside} ^ (zero == 0))")
        flags = code(f"{is_bad}.to(tl.int32)")
        code.do(f"tl.store(fault + 0 * {flags}, {flags}, {is_bad})")
        self._inside[expr] = inside
        return (wrapped,)

    def _case(self, expr: Expr) -> Value:
        code, (condition, *sides) = self._code, expr.args
        taken, known, values = self._one(condition), self._mask(condition), []
        for test, side in zip((taken, f"({taken} ^ (zero == 0))"), sides, strict=True):
            with self._guarded(code(f"{known} & {test}")):
                values.append(self._value(side))
        return self._math.select(taken, *values)

    def _fold(self, expr: Expr) -> Value:
        """Each point takes its terms in order. A block goes on until its longest fold has ended."""
        code = self._code
        math = self._math
        (initial, var, start, stop, term) = expr.args
        op, is_total = expr.payload
        assert op is Op.ADD or not is_total, "only a sum is reduced in lanes here"
        block = "[R, C]" if is_total else self._block
        first = math.literal(const(0, expr.dtype)) if is_total else self._value(initial)
        running = tuple(code(f"tl.broadcast_to({part}, {block})") for part in first)
        begin, end = self._one(start), self._one(stop)
        count = code(f"tl.where({self._mask(start, stop)}, {end} - {begin}, 0)")
        longest, step = code(f"tl.max({count})"), code("tl.full([], 0, tl.int64)")
        steps = ["columns"] if is_total else list(map(str, range(_UNROLLED)))
        with code.block(f"while {step} < {longest}"):
            terms = []
            for offset in steps:
                at = code(f"zero + {step} + {offset}")
                with self._guarded(is_live := code(f"{at} < {count}")):
                    self._values[var] = (code(f"{begin} + {at}"),)
                    terms.append((is_live, self._value(term)))
            combined = running
            for is_live, addend in terms:
                combined = math.select(
                    is_live, math.apply(op, expr.dtype, combined, addend), combined
                )
            code.do(f"{', '.join(running)} = {', '.join(combined)}")
            code.do(f"{step} += {'C' if is_total else _UNROLLED}")
        if not is_total:
            return running
        return math.apply(
            Op.ADD, expr.dtype, self._value(initial), tuple(map(self._across, running))
        )

    def _across(self, sums: str) -> str:
        """Two at a time, which leaves the compiler no choice of order."""
        for shift in range(1, TOTAL_LANES.bit_length()):
            sums = self._code(f"tl.sum(tl.reshape({sums}, [R, {TOTAL_LANES >> shift}, 2]), 2)")
        return sums
