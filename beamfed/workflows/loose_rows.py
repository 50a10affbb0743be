"""Groups rows that arrive one at a time, so that no row affects how another is read.

The reader of files decides a column's type from all of its cells. For example, one `1,5` shows that
`1,234` has a decimal comma. So rows are read together only if their cells have the same types, and
a row is read alone if it writes a number or a date in any but the plainest way.
"""

import decimal
import functools
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.data.formats import objects
from beamfed.data.ingest import cells
from beamfed.data.ingest.row_lines import fields_of
from beamfed.data.ingest.survey import wanted_kind
from beamfed.data.media import images
from beamfed.data.names import fold, listing, parents, respell
from beamfed.data.rows import Request, Rows
from beamfed.errors import InputError

Cells = dict[str, Any]
_ISO_DATE = r"\d{4}-\d\d-\d\d([T ][\d:.]+(Z|[-+][\d:]+)?)?"
_ALONE = object()


@dataclass(frozen=True)
class LooseRows:
    """Rows in memory, as a part of a data set. They are read like the lines of JSON Lines."""

    rows: Sequence[Cells]
    name: str
    size: int = 0

    def read(self, request: Request) -> Iterator[Rows]:
        return objects.tabulate(self.rows, range(1, len(self.rows) + 1), "row", self.name)

    def digest(self) -> str:
        raise TypeError("Loose rows are never stored.")

    stamp = digest


class Sorter:
    """Picks the cells that a model needs from each row, and groups rows that read alike."""

    def __init__(self, request: Request, keep: Sequence[str], warn: Callable[[str], None]) -> None:
        self._request, self._warn = request, warn
        self._inputs = request.settings.features or ()
        self._needed = [*self._inputs, *keep]
        self._wanted = {*self._needed, *request.client_columns}
        self._entered = {fold(n) for name in self._wanted for n in (name, *parents(name))}
        mark = re.escape(request.settings.decimal or ".")
        self._plain = {
            "number": re.compile(rf"-?\d{{1,15}}({mark}\d+)?(e[-+]?\d+)?", re.A),
            "date": re.compile(_ISO_DATE, re.A),
        }
        self._layout = functools.lru_cache(maxsize=256)(self._find_layout)

    def cells_of(self, row: Any) -> Cells:
        """Returns the cells to read, under the model's column names. An absent cell is None."""
        if (fields := _fields(row)) is None:
            raise InputError(
                f"A row must be a dict, a beam.Row or a named tuple, not a {type(row).__name__}. "
                "For pairs of a key and a row, wrap the handler in KeyedModelHandler."
            )
        flat: dict[Any, Any] = dict(self._flattened(fields, ""))
        return {name: _plain(flat.get(key)) for name, key in self._layout(tuple(flat)).items()}

    def groups(self, rows: Sequence[Cells]) -> list[list[int]]:
        """Returns the rows' indexes, in groups that may be read together. A null fits any type."""
        alone, found = list[list[int]](), list[tuple[dict[str, Hashable], list[int]]]()
        known: dict[Hashable, list[int]] = {}
        for at, row in enumerate(rows):
            kinds = {name: self._kind(name, cell) for name, cell in row.items()}
            if _ALONE in kinds.values():
                alone.append([at])
                continue
            if (key := tuple(kinds.items())) not in known:
                known[key] = _group_for(kinds, found)
            known[key].append(at)
        return [*(numbers for _, numbers in found), *alone]

    def _flattened(self, fields: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in fields.items():
            name, inner = f"{prefix}{key}", _fields(value)
            if inner is None:
                yield name, value
            elif not self._inputs or fold(name) in self._entered:
                yield from self._flattened(inner, f"{name}.")

    def _find_layout(self, keys: tuple[str, ...]) -> dict[str, str | None]:
        """Maps each column that is read to its key in a row that has these keys."""
        layout: dict[str, str | None] = {}
        present, folded = set(), set(map(fold, self._wanted))
        for key, name in respell(keys, self._wanted).items():
            within = [fold(parent) for parent in parents(name) if fold(parent) in folded]
            if name in self._wanted or within or not self._inputs:
                layout[name] = key
                present.update([fold(name), *within])
        absent = [name for name in self._needed if fold(name) not in present]
        if self._inputs and set(absent) >= set(self._inputs):
            raise InputError(
                f"A row has none of the model's columns, which are: {listing(self._inputs)}. "
                f"It has: {listing(keys)}."
            )
        if absent:
            self._warn(f"Some rows have no {listing(absent)}, so that is read as missing there.")
        return layout | dict.fromkeys(absent)

    def _kind(self, name: str, cell: Any) -> Hashable:
        """Returns a value that is equal for cells that may be read together, or else `_ALONE`."""
        if isinstance(cell, bytes) and not self._request.like:
            return _ALONE  # Beside a colour picture, a grey one would gain channels.
        if not isinstance(cell, str):
            return _type_of(cell)
        if (kind := wanted_kind(name, self._request)) == "text":
            return str
        is_plain = cell in cells.MISSING or self._plain[kind or "number"].fullmatch(cell)
        return str if is_plain or name in self._request.client_columns else _ALONE


def _group_for(
    kinds: dict[str, Hashable], groups: list[tuple[dict[str, Hashable], list[int]]]
) -> list[int]:
    """Returns the indexes of the first group that these kinds fit, or of a new group."""
    for others, numbers in groups:
        pairs = zip(kinds.values(), others.values(), strict=False)
        if list(kinds) == list(others) and all(a == b or None in (a, b) for a, b in pairs):
            others |= {name: kind for name, kind in kinds.items() if kind is not None}
            return numbers
    groups.append((kinds, []))
    return groups[-1][1]


def _type_of(cell: Any) -> Hashable:
    if cell is None or (type(cell) is float and cell != cell):
        return None
    if type(cell) is float or (type(cell) is int and abs(cell) < 2**53):
        return float
    if isinstance(cell, decimal.Decimal):  # An Arrow column has a fixed number of decimals.
        return decimal.Decimal, cell.as_tuple().exponent
    if isinstance(cell, list):
        kinds = frozenset(map(_type_of, cell)) - {None}
        return _ALONE if _ALONE in kinds or len(kinds) > 1 else (list, kinds)
    return type(cell), *(str(getattr(cell, name, "")) for name in ("dtype", "shape", "tzinfo"))


def _fields(value: Any) -> Mapping[Any, Any] | None:
    return None if type(value) in (str, float, int) or value is None else fields_of(value)


def _plain(cell: Any) -> Any:
    if hasattr(cell, "getbands"):
        return images.encoded(cell)
    if isinstance(cell, bytearray | memoryview):
        return bytes(cell)
    if isinstance(cell, tuple):
        return list(cell)
    return cell.to_utc_datetime() if hasattr(cell, "to_utc_datetime") else cell  # Beam's Timestamp
