"""Reductions along the last axis of an index, which is usually sorted."""

from torch import Tensor

from strew.arrays.calls import call
from strew.errors import InputError
from strew.frontends.numpy import package
from strew.torch_scatter.reducing import reduction, scattered, written
from strew.torch_scatter.scatter import scatter


def _axis(index: Tensor) -> int:
    if not index.dim():
        raise InputError("index must have at least 1 axis, got 0")
    return index.dim() - 1


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scattered("sum", src, index, _axis(index), out, dim_size)


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    return scattered("mean", src, index, _axis(index), out, dim_size, rounding="trunc")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scattered("argmin", src, index, _axis(index), out, dim_size)


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    return scattered("argmax", src, index, _axis(index), out, dim_size)


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    if reduction(reduce, src) == "mean":
        return segment_mean_coo(src, index, out, dim_size)
    return scatter(src, index, _axis(index), out, dim_size, reduce)


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    return written(call(package.gather_coo, (), (), {"src": src, "index": index}), out)


segment_add_coo = segment_sum_coo
