"""Strew: a compiler for tensor indexing."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from strew import process as process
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
    from strew import torch_scatter as torch_scatter
    from strew.arrays.calls import get_num_threads, release_memory, set_num_threads
    from strew.arrays.elements import gather_elements, gather_nd, scatter_elements, scatter_nd, take
    from strew.arrays.prepared import Prepared, prepare
    from strew.arrays.segments import propagate, segment_reduce, segment_softmax
    from strew.arrays.subscripts import at
    from strew.optimizer.api import optimize
    from strew.runtime.session import Session

__all__ = [
    "BadIndexError",
    "DTypeError",
    "InputError",
    "MismatchError",
    "ModelError",
    "Prepared",
    "Session",
    "StrewError",
    "TooLargeError",
    "at",
    "backend",
    "gather_elements",
    "gather_nd",
    "get_num_threads",
    "optimize",
    "prepare",
    "propagate",
    "release_memory",
    "scatter_elements",
    "scatter_nd",
    "segment_reduce",
    "segment_softmax",
    "set_num_threads",
    "take",
]

# Loaded on first use, so that importing Strew costs nothing.
_SUBMODULES = ("backend", "torch", "torch_scatter")
_MEMBERS = {
    "arrays.calls": "get_num_threads release_memory set_num_threads",
    "arrays.elements": "gather_elements gather_nd scatter_elements scatter_nd take",
    "arrays.prepared": "Prepared prepare",
    "arrays.segments": "propagate segment_reduce segment_softmax",
    "arrays.subscripts": "at",
    "optimizer.api": "optimize",
    "runtime.session": "Session",
}
_HOMES = {name: f"strew.{home}" for home, names in _MEMBERS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"strew.{name}")
    if name in _HOMES:
        return globals().setdefault(name, getattr(importlib.import_module(_HOMES[name]), name))
    raise AttributeError(f"module 'strew' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
