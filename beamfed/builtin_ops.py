"""Importing this module registers every built-in op.

A saved plan holds only the names of its ops, so a process must import this before it reads a plan.
"""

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
