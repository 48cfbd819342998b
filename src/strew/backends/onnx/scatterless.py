"""Any scatter as sorts and gathers, in memory that is linear in the updates and the result."""

from collections.abc import Sequence

from onnx_ir import Value

from strew.backends.onnx import sorting
from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.rows import Table, on_whole_rows
from strew.ir import algebra, bounds, dtypes, facts
from strew.ir.expr import Expr, const, variables
from strew.ir.statements import Scatter


def as_gathers(emit: Emitter, scatter: Scatter) -> Value:
    return on_whole_rows(emit, scatter, _replace if scatter.reduce.combine is None else _reduce)


def _replace(emit: Emitter, scatter: Scatter) -> Value:
    table, build = Table(emit, scatter), emit.build
    ids, count, height = table.ids(), emit.number(table.count), emit.number(table.height)
    is_short = bounds.at_most(table.count, const(sorting.MAX_BLOCK))
    _, order = sorting.stable_sort(build, ids, is_short)
    ends = sorting.run_ends(build, ids, height)
    sources = build("Gather", build.concat([order, count]), ends)
    own = build("Add", build.count_to(height), count)
    sources = build("Where", build("Less", ends, count), sources, own)
    return table.result(build("Gather", build.concat([table.updates(), table.base()]), sources))


def _reduce(emit: Emitter, scatter: Scatter) -> Value:
    """A scan within each group of the sorted updates, whose reach doubles in each round."""
    table, build, dtype = Table(emit, scatter), emit.build, scatter.out.dtype
    (accumulator,) = scatter.reduce.accumulators(dtype)
    ids, order = sorting.sort(build, table.ids())
    count, neutral = build("Shape", ids), table.row_of(accumulator.identity)
    positions = build.count_to(count)

    def combined(left: Value, right: Value, height: Expr) -> Value:
        shape = [height, *(var.extent for var in table.row)]
        sides = (facts.element(emit.named(side, dtype, shape)) for side in (left, right))
        return emit.tensor(algebra.apply(accumulator.combine, *sides), variables(shape))

    def has_partner(reach: Value) -> Value:
        shifted = build.slice(build.concat([build("Expand", [-1], reach), ids]), [0], count)
        return build("Equal", ids, shifted)

    def step(rows: Value, reach: Value) -> Sequence[Value]:
        partners = build("Where", has_partner(reach), build("Sub", positions, reach), count)
        rows = combined(build("Gather", build.concat([rows, neutral]), partners), rows, table.count)
        reach = build("Add", reach, reach)
        return build.any(has_partner(reach)), rows, reach

    rows, reach = build("Gather", table.updates(), order), build.constant([1])
    state = [(rows, dtype), (reach, dtypes.INT64)]
    rows, _ = build.repeat(build.any(has_partner(reach)), state, step)
    last = sorting.run_ends(build, ids, emit.number(table.height))
    totals = build("Gather", build.concat([rows, neutral]), last)
    return table.result(combined(table.base(), totals, table.height))
