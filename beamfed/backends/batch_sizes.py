"""How each backend computes clients together. It never depends on the number of threads."""

from collections.abc import Mapping
from typing import NamedTuple

from beamfed.backends.batching_rules import RULES, Rule
from beamfed.backends.vectorized import WITH_IMAGES
from beamfed.graph.definitions import OpDef


class BatchSizes(NamedTuple):
    most_bytes: int  # of a batch's largest array
    least: int  # the fewest clients that are worth a batch
    rules: Mapping[OpDef, Rule] = RULES
    are_powers_of_two: bool = False  # since each number of clients is compiled anew
    most: int = 128

    def for_arrays_of(self, largest_bytes: int) -> int:
        """How many clients go together, if each has an array of this size."""
        size = min(self.most_bytes // max(largest_bytes, 1), self.most)
        if size < self.least:
            return 1
        return 1 << size.bit_length() - 1 if self.are_powers_of_two else size

    def padded(self, clients: int) -> int:
        return 1 << (clients - 1).bit_length() if self.are_powers_of_two else clients


def batch_sizes(backend: str) -> BatchSizes:
    """The less that each op's call costs, the more it matters that the arrays stay in the cache."""
    if backend != "xla":
        return BatchSizes(1 << 22, 2) if backend == "native" else BatchSizes(1 << 23, 4)
    from beamfed.backends.xla_segments import has_own_memory

    if has_own_memory():
        return BatchSizes(1 << 28, 2, WITH_IMAGES, are_powers_of_two=True)
    # On a CPU, XLA convolves two clients together five times as slowly as one after the other.
    return BatchSizes(1 << 23, 2, are_powers_of_two=True)
