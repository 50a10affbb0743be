"""Turns rows that each have their own keys, such as JSON objects, into columns."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from beamfed.data import limits
from beamfed.data.formats import exact
from beamfed.data.ingest import cells
from beamfed.data.ingest.survey import too_many_columns
from beamfed.data.rows import Rows, from_values
from beamfed.errors import InputError

IN_A_BLOCK = 10_000
_CELLS_IN_A_BLOCK = 2**21


def keys_of(rows: Iterable[Mapping[str, Any]], name: str) -> list[str]:
    """Returns the distinct keys of the rows. Raises InputError if there are too many."""
    keys = list(dict.fromkeys(itertools.chain.from_iterable(rows)))
    if len(keys) > limits.COLUMNS:
        raise too_many_columns(name)
    return keys


def by_key(
    rows: Sequence[Mapping[str, Any]], name: str
) -> Iterator[tuple[slice, dict[str, list[Any]]]]:
    """Yields runs of the rows, each as a slice and a list of values for each key.

    A value is None where a row lacks the key. Rows with few keys in common would make a table that
    is far larger than they are, so we count the keys first and yield such rows in short runs.
    """
    keys = keys_of(rows, name)
    if len(rows) * len(keys) > _CELLS_IN_A_BLOCK:
        half = len(rows) // 2
        yield from by_key(rows[:half], name)
        for span, values in by_key(rows[half:], name):
            yield slice(half + span.start, half + span.stop), values
    elif rows:
        yield slice(0, len(rows)), {key: [row.get(key) for row in rows] for key in keys}


def tabulate(
    items: Sequence[Any],
    places: Sequence[int],
    unit: str,
    name: str,
    clients: Sequence[str] | None = None,
) -> Iterator[Rows]:
    """Turns dicts into blocks of rows. `{"a": {"b": 1}}` gives the column `a.b`."""
    flat = []
    for item, place in zip(items, places, strict=True):
        if not isinstance(item, dict):
            raise InputError(f'{name}, {unit} {place}: a row must be an object, like {{"a": 1}}.')
        is_flat = dict not in map(type, item.values())
        flat.append(item if is_flat else _flattened(item, f"{name}, {unit} {place},"))
    for span, values in by_key(flat, name):
        columns = {key: _column(column) for key, column in values.items()}
        # Numbers with a word such as "NA" among them have become text. Like the cells of a CSV
        # file, that text is parsed later.
        mixed = frozenset(
            key
            for key, column in values.items()
            if columns[key].type == pa.string() and {int, float, bool} & set(map(type, column))
        )
        columns, digits = exact.columns_of(_without_null_objects(columns), name)
        owners = None if clients is None else pa.array(clients[span], pa.string())
        numbers = np.array(places[span], np.int64)
        yield Rows(columns, numbers, unit, mixed | digits, sparse=True, clients=owners)


def _flattened(item: dict[str, Any], where: str) -> dict[str, Any]:
    flat: dict[str, Any] = {}

    def add(inner: dict[str, Any], prefix: str, depth: int) -> None:
        if depth > limits.NESTING:
            raise limits.too_deep(where)
        for key, value in inner.items():
            if isinstance(value, dict):
                add(value, f"{prefix}{key}.", depth + 1)
            else:
                flat[prefix + key] = value

    add(item, "", 0)
    return flat


def _without_null_objects(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Drops an all-null column `a` beside a column `a.b`, since it means that `a.b` is missing."""
    parents = {key[:at] for key in columns for at, mark in enumerate(key) if mark == "."}
    return {
        key: values
        for key, values in columns.items()
        if key not in parents or values.null_count < len(values)
    }


def _column(values: list[Any]) -> pa.Array:
    column = from_values(values)
    if column.type == pa.string() and all(isinstance(v, list | None) for v in values):
        return from_values(_without_missing_words(values))
    return column


def _without_missing_words(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_missing_words, value))
    return None if value in cells.MISSING else value
