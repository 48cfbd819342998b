"""Reductions over segments, and over the edges of a graph."""

import importlib
from types import ModuleType

from strew.arrays.calls import call
from strew.arrays.frameworks import has_lazy, is_symbolic, is_torch
from strew.arrays.operands import Tensor, extent, index, integer, operand
from strew.arrays.prepared import Prepared, agreed, drops, size_of
from strew.arrays.subscripts import at
from strew.errors import BadIndexError, InputError
from strew.frontends.numpy import segments as lowerings


def segment_reduce(
    values: Tensor,
    ids: Tensor | Prepared | None = None,
    size: int | None = None,
    reduce: str = "sum",
    *,
    axis: int = 0,
    offsets: Tensor | None = None,
    outside: str = "raise",
) -> Tensor:
    """`result[ids[i]] reduce= values[i]` along an axis. `size` defaults to the highest id plus 1.

    `reduce` is sum, prod, mean, min, max, replace, argmin, argmax or logsumexp. An id that is
    negative or not below `size` raises, or with `outside="drop"` is skipped.
    """
    if has_lazy(values, ids):
        return _lazy().segment_reduce(values, ids, size, reduce, axis, offsets, outside)
    tensors = {"values": values}
    size, outside = _add_segments(tensors, ids, offsets, size, outside)
    options = reduce, axis, outside, _library(values)
    return call(lowerings.segment_reduce, options, (size,), tensors)


def segment_softmax(
    values: Tensor,
    ids: Tensor | Prepared | None = None,
    size: int | None = None,
    *,
    axis: int = 0,
    offsets: Tensor | None = None,
    outside: str = "raise",
) -> Tensor:
    """The softmax of the values within each segment, along an axis. A dropped value gives 0."""
    if has_lazy(values, ids):
        return _lazy().segment_softmax(values, ids, size, axis, offsets, outside)
    tensors = {"values": values}
    size, outside = _add_segments(tensors, ids, offsets, size, outside)
    return call(lowerings.segment_softmax, (axis, outside), (size,), tensors)


def propagate(
    x: Tensor,
    source: Tensor | Prepared,
    target: Tensor | Prepared | None = None,
    size: int | None = None,
    weight: Tensor | None = None,
    reduce: str = "sum",
    *,
    axis: int = 0,
    offsets: Tensor | None = None,
    outside: str = "raise",
) -> Tensor:
    """`result[target[e]] reduce= weight[e] * x[source[e]]`, without storing the messages.

    `size` defaults to that of `x`. A prepared graph stands for both `source` and `target`. An edge
    with an end out of range raises, or with `outside="drop"` is skipped.
    """
    if has_lazy(x, source, target, weight):
        return _lazy().propagate(x, source, target, size, weight, reduce, axis, offsets, outside)
    tensors, rows, is_graph = {"x": x}, _extent(x, axis), isinstance(source, Prepared)
    graph = source if is_graph else target
    if size is None and offsets is None and (not isinstance(graph, Prepared) or graph._is_open):
        size = rows
    is_dropping = drops(outside) or (isinstance(graph, Prepared) and graph._has_spare)
    if isinstance(source, Prepared):
        _check_graph(source, target, offsets, weight)
        if is_dropping and (source._reach > rows or _exceeds(source, size)):
            size = size if source._is_open else agreed(size, source.size)
            source, target, weight = _unprepared(source, weight)
            return propagate(x, source, target, size, weight, reduce, axis=axis, outside="drop")
        size, outside = _add_graph(tensors, source, size, rows, weight is not None)
    elif isinstance(target, Prepared) and target._edges:
        raise InputError("a prepared graph has its sources, and so goes in the place of source")
    else:
        if is_dropping and isinstance(target, Prepared):  # the sources decide, so no sort is known
            size, target = size if target._is_open else agreed(size, target.size), target._ids
        tensors["source"] = source
        size, _ = _add_segments(tensors, target, offsets, size, outside, "target")
        outside = "drop" if is_dropping else "raise"
    if weight is not None:
        tensors["weight"] = weight
    options = reduce, axis, is_graph, outside, _library(x)
    return call(lowerings.propagate, options, (size,), tensors)


def _library(values: Tensor) -> str:
    return "torch" if is_torch(values) else "numpy"


def _lazy() -> ModuleType:
    return importlib.import_module("strew.arrays.lazy")  # it imports Dask


def _extent(x: Tensor, axis: int) -> int:
    shape, axis = operand(x, "x").shape, integer(axis, "axis")
    return shape[axis] if -len(shape) <= axis < len(shape) else 0  # the lowering refuses the axis


def _add_segments(
    tensors: dict[str, Tensor],
    ids: Tensor | Prepared | None,
    offsets: Tensor | None,
    size: int | None,
    outside: str,
    name: str = "ids",
) -> tuple[int, str]:
    """Gives the number of segments, and `outside` as the lowerings take it."""
    is_dropping = outside != "raise" and drops(outside)
    if (ids is None) == (offsets is None):
        found = "neither" if ids is None else "both"
        raise InputError(f"segments must be given by {name} or by offsets, got {found}")
    if isinstance(ids, Prepared):
        if (is_dropping or ids._has_spare) and _exceeds(ids, size):
            return _add_segments(tensors, ids._ids, None, size, "drop", name)
        tensors.update(ids._segments)
        tensors[name] = tensors.pop("ids")
        return _add_starts(tensors, ids, size)
    if offsets is not None:
        tensors["offsets"] = offsets = index(offsets, "offsets")
        if offsets.ndim != 1 or not offsets.shape[0]:
            raise InputError(
                f"offsets must be a vector that starts with 0, got shape {list(offsets.shape)}"
            )
        return agreed(size, offsets.shape[0] - 1), "raise"
    tensors[name] = ids
    return size_of(ids) if size is None else extent(size, "size"), outside


def _exceeds(ids: Prepared, size: int | None) -> bool:
    """Whether a call has fewer segments than the ids that were prepared without a size."""
    return ids._is_open and size is not None and extent(size, "size") < ids.size


def _check_graph(graph: Prepared, target: object, offsets: object, weight: object) -> None:
    if target is not None or offsets is not None:
        raise InputError("a prepared graph has its targets; got target or offsets too")
    if "source" not in graph._edges:
        raise InputError("source must be ids or a graph prepared with source=, got prepared ids")
    if weight is not None and "weight" in graph._edges:
        raise InputError("weight must be None, since the graph was prepared with one")


def _unprepared(graph: Prepared, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The sources, targets and weights, for a call that drops more edges than `prepare` did."""
    edges = dict(graph._edges)
    if (order := graph._segments.get("order")) is not None:
        edges = {name: at(array)[order].set(array) for name, array in edges.items()}
    return edges["source"], graph._ids, edges.get("weight", weight)


def _add_graph(
    tensors: dict[str, Tensor], graph: Prepared, size: int | None, rows: int, is_weighted: bool
) -> tuple[int, str]:
    if graph._reach > rows:
        raise BadIndexError(
            f"propagate: source has index {graph._reach - 1}, but x has {rows} rows"
        )
    tensors.update(graph._edges)
    if is_weighted and "order" in graph._segments:
        tensors["edges"] = graph._segments["order"]
    found = _add_starts(tensors, graph, size)
    if getattr(tensors["x"], "requires_grad", False) and not is_symbolic(rows):
        back = graph._by_source
        tensors["source_starts"] = back._starts(rows)
        if "order" in back._segments:
            tensors["source_order"] = back._segments["order"]
    return found


def _add_starts(tensors: dict[str, Tensor], ids: Prepared, size: int | None) -> tuple[int, str]:
    if size is None or not ids._is_open:
        size = agreed(size, ids.size)
    elif (size := extent(size, "size")) < ids.size:
        raise BadIndexError(f"the prepared ids have index {ids.size - 1}, but the size is {size}")
    tensors["starts"] = ids._starts(size)
    return size, "spare" if ids._has_spare else "raise"
