"""Reductions over segments, and over the edges of a graph."""

import importlib
from types import ModuleType

from strew.arrays.calls import call
from strew.arrays.frameworks import has_lazy, is_symbolic
from strew.arrays.operands import Tensor, extent, index, integer, operand
from strew.arrays.prepared import Prepared, agreed, size_of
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
) -> Tensor:
    """`result[ids[i]] reduce= values[i]` along an axis. `size` defaults to the highest id plus 1.

    `reduce` is sum, prod, mean, min, max, replace, argmin, argmax or logsumexp.
    """
    if has_lazy(values, ids):
        return _lazy().segment_reduce(values, ids, size, reduce, axis, offsets)
    tensors = {"values": values}
    size = _add_segments(tensors, ids, offsets, size)
    return call(lowerings.segment_reduce, (reduce, axis), (size,), tensors)


def segment_softmax(
    values: Tensor,
    ids: Tensor | Prepared | None = None,
    size: int | None = None,
    *,
    axis: int = 0,
    offsets: Tensor | None = None,
) -> Tensor:
    """The softmax of the values within each segment, along an axis."""
    if has_lazy(values, ids):
        return _lazy().segment_softmax(values, ids, size, axis, offsets)
    tensors = {"values": values}
    size = _add_segments(tensors, ids, offsets, size)
    return call(lowerings.segment_softmax, (axis,), (size,), tensors)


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
) -> Tensor:
    """`result[target[e]] reduce= weight[e] * x[source[e]]`, without storing the messages.

    `size` defaults to that of `x`. A prepared graph stands for both `source` and `target`.
    """
    if has_lazy(x, source, target, weight):
        return _lazy().propagate(x, source, target, size, weight, reduce, axis, offsets)
    tensors, rows, is_checked = {"x": x}, _extent(x, axis), False
    graph = source if isinstance(source, Prepared) else target
    if size is None and offsets is None and (not isinstance(graph, Prepared) or graph._is_open):
        size = rows
    if isinstance(source, Prepared):
        if target is not None or offsets is not None:
            raise InputError("a prepared graph has its targets; got target or offsets too")
        size = _add_graph(tensors, source, size, weight is not None)
        is_checked = source._reach is not None
        if source._reach is not None and source._reach > rows:
            raise BadIndexError(
                f"propagate: source has index {source._reach - 1}, but x has {rows} rows"
            )
        if is_checked and getattr(x, "requires_grad", False) and not is_symbolic(rows):
            back = source._by_source
            tensors["source_starts"] = back._starts(rows)
            if "order" in back._segments:
                tensors["source_order"] = back._segments["order"]
    elif isinstance(target, Prepared) and target._edges:
        raise InputError("a prepared graph has its sources, and so goes in the place of source")
    else:
        tensors["source"] = source
        size = _add_segments(tensors, target, offsets, size, "target")
    if weight is not None:
        tensors["weight"] = weight
    return call(lowerings.propagate, (reduce, axis, is_checked), (size,), tensors)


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
    name: str = "ids",
) -> int:
    """Gives the number of segments."""
    if (ids is None) == (offsets is None):
        found = "neither" if ids is None else "both"
        raise InputError(f"segments must be given by {name} or by offsets, got {found}")
    if isinstance(ids, Prepared):
        tensors.update(ids._segments)
        tensors[name] = tensors.pop("ids")
        return _add_starts(tensors, ids, size)
    if offsets is not None:
        tensors["offsets"] = offsets = index(offsets, "offsets")
        if offsets.ndim != 1 or not offsets.shape[0]:
            raise InputError(
                f"offsets must be a vector that starts with 0, got shape {list(offsets.shape)}"
            )
        return agreed(size, offsets.shape[0] - 1)
    tensors[name] = ids
    return size_of(ids) if size is None else extent(size, "size")


def _add_graph(
    tensors: dict[str, Tensor], graph: Prepared, size: int | None, is_weighted: bool
) -> int:
    if "source" not in graph._edges:
        raise InputError("source must be ids or a graph prepared with source=, got prepared ids")
    if is_weighted and "weight" in graph._edges:
        raise InputError("weight must be None, since the graph was prepared with one")
    tensors.update(graph._edges)
    if is_weighted and "order" in graph._segments:
        tensors["edges"] = graph._segments["order"]
    return _add_starts(tensors, graph, size)


def _add_starts(tensors: dict[str, Tensor], ids: Prepared, size: int | None) -> int:
    if size is None or not ids._is_open:
        size = agreed(size, ids.size)
    elif (size := extent(size, "size")) < ids.size:
        raise BadIndexError(f"the prepared ids have index {ids.size - 1}, but the size is {size}")
    tensors["starts"] = ids._starts(size)
    return size
