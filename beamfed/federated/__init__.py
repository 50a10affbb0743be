"""Typed federated computations: placements, intrinsics, contexts and the two forms."""

# Tracing a placed type needs its Python class, and reading a plan needs the federated ops.
from beamfed.federated import placed as placed
