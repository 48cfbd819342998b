"""`segment_reduce`, `segment_softmax` and `propagate`.

Segments come as `ids`, as the caller's `offsets`, or prepared: then `starts` are checked offsets,
and `order` sorts the ids.
"""

import numpy as np

from strew.errors import InputError
from strew.frontends.numpy.arguments import check_leading, converted
from strew.ir import algebra, dtypes, facts, indexing, movement, reductions
from strew.ir.composer import Composer
from strew.ir.expr import ZERO, Buffer, Expr, Groups, Shape, load
from strew.ir.movement import normalize_axis
from strew.ir.reductions import MAX, MIN
from strew.ir.segments import Segments, ids_from_offsets

ARGS = {"argmin": MIN, "argmax": MAX}


def segments_of(
    compose: Composer,
    shape: Shape,
    axis: int,
    size: Expr,
    ids: Buffer | None = None,
    offsets: Buffer | None = None,
    starts: Buffer | None = None,
    order: Buffer | None = None,
) -> Segments:
    if offsets is not None:
        _check_vector(offsets, "offsets")
        starts = compose.offsets(offsets, shape[axis])
    if ids is None:
        assert starts is not None
        ids = ids_from_offsets(compose, starts, shape[axis])
    else:
        indexing.check_index_type(ids, "ids")
        if ids.rank not in (1, len(shape)):
            raise InputError(f"ids must have 1 axis, or all {len(shape)} of values, got {ids.rank}")
        expected = (shape[axis],) if ids.rank == 1 else shape
        message = f"ids must have shape {{}} for values of shape {{}} and axis {axis}, got {{}}"
        compose.require(
            movement.same_shape(ids.shape, expected), message, expected, shape, ids.shape
        )
        ids.groups = None if starts is None else Groups(starts, order)
    return Segments(compose, shape, axis, ids, algebra.maximum(size, ZERO))


def _check_vector(indices: Buffer, name: str) -> None:
    indexing.check_index_type(indices, name)
    if indices.rank != 1:
        raise InputError(f"{name} must have 1 axis, got {indices.rank}")


def segment_reduce(
    compose: Composer,
    reduce: str,
    axis: int,
    size: Expr,
    values: Buffer,
    **given: Buffer,
) -> Buffer:
    axis = normalize_axis(axis, values.rank)
    segments = segments_of(compose, values.shape, axis, size, **given)
    value = load(values, segments.domain)
    if reduce == "logsumexp":
        return segments.logsumexp(value)
    if reduce in ARGS:
        return segments.winners(value, ARGS[reduce], ZERO)[1]
    return segments.reduce(value, reductions.named(reduce, others=[*ARGS, "logsumexp"]))


def segment_softmax(
    compose: Composer, axis: int, size: Expr, values: Buffer, **given: Buffer
) -> Buffer:
    axis = normalize_axis(axis, values.rank)
    segments = segments_of(compose, values.shape, axis, size, **given)
    return segments.softmax(load(values, segments.domain))


def propagate(
    compose: Composer,
    reduce: str,
    axis: int,
    is_checked: bool,
    size: Expr,
    x: Buffer,
    source: Buffer,
    target: Buffer | None = None,
    weight: Buffer | None = None,
    edges: Buffer | None = None,
    source_starts: Buffer | None = None,
    source_order: Buffer | None = None,
    **given: Buffer,
) -> Buffer:
    """In a prepared graph, `edges` says where each edge stood, and so where its weight is.

    `is_checked` says that every source is known to be a row of `x`.
    """
    axis = normalize_axis(axis, x.rank)
    _check_vector(source, "source")
    if target is not None:
        _check_vector(target, "target")
        message = "target must have the {} edges of source, got {}"
        fits = movement.same_shape(source.shape, target.shape)
        compose.require(fits, message, *source.shape, *target.shape)
    source.groups = Groups(source_starts, source_order) if source_starts else None
    selection = indexing.along_axis(x, source, axis)
    segments = segments_of(compose, selection.shape, axis, size, target, **given)
    coords = map(facts.unchecked, selection.coords) if is_checked else selection.coords
    value = load(x, coords)
    if weight is not None:
        factor = _weight(compose, weight, segments.domain[axis:], edges)
        value = algebra.mul(
            *map(algebra.widened, (converted(factor, dtypes.computing(x.dtype), "weight"), value))
        )
    reduced = segments.reduce(value, reductions.named(reduce))
    return (
        reduced
        if value.dtype == x.dtype
        else compose.map(lambda v: algebra.cast(v, x.dtype), reduced)
    )


def _weight(compose: Composer, weight: Buffer, domain: Shape, edges: Buffer | None) -> Expr:
    """Its axes are the edges' and the first ones after that, as for one weight for each head."""
    check_leading(compose, "weight", weight.shape, tuple(var.extent for var in domain))
    edge = domain[0] if edges is None else algebra.cast(load(edges, domain[:1]), dtypes.INT64)
    return load(weight, (edge, *domain[1:])[: weight.rank])


def prepare(compose: Composer, dtype: str, size: Expr, ids: Buffer) -> Buffer:
    """The ids, checked and without negative values."""
    _check_vector(ids, "ids")
    extent = algebra.maximum(size, ZERO)
    return compose.map(lambda i: algebra.cast(algebra.checked(i, extent), np.dtype(dtype)), ids)
