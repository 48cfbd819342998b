"""Reductions between the offsets along the last axis of `indptr`."""

from typing import Any

from torch import Tensor

from strew.arrays.calls import call
from strew.frontends.numpy import package
from strew.torch_scatter.reducing import reduction, written


def _reduced(reduce: str, src: Tensor, indptr: Tensor, out: Tensor | None) -> Any:
    if reduce == "mean" and not src.is_floating_point():  # the package rounds this one toward 0
        counts = _reduced("sum", indptr.new_ones(()).expand(src.shape), indptr, None).clamp(min=1)
        means = _reduced("sum", src, indptr, None).div(counts, rounding_mode="trunc")
        return written(means.to(src.dtype), out)
    result = call(package.segment_csr, (reduce,), (), {"src": src, "indptr": indptr})
    return (
        (written(result[0], out), result[1]) if reduce.startswith("arg") else written(result, out)
    )


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _reduced("sum", src, indptr, out)


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    return _reduced("mean", src, indptr, out)


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _reduced("argmin", src, indptr, out)


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    return _reduced("argmax", src, indptr, out)


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    how = reduction(reduce, src)
    result = _reduced(how, src, indptr, out)
    return result[0] if how.startswith("arg") else result


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    tensors = {"src": src, "indptr": indptr}
    length: Any
    if out is None:
        length = indptr.flatten()[-1].item() if indptr.numel() else 0
    else:
        length, tensors["base"] = out.size(indptr.dim() - 1), out
    return written(call(package.gather_csr, (), (length,), tensors), out)


segment_add_csr = segment_sum_csr
