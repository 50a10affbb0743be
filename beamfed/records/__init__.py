"""Bytes on disk: files, TFRecord framing, tensors and TensorBoard events."""
