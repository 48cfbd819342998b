"""`strew.at(x)[key]`: NumPy's indexing, with updates that accumulate."""

import operator
from typing import Any

from strew.arrays import frameworks, operands
from strew.arrays.calls import call
from strew.arrays.operands import Tensor
from strew.arrays.writing import scatter
from strew.errors import InputError
from strew.frontends.numpy import subscripts as lowerings
from strew.ir.bounds import MAX_EXTENT


class at:
    """`at(x)[key].add(values)` gives what `numpy.add.at(x, key, values)` would leave in `x`."""

    __slots__ = ("_data",)

    def __init__(self, x: Tensor) -> None:
        self._data = x

    def __getitem__(self, key: Any) -> "Selection":
        return Selection(self._data, key)


class Selection:
    """An update gives a new array, or writes to `out`, which may be the array itself."""

    __slots__ = ("_bounds", "_form", "_tensors")

    def __init__(self, data: Tensor, key: Any) -> None:
        self._bounds: tuple[int, ...] = ()
        if type(key) is type(data) and type(key) is not tuple:  # the usual key, at the least cost
            self._form, self._tensors = ("key0",), {"data": data, "key0": key}
            return
        self._tensors = {"data": data}
        form: list[Any] = []
        for position, item in enumerate(key if isinstance(key, tuple) else (key,)):
            if item is None or item is ...:
                form.append(item and "...")
            elif isinstance(item, slice):
                step = 1 if item.step is None else operator.index(_bound(item.step))
                if not step:
                    raise InputError("a slice's step must not be 0")
                form.append((item.start is not None, item.stop is not None, step))
                self._bounds += tuple(_bound(n) for n in (item.start, item.stop) if n is not None)
            else:
                form.append(name := f"key{position}")
                self._tensors[name] = item
        self._form = tuple(form)

    def get(self) -> Tensor:
        """A copy of the selected elements."""
        return call(lowerings.get, (self._form,), self._bounds, self._tensors)

    def set(self, values: Tensor, out: Tensor | None = None) -> Tensor:
        """Where an index repeats, its last value wins."""
        return self._update("replace", values, out, True)

    def add(self, values: Tensor, out: Tensor | None = None, include_self: bool = True) -> Tensor:
        return self._update("sum", values, out, include_self)

    def mul(self, values: Tensor, out: Tensor | None = None, include_self: bool = True) -> Tensor:
        return self._update("prod", values, out, include_self)

    def min(self, values: Tensor, out: Tensor | None = None, include_self: bool = True) -> Tensor:
        return self._update("min", values, out, include_self)

    def max(self, values: Tensor, out: Tensor | None = None, include_self: bool = True) -> Tensor:
        return self._update("max", values, out, include_self)

    def mean(self, values: Tensor, out: Tensor | None = None, include_self: bool = True) -> Tensor:
        """With `include_self`, the element that was there counts as one of the values."""
        return self._update("mean", values, out, include_self)

    def _update(
        self, reduce: str, values: Tensor, out: Tensor | None, include_self: bool
    ) -> Tensor:
        options = (self._form, reduce, include_self)
        tensors = {**self._tensors, "values": values}
        if out is None:
            return call(lowerings.update, options, self._bounds, tensors)
        return scatter(lowerings.update, options, self._bounds, tensors, out)


def _bound(number: object) -> Any:
    """Beyond any extent, all bounds and steps are alike."""
    bound = operands.integer(number, "a slice's bound")
    return bound if frameworks.is_symbolic(bound) else max(-MAX_EXTENT, min(bound, MAX_EXTENT))
