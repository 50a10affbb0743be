"""Decides how many clients each backend computes together.

The choice changes the last bits of the results, so it never depends on the number of threads.
"""

from collections.abc import Mapping
from typing import NamedTuple

from beamfed.backends.batching_rules import RULES, Rule
from beamfed.backends.vectorized import WITH_IMAGES
from beamfed.graph.definitions import OpDef


class BatchSizes(NamedTuple):
    """A backend's limits on a batch of clients.

    Attributes:
        most_bytes: The limit on the size of the largest array in a batch.
        least: The fewest clients for which batching is worthwhile.
        rules: The batching rule of each op that the backend can batch.
        are_powers_of_two: Whether batches are padded to a power of two. XLA needs this, because it
            compiles again for each number of clients.
        most: The most clients in a batch.
    """

    most_bytes: int
    least: int
    rules: Mapping[OpDef, Rule] = RULES
    are_powers_of_two: bool = False
    most: int = 128

    def for_arrays_of(self, largest_bytes: int) -> int:
        """Returns how many clients to batch, given the size of one client's largest array."""
        size = min(self.most_bytes // max(largest_bytes, 1), self.most)
        if size < self.least:
            return 1
        return 1 << size.bit_length() - 1 if self.are_powers_of_two else size

    def padded(self, clients: int) -> int:
        """Returns the size to which a batch of this many clients is padded."""
        return 1 << (clients - 1).bit_length() if self.are_powers_of_two else clients


def batch_sizes(backend: str) -> BatchSizes:
    """Returns the limits for a backend.

    The C kernels get smaller batches than NumPy. Each of their calls costs less, so they gain more
    from keeping the arrays in the cache than from making fewer calls.
    """
    if backend != "xla":
        return BatchSizes(1 << 22, 2) if backend == "native" else BatchSizes(1 << 23, 4)
    from beamfed.backends.xla_segments import has_own_memory

    if has_own_memory():
        return BatchSizes(1 << 28, 2, WITH_IMAGES, are_powers_of_two=True)
    # On a CPU, XLA convolves two clients together five times as slowly as one after the other.
    return BatchSizes(1 << 23, 2, are_powers_of_two=True)
