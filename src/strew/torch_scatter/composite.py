"""Functions that take several reductions."""

from torch import Tensor

from strew.errors import InputError
from strew.torch_scatter.reducing import check_fit, computed, counts


def _check_floats(src: Tensor) -> None:
    if not src.is_floating_point():
        raise InputError(f"src must be floating point, got {src.dtype}")


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """`out` takes in the squared distances from the mean, and is not the result."""
    src = src if src.is_floating_point() or src.is_complex() else src.float()
    _check_floats(src)
    if out is None:
        return computed("std", src, index, dim, dim_size, int(unbiased))
    divisor = (counts(src, index, dim, out.size(dim)) - int(unbiased)).clamp(min=1).to(src.dtype)
    spread = computed("std", src, index, dim, out.size(dim), int(unbiased))
    check_fit(out, spread)
    return (out.add_(spread.square() * divisor) / divisor).sqrt()


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """An empty group gives 0, or keeps what `out` holds."""
    _check_floats(src)
    result = computed("logsumexp", src, index, dim, dim_size if out is None else out.size(dim), eps)
    if out is None:
        return result
    check_fit(out, result)
    before = out.clone()
    return out.copy_(
        before.logaddexp(result).where(counts(src, index, dim, out.size(dim)) > 0, before)
    )


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    _check_floats(src)
    return computed("softmax", src, index, dim, dim_size)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    _check_floats(src)
    return computed("log_softmax", src, index, dim, dim_size, eps)
