"""Reads the client store: a manifest, and TFRecord shards that each have an index and keys.

Clients are numbered shard by shard, in the order of their first rows. That number is the client's
position. A piece is a run of consecutive records of one client. Each append that gives rows to a
known client adds a piece, which the tiers list (see `tiers.py`). A read touches only the index
entries and records of the clients that it asks for.
"""

import functools
import hashlib
import itertools
import logging
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beamfed.data import states, tiers
from beamfed.data.entries import EntryFile, by_shard, read_checked
from beamfed.data.names import require
from beamfed.data.states import FORMAT_VERSION as FORMAT_VERSION
from beamfed.data.states import MANIFEST as MANIFEST
from beamfed.data.states import check_unchanged as check_unchanged
from beamfed.protos import store_pb2 as pb
from beamfed.records import files, tfrecord
from beamfed.records.tensors import STRING, Array, DType, dtype_code, dtype_from_code
from beamfed.terminal import counted

INDEX_ENTRY = np.dtype([(name, "<i8") for name in ("offset", "bytes", "rows")])
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Column:
    """A column of a store: its name, its type, the shape of one row's value, and its statistics."""

    name: str
    dtype: DType
    shape: tuple[int, ...]  # of one row
    is_date: bool
    summary: pb.ColumnSummary
    preparation: str = ""  # how pictures or sound were decoded, as JSON from `media/preparation.py`

    def to_proto(self) -> pb.Column:
        return pb.Column(
            name=self.name,
            dtype=dtype_code(self.dtype),
            shape=self.shape,
            is_date=self.is_date,
            summary=self.summary,
            preparation=self.preparation,
        )


@dataclass(frozen=True)
class Clients:
    """The rows of some clients, end to end in one array for each column.

    The arrays may be read-only. Iterating gives each client's id and a dict of its own rows.
    """

    ids: list[str]
    sizes: list[int]
    columns: dict[str, Array]
    stored_bytes: int = 0  # how many bytes of the store were read for these clients

    def __iter__(self) -> Iterator[tuple[str, dict[str, Array]]]:
        ends = itertools.accumulate(self.sizes)
        for client, size, end in zip(self.ids, self.sizes, ends, strict=True):
            yield client, {name: rows[end - size : end] for name, rows in self.columns.items()}


def columns_of(messages: Iterable[pb.Column]) -> dict[str, Column]:
    return {
        c.name: Column(
            c.name, dtype_from_code(c.dtype), tuple(c.shape), c.is_date, c.summary, c.preparation
        )
        for c in messages
    }


def bare(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Returns the columns without their statistics, which would make a job large.

    The flags that say how cells are stored are kept.
    """
    return {name: replace(c, summary=_without_statistics(c.summary)) for name, c in columns.items()}


def _without_statistics(summary: pb.ColumnSummary) -> pb.ColumnSummary:
    return pb.ColumnSummary(
        as_written=summary.as_written, padded=summary.padded, name_lists=summary.name_lists
    )


def is_store(path: files.PathLike) -> bool:
    return files.exists(files.join(files.absolute(path), MANIFEST))


def records_file(folder: str, shard: pb.Shard) -> str:
    return files.join(folder, f"{shard.name}.tfrecord")


def index_file(folder: str, shard: pb.Shard) -> EntryFile:
    path = files.join(folder, f"{shard.listing or shard.name}.index")
    return EntryFile(path, INDEX_ENTRY, shard.clients)


class Store:
    """A data set on disk, with its rows grouped by client.

    Clients are numbered from 0, and `store.read([3, 7])` gives the rows of two of them. The object
    keeps seeing the rows that the store had when it was opened, whatever is appended later.

    Args:
      path: The store's folder, on a disk or in an object store.
    """

    def __init__(self, path: files.PathLike) -> None:
        self._open(files.absolute(path), states.read_manifest(path))

    def _open(self, path: str, manifest: pb.StoreManifest) -> None:
        self.path, self.manifest = path, manifest
        self.columns = columns_of(manifest.columns)
        self._slots = {name: slot for slot, name in enumerate(self.columns)}
        self._dtypes = [column.dtype for column in self.columns.values()]
        self._narrower = [dict(shard.narrower) for shard in manifest.shards]
        self._starts = np.cumsum([0, *(shard.clients for shard in manifest.shards)])
        self.clients = int(self._starts[-1])
        self.examples = sum(shard.examples for shard in manifest.shards)
        self._appended_pieces = [
            tiers.pieces_file(path, tier) for tier in manifest.tiers if tier.pieces
        ]
        self._versions = {s.name: files.version(records_file(path, s)) for s in manifest.shards}

    def __repr__(self) -> str:
        return f"Store({self.path!r}, clients={self.clients}, examples={self.examples})"

    def __reduce__(self) -> tuple[Any, tuple[str, str]]:
        # A pickled store is only its path and fingerprint, so a job's size does not grow with it.
        return open_state, (self.path, self.fingerprint)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for stores with the same columns, clients, rows and appends."""
        return states.fingerprint_of(self.manifest)

    def column(self, name: str) -> Column:
        """Returns the column of this name, ignoring differences of letter case and spacing."""
        return self.columns[require(name, self.columns)]

    def sizes(self, positions: Sequence[int] | Array) -> list[int]:
        """Returns the number of rows of each of these clients. It reads only the index."""
        with states.blaming_changes(self.path, self.fingerprint):
            return _rows_by_client(*self._locate(positions))

    def all_sizes(self) -> Array:
        """Returns the number of rows of every client. It reads the whole index."""
        shards = self.manifest.shards

        def sizes_in(shard: pb.Shard) -> Array:
            read_checked(records_file(self.path, shard), shard.bytes, [])
            sizes: Array = index_file(self.path, shard).read()["rows"]
            return sizes

        with states.blaming_changes(self.path, self.fingerprint):
            firsts = list(files.map_requests(self.path, sizes_in, shards))
            sizes = np.concatenate([np.empty(0, np.int64), *firsts])
            in_shards = np.array([rows.sum() for rows in firsts], np.int64)
            for later in map(EntryFile.read, self._appended_pieces):
                self._check_pieces(later)
                np.add.at(sizes, later["position"], later["rows"])
                np.add.at(in_shards, later["shard"], later["rows"])
        for shard, rows in zip(shards, in_shards.tolist(), strict=True):
            if rows != shard.examples:
                path = index_file(self.path, shard).path
                raise tfrecord.DamagedFileError(path, "it disagrees with the manifest")
        return sizes

    def read(self, positions: Sequence[int] | Array, names: Sequence[str] | None = None) -> Clients:
        """Reads the rows of some clients.

        Args:
          positions: The clients' numbers. The result has the same order, and ascending order is the
            fastest.
          names: The columns to read. By default, all are read.
        """
        wanted = {name: self.column(name) for name in (self.columns if names is None else names)}
        with states.blaming_changes(self.path, self.fingerprint):
            pieces, firsts = self._locate(positions)
            blocks = self._fetch(pieces)
        ids, counts, contents = list[str](), list[int](), list[Sequence[bytes]]()
        is_first = np.zeros(len(pieces), bool)
        is_first[firsts] = True
        places = zip(blocks, pieces[["shard", "offset", "rows"]].tolist(), is_first, strict=True)
        for (path, block), (shard, offset, rows), first in places:
            found, narrower = 0, self._narrower[shard]
            for payload in tfrecord.split_records(block, path, offset):
                record = tfrecord.parse(pb.ClientRecord, payload, path)
                counts.append(record.rows)
                contents.append(cells_of(record, narrower, self._dtypes))
                found += counts[-1]
            if not block or found != rows or not (first or record.client == ids[-1]):
                raise tfrecord.DamagedFileError(path, "it disagrees with its index")
            if first:
                ids.append(record.client)
        columns = {}
        for name, column in wanted.items():
            try:
                cells = list(map(operator.itemgetter(self._slots[column.name]), contents))
                columns[name] = decode(column, cells, counts)
            except (IndexError, ValueError):
                cause = f"its shards disagree with its manifest on column {name!r}"
                raise tfrecord.DamagedFileError(self.path, cause) from None
        stored_bytes = sum(len(block) for _, block in blocks)
        return Clients(ids, _rows_by_client(pieces, firsts), columns, stored_bytes)

    def _locate(self, positions: Sequence[int] | Array) -> tuple[Array, Array]:
        """Returns these clients' pieces, client by client, and the index of each client's first."""
        given = np.asarray(positions)
        if given.size and given.dtype.kind not in "iu":  # a mask would be read as clients 0 and 1
            raise TypeError(f"Clients are chosen by their whole numbers, not by {given.dtype}.")
        wanted = given.astype(np.int64)
        if wanted.size and not 0 <= wanted.min() <= wanted.max() < self.clients:
            raise IndexError(f"The store's clients are numbered 0 to {self.clients - 1}.")
        pieces = self._first_pieces(wanted)
        if not self._appended_pieces:
            return pieces, np.arange(len(wanted))
        searched = files.map_requests(
            self.path, lambda tier: tier.search(wanted), self._appended_pieces
        )
        later = np.concatenate(list(searched))
        self._check_pieces(later)
        later = later[np.lexsort((later["shard"], later["position"]))]
        starts = np.searchsorted(later["position"], wanted)
        counts = np.searchsorted(later["position"], wanted, side="right") - starts
        before = np.cumsum(counts) - counts
        later = later[np.repeat(starts - before, counts) + np.arange(counts.sum())]
        return np.insert(later, before, pieces), before + np.arange(len(wanted))

    def _first_pieces(self, positions: Array) -> Array:
        def look_up(run: tuple[int, list[int]]) -> Array:
            number, slots = run
            return index_file(self.path, self.manifest.shards[number]).at(slots)

        found = files.map_requests(self.path, look_up, by_shard(positions, self._starts))
        entries = np.concatenate([np.empty(0, INDEX_ENTRY), *found])
        shards = np.searchsorted(self._starts, positions, side="right") - 1
        return tiers.pieces_of(positions, shards, entries)

    def _check_pieces(self, pieces: Array) -> None:
        """Checks the two fields that are used as indices, since entries have no checksums."""
        for field, limit in (("position", self.clients), ("shard", len(self.manifest.shards))):
            if len(pieces) and not 0 <= pieces[field].min() <= pieces[field].max() < limit:
                cause = "the index of its appends disagrees with its manifest"
                raise tfrecord.DamagedFileError(self.path, cause)

    def _fetch(self, pieces: Array) -> list[tuple[str, bytes]]:
        """Returns each piece's file and bytes.

        A piece that points outside its shard gets no bytes.
        """
        places: dict[int, list[int]] = {}
        for place, number in enumerate(pieces["shard"].tolist()):
            places.setdefault(number, []).append(place)
        spans = pieces[["offset", "bytes"]].tolist()
        blocks = [("", b"")] * len(pieces)

        def fetch(number: int) -> None:
            shard = self.manifest.shards[number]
            self._check_same(shard, path := records_file(self.path, shard))
            ranges = [
                (offset, length) if 0 <= offset <= offset + length <= shard.bytes else (0, 0)
                for offset, length in map(spans.__getitem__, places[number])
            ]
            found = read_checked(path, shard.bytes, ranges)
            for place, block in zip(places[number], found, strict=True):
                blocks[place] = path, block

        list(files.map_requests(self.path, fetch, places))
        return blocks

    def _check_same(self, shard: pb.Shard, path: str) -> None:
        """Raises if a local shard was rewritten with other content since the store was opened."""
        version = files.version(path)
        if version not in (None, self._versions[shard.name]):
            with open(path, "rb") as stream:
                if hashlib.file_digest(stream, "sha256").digest() != shard.sha256:
                    raise states.replaced(self.path)
            self._versions[shard.name] = version


def with_manifest(path: str, manifest: pb.StoreManifest) -> Store:
    store = Store.__new__(Store)
    store._open(path, manifest)
    return store


def open_state(path: str, fingerprint: str) -> Store:
    """Opens the store as it was when it had this fingerprint."""
    with states.blaming_changes(path, fingerprint):
        manifest = states.manifest_at(path, states.read_manifest(path), fingerprint)
    if manifest is None:
        raise states.replaced(path)
    return with_manifest(path, manifest)


def as_it_was(store: Store, fingerprint: object) -> Store:
    """Returns the store as it was at this fingerprint, with a warning, if it has grown since.

    In any other case it returns the given store.
    """
    if not isinstance(fingerprint, str) or fingerprint == store.fingerprint:
        return store
    manifest = states.manifest_at(store.path, store.manifest, fingerprint)
    if manifest is None:
        return store
    earlier = with_manifest(store.path, manifest)
    _log.warning(
        "%s has gained %s since this run began, and the run goes on without them. To train on "
        "them, start a new run from this one with `init_from`.",
        *(store.path, counted(store.examples - earlier.examples, "row")),
    )
    return earlier


def pieces_of_clients(store: Store, positions: Array) -> Array:
    """Returns the pieces that hold all the records of these clients."""
    return store._locate(positions)[0]


def _rows_by_client(pieces: Array, firsts: Array) -> list[int]:
    sizes: list[int] = np.add.reduceat(pieces["rows"], firsts).tolist()
    return sizes


def cells_of(
    record: pb.ClientRecord, narrower: Mapping[int, Any], dtypes: Sequence[DType]
) -> Sequence[bytes]:
    """Returns a record's bytes for each column, converted to the columns' current types.

    `narrower` comes from the record's shard. It lists the columns that the shard holds in an
    earlier, narrower type.
    """
    if not narrower:
        return record.columns
    cells = list(record.columns)
    for slot, code in narrower.items():
        whole = np.frombuffer(cells[slot], dtype_from_code(code))
        cells[slot] = whole.astype(dtypes[slot]).tobytes()
    return cells


def decode(column: Column, pieces: list[bytes], counts: list[int]) -> Array:
    """Joins a column's bytes from several records into one array. `counts` has each one's rows."""
    shape = (sum(counts), *column.shape)
    if column.dtype != STRING:
        return np.frombuffer(b"".join(pieces), column.dtype).reshape(shape)
    width = 4 * math.prod(column.shape)
    records = list(zip(pieces, counts, strict=True))
    lengths = np.frombuffer(b"".join([piece[: rows * width] for piece, rows in records]), "<u4")
    content = b"".join([piece[rows * width :] for piece, rows in records])
    ends = lengths.cumsum().tolist()
    spans = zip([0, *ends], ends, strict=False)
    if content.isascii():  # then each byte is a character, so all cells can be decoded at once
        text = content.decode()
        return np.array([text[start:end] for start, end in spans], object).reshape(shape)
    return np.array([content[start:end].decode() for start, end in spans], object).reshape(shape)
