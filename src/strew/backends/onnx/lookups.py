"""Loads whose coordinates are no plain walk, each as the Gather operator that suits it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnx_ir import Value

from strew.ir import algebra, bounds
from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, Expr, Op, Shape, const, load, variable
from strew.ir.polynomial import product

if TYPE_CHECKING:
    from strew.backends.onnx.expressions import Emitter

# Rows narrower than this move as quickly one element at a time.
MIN_ROW = 4
_MIN_ELEMENTS = 4096


def look_up(emit: Emitter, expr: Expr, picked: list[int], domain: Shape) -> tuple[Value, Shape]:
    """The load's elements, and the variables along their axes. `picked` are the axes looked up."""
    coords, source = expr.args, expr.payload

    def among(parts: Sequence[Expr]) -> Shape:
        return tuple(var for var in domain if any(var in part.variables for part in parts))

    walked = {a: among([coord]) for a, coord in enumerate(coords) if a not in picked}
    moving = [var for along in walked.values() for var in along]
    picking = among([coords[axis] for axis in picked])
    size, position = product(*source.shape), algebra.flatten(coords, source.shape)
    is_flat = len(picked) > 1 and position.op is Op.CHECKED
    if picked and len(moving) == len(set(moving)) and not is_flat:
        if set(moving).isdisjoint(picking):
            return _rows(emit, expr, picked, walked, picking)
        length = 1 + max([*picked, *(a for a in walked if set(walked[a]) & set(picking))])
        row = [var for axis in walked if axis >= length for var in walked[axis]]
        if not bounds.below(product(*(var.extent for var in row)), const(MIN_ROW)):
            table, _ = with_whole_axes(expr, range(length))
            leading = among(coords[:length])
            rows = emit.tensor(table, (*table_variables(expr, range(length)), *row))
            indices = tuples(emit, coords[:length], source.shape, leading)
            return emit.build("GatherND", rows, indices), (*leading, *row)
        counting = [var for var in picking if var not in moving]
        if len(picked) == 1 and len(counting) < 2 and all(len(v) < 2 for v in walked.values()):
            return _elements(emit, expr, picked[0], walked, counting)
    used, flat = among(coords), emit.build.reshape(emit.value_of(source), [-1])
    return _along_last(emit, flat, (), emit.raw_index(position, size), used), used


def _along_last(emit: Emitter, table: Value, before: Shape, index: Expr, picking: Shape) -> Value:
    """Single elements, which ONNX Runtime's GatherElements moves several times as fast."""
    build, extents = emit.build, [var.extent for var in (*before, *picking)]
    indices = emit.tensor(index, picking)
    if not picking or bounds.below(product(*extents), const(_MIN_ELEMENTS)):
        return build("Gather", table, indices, axis=len(before))
    if len(picking) > 1:
        indices = build.reshape(indices, [-1])
    if before:
        indices = build("Expand", indices, emit.numbers([*extents[: len(before)], ONE]))
    picked = build("GatherElements", table, indices, axis=len(before))
    return picked if len(picking) == 1 else build.reshape(picked, emit.numbers(extents))


def table_variables(expr: Expr, axes: Sequence[int]) -> Shape:
    return tuple(variable(-10 - axis, expr.payload.shape[axis]) for axis in axes)


def with_whole_axes(expr: Expr, axes: Sequence[int]) -> tuple[Expr, Shape]:
    """The load with a variable over the whole axis in the place of each index, and those."""
    whole = dict(zip(axes, table_variables(expr, axes), strict=True))
    table = load(expr.payload, (whole.get(axis, coord) for axis, coord in enumerate(expr.args)))
    return table, tuple(whole.values())


def tuples(emit: Emitter, coords: Shape, extents: Shape, domain: Shape) -> Value:
    """Indices as the ND operators take them: the coordinates along one more axis."""
    indices = [emit.raw_index(*pair) for pair in zip(coords, extents, strict=False)]
    first, last = indices[0], variable(-3, const(len(indices)))
    if len(indices) > 1 and first.op is Op.LOAD and first.payload.shape[0] is last.extent:
        rows = (load(first.payload, [const(k), *first.args[1:]]) for k in range(len(indices)))
        if indices == list(rows):  # they lie together already, as a mask's positions do
            return emit.tensor(load(first.payload, [last, *first.args[1:]]), (*domain, last))
    columns = (emit.tensor(algebra.cast(i, INT64), (*domain, variable(-3, ONE))) for i in indices)
    return emit.build.concat(list(columns), -1)


def _rows(
    emit: Emitter, expr: Expr, picked: list[int], walked: dict[int, Shape], picking: Shape
) -> tuple[Value, Shape]:
    """Every index picks the same elements, wherever the other axes stand."""
    build, (table, whole) = emit.build, with_whole_axes(expr, picked)
    before = tuple(var for axis in walked if axis < picked[0] for var in walked[axis])
    after = tuple(var for axis in walked if axis > picked[0] for var in walked[axis])
    rows = emit.tensor(table, (*before, *whole, *after))
    coords = [expr.args[a] for a in picked]
    extents = [var.extent for var in whole]
    if len(picked) > 1 and not before:
        indices = tuples(emit, tuple(coords), tuple(extents), picking)
        return build("GatherND", rows, indices), (*picking, *after)
    height = product(*extents)
    if len(picked) > 1:
        shape = [*(var.extent for var in before), height, *(var.extent for var in after)]
        rows = build.reshape(rows, emit.numbers(shape))
    index = emit.raw_index(algebra.flatten(coords, extents), height)
    along = (*before, *picking)
    if not after:
        return _along_last(emit, rows, before, index, picking), along
    return build("Gather", rows, emit.tensor(index, picking), axis=len(before)), (*along, *after)


def _elements(
    emit: Emitter, expr: Expr, axis: int, walked: dict[int, Shape], counting: list[Expr]
) -> tuple[Value, Shape]:
    table, (whole,) = with_whole_axes(expr, [axis])
    before = [var for a in walked if a < axis for var in walked[a]]
    after = [var for a in walked if a > axis for var in walked[a]]
    # GatherElements reads only as much of the other axes as the index covers.
    is_corner = all(walked[a] == (expr.args[a],) for a in walked)
    data = (
        emit.value_of(expr.payload) if is_corner else emit.tensor(table, (*before, whole, *after))
    )
    order = (*before, *(counting or [variable(-3, ONE)]), *after)
    indices = emit.tensor(emit.raw_index(expr.args[axis], whole.extent), order)
    picked = emit.build("GatherElements", data, indices, axis=len(before))
    if counting:
        return picked, order
    return emit.build.squeeze(picked, len(before)), (*before, *after)
