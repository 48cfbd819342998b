"""The functions of the torch_scatter package.

Segments come as an `index` that broadcasts to the source, or an `indptr` that need not cover it.
"""

from collections.abc import Sequence

from strew.errors import InputError
from strew.frontends.numpy.arguments import check_leading
from strew.ir import algebra, indexing, movement, reductions
from strew.ir.algebra import cast, less, where
from strew.ir.composer import Composer
from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, ZERO, Buffer, Expr, Op, Shape, const, load, variables
from strew.ir.facts import element
from strew.ir.movement import Read
from strew.ir.polynomial import difference, total
from strew.ir.reductions import MAX, MEAN, MIN, SUM
from strew.ir.segments import Segments, ids_from_offsets, ranks

_WITH_ARG = {"argmin": MIN, "argmax": MAX}
_STD_EPSILON = 1e-6  # the package adds it to the count


def _by_index(compose: Composer, shape: Shape, axis: int, index: Buffer, size: Expr) -> Segments:
    indexing.check_index_type(index, "index")
    check_leading(compose, "index", index.shape, shape[axis:] if index.rank == 1 else shape)
    return Segments(compose, shape, axis, index, size)


def _pointer_axis(compose: Composer, src: Buffer, indptr: Buffer) -> int:
    indexing.check_index_type(indptr, "indptr")
    if not 0 < indptr.rank <= src.rank:
        raise InputError(f"indptr must have from 1 to {src.rank} axes, got {indptr.rank}")
    check_leading(compose, "indptr", indptr.shape[:-1], src.shape)
    return indptr.rank - 1


def _ranks(compose: Composer, indptr: Buffer, length: Expr) -> Buffer:
    """0 before the first segment, then 1 for the first, and so on."""
    if indptr.rank > 1:
        return ranks(compose, indptr, length)
    ends = [compose.tabulate((ONE,), lambda _, end=end: end) for end in (ZERO, length)]
    inner = compose.map(lambda offset: cast(offset, INT64), indptr)
    padded = compose.read(movement.concatenate([ends[0], inner, ends[1]], 0), "indptr")
    return ids_from_offsets(compose, compose.offsets(padded, length), length)


def _reduced(segments: Segments, src: Buffer, axis: int, reduce: str) -> Sequence[Buffer]:
    if reduce in _WITH_ARG:
        return segments.winners(element(src), _WITH_ARG[reduce], src.shape[axis])
    return [segments.reduce(element(src), reductions.named(reduce))]


def scatter(
    compose: Composer, reduce: str, dim: int, number: float, size: Expr, src: Buffer, index: Buffer
) -> Sequence[Buffer]:
    """`number` is `eps`, or what a standard deviation takes off the count."""
    axis, value = movement.normalize_axis(dim, src.rank), element(src)
    segments = _by_index(compose, src.shape, axis, index, algebra.maximum(size, ZERO))
    if reduce == "softmax":
        return [segments.softmax(value)]
    if reduce == "log_softmax":
        return [segments.log_softmax(value, number)]
    if reduce == "logsumexp":
        return [segments.logsumexp(value, 0, number)]
    if reduce == "std":
        return _deviations(compose, segments, value, int(number))
    return _reduced(segments, src, axis, reduce)


def _deviations(compose: Composer, segments: Segments, value: Expr, lost: int) -> list[Buffer]:
    """The standard deviations. Where they are 0, so is their gradient."""
    wide = algebra.widened(value)
    distance = algebra.sub(wide, segments.own(segments.reduce(wide, MEAN)))
    squares = segments.reduce(algebra.mul(distance, distance), SUM)
    count = cast(algebra.maximum(difference(segments.counts(), const(lost)), ONE), wide.dtype)
    count = algebra.add(count, const(_STD_EPSILON, wide.dtype))
    root = algebra.apply(Op.SQRT, algebra.div(element(squares), count))
    out = compose.read(Read(squares.shape, cast(root, value.dtype)))

    def slope(gradient: Buffer) -> Expr:
        spread, zero = cast(element(out), wide.dtype), const(0, wide.dtype)
        is_flat = algebra.equal(spread, zero)
        divisor = algebra.mul(where(is_flat, count, spread), count)
        scale = where(is_flat, zero, algebra.div(cast(element(gradient), wide.dtype), divisor))
        scales = compose.read(Read(out.shape, scale))
        return cast(algebra.mul(distance, segments.own(scales)), value.dtype)

    return [segments.with_slope(out, value, slope)]


def segment_csr(compose: Composer, reduce: str, src: Buffer, indptr: Buffer) -> list[Buffer]:
    axis, entries = _pointer_axis(compose, src, indptr), indptr.shape[-1]
    ids = _ranks(compose, indptr, src.shape[axis])
    segments = Segments(compose, src.shape, axis, ids, total(entries, ONE))
    count = algebra.maximum(difference(entries, ONE), ZERO)
    return [compose.narrow(out, axis, ONE, count) for out in _reduced(segments, src, axis, reduce)]


def gather_coo(compose: Composer, src: Buffer, index: Buffer) -> list[Buffer]:
    if not 0 < index.rank <= src.rank:
        raise InputError(f"index must have from 1 to {src.rank} axes, got {index.rank}")
    axis = index.rank - 1
    shape = (*src.shape[:axis], index.shape[axis], *src.shape[axis + 1 :])
    value = _by_index(compose, shape, axis, index, src.shape[axis]).own(src)
    return [compose.read(Read(shape, value, narrows=True))]


def gather_csr(
    compose: Composer, length: Expr, src: Buffer, indptr: Buffer, base: Buffer | None = None
) -> list[Buffer]:
    """Positions outside every segment keep `base`, or are 0."""
    axis, entries = _pointer_axis(compose, src, indptr), indptr.shape[-1]
    count, length = src.shape[axis], algebra.maximum(length, ZERO)
    message = "indptr must have one entry more than the {} of src, got {}"
    segments = algebra.maximum(difference(entries, ONE), ZERO)  # none without any entry, too
    compose.require(algebra.equal(count, segments), message, count, entries)
    shape = (*src.shape[:axis], length, *src.shape[axis + 1 :])
    rank = load(_ranks(compose, indptr, length), variables(shape)[: axis + 1])
    nearest = algebra.maximum(difference(algebra.minimum(rank, count), ONE), ZERO)
    coords = list(variables(shape))
    coords[axis] = algebra.checked(nearest, count)
    outside = const(0, src.dtype) if base is None else element(compose.conform(base, shape))
    is_inside = algebra.minimum(less(ZERO, rank), less(rank, entries))
    value = where(is_inside, load(src, coords), cast(outside, src.dtype))
    return [compose.read(Read(shape, value))]
