"""Row reductions with repeated ids, in a form that is fast and cannot race.

The ids are sorted once, for every layer that uses them, and each group is cut into chunks a little
longer than the average group. One Gather and one Reduce then do nearly all of the work. A group's
first chunk is written as a whole row, and these rows are distinct. Further chunks, of which there
is at most one for each chunk's length of updates, go through ScatterElements.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx_ir import Value

from strew.backends.onnx import division, lookups, nans, sorting
from strew.backends.onnx.builder import Builder
from strew.backends.onnx.expressions import Emitter
from strew.backends.onnx.rows import Plain, Table, on_whole_rows
from strew.ir import algebra, bounds, facts
from strew.ir.expr import ONE, Expr, Op, Shape, const, variable
from strew.ir.polynomial import product
from strew.ir.program import Program
from strew.ir.rows import Rows
from strew.ir.statements import Scatter

# A sort costs about as much for each id as ScatterElements does for this many elements.
_MIN_SHARED_WIDTH = 32
MIN_WIDTH = 8
_MIN_ELEMENTS = 1 << 16
_MIN_UPDATES = 64
_MAX_TABLE = 1 << 22

_OPERATORS = {Op.ADD: ("Add", "ReduceSum"), Op.MUL: ("Mul", "ReduceProd")}
_OPERATORS |= {Op.MIN: ("Min", "ReduceMin"), Op.MAX: ("Max", "ReduceMax")}


class _Chunks(NamedTuple):
    members: Value  # each chunk's updates by position, padded with their count, and flattened
    shape: Value  # [chunks, length]
    first_ids: Value  # of the leading chunks, one for each group
    other_ids: Value


def as_chunks(
    emit: Emitter, scatter: Scatter, program: Program, shared_width: Expr, plain: Plain
) -> Value:
    """`shared_width` is that of all the rows that are sent by these ids.

    `plain` is the form for small inputs, and for those with a NaN.
    """
    fused = replace(scatter, value=_with_lookups(scatter, program))
    choose = functools.partial(_choose, shared_width=shared_width, plain=plain)
    return on_whole_rows(emit, fused, choose)


def _with_lookups(scatter: Scatter, program: Program) -> Expr:
    """The value with a gather of rows, and a weight on it, inlined: then no messages are stored."""
    row = facts.row_axes(scatter)

    def opened(value: Expr, may_weigh: bool) -> Expr:
        gather = program.definition(value.payload) if value.op is Op.LOAD else None
        if gather is None or not value.variables.issuperset(v for v in row if v.extent is not ONE):
            return value
        inner = program.inline(gather, value.args)
        if _lookup_axis(inner, tuple(row)) is not None:
            return inner
        if may_weigh and inner.op is Op.MUL:
            factors = [opened(factor, False) for factor in inner.args]
            return algebra.mul(*factors) if factors != list(inner.args) else value
        return value

    return opened(scatter.value, scatter.reduce.combine is Op.ADD)


def _lookup_axis(value: Expr, row: Shape) -> int | None:
    """The one axis on which a load picks its row by an index, if it is that kind of load."""
    if value.op is not Op.LOAD:
        return None
    picked = [axis for axis, coord in enumerate(value.args) if not coord.variables <= set(row)]
    if len(picked) != 1 or not value.args[picked[0]].variables.isdisjoint(row):
        return None
    others = (*value.args[: picked[0]], *value.args[picked[0] + 1 :])
    is_lookup = value.args[picked[0]].has(Op.LOAD) and not any(
        c.has(Op.LOAD, Op.CHECKED) for c in others
    )
    # Padding a table copies it, and would keep an embedding in memory twice.
    is_large = bounds.at_most(const(_MAX_TABLE), product(*value.payload.shape))
    return picked[0] if is_lookup and not is_large else None


def is_sorted(rows: Rows) -> bool:
    _, key, _ = rows.identity
    ids = facts.unchecked(key)
    return ids.op is Op.LOAD and ids.payload.ascends and ids is facts.element(ids.payload)


def pays(rows: Rows, shared_width: Expr) -> Expr:
    """Whether there is enough work for the sort to pay."""
    count = product(*(var.extent for var in rows.update_variables))
    sizes = (product(count, shared_width), count, shared_width)
    least = (_MIN_ELEMENTS, _MIN_UPDATES, MIN_WIDTH if is_sorted(rows) else _MIN_SHARED_WIDTH)
    return algebra.all_of(
        algebra.less(const(n - 1), size) for n, size in zip(least, sizes, strict=True)
    )


def _choose(emit: Emitter, scatter: Scatter, shared_width: Expr, plain: Plain) -> Value:
    table, build = Table(emit, scatter), emit.build
    is_large = emit.condition(pays(table.rows, shared_width))

    def unused() -> _Chunks:  # OpenVINO needs both sides to agree on the length of a shape
        empty = build.constant([])
        return _Chunks(empty, build.constant([1, 1]), empty, empty)

    def plan() -> Sequence[Value]:
        def cut() -> _Chunks:
            ids, height = table.ids(), emit.number(table.height)
            order = None if is_sorted(table.rows) else sorting.grouping(build, ids, height)
            return _plan(build, ids, order)

        return build.branch(is_large, cut, unused, avoids=None)

    chunks = _Chunks(*build.once(("chunks", table.rows.identity, is_large), plan))
    is_fast = is_large
    if nans.can_drop(scatter):
        # What a NaN does to ReduceMax depends on where it lies, so it goes the plain way.
        axis = _lookup_axis(scatter.value, table.row)
        seen = table.updates() if axis is None else emit.value_of(scatter.value.payload)
        is_fast = build("Not", nans.suspect(build, [seen, *nans.base_if_unknown(emit, scatter)]))
        is_fast = is_fast if is_large is True else build("And", is_large, is_fast)
    sides = (lambda: [_reduce(table, chunks)]), (lambda: [plain(emit, scatter)])
    return build.branch(is_fast, *sides)[0]


def _plan(build: Builder, ids: Value, order: Value | None) -> _Chunks:
    """`order` sorts the ids, unless they are sorted."""
    at, count = build.pick, build("Shape", ids)
    ids = ids if order is None else at(ids, order)
    is_start = build("Greater", ids, build.concat([[-1], build.slice(ids, [0], [-1])]))
    starts = build.squeeze(build("NonZero", is_start), 0)
    stops = build.concat([build.slice(starts, [1]), count])
    sizes, groups = build("Sub", stops, starts), build("Shape", starts)
    # Any positive length is right, so it does not matter if a runtime rounds here.
    usual = build("Add", build("Div", build("Add", count, build("Div", count, 4)), groups), 2)
    length = build("Min", build("ReduceMax", sizes), usual)
    # The further chunks are numbered through all groups. Each belongs to the first whose own end
    # after it.
    further = division.floor_divide(build, build("Sub", sizes, 1), length)
    through = build("CumSum", further, 0)
    total = build("Gather", through, build("Sub", groups, 1))
    blank, ones = build("Expand", 0, build("Add", total, 1)), build("Expand", 1, groups)
    ended = build("ScatterElements", blank, through, ones, reduction="add")
    group = build.slice(build("CumSum", ended, 0), [0], total)
    from_end = build("Sub", build.count_to(total), at(through, group))
    rank = build("Add", build("Add", from_end, at(further, group)), 1)
    others = build("Add", at(starts, group), build("Mul", rank, length))
    firsts = build.unsqueeze(build.concat([starts, others]), 1)
    ends = build.unsqueeze(build.concat([stops, at(stops, group)]), 1)
    places = build("Add", firsts, build.count_to(length))
    places = build("Where", build("Less", places, ends), places, count)
    members = build.reshape(places, [-1])
    members = members if order is None else at(build.concat([order, count]), members)
    return _Chunks(members, build("Shape", places), at(ids, starts), at(ids, others))


def _reduce(table: Table, chunks: _Chunks) -> Value:
    build, scatter = table.emit.build, table.scatter
    (accumulator,) = scatter.reduce.accumulators(scatter.out.dtype)
    combine, reduce = _OPERATORS[accumulator.combine]
    is_weighted = scatter.value.op is Op.MUL and accumulator.combine is Op.ADD
    factors = scatter.value.args if is_weighted else (scatter.value,)
    padding = const(0, scatter.out.dtype) if is_weighted else accumulator.identity
    weights = [f for f in factors if is_weighted and f.variables.isdisjoint(table.row)]
    if len(weights) == 1 and len(table.row) == 1:  # one pass, where Mul and ReduceSum take two
        weight = build.pick(
            build.concat([table.updates(weights[0], ()), table.row_of(padding, ())]), chunks.members
        )
        rows = _members(table, factors[factors[0] is weights[0]], padding, chunks)
        weighed = build("MatMul", build.unsqueeze(build.reshape(weight, chunks.shape), 1), rows)
        reduced = build.squeeze(weighed, 1)
    else:
        members = [_members(table, factor, padding, chunks) for factor in factors]
        terms = build("Mul", *members) if is_weighted else members[0]
        reduced = build.along(reduce, terms, [1], keepdims=0)
    base, groups = table.base(), build("Shape", chunks.first_ids)
    is_fill = scatter.base.op is Op.CONST
    before = (
        table.emit.broadcastable(scatter.base, ())
        if is_fill
        else build("Gather", base, chunks.first_ids)
    )
    firsts = build(combine, before, build.slice(reduced, [0], groups))
    written = table.write_rows(base, chunks.first_ids, firsts)
    return table.result(
        table.write_elements(written, chunks.other_ids, build.slice(reduced, groups))
    )


def _members(table: Table, value: Expr, padding: Expr, chunks: _Chunks) -> Value:
    """A factor of the value as [chunks, length, *row], with extent 1 where it does not vary."""
    emit, build = table.emit, table.emit.build
    is_factor = value is not table.scatter.value
    row = tuple(
        variable(-5 - k, ONE) if is_factor and var not in value.variables else var
        for k, var in enumerate(table.row)
    )
    axis, members = _lookup_axis(value, table.row), chunks.members
    if axis is None:
        rows = table.updates(value, row)
    else:
        whole, (var,) = lookups.with_whole_axes(value, [axis])
        rows = emit.tensor(whole, (var, *row))
        picks = table.updates(value.args[axis], ())
        members = build.pick(build.concat([picks, emit.number(var.extent)]), members)
    return build(
        "Gather",
        build.concat([rows, table.row_of(padding, row)]),
        build.reshape(members, chunks.shape),
    )
