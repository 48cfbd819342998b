"""Programs that Paddle and OneFlow saved, as ONNX graphs whose indexing the IR then lowers."""
