"""Runs a lowering on arrays. A call like an earlier one costs one lookup before its kernels."""

import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from strew.arrays import operands
from strew.arrays.operands import Tensor
from strew.arrays.plans import Layout, Lowering, Plan, Signature, plan_for
from strew.backends.cpu import threads
from strew.errors import StrewError, at_node
from strew.ir.dtypes import Array
from strew.ir.host import Env
from strew.runtime import forking

_MAX_RECENT = 4096

_recent: dict[Hashable, tuple[Plan, Env]] = {}


def set_num_threads(count: int | None) -> None:
    """For the array functions, and for sessions opened later. None restores the default."""
    threads.set_default_count(count)
    _recent.clear()


def get_num_threads() -> int:
    return threads.default_count()


def call(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    tensors: dict[str, Tensor],
    in_place: bool = False,
) -> Any:
    """The result is of the first tensor's kind. It is written to "out", if that is among them."""
    key, arrays = [lowering, options, numbers, in_place], []
    for name, tensor in tensors.items():
        array = tensor if type(tensor) is np.ndarray else operands.as_array(tensor, name)
        arrays.append(array)
        key += name, array.dtype, array.shape, array.strides
    with forking.gate:
        try:
            plan, symbols = _recent[tuple(key)]
        except KeyError:
            usable = list(map(operands.addressable, arrays, tensors))
            plan = _plan(
                lowering, options, numbers, dict(zip(tensors, usable, strict=True)), in_place
            )
            symbols = plan.symbols(numbers, usable)
            if all(map(operator.is_, arrays, usable)):
                if len(_recent) >= _MAX_RECENT:
                    _recent.clear()
                _recent[tuple(key)] = plan, symbols
            arrays = usable
        env = symbols.copy()
        env.update(zip(plan.buffers, arrays))  # noqa: B905 (a keyword doubles its cost)
        results = plan.run(env)
    for first in tensors.values():
        if type(first) is not np.ndarray:
            results = list(map(operands.as_tensor, results))
        break
    return results[0] if plan.is_single else results


def _plan(
    lowering: Lowering,
    options: tuple[Hashable, ...],
    numbers: tuple[int, ...],
    arrays: dict[str, Array],
    in_place: bool,
) -> Plan:
    label = lowering.__name__

    def planned(is_exact: bool) -> Plan:
        layouts = tuple((name, Layout.of(array, is_exact)) for name, array in arrays.items())
        signature = Signature(label, lowering, options, len(numbers), layouts, in_place)
        return plan_for(signature, threads.default_count())

    try:
        return planned(is_exact=False)
    except StrewError as error:
        failure = error
    try:
        planned(is_exact=True)  # its message has extents where the other has symbols
    except StrewError as error:
        failure = error
    raise at_node(failure, label)
