"""What the package's functions share: the call, and `out=`."""

from typing import Any

import torch
from torch import Tensor

from strew.arrays.calls import call
from strew.arrays.operands import extent
from strew.arrays.prepared import size_of
from strew.errors import InputError
from strew.frontends.numpy import package

_NAMES = {"sum": "sum", "add": "sum", "mul": "prod", "mean": "mean", "min": "min", "max": "max"}


def reduction(name: str, src: Tensor, multiplies: bool = False) -> str:
    """Ours for the package's. A gradient goes to one extreme value, which must then be found."""
    if name not in _NAMES or (name == "mul" and not multiplies):
        known = ", ".join(known for known in _NAMES if multiplies or known != "mul")
        raise InputError(f"reduce must be one of {known}, got {name!r}")
    needs_arg = name in ("min", "max") and src.requires_grad and torch.is_grad_enabled()
    return f"arg{name}" if needs_arg else _NAMES[name]


def computed(
    reduce: str, src: Tensor, index: Tensor, dim: int, size: int | None, number: float = 0
) -> Any:
    size = size_of(index) if size is None else extent(size, "dim_size")
    return call(package.scatter, (reduce, dim, number), (size,), {"src": src, "index": index})


def scattered(
    reduce: str,
    src: Tensor,
    index: Tensor,
    dim: int,
    out: Tensor | None,
    size: int | None,
    rounding: str = "floor",
) -> Any:
    """What `out` holds counts as one more value, except in the count of a mean."""
    if out is None and reduce == "mean" and rounding != "floor" and not src.is_floating_point():
        sums = computed("sum", src, index, dim, size)
        return sums.div(
            counts(src, index, dim, sums.size(dim)).clamp(min=1), rounding_mode=rounding
        ).to(src.dtype)
    if out is None:
        return computed(reduce, src, index, dim, size)
    size = out.size(dim)
    result = computed("sum" if reduce == "mean" else reduce, src, index, dim, size)
    if reduce in ("argmin", "argmax"):
        values, arg = result
        check_fit(out, values)
        stays = (out <= values if reduce == "argmin" else out >= values) | out.isnan()
        stays = stays | (arg == src.size(dim))
        return out.copy_(out.where(stays, values)), arg.masked_fill(stays, src.size(dim))
    check_fit(out, result)
    if reduce == "prod":
        return out.mul_(result)
    out.add_(result)
    if reduce == "mean":
        count = counts(src, index, dim, size).clamp(min=1)
        out.div_(count, rounding_mode=None if out.is_floating_point() else rounding)
    return out


def counts(src: Tensor, index: Tensor, dim: int, size: int) -> Tensor:
    result: Tensor = computed("sum", index.new_ones(()).expand(src.shape), index, dim, size)
    return result


def check_fit(out: Tensor, result: Tensor) -> None:
    if out.shape != result.shape or out.dtype != result.dtype:
        raise InputError(
            f"out must be {result.dtype} {list(result.shape)}, got {out.dtype} {list(out.shape)}"
        )


def written(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    check_fit(out, result)
    return out.copy_(result)
