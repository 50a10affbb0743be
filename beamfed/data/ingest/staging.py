"""Writes unordered rows to scratch files that depend only on which rows there are.

Rows are dealt into buckets by a hash of their content, and each bucket is sorted and written as one
file. Small buckets are first joined with their neighbours, so that few rows make few files. The
columns' types are then guessed from the same blocks, whatever the order and bundling of the rows.
"""

import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from beamfed.data.formats import objects
from beamfed.data.ingest import attempts, row_lines
from beamfed.data.ingest.attempts import Attempt
from beamfed.data.rows import Request, Rows, Span
from beamfed.data.store import is_store
from beamfed.errors import InputError, JobError
from beamfed.records import tfrecord

NEIGHBOURS = 32
BUCKETS = NEIGHBOURS**2
SMALL_BYTES = 2**20


class Staged(NamedTuple):
    digest: str  # of the file's lines; it is also the file's name
    size: int


Content = bytes | Staged  # lines, or a file of them


def bucket_of(line: bytes) -> int:
    return zlib.crc32(line) % BUCKETS


def settled(staging: Attempt, contents: Iterable[Content], is_last: bool) -> Iterator[Content]:
    """Yields a bucket's files, and writes its loose lines as one more file.

    If the lines are few and this is not the last step, they are yielded as they are, to be joined
    with those of neighbouring buckets.
    """
    lines, size = list[bytes](), 0
    for content in contents:
        if isinstance(content, Staged):
            yield content
        elif content:
            lines += content.split(b"\n")
            size += len(content) + 1
    if lines:
        yield (
            _written(staging, lines, size) if is_last or size >= SMALL_BYTES else b"\n".join(lines)
        )


def _written(staging: Attempt, lines: list[bytes], size: int) -> Staged:
    lines.sort()
    digest = hashlib.sha256()
    for block in _blocks(lines):
        digest.update(block + b"\n")
    if not is_store(staging.folder):  # to compare the rows with a store, the digest is enough
        attempts.claim(staging.folder)
        tfrecord.write_records(staging.scratch(digest.hexdigest()), _blocks(lines))
    return Staged(digest.hexdigest(), size)


def _blocks(lines: Sequence[bytes]) -> Iterator[bytes]:
    first, size = 0, 0
    for end, line in enumerate(lines, 1):
        size += len(line)
        if size >= 2**22 or end - first == objects.IN_A_BLOCK or end == len(lines):
            yield b"\n".join(lines[first:end])
            first, size = end, 0


@dataclass(frozen=True)
class StagedRows:
    """All of the staged rows, as one part."""

    staging: Attempt
    files: Sequence[Staged]  # sorted
    name: str = row_lines.NAME

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    def read(self, request: Request) -> Iterator[Rows]:
        try:
            for file in self.files:
                for block in tfrecord.read_records(self.staging.scratch(file.digest)):
                    yield from _tabulated(block)
        except FileNotFoundError:
            raise JobError(f"{self.staging.folder} was deleted while it was written.") from None

    def spans(self, request: Request, size: int) -> list[Span]:
        runs, length = [list[Staged]()], 0
        for file in self.files:
            if length >= size:
                runs.append([])
                length = 0
            runs[-1].append(file)
            length += file.size
        parts = (dataclasses.replace(self, files=run) for run in runs)
        return [Span(part.size, functools.partial(part.read, request)) for part in parts]

    def digest(self) -> str:
        return hashlib.sha256("".join(file.digest for file in self.files).encode()).hexdigest()

    def stamp(self) -> str:
        return self.digest()


def _tabulated(block: bytes) -> Iterator[Rows]:
    items = row_lines.from_lines(block)
    try:
        yield from objects.tabulate(items, [0] * len(items), "record", row_lines.NAME)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{row_lines.NAME} has text that is not valid Unicode, near "
            f"{error.object[max(0, error.start - 20) : error.end]!a}. Decode it again."
        ) from None
