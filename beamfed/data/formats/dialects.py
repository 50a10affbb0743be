"""Detects a text file's dialect: what separates its cells, and how they are quoted."""

import csv
import dataclasses
import io
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data import limits
from beamfed.data.formats.text import with_newlines
from beamfed.data.ingest import cells
from beamfed.errors import InputError

_DELIMITERS = "\t;|,"  # A tie goes to the first, since commas also occur in numbers and prose.
_SPELLINGS = {"\\t": "\t", "tab": "\t", "space": " "}
# The parsers take a delimiter of one byte, so ASCII's unit separator stands in for a longer one.
_STAND_IN = "\x1f"
_SAMPLE_ROWS = 200
_QUOTED_OR_LAST_SEMICOLON = re.compile(r'("[^"]*+"?)|;[ \t]*+(?![^\r\n])')
_QUOTED = r'"(?:[^"\n]|"")*+"'


class Record(NamedTuple):
    start: int  # the number of lines before it
    end: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quoted: bool = True
    padded: bool = False  # a space follows each delimiter
    terminated: bool = False  # a semicolon ends each row

    @property
    def mark(self) -> str:
        """The delimiter in text that has been through `prepare`. It is always one byte."""
        return self.delimiter if len(self.delimiter.encode()) == 1 else _STAND_IN

    def prepare(self, lines: str) -> str:
        """Rewrites whole lines into a form that a CSV parser accepts."""
        if self.terminated:
            lines = _QUOTED_OR_LAST_SEMICOLON.sub(r"\1", lines)
        if self.mark == self.delimiter:
            return lines
        if _STAND_IN in lines:
            raise ValueError(f"the character U+001F among cells separated by {self.delimiter}")
        return lines.replace(self.delimiter, _STAND_IN)

    def prepare_in_quotes(self, line: str) -> str:
        """Prepares a line that begins inside a quoted cell."""
        return self.prepare('"' + line)[1:]

    def ends_in_quotes(self, prepared: str) -> bool:
        """Whether these lines, which begin outside any cell, end inside a quoted cell."""
        end = prepared.rfind('"') + 1
        if not (end and self.quoted):
            return False
        edge, pad = rf"{re.escape(self.mark)}\r\n", " *+" if self.padded else ""
        # A lone quote after other text either closes a cell or is plain text. Either way no quoted
        # cell is open after it, so we need only look at what follows.
        settled = re.compile(rf'[^{edge}" ]"(?!")').search(prepared, max(0, end - 4096))
        rest = prepared[settled.end() : end] if settled else "\n" + prepared[:end]
        cell_start = rf'[{edge}](?:{pad}"(?:[^"]++|"")*+"|(?!{pad}"))'
        return not re.fullmatch(rf"(?:{cell_start}|[^{edge}]++)*+", rest)

    def restore(self, column: pa.Array) -> pa.Array:
        """Undoes `prepare` in the quoted cells that contained the delimiter."""
        if self.mark == self.delimiter:
            return column
        return pc.replace_substring(column, self.mark, self.delimiter)

    def reader(self, prepared: Iterable[str], strict: bool = True) -> Any:
        # This limit applies to the whole process, and its default is too low for long texts.
        csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
        return csv.reader(
            prepared,
            delimiter=self.mark,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.padded,
            strict=strict,
        )

    def records(self, sample: str) -> list[Record]:
        """Returns the first rows that are not blank, with their cells trimmed."""
        reader = self.reader(io.StringIO(self.prepare(sample), newline=""), strict=False)
        records, start = [], 0
        for row in reader:
            if any(trimmed := [cell.replace(self.mark, self.delimiter).strip() for cell in row]):
                records.append(Record(start, reader.line_num, trimmed))
            start = reader.line_num
            if len(records) == _SAMPLE_ROWS:
                break
        return records


def usual_width(records: list[Record]) -> tuple[int, int]:
    """Returns the commonest number of cells, and how many records have that many.

    Later records win a tie.
    """
    return Counter(len(record.cells) for record in reversed(records)).most_common(1)[0]


def is_value(cell: str) -> bool:
    return cell in cells.MISSING or cells.looks_typed(cell)


def checked_delimiter(given: str) -> str:
    if not given or re.search(r'["\r\n\0]', given):
        raise InputError(
            f"`delimiter` must be text with no quote or line break, such as '::', not {given!r}."
        )
    return _SPELLINGS.get(given, given)


def detect(sample: str, delimiter: str | None) -> Dialect:
    """Detects the dialect from a file's first lines, using the user's `delimiter` if given."""
    sample = with_newlines(sample)
    if delimiter is not None:
        delimiter = checked_delimiter(delimiter)

    def best(lines: str) -> Dialect:
        return _guess(lines) if delimiter is None else _separated_by(delimiter, lines)

    if re.search(r";[ \t]*+\n", sample):
        ended = best(_QUOTED_OR_LAST_SEMICOLON.sub(r"\1", sample))
        if ended.delimiter != ";" and _is_terminated(sample, ended):
            return dataclasses.replace(ended, terminated=True)
    return best(sample)


def _is_terminated(sample: str, dialect: Dialect) -> bool:
    """Whether the semicolons at the ends of rows belong to the rows, and not to the last cells."""
    records = dialect.records(sample)
    ended = [record for record in records if record.cells[-1].endswith(";")]
    if 2 * len(ended) < len(records) or not ended or usual_width(ended)[0] == 1:
        return False
    lines = sample.split("\n", ended[-1].end)
    if all(is_value(lines[record.start].rstrip("; \t")) for record in ended):
        return False  # It is one column of numbers with decimal commas.
    if all(is_value(record.cells[-1][:-1].strip()) for record in ended):
        return True
    return len(ended) == len(records)


def _separated_by(delimiter: str, sample: str) -> Dialect:
    if delimiter == " ":
        return Dialect(" ", padded=True)
    if delimiter == "\t" or len(delimiter) > 1:
        # Many programs write such text with no quoting, and quotes are then just text.
        mark = re.escape(delimiter)
        quoted = r'"(?:[^"\t\n]|"")*+"'
        stray = rf"(?m)(^|{mark}){quoted}(?!{mark}|\n)"
        return Dialect(delimiter, quoted=not re.search(stray, sample))
    bare = re.sub(r'"[^"]*"', '""', sample[:20_000])
    return Dialect(delimiter, padded=bare.count(delimiter + " ") > 0.8 * bare.count(delimiter))


def _agreement(records: list[Record]) -> float:
    """Returns the share of records with the usual number of cells, or 0 if that number is one."""
    wide = [record for record in records if len(record.cells) > 1]
    if not wide or (2 * len(wide) < len(records) and len(records[-1].cells) == 1):
        return 0
    return usual_width(wide)[1] / len(records)


def _guess(sample: str) -> Dialect:
    lines = [line.strip() for line in sample.split("\n", 20)[:20] if line.strip()]
    if _is_quoted_and_spaced(lines):
        return _separated_by(" ", sample)
    best, agreement, width = Dialect(","), 0.0, 1
    for delimiter in filter(sample.__contains__, _DELIMITERS):
        dialect = _separated_by(delimiter, sample)
        if (share := _agreement(records := dialect.records(sample))) > agreement:
            best, agreement, width = dialect, share, usual_width(records)[0]
    if lines and all("::" in line for line in lines) and _STAND_IN not in sample:
        # IPv6 addresses and source code have double colons too, so `::` must fit clearly better.
        colons = _separated_by("::", sample)
        records = colons.records(sample)
        if _agreement(records) == 1 and (agreement < 1 or usual_width(records)[0] > width):
            return colons
    if not agreement and _is_spaced(lines):
        return _separated_by(" ", sample)
    return best


def _is_quoted_and_spaced(lines: list[str]) -> bool:
    """Whether the lines are as R writes them: quoted words and bare numbers, between spaces."""
    cell = rf'(?:{_QUOTED}|[^\s",;|]++)'
    is_spaced = all(re.fullmatch(rf"{cell}(?: ++{cell})++", line) for line in lines)
    bare = re.sub(_QUOTED, "", " ".join(lines)).split()
    return is_spaced and '"' in "".join(lines) and all(map(is_value, bare))


def _is_spaced(lines: list[str]) -> bool:
    """Whether spaces separate numbers, or columns of which at least one is of numbers."""
    rows = [line.split() for line in lines]
    if len(rows) < 2 or any(len(row) < 2 for row in rows[1:]):
        return False
    if all(is_value(cell) for row in rows[1:] for cell in row):
        return True
    # Two words may well be one cell, as `Apt 5` and a date with its time are.
    if len(set(map(len, rows))) > 1 or len(rows[0]) < 3 or any(map(is_value, lines)):
        return False
    return any(all(map(is_value, column)) for column in zip(*rows[1:], strict=True))
