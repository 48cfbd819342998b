"""PyTorch's operators to IR. Nothing here imports PyTorch."""
