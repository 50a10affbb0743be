"""TFLite's operators, each composed of graph ops. Importing a family adds it to the table."""

from beamfed.lite.operators import arithmetic, layers, shapes  # noqa: F401
from beamfed.lite.operators.node import OPERATORS, Node

__all__ = ["OPERATORS", "Node"]
