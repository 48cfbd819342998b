"""Ids and graphs that are checked and sorted once, for many calls."""

import functools
from dataclasses import dataclass, field

import numpy as np

from strew import process
from strew.arrays import frameworks, operands
from strew.arrays.calls import cpu, run
from strew.arrays.operands import Tensor
from strew.backends.shared.machine import Machine
from strew.errors import InputError
from strew.frontends.numpy import elements, segments
from strew.ir import dtypes


@dataclass(frozen=True, eq=False, repr=False)
class Prepared:
    """Made by `strew.prepare`. It holds copies, so later changes to the ids do not reach it."""

    size: int
    count: int  # of ids
    _segments: dict[str, Tensor]
    _edges: dict[str, Tensor]  # sorted by target
    _reach: int  # one more than the highest source
    _is_open: bool  # no size was given, so `propagate` takes that of its `x`
    _has_spare: bool  # the ids are one too high, and those that were dropped are 0
    _longer: dict[int, Tensor] = field(default_factory=dict)

    @functools.cached_property
    def _by_source(self) -> "Prepared":
        """For the gradient, which goes along the edges the other way."""
        return prepare(self._edges["source"])

    @property
    def _ids(self) -> Tensor:
        """As they were given, with -1 for those that were dropped."""
        return self._segments["ids"] - 1 if self._has_spare else self._segments["ids"]

    def _starts(self, size: int) -> Tensor:
        """With empty segments added at the end."""
        starts = self._segments["starts"]
        if size == self.size:
            return starts
        if (longer := self._longer.get(size)) is None:
            spare = self._has_spare
            places = np.minimum(np.arange(size + spare + 1), self.size + spare)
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
    outside: str = "raise",
) -> Prepared:
    """To pass in the place of `ids` or `target`. With `source`, it stands for the whole graph.

    With `outside="drop"`, every call on the result skips the ids and edges that are out of range.
    """
    if source is None and weight is not None:
        raise InputError("weight belongs to a graph, and so needs source too")
    if getattr(weight, "requires_grad", False):
        raise InputError("a weight that needs a gradient must be given to propagate, not prepare")
    ids, has_spare, is_open = operands.index(ids, "ids"), drops(outside), size is None
    given = {} if source is None else {"source": operands.index(source, "source")}
    size = size_of(ids) if size is None else operands.extent(size, "size")
    count, groups = ids.shape[0] if ids.ndim else 0, size + has_spare
    dtype = dtypes.counting(max(groups, count))
    if has_spare:
        keys = run(segments.prepare_spared, (dtype.name,), (size,), {"ids": ids, **given})
    else:
        keys = run(segments.prepare, (dtype.name,), (size,), {"ids": ids})
    known = process.unforked(_sort, keys, groups, dtype)
    edges, reach = {}, 0
    if given:
        dropped = int(known["starts"][1]) if has_spare else None
        edges["source"], reach = _sources(given["source"], known, dropped)
    if weight is not None:
        edges["weight"] = _sorted(operands.operand(weight, "weight"), "weight", known)
    return Prepared(size, count, known, edges, reach, is_open, has_spare)


def drops(outside: str) -> bool:
    if outside not in ("raise", "drop"):
        raise InputError(f"outside must be 'raise' or 'drop', got {outside!r}")
    return outside == "drop"


def _sort(keys: Tensor, groups: int, dtype: dtypes.DType) -> dict[str, Tensor]:
    machine, keys = _home_of(keys)
    starts, order = machine.sorter(len(keys), groups, dtype)(keys)
    if levels := machine.piece_levels(len(keys), groups, dtype):
        levels(starts)  # a device notes them now, and so need not wait later
    return {"ids": keys, "starts": starts} | ({} if order is None else {"order": order})


def _home_of(keys: Tensor) -> tuple[Machine, Tensor]:
    if not frameworks.is_on_device(keys):
        return cpu(frameworks.is_torch(keys)), operands.as_array(keys)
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


def _sources(source: Tensor, known: dict[str, Tensor], dropped: int | None) -> tuple[Tensor, int]:
    """Sorted, with one more than the highest. An `x` with so many rows needs no check.

    The `dropped` edges come first, and read row 0.
    """

    def checked(rows: Tensor) -> tuple[Tensor, int]:
        reach = size_of(rows)
        return run(
            segments.prepare, (dtypes.counting(reach).name,), (reach,), {"source": rows}
        ), reach

    if dropped is None:  # checked first, so that an error gives the caller's position
        source, reach = checked(source)
        return _sorted(source, "source", known), reach
    source = _sorted(source, "source", known)
    source[:dropped] = 0
    return checked(source)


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
