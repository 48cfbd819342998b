"""Reductions along axes. ONNX Runtime's own drop a NaN, and take integers through float64."""

from collections.abc import Sequence
from typing import Any

from onnx_ir import Value

from strew.frontends.foreign.graph import Graph, dtype_of, may_be_empty, rank_of
from strew.ir import dtypes
from strew.ir.dtypes import BOOL, FLOAT32, INT32, INT64


def reduce(g: Graph, op: str, x: Value, axes: Sequence[int], keeps: bool) -> Any:
    """Over all axes, if none is given."""
    rank, dtype = rank_of(x), g.result.dtype
    axes = sorted({axis % rank for axis in axes} or range(rank)) if rank else []
    if op == "ReduceMean":
        return _mean(g, x, axes, keeps)
    if dtype == BOOL:
        return truth(
            g, "ReduceMax" if op in ("ReduceMax", "ReduceSum") else "ReduceMin", x, axes, keeps
        )
    is_count = dtype_of(x) == BOOL and dtype.itemsize >= INT32.itemsize
    x = g.cast(x)
    if dtypes.is_integer(dtype) and op in ("ReduceSum", "ReduceProd") and not is_count:
        return _exact(g, op, x, axes, keeps)
    result = _along(g, op, x, axes, keeps)
    if dtypes.is_exact(dtype) or op not in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        return result
    norm = _along(g, "ReduceL1", x, axes, keeps)  # NaN only where there is one
    return g("Where", g("IsNaN", norm), norm, result)


def truth(g: Graph, op: str, x: Value, axes: Sequence[int], keeps: bool) -> Any:
    """`all` with ReduceMin, and `any` with ReduceMax."""
    flags = g.cast(g.cast(x, BOOL), INT32)
    extreme = _along(g, op, flags, axes if rank_of(x) else [], keeps)
    return g("Greater", extreme, g.constant(0, INT32))  # that of nothing is the type's limit


def _along(g: Graph, op: str, x: Value, axes: Sequence[int], keeps: bool) -> Any:
    return g(op, x, list(axes) or None, keepdims=int(keeps))


def _mean(g: Graph, x: Value, axes: list[int], keeps: bool) -> Any:
    """That of integers or booleans is taken in float32, and that of nothing is NaN."""
    dtype = g.result.dtype
    wide = FLOAT32 if dtypes.is_exact(dtype) else dtypes.computing(dtype)
    if not may_be_empty(x, axes):
        return g.cast(_along(g, "ReduceMean", g.cast(x, wide), axes, keeps))
    count = g("ReduceProd", g("Gather", g("Shape", x), axes), keepdims=0)
    total = _along(g, "ReduceSum", g.cast(x, wide), axes, keeps)
    return g.cast(g("Div", total, g.cast(count, wide)))


def _exact(g: Graph, op: str, x: Value, axes: list[int], keeps: bool) -> Any:
    """A sum is the end of a running sum, and a product is a scatter into one place."""
    rank, x = rank_of(x), g.cast(x, INT64)
    for axis in axes:
        if op == "ReduceSum":
            padded = g("Pad", x, [int(k == axis) for k in range(2 * rank)])
            x = g("CumSum", padded, g.constant(axis, INT64))
            x = g("Gather", x, [-1], axis=axis)
        else:
            shape = g("Shape", x)
            reduced = g("Where", g.constant([k == axis for k in range(rank)]), [1], shape)
            ones, zeros = g("Expand", [1], reduced), g("Expand", [0], shape)
            x = g("ScatterElements", ones, zeros, x, axis=axis, reduction="mul")
    return g.cast(g("Squeeze", x, axes) if axes and not keeps else x)
