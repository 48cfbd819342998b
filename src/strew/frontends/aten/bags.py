"""Reductions over consecutive segments: `segment_reduce` and `embedding_bag`."""

import math

from strew.errors import DTypeError, InputError
from strew.frontends.aten.arguments import Lowering, Scalar, reduction, scalar
from strew.ir import algebra, dtypes, indexing, movement, segments
from strew.ir.algebra import cast, where
from strew.ir.composer import Composer
from strew.ir.expr import ONE, ZERO, Buffer, Expr, const, load, variables
from strew.ir.indexing import Write
from strew.ir.movement import normalize_axis
from strew.ir.polynomial import difference, total
from strew.ir.reductions import MAX, MEAN, MIN, SUM, Reduction

_MODES = {0: SUM, 1: MEAN, 2: MAX}


def _by_rank(
    compose: Composer,
    ranks: Buffer,
    count: Expr,
    row: tuple[Expr, ...],
    base: Expr,
    value: Expr,
    reduce: Reduction,
    include_self: bool = True,
) -> Buffer:
    """What lies before or after the `count` segments goes to two rows that are cut off."""
    axis, height = ranks.rank - 1, total(count, const(2))
    domain = variables((*ranks.shape, *row))
    place = algebra.checked(load(ranks, domain[: ranks.rank]), height)
    coords = (*domain[:axis], place, *domain[axis + 1 :])
    shape = (*ranks.shape[:axis], height, *row)
    write = Write(shape, base, domain, coords, value, reduce, include_self=include_self)
    return compose.narrow(compose.write(write), axis, ONE, count)


def segment_reduce(
    compose: Composer,
    data: Buffer,
    reduce: str,
    lengths: Buffer | None = None,
    indices: Buffer | None = None,
    offsets: Buffer | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Scalar | None = None,
) -> Buffer:
    how = reduction(reduce)
    axis = normalize_axis(axis, data.rank)
    given = offsets or lengths
    if given is None or indices is not None:
        raise InputError("segments must be given by lengths or by offsets")
    if dtypes.kind(data.dtype) != "float":
        raise DTypeError(f"data must be floating point, but is {data.dtype}")
    if given.rank != axis + 1:
        raise InputError(
            f"along axis {axis}, lengths and offsets need rank {axis + 1}, not {given.rank}"
        )
    indexing.check_index_type(given)
    message = "segments of shape {} do not fit data of shape {}"
    compose.require(
        movement.same_shape(given.shape[:axis], data.shape[:axis]), message, given.shape, data.shape
    )
    if offsets is None:
        zeros = compose.tabulate((*given.shape[:axis], ONE), lambda *_: ZERO)
        offsets = compose.read(movement.concatenate([zeros, compose.running_sum(given)], axis))
    count = algebra.maximum(difference(offsets.shape[axis], ONE), ZERO)
    ranks = segments.ranks(compose, offsets, data.shape[axis])
    row = data.shape[axis + 1 :]
    how, averages = SUM if how is MEAN else how, how is MEAN
    (accumulator,) = how.accumulators(data.dtype)
    empty = const(0, accumulator.dtype) if how is SUM else accumulator.identity
    base = empty if initial is None else accumulator.lift(scalar(initial, data.dtype))
    value = accumulator.lift(load(data, variables((*ranks.shape, *row))))
    totals = _by_rank(compose, ranks, count, row, base, value, how)

    def finished(*place: Expr) -> Expr:
        result = load(totals, place)
        if averages:
            ends = (load(offsets, [*place[:axis], total(place[axis], k)]) for k in (ONE, ZERO))
            size = cast(algebra.sub(*ends), result.dtype)
            # Without an initial value, the mean of nothing is 0 / 0.
            least = const(0 if initial is None else 1, result.dtype)
            result = algebra.div(result, algebra.maximum(size, least))
        return cast(result, data.dtype)

    return compose.tabulate(totals.shape, finished)


def embedding_bag(
    compose: Composer,
    weight: Buffer,
    indices: Buffer,
    offsets: Buffer,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Buffer | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> list[Buffer]:
    """Gives the bags, each index's bag, each bag's size, and for `max` the row that won."""
    if (weight.rank, offsets.rank) != (2, 1) or mode not in _MODES:
        raise InputError(
            "expected a weight of rank 2, offsets of rank 1 and a mode of 0, 1 or 2, "
            f"but they are {weight.rank}, {offsets.rank} and {mode}"
        )
    indexing.check_index_type(indices)
    indices, (height, width) = compose.flatten(indices), weight.shape
    bags = ranks = segments.ranks(compose, offsets, indices.shape[0])
    count = algebra.maximum(difference(offsets.shape[0], const(include_last_offset)), ZERO)
    item, column = variables((*ranks.shape, width))
    index = cast(load(indices, [item]), dtypes.INT64)
    if padding_idx is not None:
        padding = total(const(padding_idx), height if padding_idx < 0 else ZERO)
        is_padding = algebra.equal(index, padding)
        ranks = compose.tabulate(ranks.shape, lambda _: where(is_padding, ZERO, load(bags, [item])))
    value = load(weight, [algebra.checked(index, height), column])
    if per_sample_weights is not None:
        value = _weighted(compose, value, compose.flatten(per_sample_weights), indices, mode)
    zero, how = const(0, weight.dtype), _MODES[mode]
    reduced = _by_rank(compose, ranks, count, (width,), zero, value, how, how is SUM)
    sizes = _by_rank(compose, ranks, count, (), ZERO, ONE, SUM)
    winners = sizes
    if how is MAX:
        winners = _winners(compose, reduced, ranks, indices, value)
    owners = compose.map(lambda rank: difference(rank, ONE), bags)
    auxiliary = (compose.map(lambda n: cast(n, indices.dtype), b) for b in (owners, sizes, winners))
    return [reduced, *auxiliary]


def _weighted(compose: Composer, value: Expr, weights: Buffer, indices: Buffer, mode: int) -> Expr:
    if _MODES[mode] is not SUM:
        raise InputError("per_sample_weights need the mode 'sum'")
    if weights.dtype != value.dtype:
        raise DTypeError(f"per_sample_weights are {weights.dtype}, but the weight is {value.dtype}")
    message = "there are {} per_sample_weights for {} indices"
    fits = movement.same_shape(weights.shape, indices.shape)
    compose.require(fits, message, *weights.shape, *indices.shape)
    return algebra.mul(value, load(weights, variables(indices.shape)))


def _winners(
    compose: Composer, maxima: Buffer, ranks: Buffer, indices: Buffer, value: Expr
) -> Buffer:
    (count, width), (length,) = maxima.shape, indices.shape
    item, column = variables((length, width))
    rank = load(ranks, [item])
    edge = compose.tabulate((ONE, width), lambda *_: const(math.nan, value.dtype))
    padded = compose.read(movement.concatenate([edge, maxima, edge], 0))
    wins = algebra.equal(value, load(padded, [algebra.checked(rank, padded.shape[0]), column]))
    firsts = _by_rank(compose, ranks, count, (width,), length, where(wins, item, length), MIN)
    none = compose.tabulate((ONE,), lambda _: const(0, indices.dtype))
    rows = compose.read(movement.concatenate([indices, none], 0))
    return compose.read(indexing.read(rows, indexing.along_axis(rows, firsts, 0)))


def embedding_bag_kernel(
    compose: Composer, *args: object, padding_idx: int = -1, **kwargs: object
) -> list[Buffer]:
    """The form beneath `embedding_bag`, in which a padding index of -1 means none."""
    padding = args[8] if len(args) > 8 else padding_idx
    lower: Lowering = embedding_bag
    results = lower(compose, *args[:8], **kwargs, padding_idx=None if padding == -1 else padding)
    assert isinstance(results, list)
    return results


BAGS: dict[str, Lowering] = {
    "_embedding_bag.default": embedding_bag_kernel,
    "_embedding_bag_forward_only.default": embedding_bag_kernel,
    "embedding_bag.default": embedding_bag,
    "embedding_bag.padding_idx": embedding_bag,
    "segment_reduce.default": segment_reduce,
}
