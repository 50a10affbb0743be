"""Opens a user's file as bytes. Compression is recognized by content, and is undone."""

import bz2
import contextlib
import functools
import gzip
import io
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from beamfed.records import files, tfrecord

ZIP_MAGIC = b"PK\3\4"
# The names of files and folders that often lie beside data in a folder or an archive.
NOT_DATA = re.compile(
    r"(?i)^([._]|~\$|readme|licen[sc]e|thumbs\.db|desktop\.ini)|\.(md|names|pdf|html|py|ipynb)$"
)
_PIECE_BYTES = 2**17


class _Joined(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces, self._rest = filter(None, pieces), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        piece = self._rest or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(piece))
        buffer[:count], self._rest = piece[:count], piece[count:]
        return count


def join(pieces: Iterator[bytes]) -> IO[bytes]:
    """Returns a stream of these pieces, end to end. Each is taken only when it is needed."""
    return io.BufferedReader(_Joined(pieces), _PIECE_BYTES)


def pieces_of(stream: IO[bytes]) -> Iterator[bytes]:
    return iter(functools.partial(stream.read, _PIECE_BYTES), b"")


def _inflated(stream: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof:
        packed = inflater.unconsumed_tail or stream.read(_PIECE_BYTES)
        piece = inflater.decompress(packed, _PIECE_BYTES)
        if not (packed or piece or inflater.eof):
            raise EOFError("the zlib stream ends early")
        yield piece
    if inflater.unused_data or stream.read(1):
        raise ValueError("bytes follow the end of the zlib stream")


def _is_zlib_tfrecord(start: bytes) -> bool:
    """Whether this is a TFRecord under zlib. Text can have zlib's magic, so we unpack to check."""
    inflater = zlib.decompressobj()
    try:
        unpacked = inflater.decompress(start, 64)
    except zlib.error:
        return False
    return tfrecord.is_header(unpacked) or (inflater.eof and not unpacked)


_UNPACKERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x5d\0\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}


def data_members(archive: zipfile.ZipFile) -> list[str]:
    members = (member for member in archive.namelist() if not member.endswith("/"))
    return [member for member in members if not any(map(NOT_DATA.search, member.split("/")))]


def _start_of(stream: IO[bytes]) -> bytes:
    start = stream.read(1024)
    stream.seek(0)
    return start


def _unpacked(stream: IO[bytes], stack: contextlib.ExitStack) -> IO[bytes]:
    """Returns the content of a compressed file or of a zip of one file, or else `stream` itself."""
    start = _start_of(stream)
    if start.startswith(ZIP_MAGIC) and not tfrecord.is_header(start):
        archive = stack.enter_context(zipfile.ZipFile(stream))
        members = data_members(archive)
        is_npz = all(member.endswith(".npy") for member in archive.namelist())
        if len(members) == 1 and not is_npz:
            stream = stack.enter_context(archive.open(members[0]))
        stream.seek(0)
        start = _start_of(stream)
    if tfrecord.is_header(start):  # A record's length may look like any of the magic bytes.
        return stream
    for magic, unpack in _UNPACKERS.items():
        if start.startswith(magic):
            content: IO[bytes] = stack.enter_context(unpack(stream))
            return content
    return join(_inflated(stream)) if _is_zlib_tfrecord(start) else stream


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    with files.open_read(path) as stream, contextlib.ExitStack() as stack:
        yield _unpacked(stream, stack)


def is_packed(path: str) -> bool:
    with files.open_read(path) as stream, contextlib.ExitStack() as stack:
        return _unpacked(stream, stack) is not stream


@contextlib.contextmanager
def open_range(path: str, start: int, stop: int) -> Iterator[IO[bytes]]:
    """Opens the bytes from `start` to `stop` of a file that is not compressed."""
    with files.open_read(path) as stream:
        stream.seek(start)
        yield join(
            stream.read(min(_PIECE_BYTES, stop - at)) for at in range(start, stop, _PIECE_BYTES)
        )


@contextlib.contextmanager
def seekable(path: str) -> Iterator[IO[bytes]]:
    """Opens the content for seeking. A compressed file is first unpacked to a temporary file.

    Of any other remote file, only the bytes that are read are fetched.
    """
    with files.open_read(path) as stream, contextlib.ExitStack() as stack:
        content = _unpacked(stream, stack)
        if content is not stream:
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(content, copy)
            copy.seek(0)
            content = copy
        yield content


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """Gives the path of an uncompressed local file with this content, copying it if necessary."""
    with files.open_read(path) as stream, contextlib.ExitStack() as stack:
        content = _unpacked(stream, stack)
        if content is stream and not files.is_remote(path):
            yield path
            return
        copy = stack.enter_context(tempfile.NamedTemporaryFile())
        shutil.copyfileobj(content, copy)
        copy.flush()
        yield copy.name
