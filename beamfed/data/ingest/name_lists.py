"""Labels whose cells are sets of names. A store holds each cell as a sorted JSON list."""

import ast
import json
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import arrays

_SEPARATORS = "|;,"  # a cell is split at the first of these that it contains
_SEVERAL_QUOTED = r"""^\s*\[\s*["'].*["']\s*,\s*["'].*["']\s*\]\s*$"""


def spells_several(cells: pa.Array) -> bool:
    """Whether any cell is a list of several names, as JSON or Python writes it."""
    return bool(pc.match_substring_regex(cells, _SEVERAL_QUOTED).true_count)


def stored(values: pa.Array, *, divide: bool = True) -> pa.Array:
    """Converts lists, or text that spells lists, to the stored form.

    With `divide`, other text is split at its separators. Otherwise it is one name.
    """
    if arrays.is_list(values.type):
        names = iter(arrays.as_text(values.flatten()).to_pylist())
        lengths = pc.list_value_length(values).to_pylist()
        rows = (None if n is None else _as_json([next(names) for _ in range(n)]) for n in lengths)
        return pa.array(rows, pa.string())
    return _each(arrays.as_text(values), lambda cell: _as_json(_names(cell, divide)), pa.string())


def unpacked(cells: pa.Array) -> pa.Array:
    """Converts stored cells back to lists of names."""
    return _each(cells, lambda cell: json.loads(cell or "[]"), pa.list_(pa.string()))


def _each(cells: pa.Array, function: Callable[[str], Any], kind: pa.DataType) -> pa.Array:
    coded = cells.dictionary_encode()
    return pa.array(map(function, coded.dictionary.to_pylist()), kind).take(coded.indices)


def _names(cell: str, divide: bool) -> list[str | None]:
    cell = cell.strip()
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            try:
                return [None if name is None else str(name) for name in parse(cell)]
            except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                continue
        cell = cell[1:-1] if divide else cell
    separator = next((mark for mark in _SEPARATORS if divide and mark in cell), None)
    return [name.strip() for name in cell.split(separator)] if separator else [cell]


def _as_json(names: Iterable[str | None]) -> str:
    return json.dumps(sorted(set(filter(None, names))), ensure_ascii=False)
