"""Reads the typed formats that Arrow supports: Parquet, ORC and Arrow's own."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from beamfed.data.formats import exact, streams
from beamfed.data.rows import Request, Rows, Span, numbered, rows_in_a_block
from beamfed.errors import InputError
from beamfed.records import files

_PANDAS_INDEX = "__index_level_"


def read_parquet(
    path: str, name: str, request: Request, groups: range | None = None, before: int = 0
) -> Iterator[Rows]:
    """Reads the given row groups, or all of them. `before` is the number of earlier rows."""
    with _parquet_file(path) as file:
        about = file.metadata
        size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
        # The encoded size understates the size in memory, so we limit the rows too.
        step = min(rows_in_a_block(size, about.num_rows), 2**21 // (about.num_columns + 15) + 1)
        batches = file.iter_batches(step, groups, use_threads=False)
        yield from _read_batches(batches, name, request, before)


def parquet_spans(path: str, name: str, request: Request, size: int) -> Iterator[Span]:
    with _parquet_file(path) as file:
        groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
    first, before, unpacked = 0, 0, 0
    for end, group in enumerate(groups, 1):
        unpacked += group.total_byte_size
        if unpacked >= size or end == len(groups):
            own = groups[first:end]
            stored = sum(
                g.column(n).total_compressed_size for g in own for n in range(g.num_columns)
            )
            read = functools.partial(read_parquet, path, name, request, range(first, end), before)
            yield Span(stored, read)
            first, before, unpacked = end, before + sum(g.num_rows for g in own), 0


@contextlib.contextmanager
def _parquet_file(path: str) -> Iterator[Any]:
    import pyarrow.parquet

    with streams.seekable(path) as stream:
        yield pyarrow.parquet.ParquetFile(
            stream,
            # With no buffer, a remote file is read in order, one whole column chunk at a time.
            buffer_size=0 if files.is_remote(path) else 1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # Nanoseconds would wrap around after 2262.
        )


def read_arrow(path: str, name: str, request: Request) -> Iterator[Rows]:
    with streams.local_copy(path) as local, pa.OSFile(local) as stream:
        file = pa.ipc.open_file(stream)
        batches = map(file.get_batch, range(file.num_record_batches))
        yield from _read_batches(batches, name, request)


def read_arrow_stream(path: str, name: str, request: Request) -> Iterator[Rows]:
    with streams.local_copy(path) as local, pa.OSFile(local) as stream:
        yield from _read_batches(pa.ipc.open_stream(stream), name, request)


def read_orc(path: str, name: str, request: Request) -> Iterator[Rows]:
    import pyarrow.orc

    with streams.local_copy(path) as local, pa.OSFile(local) as stream:
        file = pyarrow.orc.ORCFile(stream)
        # Older versions misread a time that is out of range, or crash on a damaged file.
        needed = 25 if "timestamp[" in str(file.schema.types) else 20
        if pa.cpp_version_info.major < needed:
            raise InputError(
                f"Reading the ORC file {name} needs pyarrow {needed} or later, and this is "
                f"{pa.__version__}. Upgrade pyarrow and apache-beam, or save the file as Parquet."
            )
        try:
            yield from _read_batches(map(file.read_stripe, range(file.nstripes)), name, request)
        except pa.ArrowInvalid as error:
            if "out of range for nanosecond" in str(error):
                raise InputError(
                    f"{name} has a time outside the years 1678 to 2261, which cannot be read from "
                    "ORC. Save that column as dates, or the file as Parquet."
                ) from None
            raise


def read_table(table: pa.Table, name: str, request: Request) -> Iterator[Rows]:
    step = rows_in_a_block(table.nbytes, len(table))
    slices = (table.slice(at, step).combine_chunks() for at in range(0, len(table), step))
    return _read_batches((batch for piece in slices for batch in piece.to_batches()), name, request)


def _read_batches(
    batches: Iterable[pa.RecordBatch], name: str, request: Request, start: int = 0
) -> Iterator[Rows]:
    for batch in batches:
        batch.validate(full=True)
        check_distinct(batch.schema.names, name)
        step = rows_in_a_block(batch.nbytes, len(batch))
        for at in range(0, len(batch), step):
            named = zip(batch.schema.names, batch.slice(at, step).columns, strict=True)
            found = {n: v for n, v in named if not n.startswith(_PANDAS_INDEX)}
            columns, untyped = exact.columns_of(found, name, request)
            yield numbered(columns, start + at, untyped=untyped)
        start += len(batch)


def check_distinct(names: Sequence[str], where: str) -> None:
    commonest, count = max(Counter(names).items(), key=lambda pair: pair[1], default=("", 0))
    if count > 1:
        raise InputError(f"{where} has {count} columns named {commonest!r}. Rename them.")


def check_lengths(lengths: Mapping[str, int], where: str) -> None:
    first = next(iter(lengths), "")
    for name, length in lengths.items():
        if length != lengths[first]:
            raise InputError(
                f"{where}: {first!r} has {lengths[first]:,} rows and {name!r} has {length:,}. "
                "The first axis of every array must be the same rows."
            )
