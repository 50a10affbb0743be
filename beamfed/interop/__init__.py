"""Importing and exporting models: TFLite, ONNX, PyTorch and beamfed's own `.npz`."""
