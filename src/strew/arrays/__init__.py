"""The array functions, for NumPy arrays and PyTorch tensors."""
