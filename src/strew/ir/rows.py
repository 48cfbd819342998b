"""A scatter seen as rows of updates, and the keys that say where they go."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from strew.ir import algebra, facts, interpreter, loops
from strew.ir.dtypes import Array
from strew.ir.expr import ONE, Buffer, Expr, Groups, Op, Shape, loaded, symbols, variables
from strew.ir.polynomial import product
from strew.ir.program import Program
from strew.ir.statements import Scatter

# A constant index is worked out only up to this many updates.
MAX_FOLDED = 2**22


@dataclass(frozen=True)
class Rows:
    """A scatter seen as whole rows, each sent to the place that a key names."""

    scatter: Scatter
    axes: dict[Expr, int]  # the variables that run along a row, each with its axis of the result

    @staticmethod
    def of(scatter: Scatter) -> "Rows":
        return Rows(scatter, facts.row_axes(scatter))

    @property
    def update_variables(self) -> Shape:
        return tuple(var for var in self.scatter.domain if var not in self.axes)

    @property
    def key_axes(self) -> list[int]:
        return [axis for axis in range(self.scatter.out.rank) if axis not in self.axes.values()]

    @property
    def width(self) -> Expr:
        return product(*(var.extent for var in self.axes))

    @property
    def is_whole(self) -> Expr:
        """Whether a row of updates covers a row of the result."""
        shape = self.scatter.out.shape
        return algebra.all_of(algebra.equal(var.extent, shape[a]) for var, a in self.axes.items())

    @property
    def as_whole(self) -> Scatter:
        """The same scatter wherever `is_whole` holds, with rows that are plainly whole."""
        scatter, shape = self.scatter, self.scatter.out.shape
        domain = variables(
            shape[self.axes[v]] if v in self.axes else v.extent for v in scatter.domain
        )
        moved = algebra.Rewriter(dict(zip(scatter.domain, domain, strict=True)))
        coords = tuple(map(moved, scatter.coords))
        return replace(scatter, domain=domain, coords=coords, value=moved(scatter.value))

    def key(self, coords: Shape) -> Expr:
        shape = self.scatter.out.shape
        return algebra.flatten(
            [coords[a] for a in self.key_axes], [shape[a] for a in self.key_axes]
        )

    @functools.cached_property
    def identity(self) -> tuple[Shape, Expr, Expr]:
        """The updates' extents, their key and the number of rows: the same for the same ids."""
        extents = tuple(var.extent for var in self.update_variables)
        rows = product(*(self.scatter.out.shape[axis] for axis in self.key_axes))
        return extents, self.per_update(self.key(self.scatter.coords)), rows

    @functools.cached_property
    def groups(self) -> Groups | None:
        """How the updates sort, if that is known before the run."""
        ids = self.identity[1]
        ids = ids.args[0] if ids.op is Op.CAST else ids
        source: Buffer | None = ids.payload if ids.op is Op.LOAD else None
        return source.groups if source and ids.args == variables(self.identity[0]) else None

    def per_update(self, expr: Expr) -> Expr:
        """An expression that is the same along a row, over the updates' own variables."""
        return loops.reorder(self.scatter.domain, [expr], self.update_variables)[1][0]

    @functools.cached_property
    def lookups(self) -> list[Expr]:
        """The checked indices in the value that pick a row, and are not the destination."""
        found: dict[Expr, None] = {}

        def visit(expr: Expr) -> None:
            if expr.op is Op.CHECKED and expr.variables and expr.variables.isdisjoint(self.axes):
                found[expr] = None
            elif expr.op is not Op.CASE and expr.has(Op.CHECKED):
                for arg in expr.args:
                    visit(arg)

        visit(self.scatter.value)
        return [index for index in found if self.destination_axis(index) is None]

    def destination_axis(self, index: Expr) -> int | None:
        """The axis whose coordinate is this very index."""
        coords = self.scatter.coords
        return next((axis for axis in self.key_axes if coords[axis] is index), None)


@dataclass(frozen=True)
class ConstantCoords:
    variables: Shape
    axes: list[int]
    points: Array  # for each update, its index on each of the axes, before wrapping


def constant_coords(scatter: Scatter, program: Program) -> ConstantCoords | None:
    """Where each row goes, if that is the same on every run."""
    rows = Rows.of(scatter)
    axes = [a for a in rows.key_axes if not scatter.coords[a].is_invariant]
    indices = [facts.unchecked(scatter.coords[axis]) for axis in axes]
    used = tuple(var for var in rows.update_variables if var.extent is not ONE)
    sources = loaded(*indices)
    if not axes or symbols(*indices, *used) or any(b not in program.constants for b in sources):
        return None
    if any(index.has(Op.CHECKED) or not index.variables <= set(used) for index in indices):
        return None
    if math.prod(var.extent.payload for var in used) > MAX_FOLDED:
        return None
    env = {source: program.constants[source]() for source in sources}
    columns = [interpreter.tabulate(index, used, env).ravel() for index in indices]
    return ConstantCoords(used, axes, np.stack(columns, axis=1))


def has_distinct_rows(scatter: Scatter, program: Program) -> bool:
    """Whether it is proved that no two updates go to one element."""
    if facts.is_injective(scatter):
        return True
    found = constant_coords(scatter, program)
    if found is None:
        return False
    points = found.points.copy()
    for column, axis in zip(points.T, found.axes, strict=True):
        extent = scatter.out.shape[axis]
        if extent.op is Op.CONST:
            column[column < 0] += extent.payload
        elif (column < 0).any() and (column >= 0).any():
            return False
    return len(np.unique(points, axis=0)) == len(points)
