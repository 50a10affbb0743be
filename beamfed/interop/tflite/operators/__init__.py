"""TFLite's operators, written with graph ops. Importing a module registers its operators."""

from beamfed.interop.tflite.operators import arithmetic, layers, shapes  # noqa: F401
from beamfed.interop.tflite.operators.node import OPERATORS, Node

__all__ = ["OPERATORS", "Node"]
