"""Keyed output: a record for each client, which a computation gives beside its totals.

The worker that computes a group writes its clients' records to one file, so no record is shuffled.
A file depends only on its round and group, so a retry writes the same bytes to the same name.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from beamfed.protos.tensor_pb2 import Tensor
from beamfed.records import files, tfrecord
from beamfed.records.tensors import decode_tensor, serialize_tensor


class Record(NamedTuple):
    client: str
    leaves: Sequence[Any]


def write_records(folder: str, group: int, records: Sequence[Record]) -> None:
    """Writes a group's file: the ids as one tensor, and then each client's leaves."""
    ids = np.array([record.client for record in records], object)
    leaves = (np.asarray(leaf) for record in records for leaf in record.leaves)
    path = files.join(folder, f"group-{group:06d}.tfrecord")
    tfrecord.write_records(path, map(serialize_tensor, [ids, *leaves]))


def read_records(folder: str) -> Iterator[list[Record]]:
    """Yields the records in a folder, one group at a time."""
    for name in files.list_names(folder):
        if files.is_partial(name):
            continue
        path = files.join(folder, name)
        ids, *leaves = (
            decode_tensor(tfrecord.parse(Tensor, payload, path))
            for payload in tfrecord.read_records(path)
        )
        width = len(leaves) // max(len(ids), 1)
        yield [Record(c, leaves[at * width : (at + 1) * width]) for at, c in enumerate(ids)]


def drop_clients(folder: str, ids: Collection[str]) -> list[str]:
    """Removes these clients' records from the folder, and returns the ids that it found."""
    names, found = files.list_names(folder), []
    files.delete(files.join(folder, name) for name in names if files.is_partial(name))
    for name, records in zip(files.list_names(folder), read_records(folder), strict=True):
        if theirs := [record.client for record in records if record.client in ids]:
            group = int(name.removeprefix("group-").removesuffix(".tfrecord"))
            write_records(folder, group, [r for r in records if r.client not in ids])
            found += theirs
    return found
