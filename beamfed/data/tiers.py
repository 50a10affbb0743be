"""The index of what was appended: new clients, later rows of known clients, and sources.

The index is a list of tiers. A tier has three sorted files: the arrivals, which are the new
clients; the pieces, which are the later rows; and the marks of the sources.

Each append writes one tier, and merges into it the latest tiers that are less than twice its size.
So the number of tiers, and the number of times that an entry is rewritten, grow only
logarithmically.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from beamfed.data.entries import EntryFile
from beamfed.data.marks import MARK, marks_file
from beamfed.protos import store_pb2 as pb
from beamfed.records import files
from beamfed.records.tensors import Array

ARRIVAL = np.dtype([("key", "<u8"), ("position", "<i8"), ("crc", "<u4")])
# A piece is a run of consecutive records of one client.
PIECE = np.dtype([(name, "<i8") for name in ("position", "shard", "offset", "bytes", "rows")])


class Entries(NamedTuple):
    arrivals: Array
    pieces: Array
    marks: Array


def arrivals_of(keys: Array, positions: Array) -> Array:
    """Makes arrivals from entries of a keys file, and the positions of those clients."""
    arrivals = np.empty(len(keys), ARRIVAL)
    arrivals["key"], arrivals["crc"], arrivals["position"] = keys["key"], keys["crc"], positions
    return arrivals


def pieces_of(positions: Array, shards: Array | int, index: Array) -> Array:
    """Makes pieces from entries of an index file, and their clients' positions and shards."""
    pieces = np.empty(len(index), PIECE)
    pieces["position"], pieces["shard"] = positions, shards
    for field in ("offset", "bytes", "rows"):
        pieces[field] = index[field]
    return pieces


def arrivals_file(folder: str, tier: pb.Tier) -> EntryFile:
    return EntryFile(files.join(folder, f"{tier.name}.arrivals"), ARRIVAL, tier.arrivals)


def pieces_file(folder: str, tier: pb.Tier) -> EntryFile:
    return EntryFile(files.join(folder, f"{tier.name}.pieces"), PIECE, tier.pieces)


def read_tiers(folder: str, tiers: Sequence[pb.Tier]) -> Entries:
    return Entries(
        np.concatenate([np.empty(0, ARRIVAL), *(arrivals_file(folder, t).read() for t in tiers)]),
        np.concatenate([np.empty(0, PIECE), *(pieces_file(folder, t).read() for t in tiers)]),
        np.concatenate([np.empty(0, MARK), *(marks_file(folder, t).read() for t in tiers)]),
    )


def write_tier(folder: str, name: str, entries: Entries) -> pb.Tier:
    arrivals, pieces, marks = entries
    tier = pb.Tier(name=name, arrivals=len(arrivals), pieces=len(pieces), marks=len(marks))
    marks_file(folder, tier).write(np.sort(marks))
    arrivals_file(folder, tier).write(arrivals[np.argsort(arrivals["key"], kind="stable")])
    pieces_file(folder, tier).write(pieces[np.lexsort((pieces["shard"], pieces["position"]))])
    return tier


def with_tier(folder: str, tiers: Sequence[pb.Tier], name: str, new: Entries) -> list[pb.Tier]:
    """Writes the tier of an append, and returns the new list of tiers.

    The files of the merged tiers are kept, since the store's earlier states use them.
    """
    kept, size = len(tiers), sum(map(len, new))
    while kept and (last := _size(tiers[kept - 1])) < 2 * size:
        kept, size = kept - 1, size + last
    merged = map(np.concatenate, zip(read_tiers(folder, tiers[kept:]), new, strict=True))
    return [*tiers[:kept], write_tier(folder, name, Entries(*merged))]


def _size(tier: pb.Tier) -> int:
    return tier.arrivals + tier.pieces + tier.marks
