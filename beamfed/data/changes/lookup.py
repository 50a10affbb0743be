"""Finds clients by their keys, without reading the keys of the whole store."""

import numpy as np

from beamfed.data import keys, tiers
from beamfed.protos import store_pb2 as pb
from beamfed.records import files
from beamfed.records.tensors import Array

ABSENT = -1
_IDENTITY = np.dtype([("key", ">u8"), ("crc", ">u4")])  # big-endian, so that its bytes sort


def positions_of(folder: str, manifest: pb.StoreManifest, wanted: Array) -> Array:
    """Returns each client's position in the store, or ABSENT. `wanted` is from `keys_of`."""
    shards = manifest.shards[: manifest.first_shards] if manifest.tiers else manifest.shards
    firsts = np.cumsum([0, *(shard.clients for shard in shards)]).tolist()

    def in_shard(number: int) -> Array:
        possible = wanted["key"][keys.may_hold(shards[number], wanted)]
        found = keys.keys_file(folder, shards[number]).search(possible)
        return tiers.arrivals_of(found, firsts[number] + found["slot"].astype(np.int64))

    def in_tier(tier: pb.Tier) -> Array:
        return tiers.arrivals_file(folder, tier).search(wanted["key"])

    found = np.concatenate(
        [
            np.empty(0, tiers.ARRIVAL),
            *files.map_requests(folder, in_shard, range(len(shards))),
            *files.map_requests(folder, in_tier, manifest.tiers),
        ]
    )
    _, ours, theirs = np.intersect1d(_identities(wanted), _identities(found), return_indices=True)
    positions = np.full(len(wanted), ABSENT, np.int64)
    positions[ours] = found["position"][theirs]
    return positions


def _identities(entries: Array) -> Array:
    identities = np.empty(len(entries), _IDENTITY)
    identities["key"], identities["crc"] = entries["key"], entries["crc"]
    return identities.view(f"S{_IDENTITY.itemsize}")
