"""Strew: a compiler for tensor indexing."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from strew.errors import (
    BadIndexError,
    DTypeError,
    InputError,
    MismatchError,
    ModelError,
    StrewError,
    TooLargeError,
)

# ONNX Runtime reports usage over the network unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from strew import backend
    from strew import torch as torch
    from strew.optimizer.api import optimize
    from strew.runtime.session import Session

__all__ = [
    "BadIndexError",
    "DTypeError",
    "InputError",
    "MismatchError",
    "ModelError",
    "Session",
    "StrewError",
    "TooLargeError",
    "backend",
    "optimize",
]

# Loaded on first use, so that importing Strew costs nothing.
_SUBMODULES = ("backend", "torch")
_HOMES = {"Session": "strew.runtime.session", "optimize": "strew.optimizer.api"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"strew.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'strew' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
