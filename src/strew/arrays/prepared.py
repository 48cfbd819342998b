"""Ids and graphs that are checked and sorted once, for many calls."""

from dataclasses import dataclass

import numpy as np

from strew.arrays import operands, plans
from strew.arrays.calls import run
from strew.arrays.operands import Tensor
from strew.backends.cpu import sorting, threads
from strew.backends.cpu.kernel import Machine
from strew.errors import InputError
from strew.frontends.numpy import elements, segments
from strew.ir.dtypes import Array
from strew.runtime import forking


@dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """Made by `strew.prepare`. It holds copies, so later changes to the ids do not reach it."""

    size: int
    count: int  # of ids
    _segments: dict[str, Array]
    _edges: dict[str, Array]  # sorted by target

    def __repr__(self) -> str:
        return f"Prepared({self.count} {'edges' if self._edges else 'ids'}, size={self.size})"


def prepare(
    ids: Tensor,
    size: int | None = None,
    *,
    source: Tensor | None = None,
    weight: Tensor | None = None,
) -> Prepared:
    """To pass in the place of `ids` or `target`. With `source`, it stands for the whole graph."""
    ids = operands.as_array(operands.index(ids, "ids"), "ids")
    size = size_of(ids) if size is None else operands.extent(size, "size")
    dtype = np.dtype("int32" if max(size, ids.size) < 2**31 - 2**16 else "int64")
    keys = run(segments.prepare, (dtype.name,), (size,), {"ids": ids})
    with forking.gate:
        machine = Machine(threads.pool(threads.default_count()), plans.memory)
        starts, order = sorting.Sorter(len(keys), size, dtype, machine)(keys)
    known = {"ids": keys, "starts": starts} | ({} if order is None else {"order": order})
    if source is None and weight is not None:
        raise InputError("weight belongs to a graph, and so needs source too")
    if getattr(weight, "requires_grad", False):
        raise InputError("a weight that needs a gradient must be given to propagate, not prepare")
    edges = (
        {}
        if source is None
        else {"source": _sorted(operands.index(source, "source"), "source", known)}
    )
    if weight is not None:
        edges["weight"] = _sorted(operands.operand(weight, "weight"), "weight", known)
    return Prepared(size, len(keys), known, edges)


def _sorted(given: Tensor, name: str, known: dict[str, Array]) -> Array:
    array = operands.as_array(given, name)
    if array.shape[:1] != known["ids"].shape:
        count, shape = len(known["ids"]), list(array.shape)
        raise InputError(
            f"{name} must have an entry for each of the {count} ids, got shape {shape}"
        )
    if (
        name == "source"
        and array.dtype == np.int64
        and np.array_equal(short := array.astype("i4"), array)
    ):
        array = short
    if "order" not in known:
        return array.copy()
    result: Array = run(elements.take, (0,), (), {"data": array, "indices": known["order"]})
    return result


def size_of(ids: Tensor) -> int:
    """One more than the highest id."""
    if operands.is_torch(ids) and operands.is_watched([ids]):
        from strew.arrays import operators

        size: int = operators.size_of(ids)
        return size
    array = operands.as_array(ids, "ids")
    if not array.size or array.dtype.kind not in "iu":  # the lowering refuses another type
        return 0
    return operands.extent(max(int(array.max()) + 1, 0), "the highest id")
