"""What every source yields: blocks of rows as Arrow arrays, with their places in the source."""

import dataclasses
import datetime
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from beamfed.data.settings import Settings, client_columns, named_columns
from beamfed.data.store import Column
from beamfed.records.tensors import Array

BLOCK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Rows:
    """A block of rows from one source."""

    columns: dict[str, pa.Array]
    places: Array  # each row's number in its source, for messages; 0 where rows have no order
    unit: str = "row"  # what `places` counts, such as lines or records
    # Text columns that may really hold numbers, as in a CSV file.
    untyped: frozenset[str] = frozenset()
    sparse: bool = False  # rows may omit a column, which is then a missing value, as in JSON
    clients: pa.Array | None = None  # each row's client id, if the format itself names clients
    notes: tuple[str, ...] = ()
    semicolons: bool = False  # semicolons separate the cells, so 1.234 may be over a thousand
    # How a source store's pictures or sound were prepared, by column.
    preparations: tuple[tuple[str, str], ...] = ()

    def place(self, index: int) -> str:
        return f"{self.unit} {self.places[index]}" if self.places[index] else "one row"


@dataclass(frozen=True)
class Request:
    """How to read some data: the settings, and the columns of any store that it must match."""

    settings: Settings
    like: Mapping[str, Column] | None = None
    # None keeps each client's rows in their source's order. Otherwise the rows are sorted by these
    # columns, and then by the others.
    order_by: tuple[str, ...] | None = None
    appending: bool = False  # the rows will be appended to the store that `like` describes
    # In private work, text is parsed only by the fixed rule of `by_rule.py`, and a cell that does
    # not parse is not an error.
    by_rule: bool = False

    @property
    def is_test(self) -> bool:
        """Whether the rows must match another store without joining it, as test data must."""
        return self.like is not None and not self.appending

    @property
    def like_name(self) -> str:
        return "the store" if self.appending else "the training data"

    @property
    def named(self) -> list[str]:
        return [*named_columns(self.settings), *(self.like or ()), *(self.order_by or ())]

    @property
    def client_columns(self) -> tuple[str, ...]:
        return client_columns(self.settings.client)


class Part(Protocol):
    """A piece of a source that one worker reads, such as a file or some generated clients."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """Its approximate size in bytes, which is used to group small parts into tasks."""

    def read(self, request: Request) -> Iterator[Rows]: ...

    def digest(self) -> str:
        """Returns a digest of the content. Computing it may read the whole part."""

    def stamp(self) -> str:
        """Returns text that is quick to get, and that changes whenever the content does."""


class Span(NamedTuple):
    """Some of a part's rows, which a worker can read without the others. It can be pickled."""

    size: int
    read: Callable[[], Iterator[Rows]]


@runtime_checkable
class Divisible(Protocol):
    """A part that several workers can share."""

    def spans(self, request: Request, size: int) -> Sequence[Span]:
        """Cuts the part into spans of about `size` bytes, in order. Returns none if it cannot."""


def numbered(columns: dict[str, pa.Array], start: int, **details: Any) -> Rows:
    """Makes a block whose rows are numbered from `start + 1`."""
    count = len(next(iter(columns.values()), ()))
    return Rows(columns, np.arange(start + 1, start + count + 1), **details)


def with_notes(rows: Rows, notes: tuple[str, ...]) -> Rows:
    return dataclasses.replace(rows, notes=(*rows.notes, *notes))


def rows_in_a_block(total_bytes: int, rows: int) -> int:
    return max(1, BLOCK_BYTES * rows // max(total_bytes, rows, 1))


def from_numpy(array: Array) -> pa.Array:
    """Converts a NumPy array to an Arrow column. The array's first axis is the rows."""
    flat = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1)
    if flat.dtype.kind in "Mm":
        flat = flat.astype(f"{flat.dtype.kind}8[us]")
    # Arrow would end fixed-width text at its first zero byte.
    column = from_values(flat.tolist()) if flat.dtype.kind in "OUST" else pa.array(flat)
    if 0 in array.shape[1:]:
        return pa.nulls(len(array))
    for axis in range(array.ndim - 1, 0, -1):
        column = pa.FixedSizeListArray.from_arrays(column, array.shape[axis])
    return column


def from_values(values: list[Any]) -> pa.Array:
    """Converts Python values to an Arrow column. If their types are mixed, each becomes text."""
    first = next((value for value in values if value is not None), None)
    if isinstance(first, np.ndarray) and first.ndim > 1:
        if len({getattr(value, "shape", None) for value in values}) == 1:
            return from_numpy(np.stack(values))
        values = _as_lists(values)
    elif isinstance(first, datetime.date):  # Arrow would drop the times that follow a date
        values = _as_times(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        if any(isinstance(value, np.ndarray) for value in values):  # the arrays may differ in dtype
            return from_values(_as_lists(values))
        return pa.array([_as_text(value) for value in values], pa.string())


def with_first_notes(blocks: Iterator[Rows], notes: Sequence[str]) -> Iterator[Rows]:
    for rows in blocks:
        yield with_notes(rows, tuple(notes))
        notes = ()


def _as_lists(values: list[Any]) -> list[Any]:
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]


def _as_times(values: list[Any]) -> list[Any]:
    if not any(isinstance(value, datetime.datetime) for value in values):
        return values
    midnight = datetime.time()
    return [
        datetime.datetime.combine(v, midnight) if type(v) is datetime.date else v for v in values
    ]


def _as_text(value: object) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    # Spell each value as a column of its own type would, so that one odd value does not change the
    # ids or names in the other rows.
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)
