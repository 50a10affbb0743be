"""Clients' keys, which are hashes of their ids, and the files that list clients by key.

The clients with the lowest keys are held out. So whether a client is held out depends on its id
alone, and the held-out clients come first in each shard's keys file. A key and a CRC-32 of the id
together identify a client: among a billion clients, the chance that two share both is under 1e-11.
"""

import hashlib
import zlib
from collections.abc import Sequence

import numpy as np

from beamfed.data.entries import EntryFile
from beamfed.protos import store_pb2 as pb
from beamfed.records import files
from beamfed.records.tensors import Array

HELD_OUT_SHARE = 0.2
KEY_ENTRY = np.dtype([("key", "<u8"), ("slot", "<u4"), ("crc", "<u4")])


def key_of(client: str) -> int:
    return int.from_bytes(hashlib.sha256(client.encode()).digest()[:8], "big")


def keys_of(ids: Sequence[str]) -> Array:
    """Returns a keys file's entry for each of these clients, in the given order."""
    entries = np.empty(len(ids), KEY_ENTRY)
    entries["key"] = np.fromiter(map(key_of, ids), np.uint64, len(ids))
    entries["slot"] = np.arange(len(ids))
    entries["crc"] = np.fromiter((zlib.crc32(c.encode()) for c in ids), np.uint32, len(ids))
    return entries


def keys_file(folder: str, shard: pb.Shard) -> EntryFile:
    path = files.join(folder, f"{shard.listing or shard.name}.keys")
    return EntryFile(path, KEY_ENTRY, shard.clients)


def read_keys(folder: str, shard: pb.Shard) -> Array:
    """Returns the entries of a shard's keys file, in the order of the shard's clients."""
    entries = keys_file(folder, shard).read()
    in_order: Array = entries[np.argsort(entries["slot"])]
    return in_order


def write_keys(folder: str, shard: pb.Shard, entries: Array) -> None:
    """Writes a shard's keys file, and records the counts and the CRC remainder in `shard`.

    `entries` must be in the order of the shard's clients.
    """
    entries = entries.copy()
    entries["slot"] = np.arange(len(entries))
    crcs = entries["crc"].astype(np.int64)
    shard.clients = len(entries)
    shard.held_out = int(np.count_nonzero(entries["key"] < np.uint64(HELD_OUT_SHARE * 2**64)))
    shard.modulus = int(np.gcd.reduce(crcs - crcs[:1]))
    shard.remainder = int(_remainders(crcs[:1], shard).sum())
    keys_file(folder, shard).write(entries[np.argsort(entries["key"], kind="stable")])


def may_hold(shard: pb.Shard, entries: Array) -> Array:
    """Returns False for each client that is certainly not in the shard, without reading a file.

    Partitioning assigns a client to a shard by its CRC modulo the number of shards, so all the CRCs
    in a shard leave the same remainder.
    """
    possible: Array = _remainders(entries["crc"], shard) == shard.remainder
    return possible


def _remainders(crcs: Array, shard: pb.Shard) -> Array:
    return crcs % shard.modulus if shard.modulus else crcs
