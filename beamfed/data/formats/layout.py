"""Works out the layout of a delimited text file from its first lines."""

import re
from dataclasses import dataclass

from beamfed.data.formats import dialects
from beamfed.data.formats.columnar import check_distinct
from beamfed.data.formats.dialects import Dialect, Record, is_value, usual_width
from beamfed.data.formats.text import with_newlines
from beamfed.data.ingest import cells
from beamfed.data.names import fold, quote
from beamfed.data.rows import Request
from beamfed.errors import InputError

_MOST_TITLE_ROWS = 30


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    names: list[str | None]  # None for a column that is not data
    header: list[str] | None  # its cells, trimmed
    skipped_lines: int  # the number of lines before the first row of data
    notes: tuple[str, ...]


def detect(sample: str, name: str, request: Request) -> Layout | None:
    """Finds the dialect, the header and the columns' names. Returns None if all lines are blank."""
    dialect = dialects.detect(sample, request.settings.delimiter)
    records = dialect.records(sample)
    if not records:
        return None
    first, is_named = _first_record(records, request)
    top, below = records[first], records[first + 1 :]
    _check_is_separated(top, name, request)
    has_header = request.settings.header
    if has_header is not False and _has_row_names(sample, top, below):
        top, has_header = top._replace(cells=["", *top.cells]), True
    if has_header is None:
        has_header = is_named or _is_header(top.cells, below, request)
    notes = []
    if titles := [r for r in records[:first] if not r.cells[0].startswith(("sep=", "#"))]:
        shown = quote(dialect.delimiter.join(filter(None, titles[0].cells)))
        notes.append(f"{name}: what comes before line {top.start + 1} is taken as a title: {shown}")
    data, above = below if has_header else [top, *below], top.end
    if has_header and _has_units(top, below, request):
        units, *data = below
        above, shown = units.end, quote(" ".join(filter(None, units.cells)))
        notes.append(f"{name}, line {units.start + 1} is taken as units, and left out: {shown}")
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
        return Layout(dialect, names, top.cells, above, tuple(notes))
    return Layout(dialect, names, None, top.start, tuple(notes))


def _check_is_separated(top: Record, name: str, request: Request) -> None:
    """Raises InputError if the file reads as one column only because its delimiter was missed.

    The sign of that is that the user names a column which lies inside the first cell.
    """
    if len(top.cells) > 1 or fold(top.cells[0]) in map(fold, request.named):
        return
    inside = [fold(word) for word in re.findall(r"[\w.-]+", top.cells[0])]
    numbered = [f"c{slot}" for slot in range(1, len(inside))]
    if len(inside) > 1 and {*inside, *numbered}.intersection(map(fold, request.named)):
        raise InputError(
            f"{name} reads as one column, which begins with {quote(top.cells[0])}. "
            "Say what separates its cells with `delimiter`."
        )


def _has_row_names(sample: str, top: Record, below: list[Record]) -> bool:
    """Whether each row starts with a quoted name that has no header cell, as R writes tables."""
    if not below or not all(len(record.cells) == len(top.cells) + 1 for record in below):
        return False
    lines = with_newlines(sample).split("\n", below[-1].end)
    return (
        all(lines[record.start].startswith('"') for record in (top, *below))
        and len({record.cells[0] for record in below}) == len(below)
        and any(record.cells[-1] for record in below)
    )


def _has_units(header: Record, below: list[Record], request: Request) -> bool:
    """Whether the row under the header gives units: words above numbers, and none above text."""
    if len(below) < 4 or any(map(cells.looks_typed, below[0].cells)):
        return False
    clients = set(map(fold, request.client_columns))
    words, gaps = 0, 0
    columns = zip(header.cells, *(record.cells for record in below[:20]), strict=False)
    for title, unit, *rest in columns:
        if all(map(is_value, rest)) and any(rest) and fold(title) not in clients:
            words += not is_value(unit) and unit.lower() not in cells.BLANKS
        elif re.fullmatch(r"-?|\[.*\]|\(.*\)", unit):
            gaps += 1
        else:
            return False
    return words > 0 and words + gaps > 1


def _is_index(column: list[str], request: Request) -> bool:
    is_count = all(map(str.isdecimal, column)) and len(set(column)) == len(column)
    return is_count and "c0" not in request.named


def _first_record(records: list[Record], request: Request) -> tuple[int, bool]:
    """Returns the index of the table's first record, and whether it has names the user gave."""
    width = usual_width(records)[0]
    wanted = {fold(name) for name in request.named}
    start = records[:_MOST_TITLE_ROWS]
    matches = [len(wanted.intersection(map(fold, record.cells))) for record in start]
    # A column's name may also occur as a value, so only a match above all the data counts.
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


def _is_header(top: list[str], below: list[Record], request: Request) -> bool:
    if len(top) > 2 and top == [str(slot) for slot in range(len(top))]:
        return True  # as pandas names columns that have no names
    words, typed, repeated = 0, 0, False  # the first two count cells above columns of numbers
    for slot, cell in enumerate(top):
        column = [record.cells[slot] for record in below if slot < len(record.cells)]
        column = [value for value in column if value not in cells.MISSING]
        if column and sum(map(cells.looks_typed, column[:20])) > len(column[:20]) / 2:
            is_word = not is_value(cell) and cell.lower() not in cells.BLANKS
            words += is_word
            typed += bool(cell) and not is_word
        repeated |= cell in column
    if words:
        return 2 * words >= typed
    by_position = any(re.fullmatch(r"c\d+", name) for name in request.named)
    return not (typed or repeated or by_position or all(map(is_value, top)))
