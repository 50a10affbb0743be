"""Decodes columns of encoded pictures or sound while a store is built.

Such a column holds the bytes of files, alone or in Hugging Face's struct of `bytes` and `path`. A
folder of files gives the same struct. The first pass decodes each cell, and packs its values with
its shape into bytes. Once all parts have been seen, the column gets one shape, and the cells are
unpacked into that shape.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from beamfed.data.media import preparation
from beamfed.data.media.audio import Clips
from beamfed.data.media.images import Pictures
from beamfed.data.media.preparation import Picture, Preparation, Sound, kind_by_suffix
from beamfed.data.media.seen import Seen, UnreadableError
from beamfed.data.names import quote, respell
from beamfed.data.rows import BLOCK_BYTES, Request, Rows
from beamfed.data.settings import is_used, label_columns
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import Array

PACKED = "packed"  # the reading that a recipe has for such a column
_DECODERS: dict[str, Any] = {Picture.kind: Pictures, Sound.kind: Clips}
_OPTIONS = {"resize": Picture.kind, "channels": Picture.kind, "clip_seconds": Sound.kind}
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_CELLS_TRIED = 8  # to tell what a column holds, since its first cells may be damaged
_MOST_FAILURES = 10
_SHAPE_BYTES = 12


def decoded(
    blocks: Iterable[Rows], request: Request, part: str, found: dict[str, Seen]
) -> Iterator[Rows]:
    """Yields the blocks with their pictures and sound decoded and packed.

    Decoding makes cells larger, so a block may be cut into several.
    """
    for rows in blocks:
        sources = _encoded_columns(rows, request, found)
        if not sources:
            yield rows
            continue
        paths = {_path_column(source) for source in sources.values()} - set(request.named)
        taken = {*sources.values(), *paths}
        others = {name: values for name, values in rows.columns.items() if name not in taken}
        cells = [
            _packed(rows, source, part, _decoder(name, found[name].kind, request), found[name])
            for name, source in sources.items()
        ]
        start = 0
        for piece in _pieces(zip(*cells, strict=True)):
            own = slice(start, start + len(piece))
            start += len(piece)
            packed = (pa.array(column, pa.binary()) for column in zip(*piece, strict=True))
            yield dataclasses.replace(
                rows,
                columns=dict(zip(sources, packed, strict=True))
                | {name: values[own] for name, values in others.items()},
                places=rows.places[own],
                clients=None if rows.clients is None else rows.clients[own],
            )


def _encoded_columns(rows: Rows, request: Request, found: dict[str, Seen]) -> dict[str, str]:
    """Maps each column to decode to the column with its bytes, and adds it to `found`."""
    settings, like = request.settings, request.like or {}
    # A column of nothing but nulls has no type, so only the earlier data can tell what it is.
    kinds = (*_BINARY, pa.null()) if any(c.preparation for c in like.values()) else _BINARY
    binary = {n.removesuffix(".bytes"): n for n, v in rows.columns.items() if v.type in kinds}
    others, sources = (*label_columns(settings), *request.client_columns), {}
    for own, name in respell(binary, request.named if binary else ()).items():
        source, column = binary[own], like.get(name)
        is_wanted = column.shape if column else request.like is None
        is_input = is_used(name, settings) and name not in others and source not in settings.exclude
        if not (is_wanted and is_input) or name in settings.columns:
            continue
        earlier = preparation.from_json(column.preparation) if column else None
        if name not in found and (kind := earlier.kind if earlier else _kind(rows, source)):
            found[name] = Seen(kind)
        if name in found:
            sources[name] = source
    return sources


def _kind(rows: Rows, source: str) -> str | None:
    if pa.types.is_null(rows.columns[source].type):
        return None
    for cell in rows.columns[source].cast(pa.large_binary()).drop_null()[:_CELLS_TRIED]:
        for kind, decoder in _DECODERS.items():
            if decoder.recognizes(cell.as_buffer()[:64].to_pybytes()):
                return kind
    return next(filter(None, (kind_by_suffix(path or "") for path in _paths(rows, source))), None)


def _decoder(name: str, kind: str, request: Request) -> Any:
    column = (request.like or {}).get(name)
    return _DECODERS[kind](request.settings, column and _prepared_as(column, kind))


def _prepared_as(column: Column, kind: str) -> Preparation:
    """Returns how an earlier column was prepared. uint8 arrays count as pictures of their size."""
    if earlier := preparation.from_json(column.preparation):
        return earlier
    match kind, column.dtype.name, column.shape:
        case Picture.kind, "uint8", (height, width) | (height, width, 1):
            return Picture(height, width, 1, resized=False)
        case Picture.kind, "uint8", (height, width, 3):
            return Picture(height, width, 3, resized=False)
    raise InputError(
        f"The earlier data has arrays of {column.dtype}{list(column.shape)} in {column.name!r}, "
        f"which were not made from {kind} files. Give this data as such arrays too."
    )


def _path_column(source: str) -> str | None:
    return f"{source.removesuffix('.bytes')}.path" if source.endswith(".bytes") else None


def _paths(rows: Rows, source: str) -> list[str | None]:
    paths = rows.columns.get(_path_column(source) or "", pa.nulls(len(rows.places)))
    return list(paths.cast(pa.string()).to_pylist())


def _packed(rows: Rows, source: str, part: str, decoder: Any, seen: Seen) -> Iterator[bytes | None]:
    for row, (cell, path) in enumerate(
        zip(rows.columns[source], _paths(rows, source), strict=True)
    ):
        if (content := cell.as_py()) is None and not path:
            yield None
            continue
        seen.count += 1
        where = f"{part}, {rows.place(row)}" + (f" ({quote(path, 80)})" if path else "")
        where = path if path and rows.unit == "file" else where
        try:
            values = _decode(decoder, content, where, seen)
        except UnreadableError as error:
            seen.failures.append(f"{where} {error}")
            if len(seen.failures) == _MOST_FAILURES:
                raise _unreadable(seen.failures) from None
            values = np.zeros((0, 0, 0))
        yield np.array(values.shape, "<i4").tobytes() + values.tobytes()


def _decode(decoder: Any, content: bytes | None, where: str, seen: Seen) -> Array:
    if content is None:
        raise UnreadableError("has only a path, and not the file's bytes")
    if not content:
        raise UnreadableError("is empty")
    if not isinstance(content, bytes):
        raise UnreadableError("is not the bytes of a file")
    try:
        values: Array = decoder.decode(content, where, seen)
    except (ImportError, InputError, UnreadableError):
        raise
    except Exception as error:  # A damaged file makes the libraries raise nearly anything.
        cause = quote(str(error) or type(error).__name__, 80)
        raise UnreadableError(f"is damaged or cut short ({cause})") from None
    return values


def _pieces(rows: Iterable[tuple[bytes | None, ...]]) -> Iterator[list[tuple[bytes | None, ...]]]:
    piece, size = [], 0
    for cells in rows:
        piece.append(cells)
        if (size := size + sum(map(len, filter(None, cells)))) >= BLOCK_BYTES:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def _unreadable(failures: Sequence[str]) -> InputError:
    if len(failures) == 1:
        return InputError(f"{failures[0]}. Mend it or remove it.")
    count = f"{_MOST_FAILURES} or more" if len(failures) >= _MOST_FAILURES else len(failures)
    listed = "; ".join(failures[:_MOST_FAILURES])
    return InputError(f"{count} files cannot be read: {listed}. Mend them or remove them.")


def check(parts: Sequence[Mapping[str, Seen]], request: Request) -> list[str]:
    """Raises InputError for unreadable files. Returns a note for each option that had no effect."""
    every = [seen for found in parts for seen in found.values()]
    if failures := [failure for seen in every for failure in seen.failures]:
        raise _unreadable(failures)
    notes = []
    for option, kind in _OPTIONS.items():
        if not (value := getattr(request.settings, option)):
            continue
        ignored = f"so `{option}={value:g}` is ignored."
        if all(seen.kind != kind for seen in every):
            notes.append(f"No {kind} file is decoded, {ignored}")
        elif not all(_agrees(option, value, c) for c in (request.like or {}).values()):
            notes.append(f"The files are prepared as the earlier data was, {ignored}")
    return notes


def _agrees(option: str, value: float, column: Column) -> bool:
    match option, preparation.from_json(column.preparation):
        case "resize", Picture(height, width):
            return value == height == width
        case "channels", Picture(channels=channels):
            return value == channels
        case "clip_seconds", Sound() as sound:
            return abs(value - sound.seconds) < 0.01
    return True


def settle(
    name: str, parts: Sequence[Seen], rows: int, request: Request
) -> tuple[Column, list[str]]:
    """Decides the shape of a decoded column. Returns the column, and notes on it."""
    whole, like = Seen(parts[0].kind), (request.like or {}).get(name)
    for seen in parts:
        whole.add(seen)
    if not (whole.count or like):
        raise InputError(
            f"Column {name!r} has no {whole.kind} in any row. Leave it out with `exclude`."
        )
    prepared, notes = _decoder(name, whole.kind, request).settle(whole)
    if whole.count < rows:
        blank = "black" if whole.kind == Picture.kind else "silent"
        notes.append(f"Rows with no {name!r}, which is read as {blank}: {rows - whole.count:,}.")
    shape, saved = like.shape if like else prepared.shape, preparation.to_json(prepared)
    return Column(name, prepared.dtype, shape, False, ColumnSummary(), preparation=saved), notes


def unpacked(cells: pa.Array, column: Column) -> Array:
    prepared = preparation.from_json(column.preparation)
    assert prepared is not None
    rows = np.zeros((len(cells), *column.shape), column.dtype)
    for row, cell in zip(rows, cells, strict=True):
        if cell.is_valid:
            content = cell.as_buffer()
            shape = np.frombuffer(content[:_SHAPE_BYTES], "<i4")
            values = np.frombuffer(content[_SHAPE_BYTES:], column.dtype).reshape(shape)
            _DECODERS[prepared.kind].place(values, row)
    return rows
