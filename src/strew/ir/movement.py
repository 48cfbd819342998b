"""Operators that only move data, as maps on coordinates. Front ends share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from strew.errors import DTypeError, InputError
from strew.ir import algebra
from strew.ir.algebra import equal, maximum, minimum, where
from strew.ir.bounds import MAX_EXTENT
from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, variables
from strew.ir.polynomial import difference, product, total
from strew.ir.statements import Requirement


@dataclass(frozen=True)
class Read:
    """A Gather that has no name yet. `value` is over the variables of `shape`."""

    shape: Shape
    value: Expr
    requires: tuple[Requirement, ...] = ()
    narrows: bool = False


def normalize_axis(axis: int, rank: int) -> int:
    if not isinstance(axis, Integral):
        raise DTypeError(f"axis must be an integer, got {axis!r}")
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def same_shape(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    return algebra.all_of(equal(a, b) for a, b in zip(left, right, strict=True))


def broadcast_shapes(*shapes: Shape) -> tuple[Shape, Requirement]:
    rank = max(map(len, shapes))
    columns = list(zip(*((ONE,) * (rank - len(shape)) + shape for shape in shapes), strict=True))
    common = tuple(algebra.broadcast(*column) for column in columns)
    fits = algebra.all_of(
        algebra.any_of([equal(extent, target), equal(extent, ONE)])
        for column, target in zip(columns, common, strict=True)
        for extent in column
    )
    message = f"shapes {' and '.join(['{}'] * len(shapes))} do not broadcast"
    return common, Requirement(fits, message, shapes)


def stretch_flag(extent: Expr) -> Expr:
    """0 where an axis of this extent is broadcast, and otherwise 1."""
    return algebra.cast(algebra.negate(equal(extent, ONE)), INT64)


def stretched(source: Buffer, shape: Shape) -> Expr:
    """The source's element at each point of a shape that it broadcasts to."""
    return stretched_over(source, variables(shape))


def stretched_over(source: Buffer, domain: Shape) -> Expr:
    trailing = domain[len(domain) - source.rank :]
    coords = (
        var if var.extent is extent else product(var, stretch_flag(extent))
        for var, extent in zip(trailing, source.shape, strict=True)
    )
    return load(source, coords)


def expand(source: Buffer, target: Shape) -> Read:
    shape, fits = broadcast_shapes(source.shape, target)
    return Read(shape, stretched(source, shape), (fits,))


def transpose(source: Buffer, axes: Sequence[int]) -> Read:
    shape = tuple(source.shape[axis] for axis in axes)
    placed = dict(zip(axes, variables(shape), strict=True))
    return Read(shape, load(source, (placed[axis] for axis in range(source.rank))))


def with_moved(rank: int, moved: Sequence[int]) -> tuple[int, ...]:
    """All axes: these in this order, and the others where they are."""
    ordered = iter(moved)
    return tuple(next(ordered) if axis in moved else axis for axis in range(rank))


def reshape(source: Buffer, shape: Shape) -> Read:
    fits = Requirement(
        equal(product(*source.shape), product(*shape)),
        "cannot reshape {} to {}",
        (source.shape, shape),
    )
    have = [axis for axis, extent in enumerate(source.shape) if extent is not ONE]
    want = [var for var in variables(shape) if var.extent is not ONE]
    coords = [ZERO] * source.rank
    if len(have) == len(want) and all(
        _contains(source.shape[axis], var.extent) for axis, var in zip(have, want, strict=True)
    ):
        # No extent shrank and the sizes are equal, so none grew either.
        for axis, var in zip(have, want, strict=True):
            coords[axis] = var
        return Read(shape, load(source, coords), (fits,))
    for end in (0, -1):
        while have and want and source.shape[have[end]] is want[end].extent:
            coords[have.pop(end)] = want.pop(end)
    position = algebra.flatten(want, [var.extent for var in want])
    spread = algebra.unflatten(position, [source.shape[axis] for axis in have])
    for axis, coord in zip(have, spread, strict=True):
        coords[axis] = coord
    return Read(shape, load(source, coords), (fits,))


def _contains(outer: Expr, inner: Expr) -> bool:
    return set(algebra.broadcast_members(inner)) <= set(algebra.broadcast_members(outer))


@dataclass(frozen=True)
class Span:
    """The positions `start + step * i` for `i` below `count`."""

    start: Expr
    step: Expr
    count: Expr


def range_span(start: Expr, stop: Expr, step: Expr) -> Span:
    def steps(distance: Expr, stride: Expr) -> Expr:
        return maximum(algebra.floordiv(total(distance, stride, const(-1)), stride), ZERO)

    forward = steps(difference(stop, start), step)
    backward = steps(difference(start, stop), difference(ZERO, step))
    return Span(start, step, where(algebra.less(step, ZERO), backward, forward))


def slice_span(extent: Expr, start: Expr, stop: Expr, step: Expr, first: Expr = ZERO) -> Span:
    """A slice whose bounds count from the end when negative, and are clamped to the axis.

    `first` is the lowest start. Going backward it is 0 in ONNX, and -1 in NumPy.
    """
    if step.op is Op.CONST and abs(step.payload) >= MAX_EXTENT:  # sums with it could overflow
        span = slice_span(extent, start, stop, const(1 if step.payload > 0 else -1), first)
        return Span(span.start, span.step, minimum(span.count, ONE))
    backward = algebra.less(step, ZERO)
    highest = where(backward, difference(extent, ONE), extent)

    def clamped(bound: Expr, lowest: Expr) -> Expr:
        wrapped = where(algebra.less(bound, ZERO), total(bound, extent), bound)
        return minimum(maximum(wrapped, lowest), highest)

    return range_span(clamped(start, first), clamped(stop, where(backward, const(-1), ZERO)), step)


def take_spans(source: Buffer, spans: dict[int, Span]) -> Read:
    """The part of the source that these spans select; they lie inside their axes."""
    shape = tuple(spans[a].count if a in spans else n for a, n in enumerate(source.shape))
    coords = list(variables(shape))
    for axis, span in spans.items():
        coords[axis] = total(span.start, product(span.step, coords[axis]))
    return Read(shape, load(source, coords), narrows=shape != source.shape)


def tile(source: Buffer, repeats: Shape) -> Read:
    shape = tuple(product(n, k) for n, k in zip(source.shape, repeats, strict=True))
    coords = (
        var if var.extent is extent else algebra.mod(var, extent)
        for var, extent in zip(variables(shape), source.shape, strict=True)
    )
    return Read(shape, load(source, coords))


def concatenate(parts: Sequence[Buffer], axis: int) -> Read:
    def across(part: Buffer) -> Shape:
        return part.shape[:axis] + part.shape[axis + 1 :]

    common = [min(column, key=lambda n: n.size) for column in zip(*map(across, parts), strict=True)]
    fits = Requirement(
        algebra.all_of(same_shape(across(part), common) for part in parts),
        f"shapes {', '.join(['{}'] * len(parts))} differ outside axis {axis}",
        tuple(part.shape for part in parts),
    )
    end = total(*(part.shape[axis] for part in parts))
    shape = (*common[:axis], end, *common[axis:])
    domain = variables(shape)
    value: Expr | None = None
    for part in reversed([part for part in parts if part.shape[axis] is not ZERO] or parts[:1]):
        start = difference(end, part.shape[axis])
        piece = load(part, (*domain[:axis], difference(domain[axis], start), *domain[axis + 1 :]))
        value = (
            piece if value is None else algebra.case(algebra.less(domain[axis], end), piece, value)
        )
        end = start
    assert value is not None
    return Read(shape, value, (fits,))


def as_extents(numbers: Shape) -> tuple[Shape, Requirement]:
    """Numbers from a tensor, to be used as a shape."""
    valid = algebra.all_of(algebra.less_equal(ZERO, number) for number in numbers)
    shape = tuple(maximum(number, ZERO) for number in numbers)
    return shape, Requirement(valid, "the shape {} has a negative extent", (numbers,))
