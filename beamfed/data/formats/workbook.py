"""Reads Excel's .xlsx workbooks.

People lay out a sheet as they do a CSV file, with titles, totals and words among the numbers. So we
write the sheet to a temporary CSV file, and read that.
"""

import contextlib
import csv
import dataclasses
import datetime
import os
import re
import tempfile
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from beamfed.data import limits
from beamfed.data.formats import delimited, split_names
from beamfed.data.names import listing, quote
from beamfed.data.rows import Request, Rows, with_notes
from beamfed.errors import InputError


def is_workbook(local: str) -> bool:
    with zipfile.ZipFile(local) as archive:
        return "xl/workbook.xml" in archive.namelist()


def sheets(local: str) -> list[str]:
    """Returns the sheets to choose from. A workbook with only one sheet gives an empty list."""
    with _open(local) as book:
        titles = _titles(book)
    return titles if len(titles) > 1 else []


def read(local: str, name: str, request: Request) -> Iterator[Rows]:
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "sheet.csv")
        with _open(local) as book:
            title, notes = _choose(_titles(book), name, request)
            if title is None:
                return
            _write_csv(book[title], path)
        settings = dataclasses.replace(request.settings, delimiter=",", encoding="utf-8")
        for rows in delimited.read(path, name, dataclasses.replace(request, settings=settings)):
            yield with_notes(rows, notes)
            notes = ()


@contextlib.contextmanager
def _open(local: str) -> Iterator[Any]:
    import openpyxl

    with open(local, "rb") as stream, warnings.catch_warnings():
        # openpyxl warns of styles and extensions that would be lost on saving, which we never do.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        with contextlib.closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state too few rows.
            yield book


def _titles(book: Any) -> list[str]:
    """Returns the titles of the sheets that are neither hidden nor empty."""
    return [
        sheet.title
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
        and any(value is not None for row in sheet.values for value in row)
    ]


def _choose(titles: list[str], name: str, request: Request) -> tuple[str | None, tuple[str, ...]]:
    """Returns the sheet to read, and a note for the user if that is a guess."""
    given = request.settings.split_name
    if len(titles) < 2:
        return next(iter(titles), None), ()
    title = split_names.choose(titles, given, request.is_test)
    choice = f"{name} has the sheets {listing(titles)}"
    if given is None:
        title = title or titles[0]
        return title, (f"{choice}, and {quote(title)} is read. `split_name` chooses another.",)
    if title is None:
        raise InputError(f"{choice}. Choose one with `split_name`.")
    return title, ()


def _write_csv(sheet: Any, path: str) -> None:
    """Writes the sheet as CSV. Its rows end at their last value, so a second pass pads them."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as ragged:
        width, writer = 0, csv.writer(ragged)
        for values in sheet.values:
            row = list(map(_cell, values))
            while row and not row[-1]:
                row.pop()
            width = max(width, len(row))
            writer.writerow(row)
        ragged.seek(0)
        with open(path, "w", encoding="utf-8", newline="") as out:
            rows = (row and row + [""] * (width - len(row)) for row in csv.reader(ragged))
            csv.writer(out).writerows(rows)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    if isinstance(value, float):
        spelt = repr(value).removesuffix(".0")
        # A trailing zero keeps 1.234 from being read as over a thousand.
        return spelt + "0" if re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", spelt) else spelt
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return str(value)
