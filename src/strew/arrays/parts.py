"""The work on one chunk of a Dask array. Each function here is a task."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from strew.arrays.calls import run
from strew.errors import BadIndexError
from strew.frontends.numpy import elements, partials, segments
from strew.ir.dtypes import Array


class Part(NamedTuple):
    """The state of the segments that some updates went to, in the order of their ids."""

    ids: Array
    state: Sequence[Array]


def _checked(ids: Array, size: int, start: int) -> Array:
    try:
        keys: Array = run(segments.prepare, ("int64",), (size,), {"ids": ids})
    except BadIndexError as error:
        raise BadIndexError(f"in the chunk that starts at {start}: {error}") from None
    return keys


def spared(size: int, ids: Array) -> Array:
    keys: Array = run(segments.prepare_spared, ("int64",), (size,), {"ids": ids})
    return keys


def _rows(array: Array, rows: Array) -> Array:
    taken: Array = run(elements.take, (0,), (), {"data": array, "indices": rows})
    return taken


def _reduced(
    lowering: Any,
    reduce: str,
    size: int,
    numbers: tuple[int, ...],
    ids: Array,
    given: dict[str, Array],
) -> Part:
    """Memory goes by the number of updates, however many segments there are."""
    if size > len(ids):
        found, ids = np.unique(ids, return_inverse=True)
        return Part(found, run(lowering, (reduce,), (len(found), *numbers), {**given, "ids": ids}))
    state = run(lowering, (reduce,), (size, *numbers), {**given, "ids": ids})
    found = np.flatnonzero(state[0])
    return Part(found, state if len(found) == size else [_rows(array, found) for array in state])


def begin(reduce: str, size: int, start: int, values: Array, ids: Array) -> Part:
    return _reduced(
        partials.begin, reduce, size, (start,), _checked(ids, size, start), {"values": values}
    )


def between(low: int, high: int, part: Part) -> Part:
    """Its share of one chunk of the result, counted from that chunk's start."""
    own = slice(*np.searchsorted(part.ids, [low, high]))
    return Part(part.ids[own] - low, [array[own].copy() for array in part.state])


def merge(reduce: str, size: int, parts: Sequence[Part]) -> Part:
    filled = [part for part in parts if len(part.ids)] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    columns = zip(*(part.state for part in filled), strict=True)
    state = {f"state{k}": np.concatenate(arrays) for k, arrays in enumerate(columns)}
    return _reduced(
        partials.merge, reduce, size, (), np.concatenate([part.ids for part in filled]), state
    )


def finish(reduce: str, size: int, empty: Array, part: Part) -> Array:
    """`empty` is what an empty segment gives."""
    state = {f"state{k}": array for k, array in enumerate(part.state)}
    rows: Array = run(partials.finish, (reduce, empty.dtype), (), state)
    if len(rows) == size:
        return rows
    result = np.full((size, *rows.shape[1:]), empty)
    result[part.ids] = rows
    return result


def look_up(size: int, start: int, low: int, table: Array, ids: Array) -> tuple[Array, Array]:
    """The rows that one chunk of a table has for some ids, and their positions among those."""
    keys = _checked(ids, size, start) - low
    positions = np.flatnonzero((keys >= 0) & (keys < len(table)))
    return positions, _rows(table, keys[positions])


def assemble(found: Sequence[tuple[Array, Array]]) -> Array:
    if len(found) == 1:
        return found[0][1]
    result = np.empty(
        (sum(len(rows) for _, rows in found), *found[0][1].shape[1:]), found[0][1].dtype
    )
    for positions, rows in found:
        result[positions] = rows
    return result
