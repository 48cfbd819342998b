"""The two operators, and the marker for everything else."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from strew.errors import InputError, StrewError
from strew.ir.expr import Buffer, Expr, Shape, Value, variables
from strew.ir.reductions import REPLACE, Reduction


@dataclass(frozen=True)
class Requirement:
    """A condition on dimensions. A statement means something only where its conditions hold."""

    condition: Expr
    message: str  # has one {} for each of `shown`
    shown: tuple[Expr | Shape, ...] = ()
    error: type[StrewError] = InputError


@dataclass(frozen=True, eq=False, kw_only=True)
class Statement:
    label: str = ""  # names the statement in errors and reports
    operands: tuple[Value, ...] = ()  # the inputs as the front end saw them
    origin: Any = None  # the front end's node, if its own runtime may compute this
    requires: tuple[Requirement, ...] = ()
    scope: object = None  # the branch or loop body that it is in; others cannot use its result

    @property
    def results(self) -> tuple[Value, ...]:
        raise NotImplementedError

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()


@dataclass(frozen=True, eq=False)
class Opaque(Statement):
    """Work that the IR does not describe."""

    outputs: tuple[Value, ...]

    @property
    def results(self) -> tuple[Value, ...]:
        return self.outputs


@dataclass(frozen=True, eq=False)
class Gather(Statement):
    """`out[p] = value(p)`. An indexing operator's value is one load; fusion grows it."""

    out: Buffer
    value: Expr
    narrows: bool = False  # some elements of the first operand may go unread
    measures: bool = False  # only the operands' shapes are read

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.out,)

    @property
    def domain(self) -> Shape:
        return variables(self.out.shape)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> "Gather":
        return replace(self, value=rewrite(self.value))


@dataclass(frozen=True, eq=False)
class Scatter(Statement):
    """`out[q] = base(q)`, then `out[coords(p)] reduce= value(p)` for each p in row-major order."""

    out: Buffer
    base: Expr  # over the variables of `out.shape`
    domain: Shape
    coords: Shape
    value: Expr
    reduce: Reduction = REPLACE
    include_self: bool = True

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.out,)

    @property
    def extents(self) -> Shape:
        return tuple(var.extent for var in self.domain)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.base, *self.coords, self.value)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> "Scatter":
        coords = tuple(map(rewrite, self.coords))
        return replace(self, base=rewrite(self.base), coords=coords, value=rewrite(self.value))


@dataclass(frozen=True, eq=False)
class Sweep(Statement):
    """One pass over the domain in row-major order, in which each step depends on the last."""

    out: Buffer
    domain: Shape
    value: Expr

    @property
    def results(self) -> tuple[Value, ...]:
        return (self.out,)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value,)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Self:
        return replace(self, value=rewrite(self.value))


class Positions(Sweep):
    """The points of the domain where `value` holds, in row-major order: one column of `out` each.

    Their number is the one extent that depends on data.
    """


class Scan(Sweep):
    """The running sum of an integer `value` along the last axis."""


@dataclass(frozen=True, eq=False)
class Offsets(Sweep):
    """A copy of a vector, which raises unless it ascends from 0 to `end`."""

    end: Expr

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.value, self.end)


Loop = Gather | Scatter | Sweep


def described(statement: Statement) -> list[Expr]:
    """Every expression in a statement, its shapes and conditions included."""
    found = list(statement.expressions)
    if isinstance(statement, Loop):
        found += statement.domain
    if isinstance(statement, Scatter):
        found += statement.out.shape
    for requirement in statement.requires:
        found += shown_in(requirement)
    return found


def shown_in(requirement: Requirement) -> list[Expr]:
    nested = (part if isinstance(part, tuple) else (part,) for part in requirement.shown)
    return [requirement.condition, *(expr for part in nested for expr in part)]
