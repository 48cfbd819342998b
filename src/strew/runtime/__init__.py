"""Runs ONNX models: indexing on Strew's kernels, and the rest in ONNX Runtime."""
