"""The one node type of the IR, and the tensors that it reads.

Nodes are immutable and interned: two expressions are equal when they are the same object.
Build them with `algebra`, which simplifies; `node` here does not.
"""

from __future__ import annotations

import enum
import functools
import weakref
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from strew import process
from strew.ir import dtypes
from strew.ir.dtypes import INT64, DType


class Op(enum.IntEnum):
    CONST = enum.auto()  # payload: an int, or the bytes of any other scalar
    VAR = enum.auto()  # a loop variable; payload: its position; args: its extent
    DIM = enum.auto()  # payload: (buffer, axis)
    ITEM = enum.auto()  # one element, known before a loop starts; payload: (buffer, flat position)
    LOAD = enum.auto()  # payload: the buffer; args: one coordinate per axis
    CHECKED = enum.auto()  # args: (index, extent); raises if outside; payload: negative ones wrap
    SUM = enum.auto()  # int64 only; args: monomials; payload: (coefficients, constant)
    PRODUCT = enum.auto()  # int64 only
    BROADCAST = enum.auto()  # the extent that several extents broadcast to
    WHERE = enum.auto()  # evaluates both sides
    CASE = enum.auto()  # evaluates only the side that it takes
    CAST = enum.auto()
    BITS = enum.auto()  # a float32, read as a uint32
    FLOAT = enum.auto()  # the reverse
    ADD = enum.auto()
    SUB = enum.auto()
    MUL = enum.auto()
    DIV = enum.auto()  # integers round toward zero
    FLOORDIV = enum.auto()
    MOD = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    NEG = enum.auto()
    ABS = enum.auto()
    SQRT = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    EQ = enum.auto()
    NOT = enum.auto()
    # Made by schedules, never by front ends.
    FOLD = enum.auto()  # args: (initial, variable, start, stop, term); payload: (Op, in lanes)
    PARAM = enum.auto()  # a kernel's scalar argument; payload: (number, is nonnegative)
    TASK = enum.auto()  # the number of the running piece of a split loop


@functools.cache
def _mask(ops: tuple[Op, ...]) -> int:
    return sum(1 << op for op in ops)


_VARYING = _mask((Op.VAR, Op.LOAD, Op.CHECKED, Op.TASK))


class Value:
    """Anything that flows between statements. Only a `Buffer` can be looked into."""

    def __init__(self, name: str, serial: int = 0) -> None:
        self.name = name
        # Orders the terms of sums, so that the same program always gives the same text.
        self.serial = serial

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class Groups(NamedTuple):
    """Of a vector of ids: the positions `order[offsets[s]:offsets[s + 1]]` hold the id `s`."""

    offsets: Buffer
    order: Buffer | None = None  # None if the ids ascend


class Buffer(Value):
    """A tensor of known type and rank. An extent of None gets its own symbol."""

    def __init__(
        self, name: str, dtype: DType, shape: Iterable[Expr | None], serial: int = 0
    ) -> None:
        super().__init__(name, serial)
        self.dtype = dtype
        # For coordinates of a mask's elements, its shape: row `k` holds values below extent `k`.
        self.points_into: Shape | None = None
        self.ascends = False  # known to be in order along the last axis
        self.groups: Groups | None = None
        self.strides: Shape | None = None  # in elements; None if dense and row-major
        self.order: tuple[int, ...] | None = None  # of its axes by falling stride; only a hint
        self.shows_units = False  # an extent of 1 is a constant, so its symbols never are 1
        self.shape = tuple(
            node(Op.DIM, (), INT64, (self, axis)) if extent is None else extent
            for axis, extent in enumerate(shape)
        )

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def axes_in_memory(self) -> tuple[int, ...]:
        """From the outermost."""
        return self.order or tuple(range(self.rank))

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if all(extent.op is Op.CONST for extent in self.shape):
            return tuple(extent.payload for extent in self.shape)
        return None


class Expr:
    """A scalar expression. `variables` holds the loop variables that it depends on."""

    __slots__ = (
        "__weakref__",
        "args",
        "depth",
        "dtype",
        "interval",
        "op",
        "ops",
        "order",
        "payload",
        "size",
        "variables",
    )

    def __init__(self, op: Op, args: tuple[Expr, ...], dtype: DType, payload: Any) -> None:
        self.op, self.args, self.dtype, self.payload = op, args, dtype, payload
        self.interval: tuple[int, int] | None = None  # filled in by `bounds`
        operands = () if op is Op.VAR else args
        self.size: int = 1 + sum(operand.size for operand in operands)
        self.depth: int = 1
        self.ops: int = 1 << op
        self.variables: frozenset[Expr] = frozenset([self] if op is Op.VAR else [])
        for operand in operands:
            self.ops |= operand.ops
            if operand.depth >= self.depth:
                self.depth = operand.depth + 1
            if not operand.variables <= self.variables:
                self.variables |= operand.variables
        if op is Op.FOLD:
            self.variables -= {args[1]}
        form, identity = _order_of(op, payload)
        self.order: tuple[int, int] = (
            hash((int(op), form, *(operand.order[0] for operand in operands))),
            hash((identity, *(arg.order[1] for arg in args))),
        )

    def has(self, *ops: Op) -> bool:
        """Whether this node or one below it is of one of these kinds."""
        return bool(self.ops & _mask(ops))

    @property
    def extent(self) -> Expr:
        """A variable's number of values."""
        return self.args[0]

    @property
    def limit(self) -> Expr | None:
        """The extent that this is known to be an index into."""
        if self.op in (Op.VAR, Op.CHECKED):
            return self.args[-1]
        if self.op is Op.LOAD and self.payload.points_into and self.args[0].op is Op.CONST:
            extent: Expr = self.payload.points_into[self.args[0].payload]
            return extent
        return None

    @property
    def scalar(self) -> Any:
        """A constant as a NumPy scalar."""
        if isinstance(self.payload, bytes):
            return np.frombuffer(self.payload, self.dtype)[0]
        return self.dtype.type(dtypes.wrap_integer(self.payload, self.dtype))

    @property
    def is_invariant(self) -> bool:
        """Whether dimensions and items alone decide the value."""
        return not self.ops & _VARYING

    def __repr__(self) -> str:
        shown = [] if self.payload is None else [repr(self.payload)]
        return f"{self.op.name}({', '.join([*shown, *map(repr, self.args)])})"


Shape = tuple[Expr, ...]

_interned: weakref.WeakValueDictionary[Hashable, Expr] = weakref.WeakValueDictionary()
_interning = process.Lock()


def node(op: Op, args: tuple[Expr, ...], dtype: DType, payload: Hashable = None) -> Expr:
    # The key holds ids, not nodes: a buffer's shape can name the buffer, and a strong
    # reference from this table would keep that cycle alive.
    identity = payload
    if op is Op.LOAD:
        identity = id(payload)
    elif op in (Op.DIM, Op.ITEM) and isinstance(payload, tuple):
        identity = id(payload[0]), payload[1]
    key = op, tuple(map(id, args)), dtype, identity
    found = _interned.get(key)
    if found is None:
        # A weak table looks and then stores, and another thread could come between the two.
        found = _interning.call(_interned.setdefault, key, Expr(op, args, dtype, payload))
    return found


def _order_of(op: Op, payload: Any) -> tuple[Hashable, int]:
    """Sort keys that are the same in every process: one blind to buffers, and one not."""
    if op is Op.LOAD:
        return 0, payload.serial
    if op in (Op.DIM, Op.ITEM):
        return payload[1], payload[0].serial
    if isinstance(payload, bytes):
        return int.from_bytes(payload, "little"), 0
    return (0 if payload is None else payload), 0


def const(value: Any, dtype: DType = INT64) -> Expr:
    if dtype == dtypes.BOOL:
        return node(Op.CONST, (), dtype, int(bool(value)))
    if dtype == INT64:  # unbounded: proofs work with true integers
        return node(Op.CONST, (), dtype, int(value))
    if dtypes.is_integer(dtype):
        return node(Op.CONST, (), dtype, dtypes.wrap_integer(int(value), dtype))
    with np.errstate(all="ignore"):
        return node(Op.CONST, (), dtype, np.asarray(value).astype(dtype).tobytes())


ZERO, ONE = const(0), const(1)
TRUE, FALSE = const(True, dtypes.BOOL), const(False, dtypes.BOOL)


def variable(position: int, extent: Expr) -> Expr:
    return node(Op.VAR, (extent,), INT64, position)


def variables(shape: Iterable[Expr]) -> Shape:
    """The loop variables that run over a shape. Equal shapes share them."""
    return tuple(variable(position, extent) for position, extent in enumerate(shape))


def load(buffer: Buffer, coords: Iterable[Expr]) -> Expr:
    """An element of a buffer. The caller has proved or checked the coordinates."""
    placed = zip(coords, buffer.shape, buffer.strides or [ONE] * buffer.rank, strict=True)
    args = tuple(
        ZERO if (extent is ONE or stride is ZERO) and not at.has(Op.CHECKED) else at
        for at, extent, stride in placed
    )
    return node(Op.LOAD, args, buffer.dtype, buffer)


def walk(*roots: Expr, holding: int = -1) -> Iterator[Expr]:
    """Every distinct node under the roots, operands first. Extents of variables are included.

    Only the nodes whose `ops` meet the mask `holding` are entered.
    """
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        current, finished = stack.pop()
        if finished:
            yield current
        elif current.ops & holding and current not in seen:
            seen.add(current)
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))


def find(op: Op, *roots: Expr) -> list[Expr]:
    # `ops` leaves out the extents of variables, and those hold only what is invariant.
    holding = 1 << op if 1 << op & _VARYING else _mask((op, Op.VAR))
    return [found for found in walk(*roots, holding=holding) if found.op is op]


def loaded(*roots: Expr) -> list[Buffer]:
    """The buffers that the expressions read, each once, in order of use."""
    return list(dict.fromkeys(found.payload for found in find(Op.LOAD, *roots)))


def symbols(*roots: Expr) -> list[Expr]:
    return [found for found in walk(*roots) if found.op in (Op.DIM, Op.ITEM)]
