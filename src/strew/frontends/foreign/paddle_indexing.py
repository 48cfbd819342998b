"""Paddle's indexing operators."""

from typing import Any

import numpy as np
from onnx_ir import Value

from strew.frontends.foreign.graph import (
    Attributes,
    Converter,
    Graph,
    Unsupported,
    dtype_of,
    extent_of,
    rank_of,
    typed,
)
from strew.frontends.foreign.layers import as_list, plain
from strew.ir import dtypes
from strew.ir.dtypes import INT64

Numbers = Value | list[Value]  # a vector, or a list of tensors with one element each

_REDUCTIONS = {"add": "sum", "mul": "prod", "multiply": "prod"}


def vector(g: Graph, numbers: Numbers) -> Any:
    parts = [g.cast(part, INT64) for part in (numbers if isinstance(numbers, list) else [numbers])]
    if all(part.const_value is not None for part in parts):
        return g.constant(as_list(parts), INT64)
    return g("Concat", *(g("Reshape", part, [-1]) for part in parts), axis=0)


def _items(g: Graph, numbers: Numbers, count: int) -> list[Any]:
    """Each as a Python number if it is known, and else as a tensor without axes."""
    whole = vector(g, numbers)
    if whole.const_value is not None:
        return as_list(whole)
    return [typed(g("Gather", whole, g.constant(k, INT64)), INT64, 0) for k in range(count)]


def _tensor(g: Graph, item: Any) -> Value:
    return item if isinstance(item, Value) else g.constant(item, INT64)


def flat(g: Graph, index: Value) -> Value:
    return index if rank_of(index) == 1 else typed(g("Reshape", index, [-1]), dtype_of(index), 1)


def unwrapped(g: Graph, index: Value) -> Value:
    """For an operator that takes no negative index. It becomes one that no wrapping brings in."""
    dtype = dtype_of(index)
    lowest = g.constant(dtypes.limits(dtype)[0], dtype)
    return typed(g("Where", g("Less", index, 0), lowest, index), dtype, rank_of(index))


def _scatter(g: Graph, a: Attributes, x: Value, index: Value, updates: Value) -> Value:
    """Without `overwrite`, a row becomes the sum of its updates alone."""
    ids = flat(g, index)
    rows = (
        g("Slice", updates, [0], g("Shape", ids))
        if rank_of(index)
        else g("Unsqueeze", updates, [0])
    )
    rows = typed(rows, dtype_of(x), rank_of(x))
    if a["overwrite"]:
        return g.aten("index_copy.default", x, 0, ids, rows)
    return g.aten("index_reduce.default", x, 0, ids, rows, "sum", False)


def _put_along_axis(g: Graph, a: Attributes, x: Value, index: Value, values: Value) -> Value:
    if a["reduce"] == "assign":
        return g.aten("scatter.src", x, a["axis"], index, values)
    reduce = _REDUCTIONS.get(a["reduce"], a["reduce"])
    return g.aten("scatter_reduce.two", x, a["axis"], index, values, reduce, a["include_self"])


def _gather(g: Graph, a: Attributes, x: Value, index: Value, axis: Value) -> Any:
    return g("Gather", x, flat(g, index) if rank_of(index) else index, axis=as_list(axis)[0])


def _embedding(g: Graph, a: Attributes, ids: Value, table: Value) -> Any:
    rows = g("Gather", table, unwrapped(g, ids))
    if a["padding_idx"] == -1:
        return rows
    return g("Where", g("Unsqueeze", g("Equal", ids, a["padding_idx"]), [-1]), 0, rows)


def _slice(g: Graph, a: Attributes, x: Value, starts: Numbers, ends: Numbers) -> Any:
    """An axis that is dropped has an index, whose end may be 0 where it is -1."""
    axes = [axis % rank_of(x) for axis in a["axes"]]
    dropped = sorted((axis % rank_of(x) for axis in a["decrease_axis"]), reverse=True)
    firsts = dict(zip(axes, _items(g, starts, len(axes)), strict=True))
    if kept := [k for k, axis in enumerate(axes) if axis not in dropped]:
        bounds = [vector(g, numbers) for numbers in (starts, ends)]
        x = g(
            "Slice",
            x,
            *(g("Gather", b, kept) if dropped else b for b in bounds),
            [axes[k] for k in kept],
        )
    for axis in dropped:
        x = g("Gather", x, _tensor(g, firsts[axis]), axis=axis)
    return x


def _key(
    g: Graph, a: Attributes, x: Value, starts: Numbers, ends: Numbers, steps: Numbers
) -> tuple[tuple[Any, ...], list[Any], dict[str, Value]]:
    """As `strew.at` has it: its form, its bounds and its indices."""
    columns = (_items(g, numbers, len(a["axes"])) for numbers in (starts, ends, steps))
    cuts = dict(
        zip((axis % rank_of(x) for axis in a["axes"]), zip(*columns, strict=True), strict=True)
    )
    form: list[Any] = []
    bounds, keys = [], {}
    for axis in range(rank_of(x) + 1):
        form += [None] * a.get("none_axes", []).count(axis)
        if axis in a.get("decrease_axes", ()):
            form.append(f"key{axis}")
            keys[form[-1]] = _tensor(g, cuts[axis][0])
        elif axis in cuts:
            *ends_, step = cuts[axis]
            if isinstance(step, Value):
                raise Unsupported("with a step that is computed at run time")
            form.append((True, True, step))
            bounds += ends_
        elif axis < rank_of(x):
            form.append((False, False, 1))
    return tuple(form), bounds, keys


def _set_value(g: Graph, a: Attributes, x: Value, values: Value, *cuts: Numbers) -> Value:
    form, bounds, keys = _key(g, a, x, *cuts)
    return g.function(
        "update", (form, "replace", True), bounds, data=x, values=g.cast(values), **keys
    )


def _strided_slice(
    g: Graph, a: Attributes, x: Value, starts: Numbers, ends: Numbers, steps: Numbers
) -> Any:
    if vector(g, steps).const_value is None:
        return g("Slice", x, vector(g, starts), vector(g, ends), a["axes"], vector(g, steps))
    form, bounds, _ = _key(g, a, x, starts, ends, steps)
    return g.function("get", (form,), bounds, data=x)


def listed(g: Graph, a: Attributes) -> Value:
    """The tensor that an operator holds in its attributes."""
    values = np.array(a["values"]).astype(g.result.dtype)
    return g.constant(values.reshape(a["shape"]))


INDEXING: dict[str, Converter] = {
    "embedding": _embedding,
    "gather": _gather,
    "gather_nd": lambda g, a, x, index: g("GatherND", x, g.cast(index, INT64)),
    "index_add": lambda g, a, x, index, rows: g.aten(
        "index_add.default", x, a["axis"], index, rows
    ),
    "index_put": lambda g, a, x, indices, values: g.aten(
        "index_put.default", x, indices, values, a["accumulate"]
    ),
    "index_sample": lambda g, a, x, index: g("GatherElements", x, unwrapped(g, index), axis=1),
    "index_select": lambda g, a, x, index: g("Gather", x, flat(g, index), axis=a["axis"]),
    "masked_select": lambda g, a, x, mask: g.aten("masked_select.default", x, mask),
    "put_along_axis": _put_along_axis,
    "scatter": _scatter,
    "scatter_nd_add": lambda g, a, x, index, updates: g.function(
        "scatter_nd", (extent_of(index, -1), "sum", True), data=x, indices=index, updates=updates
    ),
    "set_value": lambda g, a, x, *bounds: _set_value(g, a, x, listed(g, a), *bounds),
    "set_value_with_tensor": _set_value,
    "slice": _slice,
    "strided_slice": _strided_slice,
    "take_along_axis": plain("GatherElements", axis="axis"),
}
