"""Reads `tf.Example` and `tf.SequenceExample`, from TFRecord or TensorFlow Federated's SQLite."""

import contextlib
import dataclasses
import pathlib
import sqlite3
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from beamfed.data import limits, rows
from beamfed.data.formats import objects, split_names, streams
from beamfed.data.names import listing, quote
from beamfed.data.rows import Request, Rows, from_values
from beamfed.errors import InputError
from beamfed.protos.example_pb2 import Feature
from beamfed.protos.sequence_example_pb2 import SequenceExample
from beamfed.records import tfrecord

_TYPES = {"bytes_list": pa.binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
_DATABASE_COLUMNS = {"split_name", "client_id", "serialized_example_proto"}
_Record = tuple[str | None, bytes]  # its client, if the format names one, and its payload
_Cell = tuple[str, list[Any]]  # a key of _TYPES, and the items, or each step's list of them


def read_tfrecord(path: str, name: str, request: Request) -> Iterator[Rows]:
    with streams.open_bytes(path) as stream:
        yield from _blocks(((None, payload) for payload in _payloads(stream, name)), name)


def _payloads(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """Yields each record. One over the size limit is refused before all of it is in memory."""
    pending = 0

    def counted() -> Iterator[bytes]:
        nonlocal pending
        for piece in streams.pieces_of(stream):
            if pending > limits.ROW_BYTES:
                raise limits.row_too_large(name, "a record")
            pending += len(piece)
            yield piece

    for payload in tfrecord.read_stream(streams.join(counted()), name):
        pending = 0
        yield payload


def read_sqlite(path: str, name: str, request: Request) -> Iterator[Rows]:
    with streams.local_copy(path) as local:
        found = splits(local, name)
        split = split_names.choose(found, request.settings.split_name, request.is_test)
        if found and split is None:
            raise InputError(
                f"{name} has the splits {listing(found)}. Choose one with `split_name`."
            )
        query = (
            "SELECT CAST(client_id AS TEXT), serialized_example_proto FROM examples "
            "NOT INDEXED WHERE split_name = ? ORDER BY rowid"
        )
        with _connect(local) as database:
            yield from _blocks(database.execute(query, [split]), name, names_clients=True)


def splits(local: str, name: str) -> list[str]:
    with _connect(local) as database:
        columns = database.execute("SELECT name FROM pragma_table_info('examples')")
        if not _DATABASE_COLUMNS.issubset(column for (column,) in columns):
            found = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            tables = listing([table for (table,) in found]) or "none"
            raise InputError(
                f"{name} is an SQLite database (tables: {tables}), and beamfed reads only those "
                "of TensorFlow Federated. Export the rows first: "
                "sqlite3 -header -csv FILE 'SELECT * FROM TABLE' > rows.csv"
            )
        found = database.execute("SELECT DISTINCT split_name FROM examples")
        return sorted(str(split) for (split,) in found)


def _connect(local: str) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(pathlib.Path(local).as_uri() + "?mode=ro", uri=True))


def _blocks(records: Iterable[_Record], name: str, names_clients: bool = False) -> Iterator[Rows]:
    block, size, start = [], 0, 0
    for record in records:
        block.append(record)
        size += len(record[1]) + 64
        if size >= rows.BLOCK_BYTES // 4:
            yield from _rows(block, start, name, names_clients)
            block, size, start = [], 0, start + len(block)
    yield from _rows(block, start, name, names_clients)


def _rows(block: list[_Record], start: int, name: str, names_clients: bool) -> Iterator[Rows]:
    places = np.arange(start + 1, start + len(block) + 1)
    found = [_cells(payload, name, start + row) for row, (_, payload) in enumerate(block, 1)]
    for span, values in objects.by_key(found, name):
        columns = {key: _column(values[key]) for key in sorted(values)}
        table = Rows(columns, places[span], "record", sparse=True)
        if names_clients:
            clients = pa.array([client for client, _ in block[span]], pa.string())
            table = dataclasses.replace(table, clients=clients)
        yield table


def _cells(payload: bytes, name: str, number: int) -> dict[str, _Cell | None]:
    # An Example's bytes are those of a SequenceExample that has a context and no lists.
    try:
        example = SequenceExample.FromString(payload)
    except DecodeError:
        example = SequenceExample()
    if payload and not (example.HasField("context") or example.HasField("feature_lists")):
        raise InputError(f"{name}, record {number}: this is not a tf.Example.")
    cells = {key: _cell(feature) for key, feature in example.context.feature.items()}
    for key, sequence in example.feature_lists.feature_list.items():
        if key in cells:
            raise InputError(
                f"{name}, record {number}: {quote(key)} names both a feature of the context and "
                "a list of features. Rename one."
            )
        cells[key] = _sequence([_cell(step) for step in sequence.feature])
    return cells


def _cell(feature: Feature) -> _Cell | None:
    kind = feature.WhichOneof("kind")
    return (kind, items) if kind and (items := getattr(feature, kind).value[:]) else None


def _sequence(steps: list[_Cell | None]) -> _Cell | None:
    kinds = {step[0] for step in steps if step}
    if len(kinds) > 1:
        raise ValueError("the steps of a list of features differ in type")
    return (kinds.pop(), [step[1] if step else [None] for step in steps]) if kinds else None


def _column(cells: list[_Cell | None]) -> pa.Array:
    """Converts a feature's cells, which are lists. If all have one item, they become scalars."""
    kinds = {cell[0] for cell in cells if cell}
    values: list[Any] = [cell and cell[1] for cell in cells]
    present = list(filter(None, values))
    is_sequence = bool(present) and isinstance(present[0][0], list)
    features = [step for steps in present for step in steps] if is_sequence else present
    is_single = all(len(items) == 1 for items in features)
    if is_single and is_sequence:
        values = [steps and [step[0] for step in steps] for steps in values]
    elif is_single:
        values = [items and items[0] for items in values]
    if len(kinds) != 1:
        return from_values(values)
    kind = _TYPES[kinds.pop()]
    kind = kind if is_single else pa.list_(kind)
    return pa.array(values, pa.list_(kind) if is_sequence else kind)
