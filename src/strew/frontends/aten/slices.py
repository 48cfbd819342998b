"""Writes through views: what assignments to slices and diagonals become in an exported program."""

from strew.errors import InputError
from strew.frontends.aten.arguments import Lowering, Number, Scalar, number, tensor
from strew.ir import algebra, boxes, indexing, movement, subscripts
from strew.ir.composer import Composer
from strew.ir.expr import ZERO, Buffer, Op, const, load, variables
from strew.ir.indexing import Selection
from strew.ir.movement import Read, normalize_axis
from strew.ir.polynomial import difference, total
from strew.ir.reductions import REPLACE


def _replaced(compose: Composer, self: Buffer, selection: Selection, src: Buffer) -> Buffer:
    if src.dtype != self.dtype:
        src = compose.map(lambda value: algebra.cast(value, self.dtype), src)
    return compose.write(indexing.write(self, selection, src, REPLACE))


def copy(compose: Composer, self: Buffer, src: Scalar, non_blocking: bool = False) -> Buffer:
    value = subscripts.assigned(compose, tensor(compose, src, self.dtype), self.shape)
    return compose.read(Read(self.shape, algebra.cast(value, self.dtype)))


def slice_scatter(
    compose: Composer,
    self: Buffer,
    src: Buffer,
    dim: int = 0,
    start: Number | None = None,
    end: Number | None = None,
    step: Number = 1,
) -> Buffer:
    axis, stride = normalize_axis(dim, self.rank), number(compose, step)
    compose.require(algebra.less(ZERO, stride), "the step is {}, but must be positive", stride)
    first, stop = (None if bound is None else number(compose, bound) for bound in (start, end))
    cut = subscripts.Slice(first, stop, stride)
    if stride.op is not Op.CONST:
        return _interleaved(compose, self, src, axis, cut)
    selection = subscripts.select(compose, self, [*[subscripts.WHOLE] * axis, cut])
    return _replaced(compose, self, selection, src)


def _interleaved(
    compose: Composer, self: Buffer, src: Buffer, axis: int, cut: subscripts.Slice
) -> Buffer:
    """With a step that only a run shows, each place looks up the old row or the new one."""
    extent = self.shape[axis]
    span = cut.span(extent)
    shape = (*self.shape[:axis], span.count, *self.shape[axis + 1 :])
    if src.rank != self.rank:
        raise InputError(f"src has rank {src.rank}, expected {self.rank}")
    compose.require(
        movement.same_shape(src.shape, shape), "src has shape {}, expected {}", src.shape, shape
    )
    updates = compose.tabulate(shape, lambda *p: algebra.cast(load(src, p), self.dtype))
    both = compose.read(movement.concatenate([self, updates], axis))
    sources = compose.tabulate((extent,), lambda place: boxes.source_of(place, span, extent))
    return compose.read(indexing.read(both, indexing.along_axis(both, sources, axis)))


def select_scatter(compose: Composer, self: Buffer, src: Buffer, dim: int, index: Number) -> Buffer:
    axis = normalize_axis(dim, self.rank)
    shape = self.shape[:axis] + self.shape[axis + 1 :]
    place = algebra.checked(number(compose, index), self.shape[axis])
    domain = variables(shape)
    return _replaced(compose, self, Selection(shape, (*domain[:axis], place, *domain[axis:])), src)


def _diagonal(self: Buffer, offset: int, dim1: int, dim2: int) -> Selection:
    starts = {
        normalize_axis(dim1, self.rank): const(max(-offset, 0)),
        normalize_axis(dim2, self.rank): const(max(offset, 0)),
    }
    if len(starts) == 1:
        raise InputError(f"a diagonal needs two axes, but {dim1} and {dim2} are the same")
    rooms = (difference(self.shape[axis], start) for axis, start in starts.items())
    others = [axis for axis in range(self.rank) if axis not in starts]
    shape = (*(self.shape[axis] for axis in others), algebra.maximum(algebra.minimum(*rooms), ZERO))
    *outer, along = variables(shape)
    coords = dict(zip(others, outer, strict=True))
    coords.update((axis, total(start, along)) for axis, start in starts.items())
    return Selection(shape, tuple(coords[axis] for axis in range(self.rank)))


def diagonal(
    compose: Composer, self: Buffer, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Buffer:
    return compose.read(indexing.read(self, _diagonal(self, offset, dim1, dim2)))


def diagonal_scatter(
    compose: Composer, self: Buffer, src: Buffer, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Buffer:
    return _replaced(compose, self, _diagonal(self, offset, dim1, dim2), src)


SLICES: dict[str, Lowering] = {
    "copy.default": copy,
    "diagonal.default": diagonal,
    "diagonal_copy.default": diagonal,
    "diagonal_scatter.default": diagonal_scatter,
    "select_scatter.default": select_scatter,
    "slice_scatter.default": slice_scatter,
}
