"""PyTorch Geometric's layers, for tests and benchmarks.

Its release 2.8 calls `torch.jit.script` as it is imported, and PyTorch 2.16 has removed that.
"""

from unittest import mock

import torch

with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
    from torch_geometric import nn

__all__ = ["nn"]
