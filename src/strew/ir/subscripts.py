"""NumPy's indexing, which PyTorch shares: any mix of slices, new axes, index arrays and masks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

from strew.errors import BadIndexError
from strew.ir import algebra, dtypes, movement
from strew.ir.composer import Composer
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Shape, const, load, variables
from strew.ir.indexing import Selection
from strew.ir.movement import Span
from strew.ir.polynomial import product, total
from strew.ir.statements import Requirement


@dataclass(frozen=True)
class Slice:
    start: Expr | None = None
    stop: Expr | None = None
    step: Expr = ONE

    def span(self, extent: Expr) -> Span:
        if self == WHOLE:
            return Span(ZERO, ONE, extent)
        backward = algebra.less(self.step, ZERO)
        low, high = const(-dtypes.INT64_MAX), const(dtypes.INT64_MAX)
        start = self.start or algebra.where(backward, high, ZERO)
        stop = self.stop or algebra.where(backward, low, high)
        first = algebra.where(backward, const(-1), ZERO)
        return movement.slice_span(extent, start, stop, self.step, first)


WHOLE = Slice()
# None adds an axis. An ellipsis stands for whatever axes the others leave.
Subscript = Slice | Buffer | EllipsisType | None


def select(compose: Composer, data: Buffer, key: Sequence[Subscript]) -> Selection:
    """`data[key]`"""
    are_arrays = [isinstance(item, Buffer) for item in key]
    kept: list[tuple[int | None, Span]] = []  # the result's other axes, and where each comes from
    indices: dict[int, Buffer] = {}
    shapes: list[Shape] = []
    axis, place = 0, None
    for item in _spelled_out(key, data.rank):
        if item is None:
            kept.append((None, Span(ZERO, ONE, ONE)))
        elif isinstance(item, Slice):
            kept.append((axis, item.span(data.shape[axis])))
        else:
            place = len(kept) if place is None else place
            columns, shape = _as_indices(compose, item, data, axis)
            indices.update(enumerate(columns, axis))
            shapes.append(shape)
        axis += _axes_taken(item)
    # Arrays that stand apart put their axes first.
    is_apart = any(are_arrays) and sum(are_arrays) < len(_between(are_arrays))
    place = 0 if is_apart or place is None else place
    common, fits = (
        movement.broadcast_shapes(*shapes) if len(shapes) > 1 else ([*shapes, ()][0], None)
    )
    counts = [span.count for _, span in kept]
    shape = (*counts[:place], *common, *counts[place:])
    domain, end = variables(shape), place + len(common)
    coords = {
        source: total(span.start, product(span.step, var))
        for (source, span), var in zip(kept, (*domain[:place], *domain[end:]), strict=True)
    }
    for axis, index in indices.items():
        value = compose.program.expand(movement.stretched_over(index, domain[place:end]))
        coords[axis] = algebra.checked(value, data.shape[axis])
    requires = () if fits is None else (replace(fits, error=BadIndexError),)
    return Selection(shape, tuple(coords[axis] for axis in range(data.rank)), requires)


def _between(flags: list[bool]) -> range:
    return range(flags.index(True), len(flags) - flags[::-1].index(True))


def _axes_taken(item: Subscript) -> int:
    if isinstance(item, Buffer) and item.dtype == dtypes.BOOL:
        return item.rank
    return int(isinstance(item, Buffer | Slice))


def _spelled_out(key: Sequence[Subscript], rank: int) -> list[Slice | Buffer | None]:
    taken = sum(map(_axes_taken, key))
    gaps = [k for k, item in enumerate(key) if item is ...]
    if taken > rank:
        raise BadIndexError(f"the index takes {taken} axes, but the data has {rank}")
    if len(gaps) > 1:
        raise BadIndexError("an index can have only one ellipsis")
    gap = gaps[0] if gaps else len(key)
    items = [item for item in key if not isinstance(item, EllipsisType)]
    return [*items[:gap], *[WHOLE] * (rank - taken), *items[gap:]]


def _as_indices(
    compose: Composer, array: Buffer, data: Buffer, axis: int
) -> tuple[list[Buffer], Shape]:
    """One integer array for each axis that this array takes, and their shape."""
    if dtypes.is_integer(array.dtype):
        return [array], array.shape
    if array.dtype != dtypes.BOOL:
        raise BadIndexError(f"an index must hold integers or booleans, but is {array.dtype}")
    positions = compose.positions(compose.at_least_1d(fitted_mask(compose, array, data, axis)))
    shape = positions.shape[1:]
    columns = (load(positions, [const(k), *variables(shape)]) for k in range(array.rank))
    return [compose.read(movement.Read(shape, column)) for column in columns], shape


def fitted_mask(compose: Composer, array: Buffer, data: Buffer, axis: int) -> Buffer:
    """The mask, with the extents of the axes that it selects along."""
    covered = data.shape[axis : axis + array.rank]
    message = f"a mask of shape {{}} does not match the extents {{}} from axis {axis} on"
    fits = movement.same_shape(array.shape, covered)
    compose.require_all([Requirement(fits, message, (array.shape, covered), BadIndexError)])
    return compose.tabulate(covered, lambda *p: load(array, p)) if array.shape != covered else array


def assigned(compose: Composer, values: Buffer, shape: Shape, name: str = "values") -> Expr:
    """The element of `values` at each point of a shape that it is assigned to."""
    extra = max(values.rank - len(shape), 0)
    fits = [algebra.equal(extent, ONE) for extent in values.shape[:extra]]
    trailing = zip(values.shape[extra:], shape[len(shape) - values.rank + extra :], strict=True)
    fits += [algebra.any_of([algebra.equal(a, b), algebra.equal(a, ONE)]) for a, b in trailing]
    message = f"{name} of shape {{}} do not broadcast to the selection's shape {{}}"
    compose.require(algebra.all_of(fits), message, values.shape, shape)
    return movement.stretched_over(values, (*variables([ONE] * extra), *variables(shape)))
