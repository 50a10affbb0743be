"""`tf.Example` records, in TFRecord files and in TensorFlow Federated's SQLite databases."""

import contextlib
import pathlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from beamfed.data import limits, rows
from beamfed.data.formats import streams
from beamfed.data.names import listing
from beamfed.data.rows import Request, Rows, from_values
from beamfed.data.survey import too_many_columns
from beamfed.errors import InputError
from beamfed.protos.example_pb2 import Example
from beamfed.records import tfrecord

_TYPES = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}


def read_tfrecord(path: str, name: str, request: Request) -> Iterator[Rows]:
    with streams.open_bytes(path) as stream:
        yield from _blocks(((None, record) for record in tfrecord.read_stream(stream, name)), name)


def read_sqlite(path: str, name: str, request: Request) -> Iterator[Rows]:
    with streams.local_copy(path) as local:
        uri = pathlib.Path(local).as_uri() + "?mode=ro"
        with contextlib.closing(sqlite3.connect(uri, uri=True)) as database:
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            if ("examples",) not in tables.fetchall():
                raise InputError(
                    f"{name} has no table 'examples', so it is not one of TensorFlow Federated's "
                    "databases. Export its rows as CSV or Parquet."
                )
            found = database.execute("SELECT DISTINCT split_name FROM examples").fetchall()
            split = _split(sorted(str(split) for (split,) in found), name, request)
            query = (
                "SELECT CAST(client_id AS TEXT), serialized_example_proto FROM examples "
                "NOT INDEXED WHERE split_name = ? ORDER BY rowid"
            )
            yield from _blocks(database.execute(query, [split]), name, names_clients=True)


def _split(splits: list[str], name: str, request: Request) -> str:
    chosen = request.settings.split_name
    if chosen is None and len(splits) <= 1:
        return "".join(splits)
    usual = "train" if request.like is None else "test"
    # EMNIST's are all_train, all_test, digits_only_train and digits_only_test.
    matches = [split for split in splits if split in (chosen or usual, f"{chosen}_{usual}")]
    if not matches:
        raise InputError(f"{name} has the splits {listing(splits)}. Choose one with --split-name.")
    return matches[0]


def _blocks(
    records: Iterable[tuple[str | None, bytes]], name: str, names_clients: bool = False
) -> Iterator[Rows]:
    block, size, start = [], 0, 0
    for record in records:
        block.append(record)
        size += len(record[1]) + 64
        if size >= rows.BLOCK_BYTES // 4:
            yield _rows(block, start, name, names_clients)
            block, size, start = [], 0, start + len(block)
    if block:
        yield _rows(block, start, name, names_clients)


def _rows(block: list[tuple[str | None, bytes]], start: int, name: str, named: bool) -> Rows:
    values: dict[str, list[Any]] = {}
    kinds: dict[str, set[str]] = {}
    for row, (_, payload) in enumerate(block):
        try:
            example = Example.FromString(payload)
        except DecodeError:
            example = Example()
        if payload and not example.HasField("features"):
            raise InputError(f"{name}, record {start + row + 1}: this is not a tf.Example.")
        for key, feature in example.features.feature.items():
            if key not in values:
                values[key], kinds[key] = [None] * len(block), set()
                if len(values) > limits.COLUMNS:
                    raise too_many_columns(name)
            if (kind := feature.WhichOneof("kind")) and (items := getattr(feature, kind).value[:]):
                values[key][row] = items
                kinds[key].add(kind)
    columns = {key: _column(values[key], kinds[key]) for key in sorted(values)}
    clients = pa.array([client for client, _ in block], pa.string()) if named else None
    places = np.arange(start + 1, start + len(block) + 1)
    return Rows(columns, places, "record", sparse=True, clients=clients)


def _column(lists: list[Any], kinds: set[str]) -> pa.Array:
    """Every feature is a list; where none has over one item, the column is of single values."""
    is_scalar = all(items is None or len(items) == 1 for items in lists)
    values = [items and items[0] for items in lists] if is_scalar else lists
    if len(kinds) != 1:
        return from_values(values)
    kind = _TYPES[min(kinds)]
    return pa.array(values, kind if is_scalar else pa.list_(kind))
