"""Removes clients from a store.

One Beam pipeline reads every shard, since the columns' statistics must be computed again from the
remaining rows. It rewrites only the shards that held the removed clients.
"""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from beamfed.data import keys, origin, states, tiers
from beamfed.data.changes import lookup, transaction
from beamfed.data.changes.ids import FORGOTTEN, mentions
from beamfed.data.changes.transaction import Change
from beamfed.data.entries import read_checked
from beamfed.data.ingest import attempts, summary
from beamfed.data.states import CHANGES
from beamfed.data.store import (
    Column,
    Store,
    bare,
    cells_of,
    columns_of,
    decode,
    index_file,
    pieces_of_clients,
    records_file,
    with_manifest,
)
from beamfed.protos import store_pb2 as pb
from beamfed.records import files, tfrecord
from beamfed.records.tensors import STRING, Array
from beamfed.runners import Runner, reporting
from beamfed.runners.importing import import_beam


class Removed(NamedTuple):
    ids: list[str]
    rows: int


def forget_in_store(
    path: str, ids: Sequence[str], runner: Runner, first: Callable[[set[str]], None] | None = None
) -> Removed:
    """Removes these clients from the store at `path`, and returns what was removed.

    `ids` must have no repeats. `first` is called with the ids that the store has, before they are
    removed.
    """
    removed = Removed([], 0)

    def make(change: Change) -> pb.StoreManifest | None:
        nonlocal removed
        manifest = change.draft()
        # An append that was killed may have left rows of a client that is not in the store.
        transaction.abandon_segments(path, manifest)
        positions = lookup.positions_of(path, manifest, keys.keys_of(ids))
        found = [client for client, at in zip(ids, positions, strict=True) if at != lookup.ABSENT]
        if not found:
            return manifest if transaction.leftovers(path, manifest) else None
        runner.check_paths(path)
        gone, named = np.sort(positions[positions != lookup.ABSENT]), set(found)
        pieces = pieces_of_clients(with_manifest(path, manifest), gone)
        removed = Removed(found, int(pieces["rows"].sum()))
        if first:
            first(named)
        _remove(change, manifest, gone, pieces, runner)
        _end_earlier_states(change.store, manifest)
        # A note may quote a cell, and we cannot tell which client the cell came from.
        del manifest.notes[:]
        origin.rename_sources(manifest, lambda name: FORGOTTEN if mentions(name, named) else name)
        manifest.forgotten_clients += len(found)
        _list_superseded(change, manifest)
        return manifest

    states.read_manifest(path)
    attempts.tidy(path)  # a kill may have left the scratch files of partitioning
    transaction.apply(path, make)
    return removed


class _Job(NamedTuple):
    path: str
    prefix: str  # of the files that the job writes, relative to the store's folder
    schema: bytes  # a manifest with only the columns


class _Task(NamedTuple):
    number: int
    shard: bytes  # the serialized `pb.Shard`
    cuts: Array  # the pieces to remove, sorted by offset


def _remove(
    change: Change, manifest: pb.StoreManifest, gone: Array, pieces: Array, runner: Runner
) -> None:
    path, columns = change.store.path, change.store.columns
    pieces = np.sort(pieces, order=["shard", "offset"])
    numbers = np.arange(len(manifest.shards))
    cuts = np.split(pieces, np.searchsorted(pieces["shard"], numbers[1:]))
    tasks = [_Task(n, s.SerializeToString(), cuts[n]) for n, s in enumerate(manifest.shards)]
    prefix = change.name("shard-")
    schema = pb.StoreManifest(columns=[c.to_proto() for c in bare(columns).values()])
    job = _Job(path, prefix, schema.SerializeToString())
    runner.run(lambda start: _expand(start, job), tasks)
    reports = [_report_file(path, prefix, task.number) for task in tasks]
    parts = list(files.map_requests(path, _read_report, reports))
    files.delete(reports)
    has_rows = np.array([part.shards[0].examples > 0 for part in parts])
    if manifest.tiers:
        entries = _renumbered(tiers.read_tiers(path, manifest.tiers), gone, cuts, has_rows)
        del manifest.tiers[:]
        manifest.tiers.append(tiers.write_tier(path, change.name("tier"), entries))
        manifest.first_shards = int(has_rows[: manifest.first_shards].sum())
    parts = [part for part in parts if part.shards[0].examples]
    del manifest.shards[:]
    manifest.shards.extend(part.shards[0] for part in parts)
    for slot, column in enumerate(columns.values()):
        width = math.prod(column.shape)
        sized = [(part.shards[0].examples * width, part.columns[slot].summary) for part in parts]
        manifest.columns[slot].summary.CopyFrom(summary.merge(column, sized))


def _expand(start: Any, job: _Job) -> None:
    beam = import_beam()
    tasks = start | "Tasks" >> beam.FlatMap(_each) | "Spread" >> beam.Reshuffle()
    _ = tasks | "Forget" >> beam.Map(_run, job)


def _each(tasks):  # type: ignore[no-untyped-def]  # Beam would build coders from annotations
    return tasks


def _run(task, job):  # type: ignore[no-untyped-def]
    with reporting():
        _rewrite(task, *job)


def _report_file(path: str, prefix: str, number: int) -> str:
    return files.join(path, f"{prefix}{number:05}.report")


def _read_report(path: str) -> pb.StoreManifest:
    return tfrecord.read_message(pb.StoreManifest, path)


def _rewrite(task: _Task, path: str, prefix: str, schema: bytes) -> None:
    """Rewrites one shard without the task's cuts, if it has any, and writes a report.

    The report is a manifest with only that shard and its columns' statistics.
    """
    shard, cuts = pb.Shard.FromString(task.shard), task.cuts
    starts = np.append(0, cuts["offset"] + cuts["bytes"])
    lengths = np.append(cuts["offset"], shard.bytes) - starts
    ranges = zip(starts.tolist(), lengths.tolist(), strict=True)
    file = records_file(path, shard)
    content = b"".join(read_checked(file, shard.bytes, list(ranges)))
    payloads = tfrecord.split_records(content, file, 0)
    records = [tfrecord.parse(pb.ClientRecord, payload, file) for payload in payloads]
    if sum(record.rows for record in records) != shard.examples - cuts["rows"].sum():
        raise tfrecord.DamagedFileError(file, "it disagrees with its index")
    if len(cuts):
        index, entries = index_file(path, shard).read(), keys.read_keys(path, shard)
        shard = pb.Shard(
            name=f"{prefix}{task.number:05}",
            examples=shard.examples - cuts["rows"].sum(),
            records=len(records),
            bytes=len(content),
            sha256=hashlib.sha256(content).digest(),
            narrower=shard.narrower,
        )
        if records:
            stays = ~np.isin(index["offset"], cuts["offset"])
            index = index[stays]
            index["offset"] = _offsets_after_cuts(index["offset"], cuts)
            files.write_atomic(records_file(path, shard), content)
            keys.write_keys(path, shard, entries[stays])
            index_file(path, shard).write(index)
    del content, payloads
    columns = columns_of(pb.StoreManifest.FromString(schema).columns).values()
    summaries = [pb.Column(summary=s) for s in _summaries(list(columns), records, shard)]
    report = pb.StoreManifest(shards=[shard], columns=summaries)
    tfrecord.write_message(_report_file(path, prefix, task.number), report)


def _summaries(
    columns: Sequence[Column], records: Sequence[pb.ClientRecord], shard: pb.Shard
) -> Iterator[pb.ColumnSummary]:
    if not records:
        return
    counts, dtypes = [record.rows for record in records], [column.dtype for column in columns]
    cells = [cells_of(record, shard.narrower, dtypes) for record in records]
    for slot, column in enumerate(columns):
        values = decode(column, [own[slot] for own in cells], counts)
        is_text = column.dtype == STRING
        yield summary.summarize(column, pa.array(values, pa.large_string()) if is_text else values)


def _offsets_after_cuts(offsets: Array, cuts: Array) -> Array:
    """Returns the new offsets of these records, once the cuts are removed from their shard."""
    before = np.append(0, np.cumsum(cuts["bytes"]))
    moved: Array = offsets - before[np.searchsorted(cuts["offset"], offsets)]
    return moved


def _renumbered(
    entries: tiers.Entries, gone: Array, cuts: Sequence[Array], has_rows: Array
) -> tiers.Entries:
    """Returns the tiers' entries without the removed clients, renumbered for the new shards."""
    arrivals, pieces = (found[~np.isin(found["position"], gone)] for found in entries[:2])
    for found in (arrivals, pieces):
        found["position"] -= np.searchsorted(gone, found["position"])
    pieces = pieces[np.argsort(pieces["shard"], kind="stable")]
    bounds = np.searchsorted(pieces["shard"], np.arange(1, len(cuts)))
    for offsets, own in zip(np.split(pieces["offset"], bounds), cuts, strict=True):
        offsets[:] = _offsets_after_cuts(offsets, own)
    pieces["shard"] = (np.cumsum(has_rows) - 1)[pieces["shard"]]
    return tiers.Entries(arrivals, pieces, entries.marks)


def _end_earlier_states(store: Store, manifest: pb.StoreManifest) -> None:
    ended = [*(append.earlier_fingerprint for append in manifest.appends), store.fingerprint]
    manifest.forgotten_states.extend(f[: states.FINGERPRINT_START] for f in ended if f)
    for append in manifest.appends:
        append.earlier_fingerprint, append.earlier_shards, append.earlier_file = "", 0, ""


def _list_superseded(change: Change, manifest: pb.StoreManifest) -> None:
    """Lists in `manifest.superseded` every file of the store that is no longer needed."""
    needed = {
        *(f"{shard.name}.tfrecord" for shard in manifest.shards),
        *(f"{s.listing or s.name}.{end}" for s in manifest.shards for end in ("index", "keys")),
        *(f"{t.name}.{end}" for t in manifest.tiers for end in ("arrivals", "pieces", "marks")),
        f"{manifest.first_sources.name}.marks",
    }
    in_use = {name.split("/")[1] for name in needed if name.startswith(f"{CHANGES}/")}
    in_use.add(change.id)
    # A folder that is dropped from this list is deleted whole, like that of an unfinished change.
    manifest.changes[:] = [name for name in manifest.changes if name in in_use]
    path = change.store.path
    transaction.abandon_segments(path, manifest)
    found = list(filter(attempts.is_own_file, files.list_names(path)))
    for folder in (files.join(CHANGES, name) for name in manifest.changes):
        found += [files.join(folder, name) for name in files.list_names(files.join(path, folder))]
    manifest.superseded[:] = [name for name in found if name not in needed]
