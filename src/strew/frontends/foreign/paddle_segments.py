"""Paddle's operators on graphs and on runs of rows."""

from typing import Any

from onnx_ir import Value

from strew.frontends.foreign.graph import Attributes, Converter, Graph, dtype_of, rank_of, typed
from strew.frontends.foreign.layers import as_list
from strew.frontends.foreign.paddle_indexing import Numbers, flat, unwrapped, vector
from strew.ir import dtypes
from strew.ir.dtypes import INT64

_MESSAGES = {"ADD": "Add", "MUL": "Mul"}
_REDUCTIONS = {"MEAN": "mean", "MAX": "amax", "MIN": "amin"}


def _length(g: Graph, x: Value, axis: int = 0) -> Any:
    return g("Shape", x, start=axis, end=axis + 1)


def _differ(g: Graph, left: Value, right: Value | list[int]) -> Any:
    return g("Not", g("Equal", left, right))


def _pooled(g: Graph, how: str, rows: Value, ids: Value, size: Value) -> Value:
    """A group without rows is 0. A mean of integers is rounded toward zero."""
    dtype, rank = dtype_of(rows), rank_of(rows)
    shape = g("Concat", size, g("Shape", rows, start=1), axis=0)
    zeros = typed(g("Expand", g.constant(0, dtype), shape), dtype, rank)
    if how == "SUM":
        return g.aten("index_add.default", zeros, 0, ids, rows)
    if how == "MEAN" and dtypes.is_exact(dtype):
        ones = typed(g("Expand", g.constant(1, dtype), _length(g, ids)), dtype, 1)
        counts = g("Max", _pooled(g, "SUM", ones, ids, size), g.constant(1, dtype))
        counts = g("Unsqueeze", counts, list(range(1, rank))) if rank > 1 else counts
        mean: Value = g("Div", _pooled(g, "SUM", rows, ids, size), counts)
        return mean
    return g.aten("index_reduce.default", zeros, 0, ids, rows, _REDUCTIONS[how], False)


def _at_edges(g: Graph, x: Value, nodes: Value) -> Value:
    return typed(g("Gather", x, unwrapped(g, flat(g, nodes))), dtype_of(x), rank_of(x))


def _message(g: Graph, a: Attributes, left: Value, right: Value) -> Value:
    """Each has a row for each edge, and only the axes after that are broadcast."""
    rank = max(rank_of(left), rank_of(right))
    is_unequal = _differ(g, _length(g, left), _length(g, right))
    operands = [
        g("Unsqueeze", x, list(range(1, 1 + rank - rank_of(x)))) if rank_of(x) < rank else x
        for x in (left, g.guarded(right, is_unequal, "the numbers of edges differ"))
    ]
    return typed(g(_MESSAGES[a["message_op"]], *operands), dtype_of(left), rank)


def _received(
    g: Graph, a: Attributes, x: Value, messages: Value, target: Value, size: Numbers
) -> Value:
    """A size of 0 or less stands for that of `x`."""
    asked, rows = vector(g, size), _length(g, x)
    if asked.const_value is None:
        asked = g("Reshape", asked, [1])
        rows = g("Where", g("Greater", asked, [0]), asked, rows)
    elif as_list(asked)[0] > 0:
        rows = asked
    return _pooled(g, a["reduce_op"], messages, unwrapped(g, flat(g, target)), rows)


def _send_ue_recv(
    g: Graph, a: Attributes, x: Value, y: Value, source: Value, target: Value, size: Numbers
) -> Value:
    return _received(g, a, x, _message(g, a, _at_edges(g, x, source), y), target, size)


def _segment_pool(g: Graph, a: Attributes, x: Value, ids: Value) -> Value:
    ids = g.cast(flat(g, ids), INT64)
    padded = g("Concat", [0], ids, axis=0)
    size = g("Add", g("Gather", padded, [-1]), g("Min", _length(g, ids), [1]))
    falls = g("Less", ids, g("Slice", padded, [0], [-1]))
    size = g.guarded(size, falls, "segment ids are negative or not sorted")
    size = g.guarded(size, _differ(g, _length(g, ids), _length(g, x)), "each row needs one id")
    return _pooled(g, a["pooltype"], x, ids, size)


def _bincount(g: Graph, a: Attributes, x: Value, weights: Value | None, least: Numbers) -> Value:
    """Weights of any type but float32 are summed in float64, whatever the program declares."""
    x, least = flat(g, x), g("Reshape", vector(g, least), [1])
    least = g.guarded(least, g("Less", least, [0]), "minlength is negative")
    if weights is None:
        weights = typed(g("Expand", [1], _length(g, x)), INT64, 1)
    elif dtype_of(weights) != dtypes.FLOAT32:
        weights = g.cast(weights, dtypes.FLOAT64)
    highest = g("ReduceMax", g("Concat", g.cast(x, INT64), [-1], axis=0))
    size = g("Max", g("Add", highest, [1]), least)
    return typed(_pooled(g, "SUM", weights, unwrapped(g, x), size), dtype_of(weights), 1)


def _repeated_length(g: Graph, a: Attributes, total: Value) -> Value:
    if a.get("output_size", -1) <= 0:
        return total
    differs = _differ(g, total, [a["output_size"]])
    return g.guarded(total, differs, "output_size is not the sum of the repeats")


def _repeat(g: Graph, a: Attributes, x: Value) -> Any:
    axis = a["axis"] % rank_of(x)
    total = _repeated_length(g, a, g("Mul", _length(g, x, axis), [a["repeats"]]))
    copies = g(
        "Expand", g("Unsqueeze", x, [axis + 1]), [a["repeats"], *[1] * (rank_of(x) - 1 - axis)]
    )
    shape = g("Concat", g("Shape", x, end=axis), total, g("Shape", x, start=axis + 1), axis=0)
    return g("Reshape", copies, shape, allowzero=1)


def _repeat_each(g: Graph, a: Attributes, x: Value, repeats: Value) -> Any:
    """A place copies the row whose number is that of the runs that have ended before it."""
    axis, first = a["axis"] % rank_of(x), g.constant(0, INT64)
    repeats = g.cast(flat(g, repeats), INT64)
    differs = _differ(g, _length(g, repeats), _length(g, x, axis))
    repeats = g.guarded(repeats, differs, "repeats must have one count for each row")
    repeats = g.guarded(repeats, g("Less", repeats, [0]), "repeats are negative")
    ends = typed(g("CumSum", repeats, first), INT64, 1)
    total = _repeated_length(g, a, g("Gather", g("Concat", [0], ends, axis=0), [-1]))
    ones = typed(g("Expand", [1], _length(g, ends)), INT64, 1)
    ended = _pooled(g, "SUM", ones, ends, g("Add", total, [1]))
    return g("Gather", x, g("CumSum", g("Slice", ended, [0], [-1]), first), axis=axis)


SEGMENTS: dict[str, Converter] = {
    "bincount": _bincount,
    "repeat_interleave": _repeat,
    "repeat_interleave_with_tensor_index": _repeat_each,
    "segment_pool": _segment_pool,
    "send_u_recv": lambda g, a, x, source, target, size: _received(
        g, a, x, _at_edges(g, x, source), target, size
    ),
    "send_ue_recv": _send_ue_recv,
    "send_uv": lambda g, a, x, y, source, target: _message(
        g, a, _at_edges(g, x, source), _at_edges(g, y, target)
    ),
}
