"""Reads remote files in few requests, which run concurrently."""

import errno
import functools
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from beamfed.records.remote import system_of

_FIRST_BYTES = 1 << 18  # most of a run's files are smaller, and so take one request
_GAP_BYTES = 1 << 14  # Ranges this close are read together, which is cheaper than another request.
_RANGES_AT_ONCE = 64  # in the whole process


def read_range(path: str, length: int, offset: int) -> bytes:
    return system_of(path).read(path, offset, length)[0] if length > 0 else b""


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> tuple[int, list[bytes]]:
    system = system_of(path)
    spans: list[list[int]] = []
    span_of = {}
    for offset, length in sorted(each for each in ranges if each[1] > 0):
        if not spans or offset > spans[-1][1] + _GAP_BYTES:
            spans.append([offset, offset])
        spans[-1][1] = max(spans[-1][1], offset + length)
        span_of[offset] = len(spans) - 1
    answers = list(_pool().map(lambda span: system.read(path, span[0], span[1] - span[0]), spans))

    def cut(offset: int, length: int) -> bytes:
        start = offset - spans[span_of[offset]][0]
        return answers[span_of[offset]][0][start : start + length]

    size = (answers[0][1] if answers else system.about(path)).size
    return size, [cut(offset, length) if length > 0 else b"" for offset, length in ranges]


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_RANGES_AT_ONCE, "beamfed-range")


class RemoteReader(io.RawIOBase):
    """Reads one version of a file, and never a mixture of two."""

    def __init__(self, path: str) -> None:
        self.name, self._position = path, 0
        self._first, self._about = system_of(path).read(path, 0, _FIRST_BYTES)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._about.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self._take(self._about.size) + self._take(self._about.size)

    def readinto(self, buffer: Any) -> int:
        found = self._take(len(buffer))
        buffer[: len(found)] = found
        return len(found)

    def _take(self, length: int) -> bytes:
        """Reads up to `length` bytes, from the cached start of the file or from the server."""
        length = min(length, self._about.size - self._position)
        if length <= 0:
            return b""
        if not (found := self._first[self._position : self._position + length]):
            found, about = system_of(self.name).read(self.name, self._position, length)
            if about.tag != self._about.tag:
                raise OSError(errno.ESTALE, "It was replaced while it was being read", self.name)
        self._position += len(found)
        return found
