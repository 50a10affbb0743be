"""Reads Avro's container files."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from beamfed.data import rows
from beamfed.data.formats import objects, streams
from beamfed.data.rows import Request, Rows, Span
from beamfed.errors import InputError


def read(path: str, name: str, request: Request) -> Iterator[Rows]:
    with _opened(path, name) as (_, blocks):
        yield from _rows(_runs(blocks), 0, name)


def spans(path: str, name: str, request: Request, size: int) -> Iterator[Span]:
    """Cuts the file between Avro's blocks. Finding those decodes none of their records."""
    with _opened(path, name) as (_, blocks):
        start, before, records, count, length = 0, 0, 0, 0, 0
        for run in _runs(blocks):
            if length >= size:
                yield Span(length, functools.partial(_read_span, path, name, start, count, before))
                before, count, length = records, 0, 0
            start = start if count else run[0].offset
            records += sum(block.num_records for block in run)
            count, length = count + len(run), length + sum(block.size for block in run)
        yield Span(length, functools.partial(_read_span, path, name, start, count, before))


def _read_span(path: str, name: str, start: int, count: int, before: int) -> Iterator[Rows]:
    with _opened(path, name) as (stream, blocks):
        stream.seek(start)
        yield from _rows(_runs(itertools.islice(blocks, count)), before, name)


@contextlib.contextmanager
def _opened(path: str, name: str) -> Iterator[tuple[Any, Iterable[Any]]]:
    import fastavro

    with streams.seekable(path) as stream:
        try:
            yield stream, fastavro.block_reader(stream)
        except ValueError as error:
            if "need to install" in str(error):  # fastavro names the codec's package
                raise InputError(f"{name} is Avro, and its {error}.") from None
            raise


def _runs(blocks: Iterable[Any]) -> Iterator[list[Any]]:
    """Groups Avro's own blocks, which are small, into lists that each make one block of rows."""
    run, size, records = [], 0, 0
    for block in blocks:
        run.append(block)
        size, records = size + block.size, records + block.num_records
        if size >= rows.BLOCK_BYTES // 8 or records >= objects.IN_A_BLOCK:
            yield run
            run, size, records = [], 0, 0
    if run:
        yield run


def _rows(runs: Iterable[list[Any]], before: int, name: str) -> Iterator[Rows]:
    for run in runs:
        records = [record for block in run for record in block]
        places = range(before + 1, before + len(records) + 1)
        yield from objects.tabulate(records, places, "record", name)
        before += len(records)
