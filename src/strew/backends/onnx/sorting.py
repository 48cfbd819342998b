"""Sorts that are right whatever order TopK gives equal keys, with numbers that fit in 32 bits.

ONNX has TopK keep equal keys in order, but OpenVINO and MNN do not. Both also compute int64 as
int32, so a key such as `id * count + position` is no way out.
"""

import math
from collections.abc import Sequence

from onnx_ir import Value

from strew.backends.onnx import division
from strew.backends.onnx.builder import INT32_MAX, Builder
from strew.ir.dtypes import BOOL, INT64

# Two numbers below this make one key.
MAX_BLOCK = math.isqrt(INT32_MAX)
_MAX_BLOCKS = 64


def sort(build: Builder, keys: Value, length: Value | None = None) -> Sequence[Value]:
    """The keys in order along the last axis, and their positions. A matrix needs `length`."""
    return build.several("TopK", 2, keys, length or build("Shape", keys), largest=0)


def _rows(build: Builder, vector: Value, count: Value) -> Value:
    """A vector that is not empty, as that many rows."""
    return build("Reshape", vector, build.concat([count, [-1]]))


def _as_blocks(build: Builder, vector: Value, fill: Value, blocks: Value) -> tuple[Value, Value]:
    """The vector as that many rows, with at least one `fill` at its end, and their length."""
    count = build("Shape", vector)
    length = build("Add", division.floor_divide(build, count, blocks), 1)
    padding = build("Expand", fill, build("Sub", build("Mul", blocks, length), count))
    return _rows(build, build.concat([vector, padding]), blocks), length


def grouping(build: Builder, ids: Value, height: Value) -> Value:
    """The positions of the ids, which lie below `height`, in the order of the ids. Needs opset 16.

    TopK sorts short blocks side by side, far faster than one long one. Counting each id in each
    block then says where that block's run of it belongs.
    """
    count, width = build("Shape", ids), build("Add", height, 1)
    blocks = build("Min", build("Add", build("Div", count, width), 2), _MAX_BLOCKS)
    grid, length = _as_blocks(build, ids, height, blocks)
    keys, places = sort(build, grid, length)
    size = build("Mul", blocks, length)
    block, ranks = build.unsqueeze(build.count_to(blocks), 1), build.count_to(size)
    cells = build.reshape(build("Add", keys, build("Mul", block, width)), [-1])
    origins = build.reshape(build("Add", places, build("Mul", block, length)), [-1])
    table = build("Expand", 0, build("Mul", width, blocks))
    counts = build("ScatterElements", table, cells, build("Expand", 1, size), reduction="add")

    def transposed(flat: Value, rows: Value) -> Value:
        return build.reshape(build.transpose(_rows(build, flat, rows), [1, 0]), [-1])

    # Each run moves from where it ends in its block to where it ends among those of its id.
    ends = transposed(build("CumSum", transposed(counts, blocks), 0), width)
    shifts = build("Sub", ends, build("CumSum", counts, 0))
    targets = build("Add", build.pick(shifts, cells), ranks)
    return build.slice(build("ScatterElements", ranks, targets, origins), [0], count)


def run_ends(build: Builder, ids: Value, height: Value) -> Value:
    """For each row, the last place of its id among the sorted ids, or else their count.

    A marker for each row is sorted in behind that row's ids.
    """
    rows = build.count_to(height)

    def doubled(numbers: Value) -> Value:
        return build("Add", numbers, build("Sub", numbers, height))

    _, order = sort(build, build.concat([build("Add", doubled(rows), 1), doubled(ids)]))
    _, markers = sort(build, order, height)
    stops = build("Sub", markers, rows)
    starts = build.slice(build.concat([[0], stops]), [0], height)
    return build("Where", build("Less", starts, stops), build("Sub", stops, 1), build("Shape", ids))


def stable_sort(build: Builder, ids: Value, is_short: bool) -> tuple[Value, Value]:
    """The sorted ids, and positions of which the last of each run is that id's last.

    `is_short` says that there are at most `MAX_BLOCK`. More are put in order a block at a time,
    and a run that crosses blocks is then settled among the last elements of those blocks.
    """
    ids, order = sort(build, ids)
    count = build("Shape", ids)
    before = build.slice(build.concat([[-1], ids]), [0], count)
    runs = build("CumSum", build.cast(build("Greater", ids, before), BOOL, INT64), 0)
    if is_short:
        _, places = sort(build, build("Add", build("Mul", build("Sub", runs, 1), count), order))
        return ids, build.pick(order, places)
    blocks = build("Add", division.floor_divide(build, count, MAX_BLOCK), 1)
    grid, length = _as_blocks(build, order, build.constant(-1), blocks)
    numbers, _ = _as_blocks(build, runs, build("Add", count, 1), blocks)
    grid = _ordered_runs(build, numbers, grid, length)

    def last_column(matrix: Value) -> Value:
        return build.transpose(build.slice(matrix, [-1], axis=1), [1, 0])

    tail_runs = last_column(numbers)
    tails = _ordered_runs(build, tail_runs, last_column(grid), blocks)

    def beside_blocks(row: Value, start: int) -> Value:
        padded = build.concat([[-1], build.squeeze(row, 0)])
        return build.unsqueeze(build.slice(padded, [start], build("Add", blocks, start)), 1)

    # A run's last tail is that of the block before the one where it ends, or that block's own.
    for start in (0, 1):
        run, tail = beside_blocks(tail_runs, start), beside_blocks(tails, start)
        grid = build("Where", build("Equal", numbers, run), build.extreme("Max", grid, tail), grid)
    return ids, build.slice(build.reshape(grid, [-1]), [0], count)


def _ordered_runs(build: Builder, runs: Value, values: Value, length: Value) -> Value:
    """Each row of a matrix, with the values of each run in order. `runs` ascends along rows."""
    before = build.concat([build.slice(runs, [0], [1], 1), build.slice(runs, [0], [-1], 1)], 1)
    ranks = build("CumSum", build.cast(build("Greater", runs, before), BOOL, INT64), 1)
    values, order = sort(build, values, length)
    ranks = build("GatherElements", ranks, order, axis=1)
    _, order = sort(
        build, build("Add", build("Mul", ranks, length), build.count_to(length)), length
    )
    return build("GatherElements", values, order, axis=1)
