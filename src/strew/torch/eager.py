"""Runs a module in eager PyTorch, and leaves it and its inputs as they were."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree

from strew.errors import InputError
from strew.torch import holdings

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_PLAIN = bool | int | float | str


@dataclass(frozen=True)
class Call:
    """What a call left behind, until the next one. Inputs and outputs are flattened."""

    inputs: list[Any]
    outputs: list[Any]
    held: dict[str, Any]
    changed: list[str]  # the names of what the calls so far have assigned or written to


@contextlib.contextmanager
def calling(module: torch.nn.Module, widened: bool = False) -> Iterator[Callable[[Inputs], Call]]:
    """For successive calls, on copies of the module's tensors. In float64 if `widened`."""

    def call(inputs: Inputs) -> Call:
        own = _copier(widened)
        args, kwargs = _pytree.tree_map(
            lambda x: own(x) if isinstance(x, torch.Tensor) else copy.copy(x), inputs
        )
        given = _pytree.tree_leaves((args, kwargs))
        try:
            outputs = module(*args, **kwargs)
        except Exception as error:
            raise InputError(f"eager PyTorch refuses the example inputs: {error}") from error
        held = holdings.leaves(module)
        changed = [name for name in before | held if has_changed(name, held)]
        return Call(given, _pytree.tree_leaves(outputs), held, changed)

    def has_changed(name: str, held: dict[str, Any]) -> bool:
        old, new = before.get(name), held.get(name)
        if old is not new:
            return not (isinstance(old, _PLAIN) and type(old) is type(new) and old == new)
        # A write through `.data` is not counted in the version.
        return name in versions and (
            held[name]._version != versions[name] or _differ(originals[name], held[name])
        )

    with (
        torch.inference_mode(False),  # whose tensors have no version
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        holdings.restored(module),
    ):
        originals, copied = holdings.tensors(module), _copier(widened)
        holdings.replace(module, lambda _, tensor: copied(tensor))
        before = holdings.leaves(module)
        versions = {name: before[name]._version for name in originals}
        yield call


def _copier(widened: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    """Tensors that share memory get copies that do."""
    copies: dict[torch.Tensor, torch.Tensor] = {}
    storages: dict[int, Any] = {}

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):
            return copy.deepcopy(tensor)
        if tensor not in copies:
            plain = tensor.detach()
            wide = plain.double() if widened and plain.is_floating_point() else plain
            own = copy.deepcopy(plain, storages) if wide is plain else wide
            if type(own) is not type(tensor):  # a parameter
                own = torch.Tensor._make_subclass(type(tensor), own, tensor.requires_grad)
            own.__dict__ = vars(tensor) | vars(own)
            copies[tensor] = own
        return copies[tensor]

    return copied


def _differ(original: torch.Tensor, own: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(original) or original.layout is not torch.strided:
        return False
    if original.dtype != own.dtype or original.untyped_storage().device.type == "meta":
        return False
    return not torch.equal(original, own) and (
        original.shape != own.shape
        or not torch.allclose(original, own, rtol=0, atol=0, equal_nan=True)
    )


@contextlib.contextmanager
def on_one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
