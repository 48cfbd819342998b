"""The package's helper, which other libraries import."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """With the shape of `other`. A vector lies along `dim`, and all else along the first axes."""
    before = dim % other.dim() if src.dim() == 1 else 0
    after = other.dim() - src.dim() - before
    return src.reshape((*[1] * before, *src.shape, *[1] * after)).expand_as(other)
