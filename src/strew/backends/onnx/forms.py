"""Chooses the ONNX form of each scatter, from what its expressions show and the target allows."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx_ir import Value

from strew.backends.onnx import chunks, concats, nans, repeats, rows, scatterless, selections
from strew.backends.onnx.builder import computing_type, needs_widening
from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.guards import Guards
from strew.backends.onnx.targets import Target
from strew.ir import algebra, bounds, boxes, dtypes, facts, masks, reductions
from strew.ir.expr import FALSE, ONE, ZERO, Buffer, Expr, Op, const, load, variables
from strew.ir.polynomial import difference, product, total
from strew.ir.program import Program
from strew.ir.reductions import Accumulator
from strew.ir.rows import Rows, has_distinct_rows
from strew.ir.statements import Scatter

# Rows narrower than this move as quickly one element at a time.
_MIN_ROW = 8
# ScatterElements spends about this many times as long on an element as a transpose does.
_ELEMENT_COST = 8


@dataclass(frozen=True)
class Form:
    summary: str  # for the report
    emit: Callable[[], Value]
    has_scatter: bool = True
    operator: str | None = None  # if it does no more than this scatter does


def needs_no_scatter(scatter: Scatter, program: Program) -> bool:
    return bool(
        ZERO in scatter.extents or boxes.box_of(scatter) or masks.selection(scatter, program)
    )


def _high_half(value: Expr) -> Expr:
    """Rounded toward zero, so that it is zero in a runtime that has only 32 bits."""
    return algebra.div(algebra.div(value, const(2**16)), const(2**16))


def _low_half(value: Expr) -> Expr:
    return difference(value, product(_high_half(value), const(2**32)))


class Forms:
    def __init__(self, emit: Emitter, program: Program, target: Target, guards: Guards) -> None:
        self._emit, self._program, self._target, self._guards = emit, program, target, guards
        self._users = program.users()
        self._box = functools.cache(boxes.box_of)
        self._widths: dict[object, int] = defaultdict(int)
        for scatter in (
            s for s in program.statements if isinstance(s, Scatter) and s.reduce.combine
        ):
            view = Rows.of(scatter)
            if view.width.op is Op.CONST and view.width.payload >= chunks.MIN_WIDTH:
                self._widths[view.identity] += view.width.payload

    def without_scatter(self, scatter: Scatter) -> Form | None:
        """The form of a scatter that need not exist, on any target."""
        if ZERO in scatter.extents:
            base = functools.partial(self._emit.tensor, scatter.base, variables(scatter.out.shape))
            return Form("removed: it writes nothing", base, has_scatter=False)
        if box := self._box(scatter):
            tiling = concats.arrange([box], scatter.out.shape)
            summary = "replaced by Slice and Concat"
            if tiling is box:
                what = "an elementwise operator" if scatter.reduce.combine else "its updates"
                summary = f"replaced by {what}: it writes every element"
            return Form(summary, functools.partial(self._concatenated, scatter), has_scatter=False)
        if selection := masks.selection(scatter, self._program):
            select = functools.partial(self._selected, scatter, *selection)
            return Form("replaced by Where", select, has_scatter=False)
        return None

    def best(self, scatter: Scatter, ordered: bool) -> Form:
        """With `ordered`, the last of several updates to one place must win."""
        if dtypes.kind(scatter.out.dtype) == "bits":
            return self._between_casts(scatter, ordered)
        if form := self.without_scatter(scatter):
            return form
        dtype, combine = scatter.out.dtype, scatter.reduce.combine
        since = rows.REDUCES_SINCE[combine]
        has_scatters = self._target.has_scatters and self._emit.build.opset >= since
        is_distinct = has_distinct_rows(scatter, self._program)
        if combine and is_distinct and self._target.meets_onnxscript:
            return replace(self.best(facts.as_assignment(scatter), False), operator=None)
        is_narrow = needs_widening(dtype) if has_scatters else computing_type(dtype) != dtype
        if scatter.reduce.combine and (
            is_narrow or scatter.reduce.averages or not scatter.include_self
        ):
            wide = computing_type(scatter.reduce.accumulators(dtype)[0].dtype)
            steps = "as a sum and a count" if scatter.reduce.averages else f"in {wide}"
            emit = functools.partial(self._accumulated, scatter)
            return Form(f"rewritten to reduce {steps}", emit, has_scatters)
        if not has_scatters:
            emit = functools.partial(scatterless.as_gathers, self._emit, scatter)
            return Form("replaced by a sort and gathers", emit, has_scatter=False)
        if self._guards_nan(scatter):
            return self._reduced(scatter)
        if combine is None or is_distinct or not self._target.rows_race:
            is_fill = not scatter.value.variables
            ordered &= not (is_distinct or combine or (is_fill and self._target.takes_repeats))
            return self._moved(scatter, ordered)
        return self._reduced(scatter)

    def _between_casts(self, scatter: Scatter, ordered: bool) -> Form:
        dtype, wide = scatter.out.dtype, computing_type(scatter.out.dtype)

        def emit() -> Value:
            out = Buffer(scatter.out.name, wide, scatter.out.shape)
            moved = replace(scatter.rewritten(self._emit.widened), out=out)
            return self._emit.build.cast(self.best(moved, ordered).emit(), wide, dtype)

        stays = self._target.has_scatters and not needs_no_scatter(scatter, self._program)
        return Form(f"rewritten in {wide}, between Casts", emit, stays)

    def _guards_nan(self, scatter: Scatter) -> bool:
        return self._target.keeps_nan and nans.can_drop(scatter)

    def _plain(self, scatter: Scatter) -> rows.Plain:
        return nans.as_elements if self._guards_nan(scatter) else rows.as_elements

    def _elements(self, scatter: Scatter) -> Form:
        return Form(
            "rewritten as ScatterElements",
            functools.partial(self._plain(scatter), self._emit, scatter),
            operator=None if self._guards_nan(scatter) else "ScatterElements",
        )

    def _moved(self, scatter: Scatter, ordered: bool) -> Form:
        view, emit = Rows.of(scatter), self._emit
        last_key = max(view.key_axes, default=-1)
        row = product(*(var.extent for var, axis in view.axes.items() if axis > last_key))
        is_leading = view.key_axes == list(range(len(view.key_axes)))
        is_wide = not bounds.below(row, const(_MIN_ROW if ordered else _MIN_ROW // 2))
        if ordered and (is_wide or self._drops_repeats(view)):
            plain = rows.as_rows if is_wide else rows.as_elements
            distinct = functools.partial(repeats.without_repeats, emit, scatter, plain)
            what = "move whole rows" if is_wide else "write each place once"
            return Form(f"rewritten to {what}", distinct)
        if is_wide:
            whole_rows = functools.partial(rows.as_rows, emit, scatter)
            return Form("rewritten to move whole rows", whole_rows, operator="ScatterND")
        if ordered or is_leading or view.width is ONE:
            return self._elements(scatter)
        cost = product(const(_ELEMENT_COST), *scatter.extents)

        def by_size() -> Value:
            return emit.build.branch(
                emit.condition(algebra.less(cost, product(*scatter.out.shape))),
                lambda: [rows.as_elements(emit, scatter)],
                lambda: [rows.on_whole_rows(emit, scatter, rows.as_leading_rows)],
            )[0]

        return Form(
            "rewritten to skip its transposes when the updates are few",
            by_size,
            operator="ScatterElements",
        )

    def _drops_repeats(self, view: Rows) -> bool:
        is_kept = self._target.takes_repeats and view.width is ONE
        return self._target.orders_repeats and not is_kept

    def _reduced(self, scatter: Scatter) -> Form:
        view = Rows.of(scatter)
        width = view.width
        if width.op is Op.CONST:
            width = const(max(width.payload, self._widths[view.identity]))
        is_narrow = bounds.below(view.width, const(chunks.MIN_WIDTH))
        # ONNX Runtime's Reduce operators pass integers through floating point.
        if (
            is_narrow
            or dtypes.kind(scatter.out.dtype) != "float"
            or chunks.pays(view, width) is FALSE
        ):
            return self._elements(scatter)
        emit = functools.partial(
            chunks.as_chunks, self._emit, scatter, self._program, width, self._plain(scatter)
        )
        return Form("rewritten to reduce sorted chunks, with the plain form for small inputs", emit)

    def _concatenated(self, scatter: Scatter) -> Value:
        """Takes in as much of the chain of writes before this one as it can tile."""
        shape, chain, best = scatter.out.shape, [scatter], None
        while True:
            writes = [box for link in reversed(chain) if (box := self._box(link))]
            if (tiling := concats.arrange(writes, shape)) is None:
                break
            best, length = (tiling, list(chain)), len(chain)
            while len(chain) < 2 * length and (earlier := self._link_before(chain[-1])):
                chain.append(earlier)
            if len(chain) == length:
                break
        assert best is not None
        tiling, chain = best
        self._emit.equal.update(pair for link in chain for pair in facts.required_equal(link))
        return concats.Assembly(self._emit, chain[-1].base, shape, self._target.picks_elements).of(
            tiling
        )

    def _link_before(self, scatter: Scatter) -> Scatter | None:
        source = facts.copied(scatter.base, scatter.out.shape)
        earlier = None if source is None else self._program.producers.get(source)
        if not isinstance(earlier, Scatter) or self._users[earlier.out] != {scatter}:
            return None
        return earlier if self._box(earlier) else None

    def _selected(self, scatter: Scatter, mask: masks.MaskedAxes, value: Expr) -> Value:
        emit, build, shape = self._emit, self._emit.build, scatter.out.shape
        own, domain = variables(shape), mask.positions.domain
        condition = emit.tensor(mask.positions.value, domain)
        extents = [v.extent for v in domain]
        for k, axis in enumerate(mask.axes):
            if extents[k] is not shape[axis]:  # positions are valid in a tensor of another size too
                beyond = build.slice(condition, emit.number(shape[axis]), axis=k)
                if not bounds.at_most(extents[k], shape[axis]):
                    self._guards.forbid(beyond, scatter, "the mask selects beyond the data")
                extents[k] = algebra.maximum(difference(shape[axis], extents[k]), ZERO)
                padded = build.concat(
                    [condition, emit.tensor(const(0, dtypes.BOOL), variables(extents))], k
                )
                condition = build.slice(padded, [0], emit.number(shape[axis]), k)
                extents[k] = shape[axis]
        selects = load(emit.named(condition, dtypes.BOOL, extents), (own[a] for a in mask.axes))
        if self._target.picks_elements and len(shape) - 1 in mask.axes:
            return selections.by_element(emit, selects, value, scatter.base, own)
        return emit.tensor(algebra.where(selects, value, scatter.base), own)

    def _accumulated(self, scatter: Scatter) -> Value:
        """Reduces in types that runtimes can, and counts where that is needed."""
        reduce, shape, dtype = scatter.reduce, scatter.out.shape, scatter.out.dtype

        def gathered(accumulator: Accumulator, base: Expr) -> Expr:
            wide = computing_type(accumulator.dtype)
            part = replace(
                scatter,
                out=Buffer(scatter.out.name, wide, shape),
                base=algebra.cast(base, wide),
                value=algebra.cast(accumulator.lift(scatter.value), wide),
                reduce=reductions.combining(accumulator.combine),
                include_self=True,
            )
            result = self._emit.named(self.best(part, ordered=False).emit(), wide, shape)
            return algebra.cast(facts.element(result), accumulator.dtype)

        accumulators = reduce.accumulators(dtype)
        if len(accumulators) == 2 and dtype == dtypes.INT64:
            lifts = zip(accumulators, (_high_half, _low_half), strict=True)
            accumulators = [replace(accumulator, lift=lift) for accumulator, lift in lifts]
        is_blank = scatter.base is const(0, dtype) and reduce.combine is Op.ADD
        starts_at_base = scatter.include_self or is_blank
        totals = [
            gathered(a, a.lift(scatter.base) if starts_at_base else a.identity)
            for a in accumulators
        ]
        count = ONE
        if reduce.averages or not starts_at_base:
            counter, place = facts.counter_of(scatter)
            counts = self._emit.named(
                self.best(counter, ordered=False).emit(), counter.out.dtype, counter.out.shape
            )
            count = load(counts, place)
        seen = total(count, ONE) if scatter.include_self else algebra.maximum(count, ONE)
        result = reduce.finish(totals, seen, dtype)
        if not starts_at_base:
            result = algebra.where(algebra.less(ZERO, count), result, scatter.base)
        return self._emit.tensor(result, variables(shape))
