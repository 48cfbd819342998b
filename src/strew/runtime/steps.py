"""What a plan is made of, and the step that runs one of our own kernels."""

import functools
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from strew.backends.shared.actions import Action, IndexFault
from strew.backends.shared.compiler import Compiler
from strew.errors import BadIndexError, ModelError, TooLargeError, at_node
from strew.ir import host, interpreter
from strew.ir.expr import Buffer, Expr, Op, Value, find, loaded, symbols
from strew.ir.host import Env
from strew.ir.polynomial import product
from strew.ir.program import Program
from strew.ir.statements import Gather, Loop, Requirement, described, shown_in
from strew.passes.fusion import Fused

# A symbol, with the value whose shape or contents give it, and the axis or flat position there.
Binding = tuple[Expr, Value, int]

# Sets of sizes that the kernels of a plan remember, in all and at least each. One takes about 1 kB.
_REMEMBERED_SIZES, _LEAST_REMEMBERED = 4096, 32


class Step(Protocol):
    def __call__(self, env: Env) -> None:
        """Add this step's results to the state of a run."""


def bind(bindings: Iterable[Binding], env: Env) -> None:
    for symbol, source, position in bindings:
        array = env[source]
        env[symbol] = (
            array.shape[position] if symbol.op is Op.DIM else int(array.reshape(-1)[position])
        )


class Chain:
    """Steps in order. After each, some symbols become known, and some values are dropped."""

    def __init__(
        self, outputs: Sequence[Value], made: Container[Value], copy: Callable[[Any], Any]
    ) -> None:
        self.links: list[tuple[Step, list[Binding], list[Value]]] = []
        self._outputs, self._copy = outputs, copy
        # The caller's own arrays, weights and repeats are copied, so that every result is its own.
        firsts = {output: position for position, output in reversed(list(enumerate(outputs)))}
        self.copied = [k for k, out in enumerate(outputs) if out not in made or firsts[out] < k]

    def __call__(self, env: Env) -> list[Any]:
        for step, bindings, dead in self.links:
            step(env)
            if bindings:
                bind(bindings, env)
            for value in dead:
                del env[value]
        results = [env[output] for output in self._outputs]
        for position in self.copied:
            results[position] = self._copy(results[position])
        return results


def last_uses(
    uses: Sequence[Sequence[Value]], made: Container[Value], outputs: Iterable[Value]
) -> list[list[Value]]:
    """For each step, the values that a step made and that nothing needs after it."""
    seen, dead = set(outputs), []
    for used in reversed(uses):
        dead.append([value for value in dict.fromkeys(used) if value in made and value not in seen])
        seen.update(used)
    return dead[::-1]


def symbols_of(fused: Fused) -> list[Expr]:
    """Every dimension and item that must be known to run a kernel, or to explain its failure."""
    exprs = [expr for loop in (*fused.loops, *fused.parts) for expr in described(loop)]
    exprs += [expr for requirement, _ in fused.requires for expr in shown_in(requirement)]
    for buffer in (*fused.reads, fused.out):
        exprs += [*(() if buffer is fused.out else buffer.shape), *(buffer.strides or ())]
    return symbols(*exprs)


class IndexReport:
    """Finds the first bad index among some statements, and raises an error that names it."""

    def __init__(self, program: Program, parts: Sequence[Loop], through: Iterable[Loop]) -> None:
        inlined = set(through)
        self.checks = [
            (part.label, [program.resolve(e, inlined.__contains__) for e in _indices_in(part)])
            for part in parts
            if any(expr.has(Op.CHECKED) for expr in part.expressions)
        ]

    def __call__(self, env: Env) -> None:
        for label, exprs in self.checks:
            try:
                interpreter.check_indices(exprs, env)
            except BadIndexError as error:
                raise at_node(error, label) from None


def _indices_in(loop: Loop) -> list[Expr]:
    return find(Op.CHECKED, *loop.expressions)


class KernelStep:
    def __init__(
        self,
        fused: Fused,
        program: Program,
        compiler: Compiler,
        *,
        spare: frozenset[Buffer],
        requires: Sequence[tuple[Requirement, str]],
        share: float = 0,
        unverified: Sequence[Buffer] = (),
    ) -> None:
        """`unverified` are the tensors whose shapes another runtime decided.

        `share` is its part of the sizes that its plan may remember.
        """
        self._capacity = max(share * _REMEMBERED_SIZES, _LEAST_REMEMBERED)
        loop, epilogue = (
            _detached(part) if part else None for part in (fused.loop, fused.epilogue)
        )
        assert loop is not None and (epilogue is None or isinstance(epilogue, Gather))
        self._runner = compiler.compile(loop, epilogue, spare)
        self._label = loop.label
        self._check = host.checker(requires) if requires else None
        self._indices = IndexReport(program, fused.parts, through=fused.parts)
        self._on_host = compiler.machine.on_host
        self._unverified = list(unverified)
        self._shapes = [host.evaluator(buffer.shape) for buffer in unverified]
        self._points = host.evaluator([product(*(var.extent for var in loop.domain))])
        needed = symbols_of(fused)
        self._sizes = operator.itemgetter(*needed) if needed else lambda _: ()
        self._bound: dict[object, list[Action]] = {}

    def __call__(self, env: Env) -> None:
        sizes = self._sizes(env)
        try:
            actions = self._bound.get(sizes)
            if actions is None:
                if len(self._bound) >= self._capacity:
                    self._bound.clear()
                actions = self._bound[sizes] = self.bind(env)
            for action in actions:
                action(env)
        except IndexFault:
            self._report(env)
            raise
        except MemoryError as error:
            raise TooLargeError(f"{self._label}: {error}") from error

    def bind(self, env: Env) -> list[Action]:
        if self._check is not None:
            self._check(env)
        actions: list[Action] = [
            functools.partial(self._verify, buffer, shape(env))
            for buffer, shape in zip(self._unverified, self._shapes, strict=True)
        ]
        if self._points(env) == (0,):  # an empty loop would never look at its indices
            actions.append(self._report)
        return actions + self._runner.bind(env)

    def _report(self, env: Env) -> None:
        read = loaded(*(index for _, indices in self._indices.checks for index in indices))
        self._indices({**env, **{b: self._on_host(env[b]) for b in read if b in env}})

    def _verify(self, buffer: Buffer, shape: tuple[int, ...], env: Env) -> None:
        """Kernels trust the analysis with their memory, so a wrong inference must stop here."""
        array = env[buffer]
        if array.shape != shape or array.dtype != buffer.dtype:
            raise ModelError(
                f"{self._label}: {buffer.name!r} is {array.dtype} {list(array.shape)}, "
                f"but the graph implies {buffer.dtype} {list(shape)}"
            )


def _detached(loop: Loop) -> Loop:
    """Without the front end's node, which would keep the whole model and its weights alive."""
    return replace(loop, origin=None)
