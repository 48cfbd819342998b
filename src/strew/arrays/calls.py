"""Runs a lowering on arrays. A call like an earlier one costs one lookup before its kernels."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from numpy import ndarray

from strew import process
from strew.arrays import frameworks, operands
from strew.arrays.plans import Bound, Form, Lowering, memory, recent, remember
from strew.backends.cpu import threads
from strew.backends.cpu.machine import Cpu
from strew.errors import DTypeError
from strew.ir.dtypes import Array


def set_num_threads(count: int | None) -> None:
    """For the array functions, and for sessions opened later. None restores the default."""
    threads.set_default_count(count)
    recent.clear()


def get_num_threads() -> int:
    return threads.default_count()


def release_memory() -> None:
    """Give back the memory that the array functions keep for later results."""
    memory.release()
    if "torch" in sys.modules:
        _tensor_memory().memory.release()


def call(
    lowering: Lowering, options: tuple[Any, ...], numbers: tuple[int, ...], given: dict[str, Any]
) -> Any:
    """The result is of the first argument's kind."""
    if frameworks.is_watched(given.values()):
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
    key: list[Any] = [lowering, options, numbers, in_place, 0]
    wrap: Callable[[Any], Any] | None = None
    arrays: list[Any] = []
    for name, array in given.items():
        if type(array) is not ndarray:
            if not arrays and frameworks.is_torch(array):
                if not array.is_cpu:
                    return _on_device(lowering, options, numbers, given, in_place)
                # Asking also applies PyTorch's setting to a thread that has not used it yet.
                wrap, key[4] = _tensor_memory().result_of, sys.modules["torch"].get_num_threads()
            if operands.is_plain_tensor(array):  # a replay reads it as it is
                arrays.append(array)
                key += name, array.dtype, array.shape, array.stride()
                continue
            array = operands.converted(array, name, arrays, "replace" in options)
        arrays.append(array)
        key += name, array.dtype, array.shape, array.strides
    try:
        bound = recent.get(tuple(key))
    except TypeError:
        raise DTypeError(f"options must be numbers or strings, got {options}") from None
    results = bound and bound.replay and bound.replay(arrays)
    if not results:
        if bound is None and wrap and frameworks.is_triton_forced():
            return _on_device(lowering, options, numbers, given, in_place)
        bound, results = process.unforked(_run_steps, bound, key, list(given), arrays)
    assert bound is not None
    if "out" in given:
        return given["out"]
    if bound.results == 1:
        return wrap(results[0]) if wrap else results[0]
    return tuple(map(wrap, results[: bound.results]) if wrap else results[: bound.results])


@functools.cache
def _tensor_memory() -> ModuleType:
    from strew.arrays import tensor_memory  # it imports PyTorch

    return tensor_memory


def _run_steps(
    bound: Bound | None, key: list[Any], names: list[str], given: list[Any]
) -> tuple[Bound, Sequence[Array]]:
    arrays = [a if type(a) is ndarray else operands.viewed(a) for a in given[: len(names)]]
    bound = bound or _first(tuple(key), names, arrays)
    return bound, bound(arrays)


def _on_device(*arguments: Any) -> Any:
    from strew.arrays import devices  # it imports PyTorch and Triton

    return devices.run(*arguments)


def cpu(is_torch: bool, recycles: bool = True) -> Cpu:
    """Tensors are worked on by PyTorch's own threads, unless ours were set to another number."""
    count = threads.default_count()
    if not is_torch:
        return Cpu(threads.pool(count), memory)
    theirs = sys.modules["torch"].get_num_threads()
    count = count if threads.is_chosen() else min(count, theirs)
    is_borrowed = count > 1 and (count == theirs or not threads.is_chosen())
    pool = threads.pool(count, frameworks.torch_openmp() if is_borrowed else None)
    return Cpu(pool, _tensor_memory().memory if recycles else _tensor_memory().fresh_memory)


def _first(key: tuple[Any, ...], names: list[str], arrays: list[Array]) -> Bound:
    """Replaces those of the arrays that kernels cannot read."""
    lowering, options, numbers, in_place, torch_threads = key[:5]
    given, arrays[:] = list(arrays), map(operands.addressable, arrays, names)
    forms = dict(zip(names, map(_form, arrays), strict=True))
    machine = cpu(bool(torch_threads), getattr(lowering, "recycles", True))
    bound = Bound(lowering, options, numbers, forms, in_place, machine)
    return remember(key, bound) if all(map(operator.is_, given, arrays)) else bound


def _form(array: Array) -> Form:
    steps = tuple(stride // array.itemsize for stride in array.strides)
    return Form(array.dtype, array.shape, None if array.flags.c_contiguous else steps)
