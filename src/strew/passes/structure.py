"""Recovers the rows, grids and runs in an index that was flattened or folded to a constant."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from strew.ir import algebra, boxes, dtypes, facts, loops, masks, strides
from strew.ir.expr import ONE, Buffer, Expr, Op, const, find, load, variables
from strew.ir.polynomial import product, total
from strew.ir.program import Program, is_view
from strew.ir.rows import constant_coords
from strew.ir.statements import Positions, Scatter

# A constant index of up to so many evenly spaced runs becomes that many slice writes.
MAX_RUNS = 32


def recover_structure(program: Program) -> tuple[Program, dict[Expr, Expr]]:
    """Also gives another spelling for the count of each mask that was narrowed."""
    result = program.emptied()
    narrowed: dict[Buffer, Buffer] = {}
    counts: dict[Expr, Expr] = {}
    for statement in program.statements:
        if isinstance(statement, Scatter):
            for part in _runs(
                _with_mask_rows(_as_grid(statement, result), result, narrowed), result
            ):
                result.add(part)
            continue
        result.add(statement)
        if isinstance(statement, Positions) and (rows := _narrowed(statement, result)):
            result.add(rows)
            narrowed[statement.out] = rows.out
            row = (var.extent for var in statement.domain[len(rows.domain) :])
            counts[statement.out.shape[1]] = product(rows.out.shape[1], *row)
    return result, counts


def _narrowed(positions: Positions, program: Program) -> Positions | None:
    """A mask that is the same along its last axes selects whole rows: these."""
    kept = 1 + max((var.payload for var in positions.value.variables), default=0)
    if all(var.extent is ONE for var in positions.domain[kept:]):
        return None
    out = program.buffer(positions.out.name, dtypes.INT64, [const(kept), None])
    out.points_into = tuple(var.extent for var in positions.domain[:kept])
    return replace(positions, out=out, domain=positions.domain[:kept])


def _renested(scatter: Scatter, nest: loops.Nest, program: Program) -> Scatter:
    domain, (value, *coords) = nest
    # A flattened view of the updates may be a plain one in the new loops.
    opened = program.resolve(value, lambda gather: is_view(gather.value))
    value = opened if all(map(strides.is_plain, find(Op.LOAD, opened))) else value
    return replace(scatter, domain=domain, coords=tuple(coords), value=value)


def _as_grid(scatter: Scatter, program: Program) -> Scatter:
    """A slice write whose loops were flattened into one, with those loops again."""
    grid = scatter
    while found := loops.find_flattened(grid.domain, grid.coords):
        nest = loops.split(grid.domain, (grid.value, *grid.coords), *found)
        grid = _renested(grid, nest, program)
    return grid if grid is not scatter and boxes.box_of(grid) else scatter


def _with_mask_rows(scatter: Scatter, program: Program, narrowed: dict[Buffer, Buffer]) -> Scatter:
    mask = masks.masked_axes(scatter, program)
    if mask is None or mask.positions.out not in narrowed:
        return scatter
    old, out = mask.positions, narrowed[mask.positions.out]
    kept = out.shape[0].payload
    row = [var.extent for var in old.domain[kept:]]
    at, extents = mask.counter.payload, [out.shape[1], *row]
    fresh = variables([*scatter.extents[:at], *extents, *scatter.extents[at + 1 :]])
    counter, *along = parts = fresh[at : at + len(extents)]
    images = [*fresh[:at], algebra.flatten(parts, extents), *fresh[at + len(extents) :]]
    mapping = dict(zip(scatter.domain, images, strict=True))
    for k, coord in enumerate([*(load(out, [const(k), counter]) for k in range(kept)), *along]):
        mapping[load(old.out, [const(k), mask.counter])] = coord
    exprs = tuple(map(algebra.Rewriter(mapping), (scatter.value, *scatter.coords)))
    return _renested(scatter, (fresh, exprs), program)


def _runs(scatter: Scatter, program: Program) -> Iterator[Scatter]:
    """A write at a short constant list of places, as a chain of slice writes."""
    found = None if boxes.box_of(scatter) else constant_coords(scatter, program)
    can_chain = facts.combines_in_place(scatter)
    if found is None or not can_chain or len(found.variables) != 1 or not found.points.size:
        yield scatter
        return
    runs = list(itertools.islice(_even_runs(found.points), MAX_RUNS + 1))
    if len(runs) > MAX_RUNS:
        yield scatter
        return
    (var,), base = found.variables, scatter.base
    for first, count, step in runs:
        nest = loops.restrict(
            scatter.domain,
            (scatter.value, *scatter.coords),
            var.payload,
            const(first),
            const(count),
        )
        domain, (value, *coords) = nest
        for axis, start, stride in zip(found.axes, found.points[first], step, strict=True):
            index = total(const(start), product(const(stride), domain[var.payload]))
            coords[axis] = algebra.checked(index, scatter.out.shape[axis])
        is_last = first + count == len(found.points)
        old = scatter.out
        out = old if is_last else program.buffer(old.name, old.dtype, old.shape)
        yield replace(scatter, out=out, base=base, domain=domain, coords=tuple(coords), value=value)
        base = facts.element(out)


def _even_runs(points: dtypes.Array) -> Iterator[tuple[int, int, dtypes.Array]]:
    """(first, count, step) of each stretch that moves evenly along one axis, without wrapping."""
    first = 0
    while first < len(points):
        steps = np.diff(points[first:], axis=0)
        keeps_sign = ((points[first + 1 :] < 0) == (points[first] < 0)).all(axis=1)
        even = (
            (steps == steps[:1]).all(axis=1) & (np.count_nonzero(steps, axis=1) == 1) & keeps_sign
        )
        count = 1 + int(np.argmin(np.append(even, False)))
        # Two places far apart are two pieces of one Concat; as a stride they would interleave.
        count = 1 if count == 2 and np.abs(steps[0]).sum() > 1 else count
        yield first, count, steps[0] if count > 1 else np.zeros_like(points[0])
        first += count
