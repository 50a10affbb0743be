"""TFRecord framing: a length, its checksum, the payload and its checksum.

Errors name the file and the offset. They never show content, which may be a client's data.
"""

import gzip
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, TypeVar, cast

import google_crc32c
from google.protobuf.message import DecodeError, Message

from beamfed.errors import InputError
from beamfed.records import files

MAX_RECORD_BYTES = 2**31 - 1  # protobuf's own limit
_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
_READ_STEP = 1 << 26

M = TypeVar("M", bound=Message)


class DamagedFileError(InputError):
    def __init__(self, path: str, cause: str = "") -> None:
        super().__init__(f"{path} is damaged: {cause}." if cause else path)


def frame(payload: bytes) -> tuple[bytes, bytes, bytes]:
    """Returns a record's header, payload and footer separately, to avoid copying the payload."""
    if len(payload) > MAX_RECORD_BYTES:
        raise InputError(f"A record of {len(payload):,} bytes is over the limit of 2 GiB.")
    header = _HEADER.pack(len(payload), _checksum(len(payload).to_bytes(8, "little")))
    return header, payload, _FOOTER.pack(_checksum(payload))


def write_records(
    path: str, payloads: Iterable[bytes], durable: bool = True, exclusive: bool = False
) -> None:
    """Writes a whole file atomically. See `files.open_atomic`."""
    with files.open_atomic(path, durable, exclusive=exclusive) as stream:
        for payload in payloads:
            stream.writelines(frame(payload))


def read_records(path: str) -> Iterator[bytes]:
    """Yields a file's payloads. Gzip is recognized by content."""
    with files.open_read(path) as stream:
        start = _read_fully(stream, _HEADER.size)
        stream.seek(0)
        # A plain record's length can begin with gzip's magic bytes too.
        if start[:2] != b"\x1f\x8b" or is_header(start):
            yield from read_stream(stream, path)
            return
        try:
            yield from read_stream(cast(IO[bytes], gzip.GzipFile(fileobj=stream)), path)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            raise DamagedFileError(path, "its gzip stream is broken or cut short") from None


def read_stream(stream: IO[bytes], path: str) -> Iterator[bytes]:
    offset = 0
    while header := _read_fully(stream, _HEADER.size):
        length = _payload_length(header, path, offset)
        payload = _read_fully(stream, length)
        _check_payload(payload, _read_fully(stream, _FOOTER.size), path, offset)
        yield payload
        offset += _HEADER.size + length + _FOOTER.size


def split_records(block: bytes, path: str, offset: int) -> list[bytes]:
    """Returns the payloads in a block of bytes that was read from `offset` of a file."""
    payloads = []
    at = 0
    while at < len(block):
        start = at + _HEADER.size
        end = start + _payload_length(block[at:start], path, offset + at)
        payloads.append(block[start:end])
        _check_payload(payloads[-1], block[end : end + _FOOTER.size], path, offset + at)
        at = end + _FOOTER.size
    return payloads


def parse(message_type: type[M], payload: bytes, path: str) -> M:
    try:
        return message_type.FromString(payload)
    except DecodeError:
        raise DamagedFileError(path, f"a record is not a {message_type.__name__}") from None


def write_message(path: str, message: Message, exclusive: bool = False) -> None:
    write_records(path, [message.SerializeToString(deterministic=True)], exclusive=exclusive)


def read_message(message_type: type[M], path: str) -> M:
    """Reads a file that holds exactly one message."""
    payloads = list(read_records(path))
    if len(payloads) != 1:
        raise DamagedFileError(path, f"it holds {len(payloads)} records instead of one")
    return parse(message_type, payloads[0], path)


def is_header(start: bytes) -> bool:
    """Returns whether these bytes begin a TFRecord."""
    return len(start) >= _HEADER.size and _HEADER.unpack_from(start)[1] == _checksum(start[:8])


def _checksum(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _payload_length(header: bytes, path: str, offset: int) -> int:
    if len(header) < _HEADER.size:
        raise DamagedFileError(path, f"it ends inside the record at byte {offset}")
    if not is_header(header):
        raise DamagedFileError(path, f"the record at byte {offset} has a wrong length checksum")
    length = int.from_bytes(header[:8], "little")
    if length > MAX_RECORD_BYTES:
        raise DamagedFileError(path, f"the record at byte {offset} is over the limit of 2 GiB")
    return length


def _check_payload(payload: bytes, footer: bytes, path: str, offset: int) -> None:
    if len(footer) < _FOOTER.size:
        raise DamagedFileError(path, f"it ends inside the record at byte {offset}")
    if _FOOTER.unpack(footer)[0] != _checksum(payload):
        raise DamagedFileError(path, f"the record at byte {offset} has a wrong checksum")


def _read_fully(stream: IO[bytes], length: int) -> bytes:
    """Reads in steps, since a stream may return too little, and a damaged length may be huge."""
    pieces = []
    while length and (piece := stream.read(min(length, _READ_STEP))):
        pieces.append(piece)
        length -= len(piece)
    return b"".join(pieces)
