"""Cohorts in which each client takes part at fixed intervals, as correlated noise requires."""

import math
from dataclasses import dataclass

import numpy as np

from beamfed.data import states
from beamfed.data.holdout import shards_with_keys
from beamfed.data.keys import HELD_OUT_SHARE, keys_file
from beamfed.graph.scope import Scope
from beamfed.protos import store_pb2 as pb
from beamfed.records import files
from beamfed.records.tensors import Array


@dataclass(frozen=True)
class Turns:
    """A sampler over all of a store's clients, which gives each a turn every `separation` rounds.

    The keys are cut into `separation` equal ranges, and each round takes the next range. So a
    client's turn depends on its own id, and not on the other clients.
    """

    path: str
    fingerprint: str
    spare_folder: str | None  # where the keys are, if the store has none
    separation: int
    holds_clients_out: bool

    def __call__(self, population: int, scope: Scope) -> Array:
        first = int(HELD_OUT_SHARE * 2**64) if self.holds_clients_out else 0
        turn = (scope.round + scope.seed) % self.separation
        low, high = (first + (2**64 - first) * n // self.separation for n in (turn, turn + 1))
        shards = shards_with_keys(self.path, self.fingerprint, self.spare_folder)
        starts = np.cumsum([0, *(shard.clients for shard in shards)])
        with states.blaming_changes(self.path, self.fingerprint):
            slots = files.map_requests(self.path, lambda s: self._slots(s, low, high - 1), shards)
            found = [start + own for start, own in zip(starts, slots, strict=False)]
        return np.sort(np.concatenate([np.empty(0, np.int64), *found]))

    def _slots(self, shard: pb.Shard, low: int, high: int) -> Array:
        """Returns the places in the shard of the clients whose keys are from `low` to `high`.

        Keys are evenly spread, so we can predict where they lie in the sorted file and read only
        that part. If the prediction is wrong, the whole file is read.
        """
        file, count = keys_file(self.spare_folder or self.path, shard), shard.clients
        margin = 4 * math.isqrt(count) + 8
        start, stop = (
            max((low * count >> 64) - margin, 0),
            min((high * count >> 64) + margin, count),
        )
        entries = file.at(range(start, stop)) if count else file.read()
        keys = entries["key"]
        if (start and keys[0] >= np.uint64(low)) or (stop < count and keys[-1] <= np.uint64(high)):
            entries = file.read()
        is_due = (entries["key"] >= np.uint64(low)) & (entries["key"] <= np.uint64(high))
        slots: Array = entries["slot"][is_due].astype(np.int64)
        return slots
