"""Reads CSV, TSV and other delimited text. Cells are read as text, and are typed later.

Arrow parses each block that has exactly one row on each line. A block with blank lines, quoted line
breaks or a mistake goes to Python's reader, which can say what line it is on.
"""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from beamfed.data import limits
from beamfed.data.formats import layout as layouts
from beamfed.data.formats import totals
from beamfed.data.formats.layout import Layout
from beamfed.data.formats.text import Text, open_text, with_newlines
from beamfed.data.formats.text_spans import Extent, extents
from beamfed.data.ingest.survey import too_many_columns
from beamfed.data.rows import Request, Rows, Span, with_first_notes, with_notes
from beamfed.errors import InputError
from beamfed.records.tensors import Array
from beamfed.terminal import counted

_SAMPLE_CHARACTERS = 2**18
_MOST_SAMPLE_CHARACTERS = 2**23
_Block = tuple[list[pa.Array], Array, int]  # columns, each row's line, and the last line read


def read(path: str, name: str, request: Request) -> Iterator[Rows]:
    return totals.without_totals(lambda: _blocks(path, name, request), name, request)


def spans(path: str, name: str, request: Request, size: int) -> Iterator[Span]:
    encoding = request.settings.encoding
    with open_text(path, name, encoding) as text:
        layout = layouts.detect(_sample(text, request.settings.delimiter), name, request)
    if layout is None:
        return
    found = extents(path, name, encoding, size, lambda text: _whole_rows(text, layout, request))
    for extent in found:
        read = functools.partial(
            _read_span, path, name, request, layout, extent, extent is found[-1]
        )
        yield Span(extent.stop - extent.start, read)


def _whole_rows(text: Text, layout: Layout, request: Request) -> Iterator[str]:
    """Yields the text in the same blocks as `_parsed` would take, without parsing them."""
    dialect, sample = layout.dialect, _sample(text, request.settings.delimiter)
    block = _below_header(sample, layout)
    above, block = sample[: len(sample) - len(block)], block + text.read_lines()
    while block:
        lines, length, last = [above, block], 0, dialect.prepare(block)
        while dialect.ends_in_quotes(last):
            lines.append(line := text.read_line())
            if not line or (length := length + len(line)) > limits.ROW_BYTES:
                return  # the quote is never closed; the file stays whole, and its reader says so
            last = '"' + dialect.prepare_in_quotes(line)
        yield "".join(lines)
        above, block = "", text.read_lines()


def _read_span(
    path: str, name: str, request: Request, layout: Layout, extent: Extent, is_last: bool
) -> Iterator[Rows]:
    with extent.open(path, name) as text:
        if extent.start:
            blocks = _parsed(text.read_lines(), text, extent.lines_before, layout)
        else:
            blocks = _from_the_top(_sample(text, request.settings.delimiter), text, layout)
        if is_last:
            whole = functools.partial(_blocks, path, name, request)
            blocks = totals.without_totals(whole, name, request, blocks)
        yield from with_first_notes(blocks, extent.notes)


def _blocks(path: str, name: str, request: Request) -> Iterator[Rows]:
    with open_text(path, name, request.settings.encoding) as text:
        sample = _sample(text, request.settings.delimiter)
        if layout := layouts.detect(sample, name, request):
            yield from _from_the_top(sample, text, layout)


def _from_the_top(sample: str, text: Text, layout: Layout) -> Iterator[Rows]:
    block = _below_header(sample, layout) + text.read_lines()
    return with_first_notes(_parsed(block, text, layout.skipped_lines, layout), layout.notes)


def _below_header(sample: str, layout: Layout) -> str:
    return "".join(itertools.islice(io.StringIO(sample, newline=""), layout.skipped_lines, None))


def _parsed(block: str, rest: Text, line: int, layout: Layout) -> Iterator[Rows]:
    while block:
        block = layout.dialect.prepare(block)
        parsed = _by_arrow(block, line, layout) or _by_python(block, rest, line, layout, rest.name)
        columns, places, line = parsed
        yield with_notes(_rows(columns, places, layout, rest.name), rest.take_notes())
        block = rest.read_lines()


def _sample(text: Text, delimiter: str | None) -> str:
    """Reads the first lines. It takes several of them, however wide the table is."""
    sample = text.read_lines(_SAMPLE_CHARACTERS)
    first = with_newlines(sample).partition("\n")[0]
    marks = [",", ";", "\t", "|", "::", (delimiter or "").strip(" ") or ","]
    if max(map(first.count, marks)) > 2 * limits.COLUMNS:
        raise too_many_columns(text.name)
    return sample + text.read_lines(min(8 * len(first) + 8, _MOST_SAMPLE_CHARACTERS))


def _by_arrow(block: str, line: int, layout: Layout) -> _Block | None:
    dialect, block = layout.dialect, with_newlines(block)
    if dialect.delimiter == " " or "\0" in block or block.startswith("\ufeff"):
        return None
    if dialect.quoted and '"' in block:
        # Arrow accepts an unclosed quote silently, and may then swallow the following rows.
        mark = re.escape(dialect.mark)
        cell = rf'(?:"(?:[^"\n]++|"")*+"|[^"\n{mark}]*+)'
        if not re.fullmatch(rf"(?:{cell}(?:{mark}{cell})*+\n)*+", block):
            return None
    names = list(map(str, range(len(layout.names))))
    content = block.encode()
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(content) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.mark, quote_char='"' if dialect.quoted else False
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != block.count("\n"):
        return None
    columns = [column.combine_chunks() for column in table.columns]
    return columns, np.arange(line + 1, line + len(table) + 1), line + len(table)


def _by_python(block: str, rest: Text, line: int, layout: Layout, name: str) -> _Block:
    """Parses a block with Python's reader. If it ends inside a quoted cell, `rest` is read on."""
    more = map(layout.dialect.prepare_in_quotes, iter(rest.read_line, ""))
    reader = layout.dialect.reader(itertools.chain(io.StringIO(block, newline=""), more))
    width, count = len(layout.names), with_newlines(block).count("\n")
    least = max(slot for slot, column in enumerate(layout.names, 1) if column is not None)
    rows, places = [], []
    while reader.line_num < count:
        start = line + reader.line_num + 1
        try:
            row = next(reader)
        except csv.Error as error:
            if "field limit" in str(error):
                where = f"{name}, line {start},"
                raise limits.row_too_large(where, "an unclosed quote, or a cell") from None
            raise InputError(
                f"{name}, line {start}: a quoted cell is not closed, or has text after its "
                'closing quote. Close it, and write a quote inside a cell as two ("").'
            ) from None
        if len(row) != width:
            if not "".join(row).strip():
                continue
            if len(row) < least or "".join(row[width:]).strip():
                raise InputError(_wrong_width(f"{name}, line {start}", len(row), layout))
            row = (row + [""] * width)[:width]
        rows.append(row)
        places.append(start)
    columns = [pa.array([row[slot] for row in rows], pa.string()) for slot in range(width)]
    return columns, np.array(places, np.int64), line + reader.line_num


def _wrong_width(where: str, found: int, layout: Layout) -> str:
    width = len(layout.names)
    advice = "Fill in the row, or remove it if it is a note or was cut short."
    if found > width:
        advice = f"Put quotes around any cell that contains {layout.dialect.delimiter!r}."
    above = "header" if layout.header else "first row"
    return f"{where}: the row has {counted(found, 'cell')} and the {above} {width}. {advice}"


def _rows(columns: list[pa.Array], places: Array, layout: Layout, name: str) -> Rows:
    """Makes a block of rows, leaving out empty rows and repeats of the header.

    The header repeats where several files were joined end to end.
    """
    columns = list(map(layout.dialect.restore, columns))
    if layout.dialect.padded:
        columns = [pc.utf8_ltrim(column, " ") for column in columns]
    keep = ~_rows_equal_to([""] * len(columns), columns)
    if layout.header and len(columns) > 1 and not any(map(str.isdecimal, layout.header)):
        keep &= ~_rows_equal_to(layout.header, columns)
    if not keep.all():
        columns, places = [column.filter(keep) for column in columns], places[keep]
    named = {}
    for slot, (title, column) in enumerate(zip(layout.names, columns, strict=True)):
        if title is not None:
            named[title] = column
        elif slot and (filled := ~_rows_equal_to([""], [column])).any():
            raise InputError(
                f"{name}, line {places[filled.argmax()]}: cell {slot + 1} has a value, and its "
                "column has no name. Name the column in a header row, or empty the cell."
            )
    semicolons = layout.dialect.delimiter == ";"
    return Rows(named, places, "line", frozenset(named), semicolons=semicolons)


def _rows_equal_to(row: list[str], columns: list[pa.Array]) -> Array:
    equal = np.ones(len(columns[0]), bool)
    for cell, column in zip(row, columns, strict=True):
        equal &= pc.equal(pc.utf8_trim(column, " \t\u00a0\ufeff"), cell).to_numpy(False)
        if not equal.any():
            break
    return equal
