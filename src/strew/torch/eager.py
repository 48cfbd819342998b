"""Runs a module in eager PyTorch, and leaves it and its inputs as they were."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree

from strew.errors import InputError

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_MACHINERY = frozenset(vars(torch.nn.Module()))


def run(
    module: torch.nn.Module, inputs: Inputs, changes: Callable[[str], bool], widened: bool = False
) -> list[Any]:
    """The flattened outputs, in float64 if `widened`. `changes` says which weights it writes to."""
    weights = dict((*module.named_parameters(), *module.named_buffers()))
    shared = {id(tensor) for name, tensor in weights.items() if not changes(name)}
    copies: dict[int, torch.Tensor] = {}

    def own(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in copies:
            wide = value.double() if widened and value.is_floating_point() else value
            copies[id(value)] = wide.clone() if wide is value and id(value) not in shared else wide
        return copies[id(value)]

    with torch.no_grad(), torch.random.fork_rng(devices=[]), _borrowed(module, own):
        args, kwargs = _pytree.tree_map(
            lambda x: own(x) if isinstance(x, torch.Tensor) else copy.copy(x), inputs
        )
        try:
            outputs = module(*args, **kwargs)
        except Exception as error:
            raise InputError(f"eager PyTorch refuses the example inputs: {error}") from error
    leaves: list[Any] = _pytree.tree_leaves(outputs)
    return leaves


@contextlib.contextmanager
def _borrowed(module: torch.nn.Module, own: Callable[[Any], Any]) -> Iterator[None]:
    """Caches and counters are plain attributes, so those are set aside along with the weights."""
    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        for attributes, before in saved:
            for name in (before.keys() - _MACHINERY) | {"_parameters", "_buffers"}:
                attributes[name] = _pytree.tree_map(own, before[name])
        yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
