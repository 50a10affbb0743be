"""Removes forgotten clients' rows from a table of results."""

import csv
import itertools
from collections.abc import Collection, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from beamfed.data import client_ids
from beamfed.data.names import fold
from beamfed.records import files
from beamfed.workflows.tables import delimiter_of, unescape_formulas


def drop_from_table(path: str, ids: Collection[str], naming: Sequence[str]) -> list[str] | None:
    """Removes these clients' rows from a table of results, and returns the ids that it had.

    The ids are in the columns `naming`, or else in the column `client`. The result is None if the
    table has neither.
    """
    delimiter = delimiter_of(path)
    table = _read_as_text(path, delimiter) if delimiter else _read_parquet(path)
    columns = {fold(name): table[name] for name in table.column_names}
    names = next((n for n in (naming, ["client"]) if n and set(map(fold, n)) <= set(columns)), None)
    if names is None:
        return None
    cells = [columns[fold(name)].cast(pa.string()).combine_chunks() for name in names]
    owners = client_ids.join(list(map(unescape_formulas, cells)) if delimiter else cells)
    is_theirs = pc.is_in(owners, pa.array(list(ids), pa.string()))
    if not is_theirs.true_count:
        return []
    with files.open_atomic(path) as stream:
        if delimiter:
            stream.writelines(itertools.compress(_lines(path), [1, *pc.invert(is_theirs).tolist()]))
        else:
            pyarrow.parquet.write_table(table.filter(pc.invert(is_theirs)), stream)
    return list(owners.filter(is_theirs).unique().to_pylist())


def _read_parquet(path: str) -> pa.Table:
    with files.open_read(path) as stream:
        return pyarrow.parquet.read_table(stream)


def _read_as_text(path: str, delimiter: str) -> pa.Table:
    names = next(csv.reader([next(_lines(path)).decode()], delimiter=delimiter))
    with files.open_read(path) as stream:
        return pyarrow.csv.read_csv(
            stream,
            parse_options=pyarrow.csv.ParseOptions(
                delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False
            ),
            convert_options=pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string())
            ),
        )


def _lines(path: str) -> Iterator[bytes]:
    """Yields the header and each row as they are written. A quoted cell may have line breaks."""
    row = b""
    with files.open_read(path) as stream:
        for line in stream:
            if (row := row + line).count(b'"') % 2 == 0:
                yield row
                row = b""
