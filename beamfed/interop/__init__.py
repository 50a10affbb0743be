"""Models in and out: ONNX and PyTorch."""
