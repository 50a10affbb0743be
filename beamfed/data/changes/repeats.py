"""Checks whether a file that changed since the store took it in would repeat old rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from beamfed.data.store import Store, with_manifest
from beamfed.errors import InputError
from beamfed.protos import store_pb2 as pb
from beamfed.records.tensors import Array

_SAMPLED_CLIENTS = 100
_SAMPLED_BYTES = 2**26
_MOST_BY_CHANCE = 0.1  # the share of the new rows that may equal an old row of the same client


def check(
    store: Store, draft: pb.StoreManifest, positions: Array, changed: Sequence[str]
) -> str | None:
    """Raises InputError if many of the rows that `draft` adds to these clients are repeats.

    It compares a sample of the clients, and only if some source has `changed`. If the rows pass, it
    returns a warning about the changed source.
    """
    if not changed or not len(positions):
        return None
    size = sum(shard.bytes for shard in store.manifest.shards)
    count = min(len(positions), _SAMPLED_CLIENTS, max(1, _SAMPLED_BYTES * store.clients // size))
    sample = np.sort(positions)[np.arange(count) * len(positions) // count]
    new = repeated = 0
    grown = with_manifest(store.path, draft).read(sample)
    for (_, columns), before in zip(grown, store.sizes(sample), strict=True):
        rows = _rows(columns)
        old = set(rows[:before])
        new += len(rows) - before
        repeated += sum(row in old for row in rows[before:])
    which = changed[0] + (f" (with {len(changed) - 1:,} more)" if len(changed) > 1 else "")
    if repeated > _MOST_BY_CHANCE * new:
        raise InputError(
            f"{which} has changed since the store took it in, and {repeated / new:.0%} of the "
            "rows that were compared are in the store already. Leave it out, and put any new rows "
            "in a file of their own. If all of its rows are new, move it to another folder."
        )
    return (
        f"{which} has changed since the store took it in. Its rows are added as new ones, and its "
        "earlier rows stay."
    )


def _rows(columns: Mapping[str, Array]) -> list[tuple[object, ...]]:
    cells = (
        values.tolist() if values.dtype == object else [row.tobytes() for row in values]
        for values in columns.values()
    )
    return list(zip(*cells, strict=True))
