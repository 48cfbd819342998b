"""Any scatter as sorts and gathers, in memory that is linear in the updates and the result."""

from collections.abc import Sequence

from onnx_ir import Value

from strew.backends.onnx.builder import Builder
from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.rows import Table, on_whole_rows
from strew.ir import algebra, dtypes, facts
from strew.ir.expr import Expr, variables
from strew.ir.statements import Scatter


def as_gathers(emit: Emitter, scatter: Scatter) -> Value:
    return on_whole_rows(emit, scatter, _replace if scatter.reduce.combine is None else _reduce)


def _replace(emit: Emitter, scatter: Scatter) -> Value:
    table, build = Table(emit, scatter), emit.build
    sources = _last_writers(build, table.ids(), emit.number(table.height))
    return table.result(build("Gather", build.concat([table.updates(), table.base()]), sources))


def _sort(build: Builder, keys: Value) -> Sequence[Value]:
    """The keys in order, and their positions. ONNX has equal keys keep their order."""
    return build.several("TopK", 2, keys, build("Shape", keys), largest=0)


def _last_writers(build: Builder, ids: Value, height: Value) -> Value:
    """For each row, the position of its last update, or else the updates' count plus its own.

    A marker for each row is sorted in behind that row's updates, so the last one lies before it.
    """
    count, rows = build("Shape", ids), build.count_to(height)
    _, order = _sort(build, build.concat([ids, rows]))
    _, markers = build.several("TopK", 2, build("Neg", order), height, largest=0)
    markers = build("Slice", markers, [-1], [-dtypes.INT64_MAX], [0], [-1])
    before = build("Gather", order, build("Sub", markers, 1))
    return build("Where", build("Less", before, count), before, build("Add", rows, count))


def _reduce(emit: Emitter, scatter: Scatter) -> Value:
    """A scan within each group of the sorted updates, whose reach doubles in each round."""
    table, build, dtype = Table(emit, scatter), emit.build, scatter.out.dtype
    (accumulator,) = scatter.reduce.accumulators(dtype)
    ids, order = _sort(build, table.ids())
    count, neutral = build("Shape", ids), table.row_of(accumulator.identity)
    positions = build.count_to(count)

    def combined(left: Value, right: Value, height: Expr) -> Value:
        shape = [height, *(var.extent for var in table.row)]
        sides = (facts.element(emit.named(side, dtype, shape)) for side in (left, right))
        return emit.tensor(algebra.apply(accumulator.combine, *sides), variables(shape))

    def has_partner(reach: Value) -> Value:
        shifted = build.slice(build.concat([build("Expand", [-1], reach), ids]), [0], count)
        return build("Equal", ids, shifted)

    def any_of(mask: Value) -> Value:
        hits = build("ReduceSum", build.cast(mask, dtypes.BOOL, dtypes.FLOAT32), keepdims=0)
        return build("Greater", hits, build.constant(0, dtypes.FLOAT32))

    def step(rows: Value, reach: Value) -> Sequence[Value]:
        partners = build("Where", has_partner(reach), build("Sub", positions, reach), count)
        rows = combined(build("Gather", build.concat([rows, neutral]), partners), rows, table.count)
        reach = build("Add", reach, reach)
        return any_of(has_partner(reach)), rows, reach

    rows, reach = build("Gather", table.updates(), order), build.constant([1])
    rows, _ = build.repeat(any_of(has_partner(reach)), [(rows, dtype), (reach, dtypes.INT64)], step)
    last = build.extreme("Min", _last_writers(build, ids, emit.number(table.height)), count)
    totals = build("Gather", build.concat([rows, neutral]), last)
    return table.result(combined(table.base(), totals, table.height))
