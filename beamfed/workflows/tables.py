"""Writes tables of results as CSV or Parquet, a block at a time."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from beamfed.data.dataset import Dataset, files_of
from beamfed.errors import InputError
from beamfed.records import files, ownership

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_ROWS_A_WRITE = 1 << 16
_HEADER_BYTES = 1 << 20
_OUR_HEADER = re.compile(
    r'^"client","examples",'  # the scores of each client
    r'|(^|,)"prediction"(,"(probability|score)[^"]*")*$'
    r'|((^|,)"prediction_[^"]*"(,"probability_[^"]*")*){2}$'  # of several labels or outputs
)
_FORMULA = r"^(\s*[=+\-@＝＋－＠]|[\t\r])"  # noqa: RUF001 - spreadsheets obey the wide forms too
_NUMBER = r"^[+-]?\d*\.?\d+$"


def checked_path(out: files.PathLike, data: Dataset) -> str:
    """Returns `out` as an absolute path, and refuses a bad name before any result is computed."""
    path = files.absolute(out)
    if not is_table_name(path):
        raise InputError(
            f"The name {out} does not tell the format. End it in .csv, .tsv or .parquet."
        )
    read = (file.path for file in files_of(data))
    if os.path.realpath(path) in map(os.path.realpath, read):
        raise InputError(f"{out} is the data itself. Choose another name for the results.")
    return path


def is_table_name(path: str) -> bool:
    return _suffix(path) in (*_DELIMITERS, ".parquet")


def delimiter_of(path: str) -> str | None:
    """Returns the delimiter that a table's name asks for, or None for Parquet."""
    return _DELIMITERS.get(_suffix(path))


def is_results(path: str) -> bool:
    with files.open_read(path) as stream:
        return _has_results(path, stream)


def _has_results(path: str, stream: IO[bytes]) -> bool:
    """Returns whether beamfed wrote this table.

    A table has no place for a mark of ownership, so its header must be exactly one that we write.
    """
    if delimiter := delimiter_of(path):
        header = stream.readline(_HEADER_BYTES).decode(errors="replace").replace(delimiter, ",")
    else:
        try:
            schema = pyarrow.parquet.read_schema(stream)
        except pa.ArrowInvalid:
            return False
        if schema.metadata:  # pandas and Spark add some, and we add none
            return False
        header = ",".join(f'"{name}"' for name in schema.names)
    return _OUR_HEADER.search(header) is not None


def write_table(path: str, blocks: Iterable[pa.Table]) -> int:
    """Writes the whole file or none of it, and returns its number of rows."""
    delimiter, rows, writer = delimiter_of(path), 0, None
    with files.open_atomic(path) as stream, contextlib.ExitStack() as stack:
        for block in _joined(blocks):
            if writer is None:
                is_ours = functools.partial(_has_results, path)
                ownership.check_file(path, "a table of results", is_ours)
            if delimiter:
                block = _for_spreadsheets(block)
            if writer is None and delimiter:
                options = pyarrow.csv.WriteOptions(delimiter=delimiter)
                writer = pyarrow.csv.CSVWriter(stream, block.schema, write_options=options)
                stack.enter_context(writer)
            elif writer is None:
                writer = stack.enter_context(pyarrow.parquet.ParquetWriter(stream, block.schema))
            writer.write_table(block)
            rows += len(block)
    return rows


def _joined(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins small blocks. Each write makes a Parquet row group, and small ones read slowly."""
    pending: list[pa.Table] = []
    rows = size = 0
    for block in blocks:
        pending.append(block)
        rows, size = rows + len(block), size + block.nbytes
        if rows >= _ROWS_A_WRITE or size >= 1 << 25:
            yield pa.concat_tables(pending)
            pending, rows, size = [], 0, 0
    if pending:
        yield pa.concat_tables(pending)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    columns = [_escape_formulas(c) if c.type == pa.string() else c for c in table.columns]
    return pa.table(columns, names=_escape_formulas(pa.array(table.column_names)).to_pylist())


def _escape_formulas(texts: pa.Array) -> pa.Array:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(texts, _FORMULA), pc.match_substring_regex(texts, _NUMBER)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", texts, ""), texts)


def unescape_formulas(texts: pa.Array) -> pa.Array:
    """Undoes `_escape_formulas`."""
    rest = pc.utf8_slice_codeunits(texts, 1)
    return pc.if_else(pc.equal(_escape_formulas(rest), texts), rest, texts)


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()
