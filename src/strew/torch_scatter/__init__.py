"""The functions of the torch_scatter package, on Strew's kernels."""

import importlib
import sys

from strew.arrays import operators as operators  # a saved program needs them registered
from strew.errors import StrewError
from strew.torch_scatter.composite import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from strew.torch_scatter.scatter import (
    scatter,
    scatter_add,
    scatter_max,
    scatter_mean,
    scatter_min,
    scatter_mul,
    scatter_sum,
)
from strew.torch_scatter.segment_coo import (
    gather_coo,
    segment_add_coo,
    segment_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from strew.torch_scatter.segment_csr import (
    gather_csr,
    segment_add_csr,
    segment_csr,
    segment_max_csr,
    segment_mean_csr,
    segment_min_csr,
    segment_sum_csr,
)

__all__ = [
    "gather_coo",
    "gather_csr",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
]
__version__ = "2.1.2"  # of the package, which other libraries check

_MODULES = ("composite", "scatter", "segment_coo", "segment_csr", "utils")


def install() -> None:
    """Make `import torch_scatter` give this module. Call it before importing what uses that."""
    this = sys.modules[__name__]
    if sys.modules.setdefault("torch_scatter", this) is not this:
        raise StrewError("torch_scatter is imported already; call install() before that")
    for name in _MODULES:
        sys.modules[f"torch_scatter.{name}"] = importlib.import_module(f"{__name__}.{name}")
    for name in ("logsumexp", "softmax", "std"):
        sys.modules[f"torch_scatter.composite.{name}"] = sys.modules["torch_scatter.composite"]
