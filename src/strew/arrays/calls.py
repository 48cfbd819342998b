"""Runs a lowering on arrays. A call like an earlier one costs one lookup before its kernels."""

import operator
import sys
from typing import Any

from numpy import ndarray

from strew.arrays import frameworks, operands
from strew.arrays.plans import Bound, Form, Lowering, memory, recent, remember
from strew.backends.cpu import threads
from strew.backends.cpu.machine import Cpu
from strew.errors import DTypeError
from strew.ir.dtypes import Array
from strew.runtime import forking


def set_num_threads(count: int | None) -> None:
    """For the array functions, and for sessions opened later. None restores the default."""
    threads.set_default_count(count)
    recent.clear()


def get_num_threads() -> int:
    return threads.default_count()


def release_memory() -> None:
    """Give back the memory that the array functions keep for later results."""
    memory.release()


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
    key, wrap = [lowering, options, numbers, in_place, False], None
    arrays: list[Array] = []
    for name, array in given.items():
        if type(array) is not ndarray:
            if not arrays and frameworks.is_torch(array):
                if not array.is_cpu:
                    return _on_device(lowering, options, numbers, given, in_place)
                wrap, key[4] = operands.as_tensor, True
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
        with forking.gate:
            bound = bound or _first(tuple(key), list(given), arrays)
            results = bound(arrays)
    assert bound is not None
    if bound.results == 1:
        return wrap(results[0]) if wrap else results[0]
    return tuple(map(wrap, results[: bound.results]) if wrap else results[: bound.results])


def _on_device(*arguments: Any) -> Any:
    from strew.arrays import devices  # it imports PyTorch and Triton

    return devices.run(*arguments)


def cpu(is_torch: bool, lowering: Lowering | None = None) -> Cpu:
    """Tensors are worked on by PyTorch's own threads, unless ours were set to another number."""
    count, openmp = threads.default_count(), None
    if is_torch and (not threads.is_chosen() or count == sys.modules["torch"].get_num_threads()):
        openmp = frameworks.torch_openmp()
    return Cpu(threads.pool(count, openmp), getattr(lowering, "memory", memory))


def _first(key: tuple[Any, ...], names: list[str], arrays: list[Array]) -> Bound:
    """Replaces those of the arrays that kernels cannot read."""
    lowering, options, numbers, in_place, is_torch = key[:5]
    given, arrays[:] = list(arrays), map(operands.addressable, arrays, names)
    forms = dict(zip(names, map(_form, arrays), strict=True))
    bound = Bound(lowering, options, numbers, forms, in_place, cpu(is_torch, lowering))
    return remember(key, bound) if all(map(operator.is_, given, arrays)) else bound


def _form(array: Array) -> Form:
    steps = tuple(stride // array.itemsize for stride in array.strides)
    return Form(array.dtype, array.shape, None if array.flags.c_contiguous else steps)
