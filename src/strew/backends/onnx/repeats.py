"""Overwrites that name no place twice, which ONNX forbids. The last of repeated updates wins."""

from dataclasses import replace

from onnx_ir import Value

from strew.backends.onnx import sorting
from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.rows import REDUCES_SINCE, Plain, Table, on_whole_rows
from strew.ir import algebra, bounds, dtypes, facts
from strew.ir.expr import ZERO, Buffer, Op, const, load, variable, variables
from strew.ir.statements import Scatter


def without_repeats(emit: Emitter, scatter: Scatter, plain: Plain) -> Value:
    """`plain` is the form for a scatter whose places are distinct."""
    table = Table(emit, scatter)
    if len(table.counting) == len(table.rows.key_axes) == 1:
        return _written(table, plain)

    def flattened(emit: Emitter, whole: Scatter) -> Value:
        table = Table(emit, whole)
        return table.result(_written(Table(emit, _as_table(table)), plain))

    return on_whole_rows(emit, scatter, flattened)


def _written(table: Table, plain: Plain) -> Value:
    """Most ids never repeat, and then the updates need not be picked and copied."""
    emit, build, last = table.emit, table.emit.build, _last_updates(table)
    if table.count.op is table.height.op is Op.CONST:
        return plain(emit, _winners(table, last))
    return build.branch(
        build("Not", build.any(build("Not", _wins(table, last)))),
        lambda: [plain(emit, table.scatter)],
        lambda: [plain(emit, _winners(table, last))],
    )[0]


def _wins(table: Table, last: Value) -> Value:
    """For each update, whether it is the last of its row."""
    build, count = table.emit.build, table.emit.number(table.count)
    return build("Equal", build.pick(last, table.ids(wrapped=False)), build.count_to(count))


def _as_table(table: Table) -> Scatter:
    """The same write, with one loop over the updates and one axis that they pick along."""
    emit, dtype, row = table.emit, table.scatter.out.dtype, [var.extent for var in table.row]
    base = emit.named(table.base(), dtype, [table.height, *row])
    updates = emit.named(table.updates(), dtype, [table.count, *row])
    ids = emit.named(table.ids(wrapped=False), dtypes.INT64, [table.count])
    domain = variables(updates.shape)
    coords = (algebra.checked(facts.element(ids), table.height), *domain[1:])
    out = Buffer(table.scatter.out.name, dtype, base.shape)
    return Scatter(out, facts.element(base), domain, coords, facts.element(updates))


def _winners(table: Table, last: Value) -> Scatter:
    """The scatter without the updates that a later one overwrites."""
    emit, build, scatter = table.emit, table.emit.build, table.scatter
    (var,), (axis,) = table.counting, table.rows.key_axes
    is_fixed = table.count.op is table.height.op is Op.CONST
    if is_fixed:
        # Shapes stay fixed if some rows without an update are written too, with their own values.
        count = algebra.minimum(table.count, table.height)
        picks, rows = build.several("TopK", 2, last, emit.number(count), sorted=0)
        picked = emit.named(picks, dtypes.INT64, [count])
    else:
        ids = table.ids(wrapped=False)
        picks = build.squeeze(build("NonZero", _wins(table, last)), 0)
        picked, rows = emit.named(picks, dtypes.INT64, [None]), build.pick(ids, picks)
    own = variable(var.payload, picked.shape[0])
    pick = load(picked, [own])
    row = algebra.checked(load(emit.named(rows, dtypes.INT64, picked.shape), [own]), table.height)
    winners = replace(
        scatter,
        domain=tuple(own if other is var else other for other in scatter.domain),
        coords=(*scatter.coords[:axis], row, *scatter.coords[axis + 1 :]),
    )
    if not is_fixed:
        return replace(winners, value=algebra.substitute(scatter.value, {var: pick}))
    value = algebra.substitute(scatter.value, {var: algebra.maximum(pick, ZERO)})
    before = facts.at_updates(winners, scatter.base)
    return replace(winners, value=algebra.where(algebra.less(pick, ZERO), before, value))


def _last_updates(table: Table) -> Value:
    """For each row, the position of its last update, or -1."""
    emit, build = table.emit, table.emit.build
    count, height = emit.number(table.count), emit.number(table.height)
    blank, positions = emit.tensor(const(-1), variables([table.height])), build.count_to(count)
    if build.opset >= REDUCES_SINCE[Op.MAX]:
        return build("ScatterElements", blank, table.ids(False), positions, reduction="max")

    def by_sorting() -> list[Value]:
        is_short = bounds.at_most(table.count, const(sorting.MAX_BLOCK))
        ids, order = sorting.stable_sort(build, table.ids(), is_short)
        is_last = build("Less", ids, build.slice(build.concat([ids, height]), [1]))
        # Each of the others gets a spare place of its own.
        places = build("Where", is_last, ids, build("Add", positions, height))
        written = build("ScatterElements", build.concat([blank, positions]), places, order)
        return [build.slice(written, [0], height)]

    if build.opset < REDUCES_SINCE[Op.ADD] or table.count.op is Op.CONST:
        return by_sorting()[0]
    # A sum finds out whether any id repeats, at a fraction of the cost of a sort.
    ids = table.ids(wrapped=False)
    later = build("ScatterElements", blank, ids, build("Expand", 1, count), reduction="add")

    def distinct() -> list[Value]:
        return [build("ScatterElements", blank, ids, positions)]

    repeats = build.any(build("Greater", build.pick(later, ids), 0))
    return build.branch(repeats, by_sorting, distinct, avoids=None)[0]
