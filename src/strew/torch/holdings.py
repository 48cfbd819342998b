"""What a module holds: its weights, and its attributes with all that lies inside them.

Each thing has a dotted name as in a `state_dict`, such as `layers.0.cache.keys`.
"""

import collections
import contextlib
import copy
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch

_REGISTRIES = frozenset(["_parameters", "_buffers", "_modules"])
_MACHINERY = frozenset(vars(torch.nn.Module())) - _REGISTRIES
_LIBRARIES = sys.stdlib_module_names | {"torch"}

Container = MutableMapping[Any, Any] | list[Any] | collections.deque[Any]


class _Attributes(MutableMapping[str, Any]):
    """`vars`, for an object that keeps attributes in slots."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __iter__(self) -> Iterator[str]:
        members = (m for kind in type(self._owner).__mro__ for m in vars(kind).values())
        slots = [m.__name__ for m in members if isinstance(m, types.MemberDescriptorType)]
        names = [*getattr(self._owner, "__dict__", ()), *slots]
        return (name for name in names if hasattr(self._owner, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, name: str) -> Any:
        return getattr(self._owner, name)

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)

    def __copy__(self) -> dict[str, Any]:
        return dict(self)


def leaves(module: torch.nn.Module) -> dict[str, Any]:
    found: dict[str, Any] = {}
    _walk(module, found.setdefault)
    return found


def tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in leaves(module).items() if isinstance(leaf, torch.Tensor)}


def tensor(module: torch.nn.Module, held: dict[str, Any], name: str) -> Any:
    """A layer that is used twice is held under its first name, and a trace may give any."""
    return held[name] if name in held else operator.attrgetter(name)(module)


def replace(module: torch.nn.Module, new: Callable[[str, torch.Tensor], torch.Tensor]) -> None:
    _walk(module, lambda name, leaf: new(name, leaf) if isinstance(leaf, torch.Tensor) else leaf)


@contextlib.contextmanager
def restored(module: torch.nn.Module) -> Iterator[None]:
    """Undoes every assignment, but no write into a tensor."""
    saved = [(part, copy.copy(part)) for part in _walk(module, lambda _, leaf: leaf)]
    try:
        yield
    finally:
        for part, before in saved:
            if _identities(part) != _identities(before):
                part.clear()
                (part.update if isinstance(part, MutableMapping) else part.extend)(before)


def _entries(part: Container) -> Iterable[tuple[Any, Any]]:
    return part.items() if isinstance(part, MutableMapping) else enumerate(part)


def _identities(part: Container) -> list[tuple[Any, int]]:
    return [(key, id(item)) for key, item in _entries(part)]


def _has_own_attributes(value: object) -> bool:
    """A cache object has. The insides of a logger or a function are not the module's."""
    if isinstance(value, torch.nn.Module | types.SimpleNamespace):
        return True
    has_any = hasattr(value, "__dict__") or bool(getattr(value, "__slots__", None))
    if isinstance(value, type | torch.Tensor) or not has_any:
        return False
    return type(value).__module__.partition(".")[0] not in _LIBRARIES


def _walk(module: torch.nn.Module, new: Callable[[str, Any], Any]) -> list[Container]:
    """Put `new(name, leaf)` in the place of each leaf. Gives the containers on the way."""
    seen: dict[int, Container] = {}

    def visit(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, tuple):
            items = [visit(item, (*path, position)) for position, item in enumerate(value)]
            is_same = all(map(operator.is_, items, value))
            return value if is_same else getattr(value, "_make", type(value))(items)
        if isinstance(value, dict | list | collections.deque):
            part: Container = value
        elif _has_own_attributes(value):
            part = _Attributes(value) if getattr(value, "__slots__", ()) else vars(value)
        else:
            return new(".".join(map(str, path)), value)
        if id(value) not in seen:
            seen[id(value)] = part
            is_module = isinstance(value, torch.nn.Module)
            for key, item in list(_entries(part)):
                if not (is_module and key in _MACHINERY):
                    result = visit(item, path if is_module and key in _REGISTRIES else (*path, key))
                    if result is not item:
                        part[key] = result
        return value

    visit(module, ())
    return list(seen.values())
