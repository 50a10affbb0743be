"""Turns what the user gave as data into the parts that workers read."""

import dataclasses
import functools
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from beamfed.data import formats
from beamfed.data.formats import columnar, idx
from beamfed.data.ingest import arrays, listing, padding
from beamfed.data.ingest.listing import check_scheme as check_scheme
from beamfed.data.names import column_name
from beamfed.data.rows import Request, Rows, Span, from_numpy, from_values, numbered
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.records import files

_PACKED = re.compile(r"\.(gz|bz2|xz|lzma|zst)$")


@dataclass(frozen=True)
class File:
    path: str
    name: str  # as the user wrote it
    size: int
    client: str | None = None
    # From folders named like `country=FR`, as Spark and pyarrow write them.
    constants: tuple[tuple[str, str], ...] = ()

    def read(self, request: Request) -> Iterator[Rows]:
        return self._completed(formats.read(self.path, self.name, request))

    def spans(self, request: Request, size: int) -> list[Span]:
        stamp = self.stamp()
        found = formats.spans(self.path, self.name, request, size)
        return [Span(span.size, functools.partial(self._read_span, span, stamp)) for span in found]

    def _read_span(self, span: Span, stamp: str) -> Iterator[Rows]:
        try:
            yield from self._completed(span.read())
        finally:
            if self.stamp() != stamp:  # then the span may have begun in the middle of a row
                raise InputError(f"{self.name} changed while it was read. Try again.")

    def _completed(self, blocks: Iterator[Rows]) -> Iterator[Rows]:
        """Adds the client and the constant columns that the file's path implies."""
        for rows in blocks:
            count = len(rows.places)
            added = {n: pa.repeat(v, count) for n, v in self.constants if n not in rows.columns}
            yield dataclasses.replace(
                rows,
                columns=rows.columns | added,
                untyped=rows.untyped.union(added),
                clients=rows.clients if self.client is None else pa.repeat(self.client, count),
            )

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.client, self.constants)).encode())
        for path in self._paths():
            with files.open_read(path) as stream:
                while block := stream.read(1 << 22):
                    digest.update(block)
        return digest.hexdigest()

    def stamp(self) -> str:
        return repr((self.client, self.constants, [listing.stamp(path) for path in self._paths()]))

    def _paths(self) -> list[str]:
        return [self.path, *filter(None, [idx.labels_beside(self.path)])]


@dataclass(frozen=True, eq=False)
class InMemory:
    table: pa.Table
    name: str

    @property
    def size(self) -> int:
        return int(self.table.nbytes)

    def read(self, request: Request) -> Iterator[Rows]:
        return columnar.read_table(self.table, self.name, request)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, values in arrays.flatten(
            dict(zip(self.table.column_names, self.table.columns, strict=True))
        ):
            digest.update(repr((name, str(values.type))).encode())
            # A slice shares its buffers with other rows. The copy holds only its own.
            copy = values.take(np.arange(len(values)))
            digest.update(pa.record_batch([copy], [name]).serialize())
        return digest.hexdigest()

    def stamp(self) -> str:
        return self.digest()


@dataclass(frozen=True)
class StoredClients:
    """A range of a store's clients, as a source for another store or for predictions."""

    store: Store
    start: int
    stop: int
    size: int

    @property
    def name(self) -> str:
        return self.store.path

    def read(self, request: Request) -> Iterator[Rows]:
        clients = self.store.read(np.arange(self.start, self.stop))
        columns = {name: from_numpy(values) for name, values in clients.columns.items()}
        for name, column in self.store.columns.items():
            if column.summary.padded:
                columns[name] = padding.unpadded(clients.columns[name])
            elif column.is_date:
                ticks = np.round(clients.columns[name] * 1e6)
                micros = pa.array(ticks, from_pandas=True).cast(pa.int64())
                columns[name] = micros.cast(pa.timestamp("us"))
        owners = np.repeat(np.arange(len(clients.ids)), clients.sizes)
        prepared = tuple((n, c.preparation) for n, c in self.store.columns.items() if c.preparation)
        ids = pa.array(clients.ids).take(owners)
        yield numbered(columns, 0, clients=ids, preparations=prepared)

    def digest(self) -> str:
        return f"{self.store.fingerprint}:{self.start}"

    def stamp(self) -> str:
        return self.digest()


def of_store(store: Store) -> list[StoredClients]:
    size = sum(shard.bytes for shard in store.manifest.shards) // max(1, store.clients) + 1
    step = max(1, 2**24 // size)
    starts = range(0, store.clients, step)
    return [StoredClients(store, at, min(at + step, store.clients), step * size) for at in starts]


def in_memory(source: Any) -> InMemory:
    if isinstance(source, Mapping):
        columns = {column_name(name): _column(name, values) for name, values in source.items()}
        columnar.check_lengths({name: len(values) for name, values in columns.items()}, "The data")
        return InMemory(pa.table(columns), "The data")
    if type(source).__module__.startswith("pandas") and hasattr(source, "columns"):
        if any(name is not None and name not in source.columns for name in source.index.names):
            source = source.reset_index()
        names = list(map(column_name, source.columns))
        series = [_column(name, values) for name, values in source.items()]
        return InMemory(pa.table(series, names), "The DataFrame")
    if hasattr(source, "__arrow_c_stream__") or isinstance(source, pa.RecordBatch):
        return InMemory(pa.table(source), "The table")
    raise InputError(
        f"Data cannot be loaded from this {type(source).__name__}. Give a path, a DataFrame, "
        'an Arrow table, or a dict of arrays such as {"x": x, "y": y}.'
    )


def _column(name: object, values: Any) -> pa.Array:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    try:
        if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf":
            values = np.where(values.mask, np.nan, values.data) if values.mask.any() else values
        if isinstance(values, list | tuple):
            return from_values(list(values))
        if hasattr(values, "iloc") and values.ndim == 1 and values.dtype != object:
            return pa.array(values)
        if (array := np.asarray(values)).ndim:
            return from_numpy(array)
        cause = "it is a single value"
    except (pa.ArrowException, ValueError) as error:
        cause = str(error)
    raise InputError(f"Column {name!r} must have numbers or text for each row, but {cause}.")


def of_paths(patterns: Sequence[str], client_per_file: bool) -> list[File]:
    """Returns the files in the order given. Those of one folder or glob are sorted by name."""
    found = {
        file.path: File(file.path, file.name, file.size, constants=file.constants)
        for pattern in patterns
        for file in listing.expand(pattern)
    }
    for path in list(found):
        found.pop(idx.labels_beside(path) or "", None)  # it is read with its images
    if not client_per_file:
        return list(found.values())
    root = os.path.commonpath([os.path.dirname("/" + path) for path in found])
    relative = [os.path.relpath("/" + path, root) for path in found]
    stems = [os.path.splitext(_PACKED.sub("", name))[0] for name in relative]
    ids = stems if len(set(stems)) == len(stems) else relative
    return [dataclasses.replace(f, client=i) for f, i in zip(found.values(), ids, strict=True)]
