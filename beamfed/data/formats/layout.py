"""The layout of a delimited text file, worked out from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from beamfed.data import cells, limits
from beamfed.data.formats.columnar import check_distinct
from beamfed.data.names import fold, quote
from beamfed.data.rows import Request
from beamfed.errors import InputError

_DELIMITERS = "\t;|,"  # a tie goes to the first, since commas also occur in numbers and prose
_SAMPLE_ROWS = 200
_MOST_TITLE_ROWS = 30


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        # The limit is the whole process's, and by default less than some people's texts.
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: list[str | None]  # None for a column that is not data
    header: list[str] | None  # its cells, trimmed
    skipped_lines: int  # before the first row of data
    notes: tuple[str, ...]


class _Record(NamedTuple):
    start: int  # the number of lines before it
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def detect(sample: str, name: str, request: Request) -> Layout | None:
    """None if there is nothing but blank lines."""
    dialect = _dialect(sample)
    records = _records(sample, dialect)
    if not records:
        return None
    first, is_named = _first_record(records, request)
    top, below = records[first], records[first + 1 :]
    has_header = request.settings.header
    if has_header is None:
        has_header = is_named or _is_header(top.cells, below, request)
    notes = []
    if titles := [r for r in records[:first] if not r.cells[0].startswith(("sep=", "#"))]:
        shown = quote(dialect.delimiter.join(filter(None, titles[0].cells)))
        notes.append(f"{name}: what comes before line {top.start + 1} is taken as a title: {shown}")
    data = below if has_header else [top, *below]
    names: list[str | None] = []
    for slot, cell in enumerate(top.cells):
        column = [record.cells[slot] for record in data if slot < len(record.cells)]
        given = " ".join(cell.split()) if has_header else ""
        is_edge = has_header or slot == len(top.cells) - 1
        if not given and is_edge and not any(column):
            names.append(None)
        elif (
            has_header and slot == 0 and given in ("", "Unnamed: 0") and _is_index(column, request)
        ):
            names.append(None)
            notes.append(f"{name}: the first column has no name and numbers the rows; left out.")
        else:
            names.append(given or f"c{slot}")
    check_distinct([name for name in names if name is not None], name)
    if not any(names):
        raise InputError(f"{name} has no columns of data.")
    if has_header:
        return Layout(dialect, names, top.cells, top.end, tuple(notes))
    return Layout(dialect, names, None, top.start, tuple(notes))


def _is_index(column: list[str], request: Request) -> bool:
    is_count = all(map(str.isdecimal, column)) and len(set(column)) == len(column)
    return is_count and "c0" not in request.named


def _records(sample: str, dialect: Dialect) -> list[_Record]:
    reader = dialect.reader(io.StringIO(sample), strict=False)
    records, start = [], 0
    for row in reader:
        if any(trimmed := [cell.strip() for cell in row]):
            records.append(_Record(start, reader.line_num, trimmed))
        start = reader.line_num
        if len(records) == _SAMPLE_ROWS:
            break
    return records


def _usual_width(records: list[_Record]) -> tuple[int, int]:
    """The commonest number of cells, and how many records have it. Later records win a tie."""
    return Counter(len(record.cells) for record in reversed(records)).most_common(1)[0]


def _dialect(sample: str) -> Dialect:
    def agreement(dialect: Dialect) -> float:
        records = _records(sample, dialect)
        wide = [record for record in records if len(record.cells) > 1]
        if not wide or (2 * len(wide) < len(records) and len(records[-1].cells) == 1):
            return 0
        return _usual_width(wide)[1] / len(records)

    options = []
    for delimiter in filter(sample.__contains__, _DELIMITERS):
        bare = re.sub(r'"[^"]*"', '""', sample[:20_000])
        padded = bare.count(delimiter + " ") > 0.8 * bare.count(delimiter) and delimiter != "\t"
        options.append(Dialect(delimiter, padded=padded))
        # Many programs write tab-separated text with no quoting, and quotes are then just text.
        if delimiter == "\t" and re.search(r'(?m)(^|\t)"([^"\t\n]|"")*+"[^\t\n]', sample):
            options[-1] = Dialect(delimiter, quoted=False)
    scores = [agreement(option) for option in options]
    if any(scores):
        return options[scores.index(max(scores))]
    lines = [line.split() for line in sample.splitlines()[1:20] if line.strip()]
    if lines and all(len(line) > 1 and all(map(_is_value, line)) for line in lines):
        return Dialect(" ", padded=True)
    return Dialect(",")


def _is_value(cell: str) -> bool:
    return cell in cells.MISSING or cells.looks_typed(cell)


def _first_record(records: list[_Record], request: Request) -> tuple[int, bool]:
    """Where the table starts, and whether it does so with names that the user gave."""
    width = _usual_width(records)[0]
    wanted = {fold(name) for name in request.named}
    start = records[:_MOST_TITLE_ROWS]
    matches = [len(wanted.intersection(map(fold, record.cells))) for record in start]
    # A column may be named like a value, so only a match above all the data counts.
    for number, record in enumerate(start):
        if matches[number] == max(matches) > 0 and (record.filled > 1 or width == 1):
            return number, True
        if len(record.cells) == width and sum(map(cells.looks_typed, record.cells)) > width / 2:
            break
    for number, record in enumerate(start[:-1]):
        is_short = record.filled == 1 < width and not any(map(cells.looks_typed, record.cells))
        is_index_header = record.filled == 1 and len(record.cells) == width == 2 and record.cells[1]
        is_comment = record.cells[0].startswith("#") and len(record.cells) != width
        is_apart = len(record.cells) < width and records[number + 1].start > record.end
        if is_index_header or not (is_short or is_comment or is_apart):
            return number, False
    return 0, False


def _is_header(top: list[str], below: list[_Record], request: Request) -> bool:
    if len(top) > 2 and top == [str(slot) for slot in range(len(top))]:
        return True  # as pandas names columns that have no names
    words, typed, repeated = 0, 0, False  # the first two count cells above columns of numbers
    for slot, cell in enumerate(top):
        column = [record.cells[slot] for record in below if slot < len(record.cells)]
        column = [value for value in column if value not in cells.MISSING]
        if column and sum(map(cells.looks_typed, column[:20])) > len(column[:20]) / 2:
            is_word = not _is_value(cell) and cell.lower() not in cells.BLANKS
            words += is_word
            typed += bool(cell) and not is_word
        repeated |= cell in column
    if words:
        return 2 * words >= typed
    by_position = any(re.fullmatch(r"c\d+", name) for name in request.named)
    return not (typed or repeated or by_position or all(map(_is_value, top)))
