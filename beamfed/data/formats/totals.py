"""Detects the row of totals with which a spreadsheet's table often ends."""

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import cells
from beamfed.data.names import fold, quote
from beamfed.data.rows import Request, Rows, with_notes
from beamfed.records.tensors import Array

_HEADING = re.compile(r"(?i)\s*((grand )?totals?|sum):?\s*")


def without_totals(
    blocks: Callable[[], Iterator[Rows]],
    name: str,
    request: Request,
    tail: Iterator[Rows] | None = None,
) -> Iterator[Rows]:
    """Yields the blocks of rows, leaving out the last row if it holds totals.

    If `tail` is given, it is yielded in place of `blocks()`, as the file's last span needs.
    Checking a row that looks like totals calls `blocks` to read the whole file again.
    """
    last = None
    for rows in tail or blocks():
        if last is not None and not len(rows.places):
            last = with_notes(last, rows.notes)
            continue
        if last is not None:
            yield last
        last = rows
    if last is not None:
        yield _checked(last, blocks, name, request)


def _checked(rows: Rows, blocks: Callable[[], Iterator[Rows]], name: str, request: Request) -> Rows:
    (title, first), *others = rows.columns.items()
    if not (len(first) and others and _HEADING.fullmatch(heading := first[-1].as_py())):
        return rows
    columns = {key: _Column(column[-1].as_py().strip()) for key, column in rows.columns.items()}
    for block in blocks():
        above = block.places < rows.places[-1]
        for key, column in columns.items():
            column.add(block.columns[key].filter(above))
    own, *figures = columns.values()
    if own.is_repeated or not own.count:
        return rows
    # A word below a column of numbers or dates is not data, unless that column names the clients.
    is_out_of_place = own.is_typed and fold(title) not in map(fold, request.client_columns)
    has_gap = any(not column.last for column in figures)
    where = f"{name}, {rows.place(-1)}"
    if not (_are_totals(figures) or (is_out_of_place and has_gap)):
        note = f"{where} is headed {quote(heading)}, and is kept, since it is not the rows' sum."
        return with_notes(rows, (note,))
    note = f"{where} is taken as a row of totals, and left out. If it is data, move it up."
    kept = {key: column[:-1] for key, column in rows.columns.items()}
    return with_notes(dataclasses.replace(rows, columns=kept, places=rows.places[:-1]), (note,))


def _are_totals(columns: Iterable["_Column"]) -> bool:
    """Whether the last cells are their columns' sums or means, and not just one more row."""
    filled = [column for column in columns if column.last]
    numbers = [column for column in filled if cells.looks_typed(column.last)]
    if any(column.is_repeated for column in filled if not cells.looks_typed(column.last)):
        return False  # The row repeats a word from other rows, such as a label.
    sums = sum(column.is_sum() for column in numbers)
    means = sum(column.is_mean() and not column.is_sum() for column in numbers)
    return sums > 0 and 2 * (sums + means) > len(numbers)


@dataclass
class _Sum:
    total: float = 0
    count: int = 0
    nonzero: int = 0


@dataclass
class _Column:
    """A column's last cell, and statistics of the cells above it."""

    last: str
    count: int = 0
    is_repeated: bool = False
    is_typed: bool = True
    sums: dict[str, _Sum] = field(default_factory=lambda: {".": _Sum(), ",": _Sum()})

    def add(self, above: pa.Array) -> None:
        self.count += len(above)
        self.is_repeated |= pc.equal(pc.utf8_trim_whitespace(above), self.last).true_count > 0
        above = cells.clean(above).drop_null()
        self.is_typed &= all(map(cells.looks_typed, above[:20].to_pylist()))
        if not cells.looks_typed(self.last):
            return
        for mark, running in self.sums.items():
            numbers = _numbers(above, mark)
            running.total += float(numbers.sum())
            running.count += len(numbers)
            running.nonzero += int(np.count_nonzero(numbers))

    def is_sum(self) -> bool:
        # If a column has zeros and a single 1, another 1 in the last row would look like its sum.
        return self._last_cell_equals(
            lambda s: s.total if s.nonzero > 1 or self.count == 1 else math.nan
        )

    def is_mean(self) -> bool:
        return self._last_cell_equals(lambda s: s.total / s.count if s.count else math.nan)

    def _last_cell_equals(self, figure: Callable[[_Sum], float]) -> bool:
        """Whether the last cell is this figure, given that the cells may be shown rounded."""
        for mark, running in self.sums.items():
            decimals = re.search(rf"[{mark}](\d+)", self.last)
            slack = 10.0 ** -len(decimals[1]) * math.sqrt(running.count) if decimals else 0
            slack /= 100 if "%" in self.last else 1
            for shown in _numbers(pa.array([self.last]), mark):
                if math.isclose(shown, figure(running), rel_tol=1e-5, abs_tol=slack):
                    return True
        return False


def _numbers(column: pa.Array, mark: str) -> Array:
    parsed = cells.READINGS[mark].parse(column).drop_null()
    found: Array = parsed.cast(pa.float64(), safe=False).to_numpy()
    return found
