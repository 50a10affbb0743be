"""The interpreter, and `.tflite` files."""
