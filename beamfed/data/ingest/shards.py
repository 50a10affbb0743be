"""Writes one shard of a store, with its index and its keys."""

import hashlib
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data import limits
from beamfed.data.keys import keys_of, write_keys
from beamfed.data.names import quote
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.protos import store_pb2 as pb
from beamfed.records import files, tfrecord
from beamfed.records.tensors import STRING, Array

RECORD_BYTES = 8 * 2**20  # a larger client takes several records
_BYTES_IN_MEMORY = 96 * 2**20  # of a shard, which is buffered until its digest gives it a name
Values = Mapping[str, Array | pa.Array]  # numbers in NumPy arrays, and text in Arrow's


def write_shard(
    folder: str, name: str, columns: Mapping[str, Column], values: Values, clients: pa.Array
) -> pb.Shard:
    """Writes these rows as a shard, and returns its entry for the manifest.

    `clients` has each row's client. Clients with text ids are stored in order of appearance, and
    numbered clients in ascending order. The shard's name is `name` plus a digest of its content, so
    it never replaces a different shard.
    """
    if pa.types.is_integer(clients.type):
        numbers, owners = np.unique(clients.to_numpy(), return_inverse=True)
        ids = list(map(str, numbers.tolist()))
    else:
        coded = clients.dictionary_encode()
        ids, owners = coded.dictionary.to_pylist(), coded.indices.to_numpy()
    order = np.argsort(owners, kind="stable")
    sizes = np.bincount(owners)
    ends = np.cumsum(sizes)
    offsets = _row_offsets(columns, values, order)
    starts = _record_starts(ends - sizes, ends, offsets, ids)
    record_owners = np.searchsorted(ends, starts, side="right")
    names = [ids[owner] for owner in record_owners.tolist()]
    digest, lengths = hashlib.sha256(), list[int]()
    with tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY) as spool:
        for frames in _frames(
            columns, values, order, np.append(starts, len(order)), offsets, names
        ):
            block = b"".join(frames)
            digest.update(block)
            spool.write(block)
            lengths += map(len, frames)
        name = f"{name}-{digest.hexdigest()[:16]}"
        spool.seek(0)
        with files.open_atomic(files.join(folder, f"{name}.tfrecord")) as stream:
            shutil.copyfileobj(spool, stream, 2**22)
    client_bytes = np.bincount(record_owners, lengths).astype(np.int64)
    index = np.stack([np.cumsum(client_bytes) - client_bytes, client_bytes, sizes], axis=1)
    files.write_atomic(files.join(folder, f"{name}.index"), index.astype("<u8").tobytes())
    shard = pb.Shard(
        name=name,
        examples=len(order),
        records=len(starts),
        bytes=sum(lengths),
        sha256=digest.digest(),
    )
    write_keys(folder, shard, keys_of(ids))
    return shard


def too_large(who: str) -> InputError:
    return InputError(
        f"{who} has over {limits.CLIENT_BYTES / 2**30:g} GiB of rows, the limit for one client, "
        "which a worker holds in memory. Split it into several, or drop columns from the files."
    )


def _row_offsets(columns: Mapping[str, Column], values: Values, order: Array) -> Array:
    """Returns the number of bytes before each row, followed by the total."""
    widths = np.zeros(len(order), np.int64)
    for name, column in columns.items():
        if column.dtype == STRING:
            widths += 4 + pc.binary_length(values[name]).to_numpy()
        else:
            widths += column.dtype.itemsize * math.prod(column.shape)
    if widths.max() > limits.ROW_BYTES:
        raise InputError(
            f"A row takes {widths.max():,} bytes, over the limit of {limits.ROW_BYTES >> 20} MiB. "
            "Cut long texts or large arrays into several rows."
        )
    return np.concatenate([[0], np.cumsum(widths[order])])


def _record_starts(starts: Array, ends: Array, offsets: Array, ids: Sequence[str]) -> Array:
    sizes = offsets[ends] - offsets[starts]
    if sizes.max() > limits.CLIENT_BYTES:
        raise too_large(f"Client {quote(ids[int(sizes.argmax())])}")
    cuts = [starts]
    for large in np.flatnonzero(sizes > RECORD_BYTES):
        marks = np.arange(offsets[starts[large]], offsets[ends[large]], RECORD_BYTES)
        cuts.append(np.searchsorted(offsets, marks, side="right") - 1)
    return np.unique(np.concatenate(cuts))


def _frames(
    columns: Mapping[str, Column],
    values: Values,
    order: Array,
    bounds: Array,
    offsets: Array,
    ids: Sequence[str],
) -> Iterator[list[bytes]]:
    """Yields framed records a few megabytes at a time, so that the rows are never copied whole."""
    most = max(1, 2**18 // max(1, len(columns)))
    first, record_offsets = 0, offsets[bounds]
    while first < len(ids):
        fitting = np.searchsorted(record_offsets, record_offsets[first] + RECORD_BYTES)
        last = min(max(int(fitting), first + 1), first + most, len(ids))
        rows = order[bounds[first] : bounds[last]]
        cuts = bounds[first : last + 1] - bounds[first]
        pieces = [_encode(column, values[name], rows, cuts) for name, column in columns.items()]
        records = zip(ids[first:last], np.diff(cuts).tolist(), *pieces, strict=True)
        messages = (pb.ClientRecord(client=r[0], rows=r[1], columns=r[2:]) for r in records)
        yield [b"".join(tfrecord.frame(message.SerializeToString())) for message in messages]
        first = last


def _encode(column: Column, values: Array | pa.Array, rows: Array, cuts: Array) -> list[bytes]:
    """Returns one column's bytes for each record. `cuts` are the records' bounds within `rows`."""
    if column.dtype != STRING:
        taken = values[rows]
        if column.dtype.kind == "f":
            taken[np.isnan(taken)] = np.nan  # NaN has many bit patterns, and a store uses only one
        return _slices(taken.tobytes(), cuts * (taken.nbytes // len(rows)))
    text: pa.Array = values.take(rows)
    lengths = pc.binary_length(text).to_numpy()
    content = text.buffers()[2].to_pybytes() if lengths.any() else b""
    heads = _slices(lengths.astype("<u4").tobytes(), cuts * 4)
    bodies = _slices(content, np.concatenate([[0], np.cumsum(lengths)])[cuts])
    return list(map(bytes.__add__, heads, bodies))


def _slices(content: bytes, cuts: Array) -> list[bytes]:
    bounds = cuts.tolist()
    return list(map(content.__getitem__, map(slice, bounds, bounds[1:])))
