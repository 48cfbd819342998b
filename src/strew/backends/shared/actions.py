"""Running is in two stages. Binding does all that sizes alone decide, and gives actions, which can
be repeated on any arrays of those sizes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from strew.ir.dtypes import Array, DType
from strew.ir.expr import Buffer, Value
from strew.ir.host import Env

Job = Callable[..., int]  # takes arrays, and gives nonzero for a fault
Action = Callable[[Env], object]
Replay = Callable[[list[Any]], Sequence[Any] | None]

# A replay releases nothing before its end.
_MAX_HELD_BYTES = 1 << 20


class Memory(Protocol):
    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any: ...

    def maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]: ...

    def result_maker(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
        """For an array that only kernels touch before the caller gets it."""


class Runner(Protocol):
    def bind(self, sizes: Env) -> list[Action]:
        """The actions that add a loop's result to a run whose symbols have these values."""


class IndexFault(Exception):
    """A kernel met an index out of range, and stopped before using it."""


@dataclass(slots=True)
class Allocate:
    out: Buffer
    shape: tuple[int, ...]
    memory: Memory

    def __call__(self, env: Env) -> None:
        if self.out not in env:  # a caller may have given its own array for the result
            env[self.out] = self.memory.empty(self.shape, self.out.dtype)


@dataclass(slots=True)
class Alias:
    out: Buffer
    source: Buffer

    def __call__(self, env: Env) -> None:
        env[self.out] = env[self.source]


@dataclass(slots=True)
class Release:
    buffers: Iterable[object]

    def __call__(self, env: Env) -> None:
        for buffer in self.buffers:
            env.pop(buffer, None)


class Operands:
    """The buffers of a kernel, in the order of its arguments."""

    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers, self.arrays = buffers, _picker(buffers)


@dataclass(slots=True)
class Launch:
    job: Job
    operands: Operands

    def __call__(self, env: Env) -> None:
        if self.job(*self.operands.arrays(env)):
            raise IndexFault


class Choice:
    """Runs `then` if the kernel that ends `test` reports a fault, and `otherwise` if not.

    An arm is bound when it is first taken. `guess` holds the last outcome, for a replay.
    """

    def __init__(
        self,
        test: list[Action],
        scratch: Buffer,
        then: Callable[[], list[Action]],
        otherwise: Callable[[], list[Action]],
        guess: list[bool],
    ) -> None:
        self.test, self._scratch, self.guess = test, scratch, guess
        self.arms = functools.cache(otherwise), functools.cache(then)

    def __call__(self, env: Env) -> None:
        try:
            perform(self.test, env)
            holds = False
        except IndexFault:
            holds = True
        del env[self._scratch]
        self.guess[:] = [holds]
        perform(self.arms[holds](), env)


def _picker(keys: Sequence[object]) -> Callable[[Any], Any]:
    return operator.itemgetter(*keys, keys[0])  # with a single key, it would not give a tuple


def perform(actions: Iterable[Action], env: Env) -> None:
    for action in actions:
        action(env)


def replay(
    actions: Iterable[Action], inputs: Sequence[Value], outputs: Sequence[Value]
) -> Replay | None:
    """The same work at the least cost for a call, if it is only kernels and little scratch.

    The function takes over a list of the inputs. It gives None for a fault, or for a choice that
    goes the other way this time, and otherwise a sequence that starts with the outputs.
    """
    slots = {value: slot for slot, value in enumerate(inputs)}
    allocations: list[Allocate] = []
    launches = []
    for action, status in _guessed(actions):
        if isinstance(action, Allocate):
            if action.out not in slots:
                slots[action.out] = len(inputs) + len(allocations)
                allocations.append(action)
        elif isinstance(action, Alias):
            slots[action.out] = slots[action.source]
        elif isinstance(action, Launch):
            places = [slots[buffer] for buffer in action.operands.buffers]
            launches.append((action.job, _picker(places), status))
        elif not isinstance(action, Release):
            return None
    kept, makers, scratch = [slots[output] for output in outputs], [], 0
    for slot, new in enumerate(allocations, len(inputs)):
        maker = new.memory.result_maker if slot in kept else new.memory.maker
        makers.append(maker(new.shape, new.out.dtype))
        scratch += 0 if slot in kept else math.prod(new.shape) * new.out.dtype.itemsize
    if scratch > _MAX_HELD_BYTES:
        return None
    results = _picker(kept)

    def run(arrays: list[Array]) -> Any:
        for make in makers:
            arrays.append(make())
        for job, pick, status in launches:
            if job(*pick(arrays)) != status:
                return None
        return results(arrays)

    return run


def _guessed(actions: Iterable[Action]) -> Iterator[tuple[Action, int]]:
    """With each choice made as it last was, and the status that each kernel must then give."""
    for action in actions:
        if isinstance(action, Choice):
            (holds,), (*preparing, test) = action.guess, action.test
            yield from _guessed(preparing)
            yield test, int(holds)
            yield from _guessed(action.arms[holds]())
        else:
            yield action, 0
