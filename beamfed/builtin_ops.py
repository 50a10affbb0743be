"""Importing this registers every built-in op, as a process must before it reads a saved plan."""

from beamfed.analytics import columns, groups, tables
from beamfed.backends import fusion, vectorized
from beamfed.features import text
from beamfed.federated import identity, nodes
from beamfed.learning import step_limit
from beamfed.privacy import noise

__all__ = [
    "columns",
    "fusion",
    "groups",
    "identity",
    "nodes",
    "noise",
    "step_limit",
    "tables",
    "text",
    "vectorized",
]
