"""Opening a user's file: compression and text encoding are recognized by content."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from beamfed.data import limits, rows
from beamfed.errors import InputError
from beamfed.records import files, tfrecord

_UNPACKERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x5d\0\0": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_OR_WINDOWS = "beamfed-windows-1252"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252"), error.end


codecs.register_error(_OR_WINDOWS, _as_windows_1252)


def _unpacker(stream: IO[bytes]) -> Any:
    start = stream.read(12)
    stream.seek(0)
    if tfrecord.is_header(start):  # whose length may look like any of the magic bytes
        return None
    return next((unpack for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), None)


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    with (
        files.open_read(path) as stream,
        (_unpacker(stream) or contextlib.nullcontext)(stream) as s,
    ):
        yield s


@contextlib.contextmanager
def local_copy(path: str) -> Iterator[str]:
    """A plain local file with this content, for readers that jump about in it."""
    with files.open_read(path) as stream:
        is_plain = not files.is_remote(path) and _unpacker(stream) is None
    if is_plain:
        yield path
        return
    with open_bytes(path) as stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name


def encoding_of(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    even, odd = start[0:200:2], start[1:200:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > 0.7 * len(zeros) and 0 not in others:
            return encoding
    return "utf-8-sig"


@contextlib.contextmanager
def open_text(path: str, encoding: str | None) -> Iterator[IO[str]]:
    """Every line ends in a newline alone. Bytes that are not UTF-8 are taken as Windows-1252."""
    with open_bytes(path) as stream:
        found = encoding or encoding_of(stream.read(200))
    errors = _OR_WINDOWS if found == "utf-8-sig" and not encoding else "strict"
    found = "utf-8-sig" if codecs.lookup(found).name == "utf-8" else found
    with open_bytes(path) as stream:
        yield io.TextIOWrapper(stream, found, errors)


def read_lines(text: IO[str], name: str, characters: int | None = None) -> str:
    """A block of whole lines, each with its newline; empty at the end."""
    block = text.read(characters or rows.BLOCK_BYTES)
    if block and not block.endswith("\n"):
        rest = text.readline(limits.ROW_BYTES)
        if len(rest) == limits.ROW_BYTES:
            raise InputError(
                f"{name} has a line of over {limits.ROW_BYTES >> 20} MiB, the limit for a row."
            )
        block += rest.removesuffix("\n") + "\n"
    return block
