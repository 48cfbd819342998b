"""Adds one operator to a program, in as many statements as it takes."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

from strew.errors import InputError
from strew.ir import algebra, movement
from strew.ir.dtypes import INT64
from strew.ir.expr import ONE, Buffer, Expr, Shape, const, load, loaded, variables
from strew.ir.facts import element
from strew.ir.indexing import Write
from strew.ir.movement import Read, Span
from strew.ir.polynomial import product
from strew.ir.program import Program
from strew.ir.statements import Offsets, Requirement, Scan, Sweep


class Composer:
    """Each method adds a statement and gives its result."""

    def __init__(self, program: Program, label: str, origin: object = None) -> None:
        self.program, self._label, self._origin = program, label, origin
        self._pending: list[Requirement] = []
        self.standing: list[Requirement] = []  # every statement carries these

    @property
    def wraps_ids(self) -> bool:
        """Whether a negative index wraps even where it should raise, as it must in ONNX."""
        return self.program.is_for_graph

    def apart(self) -> "Composer":
        """For statements that are added to the program later, if at all."""
        return Composer(self.program.emptied(), self._label, self._origin)

    def labelled(self, label: str) -> "Composer":
        """For another operator of the same program."""
        other = Composer(self.program, label, self._origin)
        other.standing = self.standing
        return other

    def require(self, condition: Expr, message: str, *shown: Expr | Shape) -> None:
        """A condition on dimensions, which the next read or write carries."""
        self.require_all([Requirement(condition, message, shown)])

    def require_all(self, requires: Iterable[Requirement]) -> None:
        self._pending += requires
        self.program.check(self._pending)

    def _conditions(self, own: Iterable[Requirement]) -> tuple[Requirement, ...]:
        self.require_all(own)
        requires, self._pending = (*self._pending, *self.standing), []
        return requires

    def read(self, read: Read, name: str = "out") -> Buffer:
        out = self.program.buffer(name, read.value.dtype, read.shape)
        read = Read(read.shape, read.value, self._conditions(read.requires), read.narrows)
        self.program.add_read(out, read, self._label, tuple(loaded(read.value)), self._origin)
        return out

    def write(self, write: Write) -> Buffer:
        out = self.program.buffer("out", write.base.dtype, write.shape)
        operands = tuple(loaded(write.base, *write.coords, write.value))
        write = write.requiring(self._conditions(write.requires))
        self.program.add_write(out, write, self._label, operands, self._origin)
        return out

    def tabulate(self, shape: Shape, value: Callable[..., Expr]) -> Buffer:
        """`out[p] = value(*p)`"""
        return self.read(Read(shape, value(*variables(shape))))

    def map(self, compute: Callable[..., Expr], first: Buffer, *others: Buffer) -> Buffer:
        """Elementwise work on tensors of one shape."""
        return self.tabulate(
            first.shape, lambda *p: compute(*(load(source, p) for source in (first, *others)))
        )

    def conform(self, source: Buffer, shape: Shape) -> Buffer:
        """With other symbols for its extents. All that follows is conditional on their values."""
        message = "a tensor has shape {}, expected {}"
        if source.rank != len(shape):
            raise InputError(f"a tensor has rank {source.rank}, expected {len(shape)}")
        if source.shape == shape:
            return source
        fits = movement.same_shape(source.shape, shape)
        self.standing.append(Requirement(fits, message, (source.shape, shape)))
        return self.read(Read(shape, load(source, variables(shape))), source.name)

    def copy(self, source: Buffer) -> Buffer:
        return self.read(Read(source.shape, element(source)), source.name)

    def reshape(self, source: Buffer, shape: Shape) -> Buffer:
        is_same = shape == source.shape
        return source if is_same else self.read(movement.reshape(source, shape), source.name)

    def flatten(self, source: Buffer) -> Buffer:
        return self.reshape(source, (product(*source.shape),))

    def at_least_1d(self, source: Buffer) -> Buffer:
        return self.reshape(source, source.shape or (ONE,))

    def narrow(self, source: Buffer, axis: int, start: Expr, count: Expr) -> Buffer:
        return self.read(movement.take_spans(source, {axis: Span(start, ONE, count)}), source.name)

    def positions(self, mask: Buffer) -> Buffer:
        """The coordinates of a mask's elements, as [axes, count]."""
        shape = [const(mask.rank), self.program.count_of(mask)]
        out = self.program.buffer(mask.name, INT64, shape)
        self.program.add_positions(out, mask, self._label, self._origin)
        return out

    def running_sum(self, counts: Buffer) -> Buffer:
        """Along the last axis."""
        return self._sweep(Scan, counts)

    def offsets(self, given: Buffer, end: Expr) -> Buffer:
        """As int64, and checked to ascend from 0 to `end`."""
        return self._sweep(functools.partial(Offsets, end=end), given)

    def _sweep(self, make: Callable[..., Sweep], source: Buffer) -> Buffer:
        out = self.program.buffer(source.name, INT64, source.shape)
        sweep = make(out, variables(source.shape), algebra.cast(element(source), INT64))
        sweep = replace(sweep, label=self._label, operands=(source,), origin=self._origin)
        self.program.add(replace(sweep, requires=self._conditions(())))
        return out

    def item(self, source: Buffer) -> Expr:
        """The one element of an integer tensor."""
        numbers = self.program.scalars(source)
        assert numbers is not None
        return numbers[0]
