"""What the IR means, in plain NumPy: the oracle for back ends, and the source of index errors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strew.errors import BadIndexError, InputError
from strew.ir import dtypes, operations
from strew.ir.dtypes import INT64, Array
from strew.ir.expr import Expr, Op, Shape, find, variables
from strew.ir.host import Env
from strew.ir.statements import Gather, Loop, Offsets, Positions, Scatter, Sweep


def run(statement: Loop, env: Env) -> Array:
    if isinstance(statement, Gather):
        return tabulate(statement.value, statement.domain, env)
    if isinstance(statement, Positions):
        return np.argwhere(tabulate(statement.value, statement.domain, env)).T.copy()
    if isinstance(statement, Offsets):
        offsets = tabulate(statement.value, statement.domain, env)
        check_offsets(offsets, int(tabulate(statement.end, (), env)))
        return offsets
    if isinstance(statement, Sweep):
        return np.cumsum(tabulate(statement.value, statement.domain, env), -1)
    return _scatter(statement, env)


def tabulate(expr: Expr, domain: Shape, env: Env) -> Array:
    """An expression's value at every point of a domain."""
    grid = _Grid(domain, env)
    if 0 in grid.shape:
        check_indices([expr], env)
        return np.empty(grid.shape, expr.dtype)
    return np.array(np.broadcast_to(grid.value(expr), grid.shape), order="C")


def check_indices(exprs: Sequence[Expr], env: Env) -> None:
    """Raise for the first index out of range, without computing what the indices select."""
    guarded = {
        inner for case in find(Op.CASE, *exprs) for inner in find(Op.CHECKED, *case.args[1:])
    }
    for part in [*find(Op.CHECKED, *exprs), *find(Op.CASE, *exprs)]:
        if part.has(Op.CHECKED) and not guarded.intersection([part]):
            grid = _Grid(tuple(sorted(part.variables, key=lambda var: var.payload)), env)
            if 0 not in grid.shape:
                grid.value(part)


def check_offsets(offsets: Array, end: int) -> None:
    if offsets[0] != 0 or offsets[-1] != end:
        raise InputError(
            f"offsets must run from 0 to the number of values, {end}, "
            f"but run from {offsets[0]} to {offsets[-1]}"
        )
    if (falls := offsets[1:] < offsets[:-1]).any():
        at = np.argmax(falls) + 1
        raise InputError(
            f"offsets must not decrease, but offsets[{at}] is {offsets[at]} after {offsets[at - 1]}"
        )


class _Grid:
    """Evaluates over a whole domain at once, or over the points where `active` holds."""

    def __init__(self, domain: Shape, env: Env, active: Any = True) -> None:
        self._domain, self._env, self._active = domain, env, active
        self._values: dict[Expr, Array] = {}
        self.shape = tuple(int(self.value(var.extent)) for var in domain)
        self._values.update(zip(domain, np.indices(self.shape, INT64, sparse=True), strict=True))

    def value(self, expr: Expr) -> Array:
        if expr not in self._values:
            with np.errstate(over="ignore"):
                self._values[expr] = np.asarray(self._compute(expr), expr.dtype)
        return self._values[expr]

    def _compute(self, expr: Expr) -> Any:
        op = expr.op
        if op is Op.CONST:
            return expr.scalar
        if op in (Op.DIM, Op.ITEM):
            return self._env[expr]
        if op is Op.CASE:
            taken = self.value(expr.args[0])
            sides = zip((taken, ~taken), expr.args[1:], strict=True)
            return np.where(taken, *(self._within(mask).value(side) for mask, side in sides))
        args = [self.value(arg) for arg in expr.args]
        if op is Op.SUM:
            coefficients, constant = expr.payload
            scales = [np.int64(dtypes.wrap_integer(c, INT64)) for c in (*coefficients, constant)]
            return sum(map(np.multiply, scales[:-1], args)) + scales[-1]
        if op is Op.PRODUCT:
            return math.prod(args)
        if op is Op.LOAD:
            return self._load(self._env[expr.payload], args)
        if op is Op.CHECKED:
            return self._check(expr, *args)
        return operations.compute(op, args, expr.dtype)

    def _within(self, mask: Array) -> "_Grid":
        return _Grid(self._domain, self._env, self._active & mask)

    def _load(self, array: Array, coords: list[Array]) -> Any:
        if not np.any(self._active):
            return np.zeros((), array.dtype)
        if self._active is not True:
            coords = [np.where(self._active, coord, 0) for coord in coords]
        assert all(np.all(coord >= 0) for coord in coords), "an unchecked coordinate is negative"
        return array[tuple(coords)]

    def _check(self, expr: Expr, index: Array, extent: Array) -> Array:
        bad = ((index < (-extent if expr.payload else 0)) | (index >= extent)) & self._active
        if np.any(bad):
            first = np.unravel_index(np.argmax(bad), np.shape(bad))

            def at_first(part: Expr) -> int:
                return int(np.broadcast_to(self.value(part), np.shape(bad))[first])

            raw, size = expr.args
            while raw.op is Op.CAST and dtypes.is_integer(raw.args[0].dtype):
                raw = raw.args[0]
            if raw.op is Op.LOAD:
                place = f"{raw.payload.name}{list(map(at_first, raw.args))}"
            else:
                used = [var for var in self._domain if var in raw.variables]
                place = f"position {list(map(at_first, used)) or [0]}"
            raise BadIndexError(
                f"index {at_first(expr.args[0])} at {place} is out of range "
                f"for an axis of extent {at_first(size)}"
            )
        return np.where(index < 0, index + extent, index)


def _scatter(statement: Scatter, env: Env) -> Array:
    out = tabulate(statement.base, variables(statement.out.shape), env)
    coords = [tabulate(coord, statement.domain, env).ravel() for coord in statement.coords]
    values = tabulate(statement.value, statement.domain, env).ravel()
    if not values.size:
        return out
    flat = out.reshape(-1)
    places = np.ravel_multi_index(coords, out.shape) if coords else np.zeros(values.size, INT64)
    if statement.include_self:
        touched = np.unique(places)
        places = np.concatenate([touched, places])
        values = np.concatenate([flat[touched], values])
    touched, first, groups, counts = np.unique(
        places, return_index=True, return_inverse=True, return_counts=True
    )
    reduce = statement.reduce
    if reduce.combine is None:
        last = np.zeros_like(first)
        np.maximum.at(last, groups, np.arange(values.size))
        flat[touched] = values[last]
        return out
    exact_mean = reduce.averages and dtypes.is_exact(out.dtype)
    if exact_mean:
        values = values.astype(object)
    elif dtypes.is_half(out.dtype):
        values = values.astype(dtypes.FLOAT32)
    totals = values[first]
    later = np.delete(np.arange(values.size), first)
    with np.errstate(all="ignore"):
        combine: Any = operations.FUNCTIONS[reduce.combine]
        combine.at(totals, groups[later], values[later])
        if reduce.averages:
            divisor = counts.astype(totals.dtype)
            totals = totals // divisor if exact_mean else totals / divisor
        flat[touched] = totals.astype(out.dtype)
    return out
