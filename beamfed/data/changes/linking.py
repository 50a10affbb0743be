"""Links a segment, which is a small store of new rows, into the main store."""

import math
import time

import numpy as np

from beamfed.data import keys, limits, origin, tiers
from beamfed.data.changes import lookup
from beamfed.data.changes.transaction import Change
from beamfed.data.ingest import shards, summary
from beamfed.data.names import quote
from beamfed.data.states import CHANGES
from beamfed.data.store import Store, columns_of, index_file, pieces_of_clients
from beamfed.errors import InputError
from beamfed.protos import store_pb2 as pb
from beamfed.records import files, tfrecord
from beamfed.records.tensors import Array, dtype_code

_MOST_NOTES = 20
_SOURCES_NAMED = 3
_EXACT_IN_FLOAT64 = 2**53


def link(change: Change, name: str, new: Store, marks: Array) -> tuple[pb.StoreManifest, Array]:
    """Returns the manifest with the segment `new` added, and the pieces that known clients gain.

    `name` is the name of the segment's folder.
    """
    store, manifest = change.store, change.draft()
    earlier = pb.StoreManifest()
    earlier.CopyFrom(store.manifest)
    for growing in ("shards", "appends", "changes", "abandoned", "superseded"):
        earlier.ClearField(growing)
    tfrecord.write_message(files.join(store.path, change.name("earlier")), earlier)
    arrivals, pieces = _add_shards(change, name, new, manifest)
    _check_sizes(store, pieces)
    entries = tiers.Entries(arrivals, pieces, marks)
    grown = tiers.with_tier(store.path, manifest.tiers, change.name("tier"), entries)
    if not manifest.tiers:
        manifest.first_shards = len(store.manifest.shards)
    del manifest.tiers[:]
    manifest.tiers.extend(grown)
    append = described(new, len(arrivals))
    append.segment, append.earlier_fingerprint = name, store.fingerprint
    append.earlier_shards, append.earlier_file = len(store.manifest.shards), change.name("earlier")
    manifest.appends.append(append)
    _widen(manifest, store, new)
    _merge_facts(manifest, store, new)
    manifest.changes.append(name)
    return manifest, pieces


def described(new: Store, new_clients: int) -> pb.Append:
    sources, source_count = origin.saved_sources(new.manifest)
    return pb.Append(
        time=int(time.time()),
        examples=new.examples,
        clients=new.clients,
        new_clients=new_clients,
        sources=[source for source, _ in sources[:_SOURCES_NAMED]],
        source_count=source_count,
    )


def _add_shards(
    change: Change, name: str, new: Store, manifest: pb.StoreManifest
) -> tuple[Array, Array]:
    """Adds the segment's shards to the manifest, and returns the new arrivals and pieces.

    Each shard gets a new index and keys file that list only the new clients. The rows of known
    clients become pieces.
    """
    folder, count = change.store.path, change.store.clients
    keyed = [keys.read_keys(new.path, shard) for shard in new.manifest.shards]
    everyone = lookup.positions_of(folder, manifest, np.concatenate(keyed))
    known = np.split(everyone, np.cumsum(list(map(len, keyed)))[:-1])
    arrivals, pieces = [], []
    for own, entries, positions in zip(new.manifest.shards, keyed, known, strict=True):
        index, is_new = index_file(new.path, own).read(), positions == lookup.ABSENT
        pieces.append(tiers.pieces_of(positions[~is_new], len(manifest.shards), index[~is_new]))
        shard = manifest.shards.add()
        shard.CopyFrom(own)
        shard.name, shard.listing = (
            files.join(CHANGES, name, own.name),
            change.name(f"new-{own.name}"),
        )
        keys.write_keys(folder, shard, entries[is_new])
        index_file(folder, shard).write(index[is_new])
        arrivals.append(tiers.arrivals_of(entries[is_new], count + np.arange(shard.clients)))
        count += shard.clients
    return np.concatenate(arrivals), np.concatenate(pieces)


def _check_sizes(store: Store, pieces: Array) -> None:
    """Raises InputError if these pieces would take a client over the size limit."""
    most = sum(shard.bytes for shard in store.manifest.shards) + pieces["bytes"]
    pieces = np.sort(pieces[most > limits.CLIENT_BYTES], order="position")
    old = pieces_of_clients(store, pieces["position"])
    owners = np.searchsorted(pieces["position"], old["position"])
    sizes = pieces["bytes"] + np.bincount(owners, old["bytes"], len(pieces))
    if len(sizes) and sizes.max() > limits.CLIENT_BYTES:
        (client,) = store.read(pieces["position"][[sizes.argmax()]], []).ids
        raise shards.too_large(f"With the new rows, client {quote(client)}")


def _widen(manifest: pb.StoreManifest, store: Store, new: Store) -> None:
    """Changes a column of whole numbers to float64 once it has a missing value.

    No shard is rewritten. Each shard with the old type records it in `narrower`.
    """
    old_shards = len(store.manifest.shards)
    for slot, (name, column) in enumerate(store.columns.items()):
        added = new.columns[name]
        if added.dtype == column.dtype:
            continue
        # The segment has the narrower type if another append widened the column in the meantime.
        narrow, shards = column, manifest.shards[:old_shards]
        if column.dtype.kind == "f":
            narrow, shards = added, manifest.shards[old_shards:]
        if max(-narrow.summary.min, narrow.summary.max) >= _EXACT_IN_FLOAT64:
            raise InputError(
                f"Column {name!r} has a row with no value, and whole numbers with too many digits "
                "to be stored beside a gap. Fill the cell."
            )
        for shard in shards:
            shard.narrower[slot] = dtype_code(narrow.dtype)
        manifest.columns[slot].dtype = dtype_code(np.dtype(np.float64))


def _merge_facts(manifest: pb.StoreManifest, store: Store, new: Store) -> None:
    columns = columns_of(manifest.columns).values()
    for message, column in zip(manifest.columns, columns, strict=True):
        width = math.prod(column.shape)
        old, added = ((s.examples * width, s.columns[column.name].summary) for s in (store, new))
        message.summary.CopyFrom(summary.grown(column, old, added))
    for message, added_message in zip(manifest.columns, new.manifest.columns, strict=True):
        message.inferred_reading |= added_message.inferred_reading
    for cause, count in new.manifest.skipped_rows.items():
        manifest.skipped_rows[cause] += count
    manifest.public &= new.manifest.public
    manifest.notes[:] = list(dict.fromkeys([*manifest.notes, *new.manifest.notes]))[-_MOST_NOTES:]
