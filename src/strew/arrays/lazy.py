"""The segment functions on Dask arrays. They build a graph, and Dask does all scheduling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph

from strew.arrays import operands, parts
from strew.arrays.calls import run
from strew.arrays.prepared import Prepared, agreed, drops
from strew.errors import InputError
from strew.frontends.numpy import segments
from strew.frontends.numpy.arguments import check_conversion
from strew.ir import dtypes, interpreter
from strew.ir.dtypes import INT64
from strew.ir.movement import normalize_axis

Lazy = Any  # a Dask array

# A task merges so many parts, or two large ones. With the chunks, that fixes the order of a sum.
_FAN_IN, _LARGE_PART = 8, 1 << 20


def segment_reduce(
    values: Any, ids: Any, size: int | None, reduce: str, axis: int, offsets: Any, outside: str
) -> Lazy:
    rows, spare = _rows(values, "values", axis), _has_spare(ids, outside)
    ids, size = _ids(ids, offsets, size, rows.chunks[0])
    ids = _spared(ids, size) if spare else ids
    return da.moveaxis(_reduce(rows, ids, size + spare, reduce)[spare:], 0, axis)


def segment_softmax(
    values: Any, ids: Any, size: int | None, axis: int, offsets: Any, outside: str
) -> Lazy:
    rows, spare = _rows(values, "values", axis), _has_spare(ids, outside)
    ids, size = _ids(ids, offsets, size, rows.chunks[0])
    run(segments.segment_softmax, (0, "raise"), (0,), _nothing(rows, ids))
    wide = rows.astype(dtypes.computing(rows.dtype))
    if spare:
        ids, size = _spared(ids, size), size + 1
        wide = _masked(wide, ids)
    powers = da.exp(wide - _take(_reduce(wide, ids, size, "max"), ids))
    shares = powers / _take(_reduce(powers, ids, size, "sum"), ids)
    return da.moveaxis((_masked(shares, ids) if spare else shares).astype(rows.dtype), 0, axis)


def propagate(
    x: Any,
    source: Any,
    target: Any,
    size: int | None,
    weight: Any,
    reduce: str,
    axis: int,
    offsets: Any,
    outside: str,
) -> Lazy:
    """The messages of one chunk of edges at a time are stored."""
    if isinstance(source, Prepared):
        raise InputError("a prepared graph takes arrays in memory; give source and target for Dask")
    table, source, spare = _rows(x, "x", axis), _lazy(source, "source"), _has_spare(target, outside)
    if source.ndim != 1:
        raise InputError(f"source must have 1 axis, got {source.ndim}")
    dtype = segments.reduced_type(table.dtype, reduce, "numpy")
    wide = dtypes.computing(dtype)
    edges = _chunks(len(source), table, wide, source.chunksize[0])[0]
    size = len(table) if size is None and offsets is None else size
    source, (target, size) = source.rechunk((edges,)), _ids(target, offsets, size, edges, "target")
    samples = {"x": _meta(table), "source": _meta(source), "target": _meta(target)}
    run(segments.propagate, (reduce, 0, False, "raise", "numpy"), (0,), samples)
    if spare:  # a dropped edge goes from row 0 to the spare segment
        rows = _spared(source, len(table))
        source, target = da.maximum(rows - 1, 0), _masked(_spared(target, size), rows)
        table = table if len(table) else da.zeros((1, *table.shape[1:]), dtype=table.dtype)
    messages = _take(table, source)
    if weight is not None:
        weight = _weight(weight, messages, axis % table.ndim, wide)
        messages = messages.astype(wide) * (_masked(weight, target) if spare else weight)
    return da.moveaxis(
        _reduce(messages, target, size + spare, reduce)[spare:].astype(dtype), 0, axis
    )


def _has_spare(ids: Any, outside: str) -> int:
    """1 if what is out of range goes to a spare first segment, and otherwise 0."""
    return int(drops(outside) or (isinstance(ids, Prepared) and ids._has_spare))


def _spared(ids: Lazy, size: int) -> Lazy:
    """One more than each id, or 0 for one out of range."""
    return ids.map_blocks(partial(parts.spared, size), meta=parts.spared(size, _meta(ids)))


def _masked(rows: Lazy, spared: Lazy) -> Lazy:
    return da.where(spared.reshape(-1, *[1] * (rows.ndim - 1)) > 0, rows, rows.dtype.type(0))


def _weight(weight: Any, messages: Lazy, axis: int, dtype: dtypes.DType) -> Lazy:
    """Its axes are the edges' and the first ones after that."""
    if not hasattr(weight, "dtype"):
        weight = operands.converted(weight, "weight", [np.empty(0, dtype)])
    weight = _lazy(weight, "weight")
    own = (messages.shape[0], *messages.shape[axis + 1 :])
    check_conversion(weight.dtype, dtype, "weight")
    if weight.ndim > len(own) or any(
        n not in (1, m) for n, m in zip(weight.shape, own, strict=False)
    ):
        raise InputError(
            f"weight must have the leading extents of {list(own)}, or 1, got {list(weight.shape)}"
        )
    padded = (*weight.shape, *[1] * (len(own) - weight.ndim))
    weight = weight.astype(dtype).reshape(padded[0], *[1] * axis, *padded[1:])
    return weight.rechunk(
        [n if m > 1 else -1 for n, m in zip(messages.chunks, weight.shape, strict=True)]
    )


def _lazy(value: Any, name: str) -> Lazy:
    array = (
        value
        if isinstance(value, da.Array)
        else da.from_array(operands.as_array(operands.index(value, name), name))
    )
    if np.isnan(array.shape).any():
        raise InputError(f"{name} has chunks of unknown size; call its compute_chunk_sizes()")
    return array


def _rows(value: Any, name: str, axis: int) -> Lazy:
    array = _lazy(value, name)
    return da.moveaxis(array, normalize_axis(axis, array.ndim), 0)


def _meta(array: Lazy) -> dtypes.Array:
    return np.empty((0,) * array.ndim, array.dtype)


def _nothing(values: Lazy, ids: Lazy) -> dict[str, Any]:
    """Arguments without elements, on which a function checks its options and types."""
    return {"values": _meta(values), "ids": _meta(ids)}


def _ids(
    ids: Any, offsets: Any, size: int | None, chunks: tuple[int, ...], name: str = "ids"
) -> tuple[Lazy, int]:
    """In these chunks. Only here can anything be computed at once."""
    if (ids is None) == (offsets is None):
        raise InputError(f"segments must be given by either {name} or offsets")
    if offsets is not None:
        offsets = operands.as_array(offsets, "offsets").copy()
        interpreter.check_offsets(offsets, sum(chunks))
        positions = da.arange(sum(chunks), chunks=(chunks,))
        ids = positions.map_blocks(partial(np.searchsorted, offsets[1:], side="right"), dtype=INT64)
        size = agreed(size, len(offsets) - 1)
    elif isinstance(ids, Prepared):
        ids, size = (
            ids._ids,
            size if ids._is_open and size is not None else agreed(size, ids.size),
        )
    ids = _lazy(ids, name)
    if ids.shape != (sum(chunks),):
        raise InputError(
            f"with Dask, {name} must have shape [{sum(chunks)}], got {list(ids.shape)}"
        )
    if size is None:
        size = max(int(ids.max().compute()) + 1, 0) if ids.size else 0
    return ids.rechunk((chunks,)), operands.extent(size, "size")


def _chunks(length: int, like: Lazy, dtype: dtypes.DType, most: int) -> Any:
    """For so many rows like these, each chunk within Dask's `array.chunk-size`."""
    shape = (length, *like.shape[1:])
    if 0 in shape:
        return ((length,), *like.chunks[1:])
    fitting = da.core.normalize_chunks(("auto", *like.chunks[1:]), shape, dtype=dtype)[0][0]
    return da.core.normalize_chunks((max(min(fitting, most), 1), *like.chunks[1:]), shape)


def _starts(chunks: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(chunks)]


def _columns(array: Lazy) -> Iterator[tuple[int, ...]]:
    return itertools.product(*map(range, array.numblocks[1:]))


def _array(
    name: str, tasks: dict[Any, Any], sources: list[Lazy], chunks: Any, dtype: dtypes.DType
) -> Lazy:
    graph = HighLevelGraph.from_collections(name, tasks, sources)
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def _reduce(values: Lazy, ids: Lazy, size: int, reduce: str) -> Lazy:
    """Each chunk gives a part. For each chunk of the result, the parts merge in a fixed tree."""
    sample = {"values": np.empty(0, values.dtype), "ids": _meta(ids)}
    empty = run(segments.segment_reduce, (reduce, 0, "raise", "numpy"), (1,), sample)[0]
    chunks = _chunks(size, values, dtypes.computing(empty.dtype), size)
    fan_in = _FAN_IN if math.prod(map(max, chunks)) < _LARGE_PART else 2
    name = f"segment_{reduce}-{tokenize(values, ids, chunks)}"
    tasks: dict[Any, Any] = {}

    def task(stage: str, function: Any, *args: Any) -> Any:
        tasks[key := (f"{stage}-{name}", len(tasks))] = function, *args
        return key

    for column in _columns(values):
        begun = [
            task(
                "begin",
                partial(parts.begin, reduce, size, start),
                (values.name, k, *column),
                (ids.name, k),
            )
            for k, start in enumerate(_starts(values.chunks[0])[:-1])
        ]
        for block, (low, high) in enumerate(itertools.pairwise(_starts(chunks[0]))):
            level = begun
            if high - low < size:
                level = [task("split", partial(parts.between, low, high), key) for key in begun]
            while len(level) > 1:
                groups = (level[k : k + fan_in] for k in range(0, len(level), fan_in))
                level = [
                    task("merge", partial(parts.merge, reduce, high - low), group)
                    for group in groups
                ]
            tasks[name, block, *column] = partial(parts.finish, reduce, high - low, empty), *level
    return _array(name, tasks, [values, ids], chunks, empty.dtype)


def _take(table: Lazy, ids: Lazy) -> Lazy:
    """No task needs more than one chunk of the table."""
    name, size = f"take-{tokenize(table, ids)}", len(table)
    tasks: dict[Any, Any] = {}
    for column, (k, start) in itertools.product(
        _columns(table), enumerate(_starts(ids.chunks[0])[:-1])
    ):
        found = []
        for block, low in enumerate(_starts(table.chunks[0])[:-1]):
            found.append(key := (f"find-{name}", k, block, *column))
            tasks[key] = (
                partial(parts.look_up, size, start, low),
                (table.name, block, *column),
                (ids.name, k),
            )
        tasks[name, k, *column] = parts.assemble, found
    return _array(name, tasks, [table, ids], (*ids.chunks, *table.chunks[1:]), table.dtype)
