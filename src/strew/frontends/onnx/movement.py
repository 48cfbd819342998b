"""The ONNX operators that build shapes and indices, or only move data."""

from collections.abc import Iterator
from dataclasses import replace

from strew.errors import InputError
from strew.frontends.onnx.call import Call, Lowering, NotDescribed, fixed
from strew.ir import algebra, bounds, dtypes, movement
from strew.ir.algebra import equal, negate, where
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.movement import Read, Span, normalize_axis
from strew.ir.polynomial import difference, product, total
from strew.ir.statements import Requirement
from strew.ir.vectors import table

# A longer Concat is a list of results, not an index.
_MAX_PIECES = 32
_INT32_MAX = 2**31 - 1


def _identity(call: Call) -> Read:
    return Read(call.tensor(0).shape, element(call.tensor(0)))


def _shape(call: Call) -> Read:
    extents = call.tensor(0).shape[call.attribute("start", 0) : call.attribute("end", None)]
    return Read((const(len(extents)),), table(list(extents)) if extents else ZERO)


def _constant_of_shape(call: Call) -> Read:
    shape, valid = movement.as_extents(call.numbers(0))
    fill = call.attribute("value", None)
    if fill is None:
        return Read(shape, const(0, dtypes.FLOAT32), (valid,))
    return Read(shape, const(fill.numpy().flat[0], fill.dtype.numpy()), (valid,))


def _range(call: Call) -> Read:
    dtype = call.tensor(0).dtype
    (start,), (stop,), (step,) = (call.numbers(position) for position in range(3))
    span = movement.range_span(start, stop, step)
    (var,) = variables([span.count])
    value = algebra.cast(total(start, product(step, var)), dtype)
    return Read((span.count,), value, (_nonzero(step),))


def _nonzero(step: Expr) -> Requirement:
    return Requirement(negate(equal(step, ZERO)), "the step is zero")


def _expand(call: Call) -> Read:
    target, valid = movement.as_extents(call.numbers(1))
    read = movement.expand(call.tensor(0), target)
    return replace(read, requires=(valid, *read.requires))


def _tile(call: Call) -> Read:
    repeats, valid = movement.as_extents(call.numbers(1))
    if len(repeats) != call.tensor(0).rank or call.opset < 6:
        raise NotDescribed
    return replace(movement.tile(call.tensor(0), repeats), requires=(valid,))


def _reshape(call: Call) -> Read:
    source, wanted = call.tensor(0), list(call.numbers(1))
    free = [axis for axis, extent in enumerate(wanted) if extent is const(-1)]
    if len(free) > 1 or sum(bounds.at_most(ZERO, n) for n in wanted) + len(free) < len(wanted):
        raise NotDescribed(rank=len(wanted))
    if not call.attribute("allowzero", 0):  # then a zero copies the input's extent
        for axis, extent in enumerate(wanted[: source.rank]):
            wanted[axis] = where(equal(extent, ZERO), source.shape[axis], extent)
    for axis in free:
        have, others = list(source.shape), []
        for extent in wanted[:axis] + wanted[axis + 1 :]:
            # Where a symbolic extent is zero the free one is undefined, so any value will do.
            if extent in have:
                have.remove(extent)
            else:
                others.append(extent)
        wanted[axis] = algebra.floordiv(product(*have), product(*others))
    return movement.reshape(source, tuple(wanted))


def _flatten(call: Call) -> Read:
    source, axis = call.tensor(0), call.attribute("axis", 1)
    return movement.reshape(source, (product(*source.shape[:axis]), product(*source.shape[axis:])))


def _squeeze(call: Call) -> Read:
    source, listed = call.tensor(0), call.axes(1, "axes")
    if not listed:
        listed = [axis for axis, extent in enumerate(source.shape) if fixed(extent) == 1]
    axes = {normalize_axis(axis, source.rank) for axis in listed}
    shape = tuple(extent for axis, extent in enumerate(source.shape) if axis not in axes)
    kept = iter(variables(shape))
    coords = (ZERO if axis in axes else next(kept) for axis in range(source.rank))
    units = algebra.all_of(equal(source.shape[axis], ONE) for axis in sorted(axes))
    fits = Requirement(units, f"cannot squeeze axes {sorted(axes)} of shape {{}}", (source.shape,))
    return Read(shape, load(source, coords), (fits,))


def _unsqueeze(call: Call) -> Read:
    source, listed = call.tensor(0), call.axes(1, "axes") or []
    rank = source.rank + len(listed)
    axes = {normalize_axis(axis, rank) for axis in listed}
    if len(axes) != len(listed):
        raise InputError("an axis is repeated")
    kept = iter(source.shape)
    return movement.reshape(source, tuple(ONE if a in axes else next(kept) for a in range(rank)))


def _transpose(call: Call) -> Read:
    source = call.tensor(0)
    axes = call.attribute("perm", range(source.rank)[::-1])
    if sorted(axes) != list(range(source.rank)):
        raise InputError("perm is not a permutation")
    return movement.transpose(source, axes)


def _slice(call: Call) -> Read:
    source = call.tensor(0)

    def bound(position: int, name: str) -> Shape:
        return (
            call.numbers(position) if call.opset >= 10 else tuple(map(const, call.attribute(name)))
        )

    starts, stops = bound(1, "starts"), bound(2, "ends")
    axes = [
        normalize_axis(axis, source.rank) for axis in call.axes(3, "axes") or range(len(starts))
    ]
    steps = call.numbers(4) if call.has(4) else (ONE,) * len(starts)
    if not len(starts) == len(stops) == len(steps) == len(axes) == len(set(axes)):
        raise InputError("starts, ends, axes and steps do not match")
    spans = {
        axis: _span(source.shape[axis], start, stop, step)
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True)
    }
    return replace(movement.take_spans(source, spans), requires=tuple(map(_nonzero, steps)))


def _span(extent: Expr, start: Expr, stop: Expr, step: Expr) -> Span:
    stop = _open_end(extent, stop, step)
    if step.op is not Op.CONST:  # a longer step selects the same, and could overflow
        reach = total(extent, ONE)
        step = algebra.maximum(algebra.minimum(step, reach), difference(ZERO, reach))
    return movement.slice_span(extent, start, stop, step)


def _open_end(extent: Expr, stop: Expr, step: Expr) -> Expr:
    """ONNX Runtime reads the largest int32 or int64 as "to the end", in either direction."""
    if stop.op is not Op.CONST and not stop.has(Op.ITEM):
        return stop
    marks = (_INT32_MAX,) if bounds.below(ZERO, step) else (_INT32_MAX, dtypes.INT64_MAX)
    is_open = algebra.any_of(equal(stop, const(mark)) for mark in marks)
    far = where(algebra.less(step, ZERO), difference(const(-1), extent), extent)
    return where(is_open, far, stop)


def _split(call: Call) -> list[Read]:
    source, count = call.tensor(0), len(call.node.outputs)
    axis = normalize_axis(call.attribute("axis", 0), source.rank)
    extent = source.shape[axis]
    if call.has(1):
        wanted = call.numbers(1)
    elif (listed := call.attribute("split", None)) is not None:
        wanted = tuple(map(const, listed))
    elif call.opset >= 18:
        size = algebra.floordiv(total(extent, const(count - 1)), const(count))
        wanted = (*[size] * (count - 1), difference(extent, product(size, const(count - 1))))
    else:
        wanted = (algebra.floordiv(extent, const(count)),) * count
    sizes, valid = movement.as_extents(wanted)
    fits = Requirement(equal(total(*sizes), extent), "cannot split {} into {}", (extent, sizes))
    spans = (Span(total(*sizes[:piece]), ONE, size) for piece, size in enumerate(sizes))
    return [replace(movement.take_spans(source, {axis: s}), requires=(valid, fits)) for s in spans]


def _concat(call: Call) -> Read:
    parts = call.tensors()
    if len(parts) > _MAX_PIECES or len({(part.rank, part.dtype) for part in parts}) != 1:
        raise NotDescribed
    return movement.concatenate(parts, normalize_axis(call.attribute("axis", 1), parts[0].rank))


def summed_masks(call: Call) -> Iterator[Buffer]:
    """The masks whose set elements a ReduceSum counts: one mask, in each shape that it had."""
    mask = call.tensor(0)
    if mask.dtype != dtypes.INT64 or call.axes(1, "axes"):
        return
    while not call.attribute("noop_with_empty_axes", 0):
        if mask.dtype == dtypes.BOOL:
            yield mask
        view = call.program.definition(mask)
        if view is None or view.origin.op_type not in ("Cast", "Flatten", "Reshape"):
            return
        inner = view.operands[0]
        # A cast from bool keeps the count. One to bool, from another type, does not keep the sum.
        if not isinstance(inner, Buffer) or inner.dtype not in (mask.dtype, dtypes.BOOL):
            return
        mask = inner


def _count(call: Call) -> Read:
    """The sum of a whole mask is the number of its positions, if those have been listed."""
    count = next(filter(None, map(call.program.count_of, summed_masks(call))), None)
    if count is None:
        raise NotDescribed
    return Read((ONE,) * call.tensor(0).rank * call.attribute("keepdims", 1), count)


# These read only their operand's shape.
MEASURES: dict[str, Lowering] = {
    "Shape": _shape,
    "Size": lambda call: Read((), product(*call.tensor(0).shape)),
}

MOVEMENTS: dict[str, Lowering] = {
    "Concat": _concat,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": _identity,
    "Range": _range,
    "ReduceSum": _count,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
