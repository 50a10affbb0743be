"""Formats text for a terminal.

Control characters in users' text are escaped, so that the terminal shows them and does not act on
them.
"""

import contextlib
import datetime
import io
import json
import math
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import click

_TEXT_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN|Infinity')
_SPELLINGS = {"NaN": "null", "Infinity": "1e999"}


def escaped(text: str) -> str:
    """Returns the text with each unprintable character written as its Python escape."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def escaped_lines(text: str) -> str:
    """Escapes a message as `escaped` does, but keeps its line breaks."""
    return "\n".join(map(escaped, text.split("\n")))


def show(value: object) -> str:
    """Formats a value for a table, with thousands separators and few decimals."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    return escaped(str(value))


def counted(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 row" or "1,200 rows"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def in_bytes(count: float) -> str:
    """Formats a number of bytes in decimal units, such as "1.5 MB"."""
    power = min(int(math.log10(max(count, 1)) // 3), 5)
    return f"{count / 1000**power:.4g} {['B', 'kB', 'MB', 'GB', 'TB', 'PB'][power]}"


def print_table(rows: Iterable[Sequence[object]], *, err: bool = False) -> None:
    for line in table_lines(rows):
        click.echo(line, err=err)


def table_lines(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[show(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)) for row in cells)
    return [f"  {line}".rstrip() for line in lines]


def json_text(value: Mapping[str, Any]) -> str:
    """Returns the value as strict JSON, which has no NaN or infinity.

    NaN is written as null. Infinity is written as 1e999, which parsers read as infinity.
    """
    return _TEXT_OR_NON_FINITE.sub(lambda m: _SPELLINGS.get(m[0], m[0]), json.dumps(value))


class JsonLines(io.TextIOBase):
    """A replacement for stderr that writes each line as a JSON object with a timestamp."""

    encoding = "utf-8"

    def __init__(self, stream: IO[str]) -> None:
        self._stream, self._unfinished, self._lock = stream, "", threading.RLock()

    def write(self, text: str) -> int:
        with self._lock:
            *lines, self._unfinished = (self._unfinished + text).split("\n")
            for line in filter(str.strip, lines):
                self.emit("info", line.strip())
        return len(text)

    def emit(self, level: str, message: str, **fields: Any) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json_text({"time": time, "level": level, "message": message, **fields})
        with self._lock, contextlib.suppress(OSError):  # a closed pipe must not end a run
            print(line, file=self._stream, flush=True)

    def close(self) -> None:
        self.write("\n")
