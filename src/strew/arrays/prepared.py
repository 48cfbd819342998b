"""Ids and graphs that are checked and sorted once, for many calls."""

import functools
from dataclasses import dataclass, field

import numpy as np

from strew.arrays import frameworks, operands
from strew.arrays.calls import cpu, run
from strew.arrays.operands import Tensor
from strew.backends.shared.machine import Machine
from strew.errors import DTypeError, InputError
from strew.frontends.numpy import elements, segments
from strew.ir import dtypes
from strew.runtime import forking


@dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """Made by `strew.prepare`. It holds copies, so later changes to the ids do not reach it."""

    size: int
    count: int  # of ids
    _segments: dict[str, Tensor]
    _edges: dict[str, Tensor]  # sorted by target
    _reach: int | None  # one more than the highest source, if none is negative
    _is_open: bool  # no size was given, so `propagate` takes that of its `x`
    _longer: dict[int, Tensor] = field(default_factory=dict)

    @functools.cached_property
    def _by_source(self) -> "Prepared":
        """For the gradient, which goes along the edges the other way."""
        return prepare(self._edges["source"])

    def _starts(self, size: int) -> Tensor:
        """With empty segments added at the end."""
        starts = self._segments["starts"]
        if size == self.size:
            return starts
        if (longer := self._longer.get(size)) is None:
            places = np.minimum(np.arange(size + 1), self.size)
            longer = run(elements.take, (0,), (), {"data": starts, "indices": places})
            self._longer.clear()
            self._longer[size] = longer
        return longer  # not looked up again: another thread may have cleared it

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
    if source is None and weight is not None:
        raise InputError("weight belongs to a graph, and so needs source too")
    if getattr(weight, "requires_grad", False):
        raise InputError("a weight that needs a gradient must be given to propagate, not prepare")
    ids = operands.index(ids, "ids")
    is_open = size is None
    size = size_of(ids) if size is None else operands.extent(size, "size")
    count = ids.shape[0] if ids.ndim else 0
    dtype = dtypes.counting(max(size, count))
    keys = run(segments.prepare, (dtype.name,), (size,), {"ids": ids})
    machine, keys = _home_of(keys)
    with forking.gate:
        starts, order = machine.sorter(count, size, dtype)(keys)
        if levels := machine.piece_levels(count, size, dtype):
            levels(starts)  # a device notes them now, and so need not wait later
    known = {"ids": keys, "starts": starts} | ({} if order is None else {"order": order})
    edges, reach = {}, None
    if source is not None:
        edges["source"], reach = _narrowed(
            _sorted(operands.index(source, "source"), "source", known)
        )
    if weight is not None:
        edges["weight"] = _sorted(operands.operand(weight, "weight"), "weight", known)
    return Prepared(size, count, known, edges, reach, is_open)


def _home_of(keys: Tensor) -> tuple[Machine, Tensor]:
    if not frameworks.is_on_device(keys):
        return cpu(is_torch=False), operands.as_array(keys)
    from strew.arrays import devices

    return devices.machine(keys), keys


def _sorted(given: Tensor, name: str, known: dict[str, Tensor]) -> Tensor:
    keys = known["ids"]
    if given.shape[:1] != keys.shape:
        count, shape = len(keys), list(given.shape)
        raise InputError(
            f"{name} must have an entry for each of the {count} ids, got shape {shape}"
        )
    if frameworks.is_torch(keys):
        from strew.arrays import devices

        given = devices.beside(keys, given, name)
    else:
        given = operands.as_array(given, name)
    if "order" in known:
        return run(elements.take, (0,), (), {"data": given, "indices": known["order"]})
    return given.clone() if frameworks.is_torch(given) else given.copy()


def _narrowed(source: Tensor) -> tuple[Tensor, int | None]:
    """With one more than its highest value. An `x` with so many rows needs no check."""
    dtype = operands.dtype_of(source.dtype) if frameworks.is_torch(source) else source.dtype
    if dtype.kind not in "iu":
        raise DTypeError(f"source must be integers, but are {dtype}")
    if dtype.kind != "i" or source.ndim != 1 or not len(source) or source.min() < 0:
        return source, None
    reach = int(source.max()) + 1
    if reach < 2**31:
        source = run(segments.prepare, ("int32",), (reach,), {"ids": source})
    return source, reach


def size_of(ids: Tensor) -> int:
    """One more than the highest id."""
    if frameworks.is_torch(ids) and (not ids.is_cpu or frameworks.is_watched([ids])):
        from strew.arrays import operators

        return operands.extent(operators.size_of(ids), "the highest id")
    array = operands.as_array(ids, "ids")
    if not array.size or array.dtype.kind not in "iu":  # the lowering refuses another type
        return 0
    return operands.extent(max(int(array.max()) + 1, 0), "the highest id")


def agreed(size: int | None, known: int) -> int:
    if size is not None and size != known:
        raise InputError(f"size must be the number of segments, {known}, or None, got {size}")
    return known
