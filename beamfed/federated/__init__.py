"""Typed federated computations: placements, intrinsics, contexts and the two forms."""

# This import registers `Placed`, which tracing needs, and the federated ops, which reading a plan
# needs.
from beamfed.federated import placed as placed
