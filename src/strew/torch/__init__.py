"""Strew inside PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from strew.arrays import operators as operators  # a saved program needs them registered

if TYPE_CHECKING:
    from strew.torch.exporting import export
    from strew.torch.translation import translation_table

__all__ = ["export", "translation_table"]

# Loaded on first use, so that the torch.compile back end needs nothing of ONNX's.
_HOMES = {"export": "exporting", "translation_table": "translation"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
