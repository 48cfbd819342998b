"""Finds the nodes whose types or numbers eager PyTorch refuses. Tracing lets many of them pass."""

import warnings
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from strew.frontends.aten import dense
from strew.frontends.aten.slices import SLICES

# Stands for a number that only a run shows. Types too narrow for it are left to PyTorch to check.
_UNKNOWN_NUMBER = 2**40


def is_refused(node: Node, name: str) -> bool:
    """Tries the operator on tiny tensors. One that fails is left to PyTorch, which will raise."""
    if name in dense.VIEWS or (name in SLICES and name != "copy.default") or "unpool" in name:
        return False  # their numbers are positions, which mean nothing for other shapes
    # PyTorch checks the value of a fill only if there are several elements.
    extent = 2 if name in dense.LOWERINGS else 1

    def sample(source: Node) -> Any:
        like = source.meta["val"]
        if not isinstance(like, torch.Tensor):
            return 0 if name == "bincount.default" else _UNKNOWN_NUMBER
        shape = [n if isinstance(n, int) and n < 2 else extent for n in like.shape]
        return torch.zeros(shape, dtype=like.dtype, device=like.device)

    with _disable_current_modes(), warnings.catch_warnings(action="ignore"):
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), sample)
        try:
            if name in dense.FILLS:
                like = node.meta["val"]
                torch.full([extent], dense.FILLS[name].value(args), dtype=like.dtype, device="cpu")
            else:
                node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, IndexError, TypeError, ValueError, OverflowError):
            return True
    return False
