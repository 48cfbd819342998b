"""Emits any expression as a tensor: loads as Slice, Transpose and Gather, the rest elementwise."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir
from onnx_ir import Value

from strew.backends.onnx import division, lookups
from strew.backends.onnx.builder import Builder, computing_type
from strew.backends.onnx.slices import slice_bounds
from strew.ir import algebra, bounds, dtypes, loops, polynomial, strides
from strew.ir.dtypes import BOOL, INT64
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, node, variable
from strew.ir.expr import walk as parts_of
from strew.ir.movement import Span
from strew.ir.vectors import elements_of

_OPERATORS = {
    Op.ADD: "Add",
    Op.SUB: "Sub",
    Op.MUL: "Mul",
    Op.DIV: "Div",
    Op.MIN: "Min",
    Op.MAX: "Max",
    Op.NEG: "Neg",
    Op.ABS: "Abs",
    Op.SQRT: "Sqrt",
    Op.EXP: "Exp",
    Op.LOG: "Log",
    Op.LT: "Less",
    Op.EQ: "Equal",
}
_LOGICAL = {Op.ADD: "Or", Op.MAX: "Or", Op.MUL: "And", Op.MIN: "And", Op.NOT: "Not", Op.EQ: "Equal"}


@dataclass(frozen=True)
class Partial:
    """A tensor that broadcasts to a domain. It has the whole extent along the `full` variables."""

    value: Value
    full: frozenset[Expr] = frozenset()
    has_rank: bool = False  # it has as many axes as the domain


def _with_small_terms(expr: Expr) -> Expr:
    """A division without a huge constant in its dividend. `(n + step - 1) // step` may overflow."""
    dividend, divisor = expr.args
    if dividend.op is not Op.SUM or divisor.op is not Op.CONST:
        return expr
    if not division.EXACT_IN_FLOAT32 < dividend.payload[1] < divisor.payload:
        return expr
    lowered = node(expr.op, (polynomial.difference(dividend, divisor), divisor), INT64)
    return lowered if expr.op is Op.MOD else polynomial.total(lowered, ONE)


class Emitter:
    def __init__(
        self,
        builder: Builder,
        values: dict[Buffer, Value],
        equal: Iterable[tuple[Expr, Expr]] = (),
    ) -> None:
        """The model requires these pairs of extents to be `equal`."""
        pairs = list(equal)
        self._twins, self._always_equal = dict(pairs), set(map(frozenset, pairs))
        self.build, self._values = builder, values
        self.spelled: dict[Expr, Expr] = {}  # symbols whose own tensors are going away
        # Pairs of extents that the statement being emitted requires to be equal.
        self.equal: set[frozenset[Expr]] = set()
        self.stretches: set[tuple[Expr, Expr]] = set()  # the first may also be 1

    def value_of(self, buffer: Buffer) -> Value:
        """A buffer that a pass made has a stand-in, which its own emission replaces."""
        return self._values.setdefault(buffer, Value(name=buffer.name))

    def named(self, value: Value, dtype: dtypes.DType, shape: Iterable[Expr | None]) -> Buffer:
        """A buffer for a tensor that was just emitted, so that expressions can read it."""
        buffer = Buffer("emitted", dtype, shape, len(self._values))
        self._values[buffer] = value
        return buffer

    def widened(self, expr: Expr) -> Expr:
        """With float8, int4 and the like in a wider type. Few ONNX operators can even move them."""
        images: dict[Expr, Expr] = {}
        for part in (part for part in parts_of(expr) if dtypes.kind(part.dtype) == "bits"):
            wide = computing_type(part.dtype)
            if part.op is Op.LOAD:
                whole = self.build.cast(self.value_of(part.payload), part.dtype, wide)
                images[part] = load(self.named(whole, wide, part.payload.shape), part.args)
            elif part.op not in (Op.WHERE, Op.CASE):
                images[part] = algebra.cast(part, wide)
        return algebra.substitute(expr, images)

    def number(self, expr: Expr) -> Value:
        """A value that dimensions decide, as a vector of one element."""
        if expr.op is Op.CONST:
            return self.build.constant([expr.scalar], expr.dtype)
        return self._partial(expr, ()).value

    def numbers(self, exprs: Sequence[Expr]) -> Value:
        if all(expr.op is Op.CONST for expr in exprs):
            return self.build.constant([expr.scalar for expr in exprs])
        for expr in exprs:
            if (
                expr.op is Op.DIM
                and expr not in self.spelled
                and expr.payload[0].shape == tuple(exprs)
            ):
                return self.build("Shape", self.value_of(expr.payload[0]))
        return self.build.concat([self.number(expr) for expr in exprs])

    def condition(self, expr: Expr) -> Value | bool:
        return bool(expr.payload) if expr.op is Op.CONST else self.number(expr)

    def shape(self, domain: Shape) -> Value:
        return self.numbers([var.extent for var in domain])

    def tensor(self, expr: Expr, domain: Shape) -> Value:
        """The expression at every point. The tensor has an axis for each variable, in order."""
        if any(var.extent is ZERO for var in domain):  # nothing holds of coordinates that never are
            expr = const(0, expr.dtype)
        if dtypes.kind(expr.dtype) == "bits":
            moved = self.widened(expr)
            return self.build.cast(self.tensor(moved, domain), moved.dtype, expr.dtype)
        if expr.op is Op.CONST and (expr.dtype != dtypes.BFLOAT16 and expr.dtype.kind != "c"):
            fill = self.build.once(expr, lambda: onnx_ir.Tensor(np.array([expr.scalar])))
            return self.build("ConstantOfShape", self.shape(domain), value=fill)
        if len(domain) == 1 and expr.dtype == INT64 and (listed := elements_of(expr, *domain)):
            return self.numbers(listed)
        part = self._partial(expr, domain)
        if not domain and expr.is_invariant and expr.op is not Op.CONST:
            return self.build.squeeze(part.value, 0)
        if part.has_rank and all(var in part.full or var.extent is ONE for var in domain):
            return part.value
        wide = dtypes.FLOAT32 if expr.dtype == dtypes.BFLOAT16 else expr.dtype
        expanded = self.build(
            "Expand", self.build.cast(part.value, expr.dtype, wide), self.shape(domain)
        )
        return self.build.cast(expanded, wide, expr.dtype)

    def broadcastable(self, expr: Expr, domain: Shape) -> Value:
        return self._partial(expr, domain).value

    def raw_index(self, coord: Expr, extent: Expr) -> Expr:
        """A coordinate for an operator that itself wraps and checks against `extent`."""
        return coord.args[0] if coord.op is Op.CHECKED and coord.args[1] is extent else coord

    def _partial(self, expr: Expr, domain: Shape) -> Partial:
        domain = () if expr.is_invariant else domain
        return self.build.once((expr, domain), lambda: self._emit(expr, domain))

    def _emit(self, expr: Expr, domain: Shape) -> Partial:
        build, op = self.build, expr.op
        if op is Op.CONST:
            return Partial(build.constant(expr.scalar, expr.dtype))
        if op in (Op.DIM, Op.ITEM):
            return Partial(self._symbol(expr))
        if op is Op.VAR:
            return self._arranged(build.count_to(self.number(expr.extent)), [expr], {expr}, domain)
        if op is Op.LOAD:
            return self._load(expr, domain)
        if op in (Op.FLOORDIV, Op.MOD) and (lowered := _with_small_terms(expr)) is not expr:
            return self._partial(lowered, domain)
        if op is Op.CASE and expr.has(Op.LOAD) and (cut := loops.cut_of(expr, domain)):
            return self._joined(expr, domain, *cut)
        parts = [self._partial(arg, domain) for arg in expr.args]
        value = self._compute(
            expr, [part.value for part in parts], len(domain) == 1 and parts[0].has_rank
        )
        full = frozenset[Expr]().union(*(part.full for part in parts))
        return Partial(value, full, any(part.has_rank for part in parts))

    def _joined(self, case: Expr, domain: Shape, axis: int, cut: Expr) -> Partial:
        """A concatenation. Each side may be read only on its own side of the cut."""
        rest = polynomial.difference(domain[axis].extent, cut)
        pieces = []
        for side, start, count in zip(case.args[1:], (ZERO, cut), (cut, rest), strict=True):
            own = tuple(variable(k, var.extent) for k, var in enumerate(domain))
            side = algebra.substitute(side, dict(zip(domain, own, strict=True)))
            inner, (value,) = loops.restrict(own, [side], axis, start, count)
            pieces.append(self.tensor(value, inner))
        return Partial(self.build.concat(pieces, axis), frozenset(domain), True)

    def _symbol(self, symbol: Expr) -> Value:
        if symbol in self.spelled:
            return self.number(self.spelled[symbol])
        buffer, position = symbol.payload
        source = self.value_of(buffer)
        if symbol.op is Op.DIM:
            return self.build.length(source, position)
        flat = source if buffer.rank == 1 else self.build.reshape(source, [-1])
        item = flat if buffer.static_shape in ((), (1,)) else self.build("Gather", flat, [position])
        return self.build.cast(item, buffer.dtype, INT64)

    def _compute(self, expr: Expr, args: list[Value], is_vector: bool) -> Value:
        build, op, dtype = self.build, expr.op, expr.args[0].dtype
        if op is Op.SUM:
            return self._sum(expr, args)
        if op is Op.PRODUCT:
            return functools.reduce(lambda left, right: build("Mul", left, right), args)
        if op is Op.BROADCAST:
            return functools.reduce(lambda a, b: build.where(build("Equal", a, 1), b, a), args)
        if op is Op.CHECKED:  # Gather wraps and checks just as the IR does
            places = build.count_to(self.number(expr.args[1]))
            return build.pick(places, args[0]) if is_vector else build("Gather", places, args[0])
        if op is Op.CAST:
            return build.cast(args[0], dtype, expr.dtype)
        if op in (Op.WHERE, Op.CASE):
            return build.where(args[0], args[1], args[2], expr.dtype)
        if dtype == BOOL:
            return build(_LOGICAL[op], *args)
        wide = computing_type(dtype)
        args = [build.cast(arg, dtype, wide) for arg in args]
        if op is Op.LE:
            return build("Or", build("Less", *args), build("Equal", *args))
        if op in (Op.DIV, Op.FLOORDIV, Op.MOD) and dtypes.is_integer(dtype):
            result = self._divide(expr, *args)
        elif op in (Op.MIN, Op.MAX) and dtypes.is_integer(dtype):
            result = build.extreme(_OPERATORS[op], *args)
        else:
            result = build(_OPERATORS[op], *args)
        return result if expr.dtype == BOOL else build.cast(result, wide, dtype)

    def _sum(self, expr: Expr, args: list[Value]) -> Value:
        build, (coefficients, constant) = self.build, expr.payload
        result = None
        for arg, scale in sorted(
            zip(args, coefficients, strict=True), key=lambda term: term[1] < 0
        ):
            scale = dtypes.wrap_integer(scale, INT64)
            if result is not None and scale == -1:
                result = build("Sub", result, arg)
            else:
                term = arg if scale == 1 else build("Mul", arg, scale)
                result = term if result is None else build("Add", result, term)
        assert result is not None
        return build("Add", result, dtypes.wrap_integer(constant, INT64)) if constant else result

    def _divide(self, expr: Expr, dividend: Value, divisor: Value) -> Value:
        build, dtype = self.build, computing_type(expr.dtype)
        (lowest, highest), (least, most) = map(bounds.interval, expr.args)
        zero, one = (build.constant(number, dtype) for number in (0, 1))
        is_zero = build("Equal", divisor, zero) if least <= 0 <= most else None
        if is_zero is not None:
            divisor = build.where(is_zero, one, divisor, dtype)
        is_small = max(-lowest, highest, -least, most) <= division.EXACT_IN_FLOAT32
        if expr.op is Op.DIV or dtype == dtypes.UINT64 or (is_small and min(lowest, least) >= 0):
            quotient = build("Div", dividend, divisor)  # which rounds toward zero
        else:
            quotient = division.floor_divide(build, dividend, divisor, dtype, least >= 0)
        if expr.op is Op.MOD:
            return division.remainder(build, dividend, divisor, quotient)
        return quotient if is_zero is None else build.where(is_zero, zero, quotient, dtype)

    def _load(self, expr: Expr, domain: Shape) -> Partial:
        source: Buffer = expr.payload
        walks = [strides.walk_of(at, n) for at, n in zip(expr.args, source.shape, strict=True)]
        used = [var for var in domain if var in expr.variables]
        walked = [var for walk in walks if walk for var in walk.variables]
        if None not in walks and len(walked) == len(set(walked)):
            return self._view(source, [walk for walk in walks if walk], domain)
        extents = [var.extent for var in used]
        for shape in {source.shape, tuple(self._twins.get(n, n) for n in source.shape)}:
            is_whole = polynomial.product(*shape) is polynomial.product(*extents)
            if is_whole and algebra.flatten(expr.args, shape) is algebra.flatten(used, extents):
                whole = self.build.reshape(self.value_of(source), self.numbers(extents))
                return self._arranged(whole, used, set(used), domain)
        picked = [axis for axis, walk in enumerate(walks) if walk is None]
        value, along = lookups.look_up(self, expr, picked, domain)
        return self._arranged(value, along, set(along), domain)

    def _view(self, source: Buffer, walks: list[strides.Walk], domain: Shape) -> Partial:
        build, value = self.build, self.value_of(source)
        cuts: list[tuple[Expr, ...]] = []
        for axis, (walk, extent) in enumerate(zip(walks, source.shape, strict=True)):
            span = walk.span
            if walk.is_broadcast and self._stretches(source.shape[axis], walk):
                walks[axis] = replace(walk, span=Span(ZERO, ONE, extent))
                continue
            is_whole = span == Span(ZERO, ONE, extent) or (
                span.start is ZERO and span.step is ONE and self._is_required(span.count, extent)
            )
            if not is_whole:
                cuts.append((*slice_bounds(span, extent), const(axis), span.step))
        if cuts:
            starts, stops, axes, steps = map(self.numbers, zip(*cuts, strict=True))
            is_strided = any(cut[3] is not ONE for cut in cuts)
            value = build("Slice", value, starts, stops, axes, *([steps] if is_strided else []))
        if any(len(walk.variables) > 1 for walk in walks):
            value = build.reshape(value, self.numbers([n for walk in walks for n in walk.extents]))
        along = [var for walk in walks for var in (walk.variables or [None])]
        full = {var for walk in walks if not walk.is_broadcast for var in walk.variables}
        return self._arranged(value, along, full, domain)

    def _is_required(self, count: Expr, extent: Expr) -> bool:
        pair = frozenset([count, extent])
        return pair in self.equal or pair in self._always_equal

    def _stretches(self, extent: Expr, walk: strides.Walk) -> bool:
        """Whether the walk is a whole axis that is required to broadcast, and so needs no cut."""
        (var,), span = walk.variables, walk.span
        is_whole = span == Span(ZERO, ONE, algebra.minimum(var.extent, extent))
        return is_whole and (extent, var.extent) in self.stretches

    def _arranged(
        self, value: Value, along: Sequence[Expr | None], full: set[Expr], domain: Shape
    ) -> Partial:
        """Put a tensor's axes in the domain's order. An axis along no variable has extent 1."""
        spare = [axis for axis, var in enumerate(along) if var is None]
        moving = [var for var in along if var is not None]
        if len(along) == len(domain):
            units = iter(spare)
            axes = [along.index(var) if var in moving else next(units) for var in domain]
            return Partial(self.build.transpose(value, axes), frozenset(full), True)
        order = [moving.index(var) for var in domain if var in moving]
        value = self.build.transpose(self.build.squeeze(value, *spare), order)
        missing = [axis for axis, var in enumerate(domain) if var not in moving]
        return Partial(self.build.unsqueeze(value, *missing), frozenset(full), True)
