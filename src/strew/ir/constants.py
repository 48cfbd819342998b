"""Reads constant tensors as expressions: a single number, or an affine form of the coordinates."""

from dataclasses import dataclass

import numpy as np

from strew.ir import algebra, dtypes, polynomial
from strew.ir.dtypes import INT64, Array
from strew.ir.expr import ONE, Expr, Op, Shape, const

# The larger a tensor, the likelier a weight: a sample rejects those before the rest is read.
_SAMPLE = 64
_MAX_FOLDS = 5


@dataclass(frozen=True)
class _Grid:
    shape: tuple[int, ...]
    steps: tuple[int, ...]  # the first element, then the step along each axis


class Constant:
    def __init__(self, array: Array) -> None:
        self.array = array
        self._fits: dict[tuple[int | None, ...], Expr | _Grid | None] = {}

    def at(self, coords: Shape) -> Expr | None:
        """The element at these coordinates as an expression that loads nothing, if there is one."""
        fixed = tuple(coord.payload if coord.op is Op.CONST else None for coord in coords)
        if fixed not in self._fits:
            self._fits[fixed] = self._fit(fixed)
        fit = self._fits[fixed]
        if not isinstance(fit, _Grid):
            return fit
        moving: Shape = tuple(coord for coord in coords if coord.op is not Op.CONST)
        if len(fit.shape) > len(moving):
            moving = algebra.unflatten(moving[0], tuple(map(const, fit.shape)))
        affine = polynomial.combination(zip([ONE, *moving], fit.steps, strict=True))
        return algebra.cast(affine, self.array.dtype)

    def _fit(self, fixed: tuple[int | None, ...]) -> Expr | _Grid | None:
        inside = zip(fixed, self.array.shape, strict=True)
        if not self.array.size or any(at is not None and not 0 <= at < n for at, n in inside):
            return None
        part = self.array[(*(slice(None) if at is None else at for at in fixed), ...)]
        first = part[(0,) * part.ndim]
        if _is_uniform(part.flat[:_SAMPLE], first) and _is_uniform(part, first):
            return const(first, part.dtype)
        if part.dtype not in (dtypes.INT32, INT64):
            return None
        grid = _folded(part) if part.ndim == 1 else part
        steps = _affine(grid)
        return None if steps is None else _Grid(grid.shape, steps)


def _folded(vector: Array) -> Array:
    """A flattened grid, folded wherever its step changes."""
    shape: list[int] = []
    outer = vector
    while len(outer) > 2 and len(shape) < _MAX_FOLDS:
        gaps = np.diff(outer)
        period = 1 + int(np.argmax(gaps != gaps[0]))
        if period == 1 or len(outer) % period:
            break
        shape.insert(0, period)
        outer = outer[::period]
    return vector.reshape(len(outer), *shape)


def _is_uniform(array: Array, first: np.generic) -> bool:
    bits = np.dtype(f"V{array.itemsize}")
    return bool(np.all(array.view(bits) == np.asarray(first).view(bits)))


def _affine(array: Array) -> tuple[int, ...] | None:
    """(first element, step along each axis), if these give every element."""
    origin = int(array.flat[0])
    if max(abs(int(array.min())), abs(int(array.max()))) >= 2**60:
        return None
    steps = []
    for axis, extent in enumerate(array.shape):
        gaps = np.diff(array.astype(INT64, copy=False), axis=axis)
        steps.append(int(gaps.flat[0]) if extent > 1 else 0)
        if not np.all(gaps == steps[-1]):
            return None
    return origin, *steps
