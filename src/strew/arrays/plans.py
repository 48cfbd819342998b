"""The compiled form of an array function, for one signature: types, ranks and layouts."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from strew.backends.cpu.memory import Memory
from strew.backends.shared.actions import Replay
from strew.backends.shared.compiler import Compiler
from strew.backends.shared.machine import Machine
from strew.errors import StrewError, at_node
from strew.ir import movement
from strew.ir.composer import Composer
from strew.ir.dtypes import INT64, DType
from strew.ir.expr import ZERO, Buffer, Expr, Op, const, node
from strew.ir.host import Env
from strew.ir.program import Program
from strew.ir.statements import Loop
from strew.passes.fusion import index_checks
from strew.passes.layout import follow_strides
from strew.runtime.routine import Routine

Lowering = Callable[..., Buffer | Sequence[Buffer]]

_MAX_PLANS = 1024

_MAX_RECENT = 4096

memory = Memory()
recent: dict[Hashable, "Bound"] = {}


class Layout(NamedTuple):
    """All that a plan knows of an array."""

    dtype: DType
    shape: tuple[int | None, ...]  # as a rule, only extents of 1 are known
    repeats: tuple[bool, ...] | None = None  # which strides are 0; None if dense and row-major
    order: tuple[int, ...] | None = None  # of its axes in memory, if they are transposed


class Form(NamedTuple):
    """An array without its elements."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in elements; None if dense and row-major

    def layout(self, is_exact: bool) -> Layout:
        shape = tuple(extent if is_exact or extent == 1 else None for extent in self.shape)
        if (strides := self.strides) is None:
            return Layout(self.dtype, shape)
        moving = [axis for axis, step in enumerate(strides) if step and self.shape[axis] > 1]
        order = movement.with_moved(len(shape), sorted(moving, key=lambda a: -abs(strides[a])))
        repeats = tuple(not step for step in strides)
        return Layout(self.dtype, shape, repeats, None if order == tuple(sorted(order)) else order)


class Signature(NamedTuple):
    label: str
    lowering: Lowering
    options: tuple[Hashable, ...]
    numbers: int
    layouts: tuple[tuple[str, Layout], ...]  # "out", if there, is last
    in_place: bool = False  # "out" is the first array
    has_long_axes: bool = False


class Traced:
    """The program of a signature."""

    def __init__(self, signature: Signature) -> None:
        self.program = program = Program()
        program.has_long_axes = signature.has_long_axes
        given = program.buffer("numbers", INT64, [None])
        self._numbers = [_item(given, k) for k in range(signature.numbers)]
        named = {name: _buffer(program, name, layout) for name, layout in signature.layouts}
        self._arrays = list(named.values())
        out = named.pop("out", None)
        compose = Composer(program, signature.label)
        results = signature.lowering(compose, *signature.options, *self._numbers, **named)
        self.results = [results] if isinstance(results, Buffer) else list(results)
        self.buffers = list(named.values())
        program.inputs, program.outputs = list(self.buffers), list(self.results)
        if out is not None:
            self._write_to(out, program)

    def _write_to(self, out: Buffer, program: Program) -> None:
        """Every index is checked first, so that a bad one leaves `out` as it was."""
        (result,), write = self.results, program.statements.pop()
        assert isinstance(write, Loop) and write.out is result
        for check in index_checks(write, program):
            program.add(replace(check, requires=write.requires, operands=write.operands))
            program.outputs.append(check.out)
        program.statements.append(write)
        result.strides, result.order = out.strides, out.order
        self.buffers.append(result)

    def extents(self, numbers: Sequence[int], arrays: Sequence[Any]) -> Env:
        env: Env = dict(zip(self._numbers, numbers, strict=True))
        for buffer, array in zip(self._arrays, arrays, strict=True):
            pairs = zip(buffer.shape, array.shape, strict=True)
            env.update(pair for pair in pairs if pair[0].op is not Op.CONST)
        return env

    def symbols(self, numbers: Sequence[int], forms: Sequence[Form]) -> Env:
        env = self.extents(numbers, forms)
        for buffer, form in zip(self._arrays, forms, strict=True):
            pairs = zip(buffer.strides or (), form.strides or (), strict=True)
            env.update(pair for pair in pairs if pair[0] is not ZERO)
        return env


class Plan(Traced):
    def __init__(self, signature: Signature, machine: Machine) -> None:
        super().__init__(signature)
        donated = frozenset(self.buffers[: signature.in_place])
        self.routine = Routine(
            follow_strides(self.program, self.buffers), Compiler(machine), donated
        )


traced_for = functools.lru_cache(_MAX_PLANS)(Traced)
_plan_for = functools.lru_cache(_MAX_PLANS)(Plan)


class Bound:
    """A plan, for arrays of these very forms."""

    def __init__(
        self,
        lowering: Lowering,
        options: tuple[Hashable, ...],
        numbers: tuple[int, ...],
        forms: dict[str, Form],
        in_place: bool,
        machine: Machine,
    ) -> None:
        self.plan = _plan(lowering, options, numbers, forms, in_place, machine)
        self.results = len(self.plan.results)
        self.replay: Replay | None = None  # from the second call on, if there is one
        self._symbols, self._calls = self.plan.symbols(numbers, list(forms.values())), 0

    def __call__(self, arrays: Sequence[Any]) -> Sequence[Any]:
        self._calls += 1
        if self._calls == 2:
            with contextlib.suppress(StrewError, MemoryError):  # the run itself will report it
                self.replay = self.plan.routine.replay(self._symbols, self.plan.buffers)
        env = self._symbols.copy()
        env.update(zip(self.plan.buffers, arrays, strict=False))
        return self.plan.routine.run(env)


def remember(key: Hashable, bound: Bound) -> Bound:
    if len(recent) >= _MAX_RECENT:
        recent.clear()
    recent[key] = bound
    return bound


def _plan(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    forms: dict[str, Form],
    in_place: bool,
    machine: Machine,
) -> Plan:
    label = lowering.__name__
    is_long = any(extent >= 2**31 for form in forms.values() for extent in form.shape)

    def planned(is_exact: bool) -> Plan:
        layouts = tuple((name, form.layout(is_exact)) for name, form in forms.items())
        signature = Signature(label, lowering, options, len(numbers), layouts, in_place, is_long)
        return _plan_for(signature, machine)

    try:
        return planned(is_exact=False)
    except StrewError as error:
        failure = error
    try:
        planned(is_exact=True)  # its message has extents where the other has symbols
    except StrewError as error:
        failure = error
    raise at_node(failure, label)


def _item(source: Buffer, position: int) -> Expr:
    return node(Op.ITEM, (), INT64, (source, position))


def _buffer(program: Program, name: str, layout: Layout) -> Buffer:
    buffer = program.buffer(
        name, layout.dtype, (None if n is None else const(n) for n in layout.shape)
    )
    buffer.shows_units, buffer.order = True, layout.order
    if layout.repeats is not None:
        steps = program.buffer(f"{name}.strides", INT64, [None])
        buffer.strides = tuple(
            ZERO if repeats else _item(steps, axis) for axis, repeats in enumerate(layout.repeats)
        )
    return buffer
