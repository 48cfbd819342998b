"""The sample graph networks in PyTorch Geometric, with the weights of their ONNX files."""

from pathlib import Path

import onnx
import torch
from geometric import nn


class Pooled(torch.nn.Module):
    def __init__(self, m: torch.nn.Module) -> None:
        super().__init__()
        self.m = m

    def forward(self, x: torch.Tensor, edges: torch.Tensor, *batch: torch.Tensor) -> torch.Tensor:
        nodes = self.m(x, edges)
        return nn.global_mean_pool(nodes, *batch) if batch else nodes


ARCHITECTURES = {
    "sage": lambda: nn.GraphSAGE(64, 64, 2, 16),
    "gcn": lambda: nn.GCN(64, 64, 2, 16),
    "gat": lambda: nn.GAT(64, 64, 2, 16, heads=4),
    "gin_pool": lambda: nn.GIN(64, 64, 3),
}


def load(path: Path) -> torch.nn.Module:
    module = Pooled(ARCHITECTURES[path.name.split(".")[0]]()).eval()
    stored = {
        tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor))
        for tensor in onnx.load(path).graph.initializer
    }
    # The older exporter transposes a Linear's weight and numbers it, in the order of use.
    unnamed = (stored[name].T for name in sorted(stored) if name.startswith("onnx::MatMul"))
    for name, parameter in module.named_parameters():
        parameter.data = (stored[name] if name in stored else next(unnamed)).contiguous()
    return module
