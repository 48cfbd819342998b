"""Makes every update of a module's tensors one that `torch.export` records.

It records writes into buffers and parameters. It loses or refuses assignments, writes into other
tensors, and all that goes through `.data`. So while the module is traced, each tensor that such an
update reaches has a stand-in: a new buffer, which is written to at the end of the call.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.onnx._internal.exporter import _capture_strategies as capturing
from torch.utils import _pytree

from strew.torch import eager, holdings

_DATA: Any = torch.Tensor.data


class LostUpdate(BaseException):
    """Ends a trace at once. The exporter would take an Exception as a reason to try another way."""


@dataclass
class StandIn:
    names: list[str]  # of the places that hold one tensor, both before a call and after it
    original: torch.Tensor
    is_written: bool = False  # in place, so that a view of it would change too
    misfit: str | None = None  # what the tensor becomes, if not one of its shape and type


@contextlib.contextmanager
def watching(module: torch.nn.Module) -> Iterator[None]:
    """Raises LostUpdate if a traced call assigns to a place that held a tensor, or to `.data`."""

    def memory(tensor: torch.Tensor) -> object:
        return tensor.untyped_storage() if tensor.layout is torch.strided else None

    @contextlib.contextmanager
    def watch() -> Iterator[None]:
        before = [(name, held, memory(held)) for name, held in holdings.tensors(module).items()]
        yield
        after = holdings.tensors(module)
        if any(after.get(name) is not old or memory(old) is not was for name, old, was in before):
            raise LostUpdate

    with holdings.restored(module), _around_calls(module, watch):
        yield


def find(module: torch.nn.Module, inputs: eager.Inputs) -> dict[str, StandIn]:
    """A stand-in for each tensor that an eager call changes, by the name of its buffer."""
    originals = holdings.tensors(module)
    with eager.calling(module) as call:
        result = call(inputs)
    found: dict[tuple[int, int], StandIn] = {}
    for name in filter(originals.__contains__, result.changed):
        key = id(originals[name]), id(result.held.get(name))
        found.setdefault(key, StandIn([], originals[name])).names.append(name)
    return {f"strew_state_{serial}": stand_in for serial, stand_in in enumerate(found.values())}


@contextlib.contextmanager
def installed(module: torch.nn.Module, stand_ins: dict[str, StandIn]) -> Iterator[None]:
    @contextlib.contextmanager
    def redirect() -> Iterator[None]:
        # Copies, since a result may be the old value, which the final write must not reach.
        with torch.inference_mode(False):  # whose tensors have no version
            copies = {buffer: module.get_buffer(buffer).clone() for buffer in stand_ins}
        places = {name: copies[buffer] for buffer in copies for name in stand_ins[buffer].names}
        # The tracer's own hook follows assignments to the root module's buffers, and to no others.
        hooks = torch.nn.modules.module._global_buffer_registration_hooks
        with holdings.restored(module):
            holdings.replace(module, places.get)
            with mock.patch.dict(hooks, clear=True), _TracedData() as data:
                yield
            after = holdings.leaves(module)
        for buffer, stand_in in stand_ins.items():
            old, new = copies[buffer], data.current(after.get(stand_in.names[0]))
            stand_in.is_written, stand_in.misfit = old._version > 0, _misfit(old, new)
            if not stand_in.misfit and (stand_in.is_written or new is not old):
                module.get_buffer(buffer).copy_(new.detach())

    with (
        holdings.restored(module),
        _around_calls(module, redirect),
        mock.patch.object(
            capturing, "CAPTURE_STRATEGIES", [capturing.TorchExportNonStrictStrategy]
        ),
    ):
        for buffer, stand_in in stand_ins.items():
            module._buffers[buffer] = stand_in.original.detach().clone()
        yield


def _misfit(old: torch.Tensor, new: Any) -> str | None:
    if not isinstance(new, torch.Tensor):
        return f"{new!r:.40}"
    fits = new.dtype == old.dtype and statically_known_true(sym_eq(new.shape, old.shape))
    return None if fits else f"{new.dtype} {list(new.shape)}"


class _TracedData(torch.overrides.TorchFunctionMode):
    """Spells `.data` in operators, since the tracer sees neither its reading nor its assignment."""

    def __init__(self) -> None:
        super().__init__()
        self._assigned: dict[torch.Tensor, torch.Tensor] = {}

    def current(self, value: Any) -> Any:
        return self._assigned.get(value, value) if isinstance(value, torch.Tensor) else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DATA.__set__:
            self._assigned[args[0]] = self.current(args[1]).detach()
            return None
        if self._assigned:
            args, kwargs = _pytree.tree_map(self.current, (args, kwargs))
        return args[0].detach() if func == _DATA.__get__ else func(*args, **kwargs or {})


@contextlib.contextmanager
def _around_calls(
    module: torch.nn.Module, context: Callable[[], contextlib.AbstractContextManager[None]]
) -> Iterator[None]:
    """By hooks, since a wrapper would change the weights' names and the call's signature."""
    entered: list[contextlib.AbstractContextManager[None]] = []

    def enter(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():  # a strict trace would trace the hooks too
            entered.append(contextlib.nullcontext() if entered else context())
            entered[-1].__enter__()

    def leave(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            entered.pop().__exit__(None, None, None)

    with (
        module.register_forward_pre_hook(enter, prepend=True),
        module.register_forward_hook(leave, always_call=True),
    ):
        yield
