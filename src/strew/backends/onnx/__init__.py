"""Emits statements as standard ONNX operators."""
