"""Rewrites the scatters of an ONNX model in place: ONNX to IR, passes, and back to ONNX."""
