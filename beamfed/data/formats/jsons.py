"""Reads JSON Lines, a JSON array of objects, and the JSON of the LEAF benchmark."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from beamfed.data import limits
from beamfed.data.formats import objects
from beamfed.data.formats.text import Text, open_text, with_newlines
from beamfed.data.formats.text_spans import Extent, extents
from beamfed.data.ingest import arrays
from beamfed.data.names import fold, quote
from beamfed.data.rows import Request, Rows, Span, numbered, with_first_notes, with_notes
from beamfed.errors import InputError

_MOST_CELLS_FOR_ARROW = 2**24
_KEY = re.compile(r'"[^"\n]*+" *+: *+\{?')
_NOT_BRACKETS = bytes(set(range(256)).difference(b"[]{}"))
_PIECE_CHARACTERS = 2**20


def read_lines(path: str, name: str, request: Request) -> Iterator[Rows]:
    with open_text(path, name, request.settings.encoding) as text:
        yield from _lines(text, 0, request)


def spans_of_lines(path: str, name: str, request: Request, size: int) -> Iterator[Span]:
    encoding = request.settings.encoding
    for extent in extents(path, name, encoding, size, lambda text: iter(text.read_lines, "")):
        read = functools.partial(_read_span, path, name, request, extent)
        yield Span(extent.stop - extent.start, read)


def _read_span(path: str, name: str, request: Request, extent: Extent) -> Iterator[Rows]:
    with extent.open(path, name) as text:
        yield from with_first_notes(_lines(text, extent.lines_before, request), extent.notes)


def _lines(text: Text, line: int, request: Request) -> Iterator[Rows]:
    while block := with_newlines(text.read_lines()):
        whole = _by_arrow(block, line, request)
        for rows in [whole] if whole else _by_python(block, line, text.name):
            yield with_notes(rows, text.take_notes())
        line += block.count("\n")


def _suits_arrow(block: str, content: bytes) -> bool:
    """Whether Arrow can safely parse this block.

    Arrow overflows its stack on deep nesting. It also fills a cell for every key in every row,
    which takes too much memory if the rows have many different keys.
    """
    lines = block.count("\n")
    if block.count("\n{") + block.startswith("{") != lines:
        return False
    brackets = np.frombuffer(content.translate(None, _NOT_BRACKETS), np.uint8)
    depth = np.cumsum(np.isin(brackets, list(b"[{")) * np.int8(2) - 1, dtype=np.int32)
    if (depth - np.minimum.accumulate(depth)).max() >= limits.NESTING:
        return False
    keys = set(_KEY.findall(block))
    parents = sum(key.endswith("{") for key in keys)
    columns = (len(keys) - parents) * (parents + 1)  # if every object has every key
    return columns <= limits.COLUMNS and columns * lines <= _MOST_CELLS_FOR_ARROW


def _by_arrow(block: str, line: int, request: Request) -> Rows | None:
    """Parses a block with Arrow. Returns None if Arrow fails, or would change a value's type."""
    content = block.encode()
    if not _suits_arrow(block, content):
        return None
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    try:
        table = pyarrow.json.read_json(pa.BufferReader(content), options)
        if times := [field.name for field in table.schema if arrays.is_date(field.type)]:
            as_text = pyarrow.json.ParseOptions(
                explicit_schema=pa.schema([(n, pa.string()) for n in times])
            )
            names = table.column_names
            table = pyarrow.json.read_json(pa.BufferReader(content), options, as_text).select(names)
        table.validate(full=True)
    except pa.ArrowException:
        return None
    columns = dict(arrays.flatten(dict(zip(table.column_names, table.columns, strict=True))))
    ids = set(map(fold, request.client_columns))
    for name, values in columns.items():
        is_rounded = fold(name) in ids and pa.types.is_floating(values.type)
        if is_rounded or arrays.is_date(arrays.leaf_type(values.type)):
            return None
    if len(table) != block.count("\n") or not columns:
        return None
    return numbered(columns, line, unit="line", sparse=True)


def _by_python(block: str, line: int, name: str) -> Iterator[Rows]:
    items, places = [], []
    for number, text in enumerate(block.split("\n"), line + 1):
        if text.strip():
            items.append(_parse(text, name, number))
            places.append(number)
    return objects.tabulate(items, places, "line", name)


def read_array(path: str, name: str, request: Request) -> Iterator[Rows]:
    items, notes = _document(path, name, request, is_array=True)
    objects.keys_of((item for item in items if isinstance(item, dict)), name)
    for start in range(0, len(items), objects.IN_A_BLOCK):
        block = items[start : start + objects.IN_A_BLOCK]
        for rows in objects.tabulate(block, range(start + 1, start + len(block) + 1), "item", name):
            yield with_notes(rows, notes)
            notes = ()


def read_leaf(path: str, name: str, request: Request) -> Iterator[Rows]:
    document, notes = _document(path, name, request, is_array=False)
    data = document.get("user_data")
    if not isinstance(data, dict):
        raise InputError(f'{name} starts like a LEAF file, and has no "user_data" object.')
    users = list(map(str, document.get("users", data)))
    if unmatched := set(users).symmetric_difference(data):
        raise InputError(
            f'{name}: user {quote(min(unmatched))} is in only one of "users" and "user_data".'
        )
    stated = dict(zip(users, document.get("num_samples", ()), strict=False))
    items, owners, start = [], [], 0
    for number, user in enumerate(users := list(dict.fromkeys(users)), 1):
        counts = {len(values) for values in data[user].values()}
        if len(counts | {stated.get(user, max(counts, default=0))}) > 1:
            raise InputError(
                f'{name}: "x", "y" and "num_samples" disagree on the rows of user {quote(user)}.'
            )
        own = [
            dict(zip(data[user], row, strict=True))
            for row in zip(*data[user].values(), strict=True)
        ]
        items += own
        owners += [user] * len(own)
        if len(items) >= objects.IN_A_BLOCK // 10 or number == len(users):
            places = range(start + 1, start + len(items) + 1)
            for rows in objects.tabulate(items, places, "row", name, owners):
                yield with_notes(rows, notes)
                notes = ()
            items, owners, start = [], [], start + len(items)


def _document(
    path: str, name: str, request: Request, is_array: bool
) -> tuple[Any, tuple[str, ...]]:
    """Parses the whole file. Returns its value, and the notes on its encoding."""
    with open_text(path, name, request.settings.encoding) as text:
        content = "".join(_checked_pieces(text, is_array))
        return _parse(with_newlines(content), name, 1), text.take_notes()


def _checked_pieces(text: Text, is_array: bool) -> Iterator[str]:
    """Yields the text in pieces, and refuses a value that is too long before it is all in memory.

    The length of each string is checked. In an array of rows, so is the text between two strings.
    That text is not checked in a LEAF file, where it may be all the numbers of a client.
    """
    in_string, since_quote = False, 0
    while piece := text.read(_PIECE_CHARACTERS):
        bare = piece.replace("\\\\", "__")
        if bare.endswith("\\"):  # An escape stays in one piece.
            piece += text.read(1)
        bare = bare.replace('\\"', "__")
        quotes = bare.count('"')
        in_string ^= quotes % 2 == 1
        since_quote = len(bare) - bare.rfind('"') if quotes else since_quote + len(bare)
        if since_quote > limits.ROW_BYTES and (in_string or is_array):
            raise limits.row_too_large(text.name, "a value")
        yield piece


def _parse(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {line + error.lineno - 1}, column {error.colno}: this is not JSON "
            f"({error.msg}). JSON Lines has one whole object on each line."
        ) from None
    except KeyError as error:
        raise InputError(
            f"{name}, line {line}: the key {quote(error.args[0])} is repeated."
        ) from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise KeyError(key)
        found[key] = value
    return found
