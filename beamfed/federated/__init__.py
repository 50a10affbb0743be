"""Typed federated computations: placements, intrinsics, contexts and the two forms."""
