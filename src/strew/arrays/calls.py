"""Runs a lowering on arrays. A call like an earlier one costs one lookup before its kernels."""

import contextlib
import operator
import sys
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from strew.arrays import operands
from strew.arrays.plans import Layout, Lowering, Plan, Signature, memory, plan_for
from strew.backends.cpu import threads
from strew.backends.cpu.actions import Replay
from strew.errors import DTypeError, StrewError, at_node
from strew.ir.dtypes import Array
from strew.ir.host import Env
from strew.runtime import forking

_MAX_RECENT = 4096


@dataclass(slots=True)
class _Recent:
    plan: Plan
    symbols: Env
    is_repeated: bool = False
    replay: Replay | None = None


_recent: dict[Hashable, _Recent] = {}


def set_num_threads(count: int | None) -> None:
    """For the array functions, and for sessions opened later. None restores the default."""
    threads.set_default_count(count)
    _recent.clear()


def get_num_threads() -> int:
    return threads.default_count()


def release_memory() -> None:
    """Give back the memory that the array functions keep for later results."""
    memory.release()


def call(
    lowering: Lowering, options: tuple[Any, ...], numbers: tuple[int, ...], given: dict[str, Any]
) -> Any:
    """The result is of the first argument's kind."""
    if operands.is_watched(given.values()):
        from strew.arrays import operators  # it imports PyTorch

        results = operators.call(lowering.__name__, options, numbers, given)
        return results[0] if len(results) == 1 else tuple(results)
    return run(lowering, options, numbers, given)


def run(
    lowering: Lowering,
    options: tuple[Any, ...],
    numbers: tuple[int, ...],
    given: dict[str, Any],
    in_place: bool = False,
) -> Any:
    """Unseen by PyTorch. The result is written to "out", if that is given."""
    key, wrap = [lowering, options, numbers, in_place, False], None
    arrays: list[Array] = []
    for name, array in given.items():
        if type(array) is not ndarray:
            if not arrays and operands.is_torch(array):
                wrap, key[4] = operands.as_tensor, True
            array = operands.converted(array, name, arrays, "replace" in options)
        arrays.append(array)
        key += name, array.dtype, array.shape, array.strides
    try:
        recent = _recent.get(tuple(key))
    except TypeError:
        raise DTypeError(f"options must be numbers or strings, got {options}") from None
    results = recent and recent.replay and recent.replay(arrays)
    if not results:
        named = dict(zip(given, arrays, strict=False))
        with forking.gate:
            recent = _again(recent) if recent else _first(tuple(key), named)
            env = recent.symbols.copy()
            env.update(zip(recent.plan.buffers, named.values(), strict=True))
            results = recent.plan.run(env)
    assert recent is not None
    if len(recent.plan.results) == 1:
        return wrap(results[0]) if wrap else results[0]
    own = results[: len(recent.plan.results)]
    return tuple(map(wrap, own) if wrap else own)


def pool_for(is_torch: bool) -> threads.Pool:
    """Tensors are worked on by PyTorch's own threads, unless ours were set to another number."""
    count = threads.default_count()
    if is_torch and (not threads.is_chosen() or count == sys.modules["torch"].get_num_threads()):
        return threads.pool(count, operands.torch_openmp())
    return threads.pool(count)


def _first(key: tuple[Any, ...], arrays: dict[str, Array]) -> _Recent:
    """Replaces those of the arrays that kernels cannot read."""
    lowering, options, numbers, in_place, is_torch = key[:5]
    usable = {name: operands.addressable(array, name) for name, array in arrays.items()}
    plan = _plan(lowering, options, numbers, usable, in_place, pool_for(is_torch))
    recent = _Recent(plan, plan.symbols(numbers, list(usable.values())))
    if all(map(operator.is_, arrays.values(), usable.values())):
        if len(_recent) >= _MAX_RECENT:
            _recent.clear()
        _recent[key] = recent
    arrays.update(usable)
    return recent


def _again(recent: _Recent) -> _Recent:
    if not recent.is_repeated:
        recent.is_repeated = True
        with contextlib.suppress(StrewError, MemoryError):  # the run itself will report it
            recent.replay = recent.plan.run.replay(recent.symbols, recent.plan.buffers)
    return recent


def _plan(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    arrays: dict[str, Array],
    in_place: bool,
    pool: threads.Pool,
) -> Plan:
    label = lowering.__name__
    is_long = any(extent >= 2**31 for array in arrays.values() for extent in array.shape)

    def planned(is_exact: bool) -> Plan:
        layouts = tuple((name, Layout.of(array, is_exact)) for name, array in arrays.items())
        signature = Signature(label, lowering, options, len(numbers), layouts, in_place, is_long)
        return plan_for(signature, pool)

    try:
        return planned(is_exact=False)
    except StrewError as error:
        failure = error
    try:
        planned(is_exact=True)  # its message has extents where the other has symbols
    except StrewError as error:
        failure = error
    raise at_node(failure, label)
