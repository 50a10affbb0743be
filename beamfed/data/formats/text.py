"""Opens a user's file as text, all of which is in one encoding."""

import codecs
import contextlib
import io
import itertools
import re
from collections.abc import Iterator
from typing import IO

from beamfed.data import limits, rows
from beamfed.data.formats import streams
from beamfed.data.names import quote
from beamfed.errors import InputError

# The encodings that are detected automatically, with their names in messages.
_ENCODINGS = {
    "utf-8": "UTF-8",
    "utf-8-sig": "UTF-8",
    "utf-16": "UTF-16",
    "utf-16-le": "UTF-16",
    "utf-16-be": "UTF-16",
    "utf-32": "UTF-32",
    "cp1252": "Windows-1252",
}
_IN_A_CELL = r'[^,;|\t"\r\n]'


def encoding_of(sample: bytes) -> str:
    import chardet

    found = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    return found["encoding"] or "cp1252"  # chardet names none if control characters abound.


def is_plain_ascii(piece: bytes) -> bool:
    """Whether the bytes are ASCII, which fits most encodings. UTF-16 is told by its zeros."""
    start = piece[:200]
    return piece.isascii() and 4 * start.count(0) <= len(start)


def with_newlines(block: str) -> str:
    """Returns the text with every line ending replaced by a plain newline."""
    return block.replace("\r\n", "\n").replace("\r", "\n") if "\r" in block else block


class Text:
    """Reads a file's lines, keeping their endings as they are written."""

    def __init__(self, stream: IO[bytes], name: str, encoding: str | None) -> None:
        self.name = name
        self.encoding = encoding  # None while all that was decoded is ASCII
        self._notes: list[str] = []
        self._lines_decoded = 0
        pieces = (piece.encode() for piece in self._decoded(streams.pieces_of(stream)))
        self._text = io.TextIOWrapper(streams.join(pieces), "utf-8-sig", newline="")

    def read(self, characters: int) -> str:
        return self._text.read(characters)

    def read_lines(self, characters: int | None = None) -> str:
        """Reads a block of whole lines, each with an ending. Returns "" at the end of the file."""
        block = self._text.read(characters or rows.BLOCK_BYTES)
        if block and not block.endswith("\n"):
            block += self.read_line()
        return block + "\n" if block and not block.endswith(("\n", "\r")) else block

    def read_line(self) -> str:
        line = self._text.readline(limits.ROW_BYTES)
        if len(line) == limits.ROW_BYTES:
            raise limits.row_too_large(self.name, "a line")
        return line

    def take_notes(self) -> tuple[str, ...]:
        """Returns the notes for the user that have arisen since the last call."""
        notes, self._notes = tuple(self._notes), []
        return notes

    def _decoded(self, pieces: Iterator[bytes]) -> Iterator[str]:
        for piece in pieces:
            if self.encoding is None and is_plain_ascii(piece):
                self._lines_decoded += piece.count(b"\n")
                yield piece.decode("ascii")
                continue
            # The first letter that tells encodings apart may come after gigabytes of ASCII.
            sample = piece + next(pieces, b"")
            encoding = self.encoding or encoding_of(sample)
            if self.encoding is None and _ENCODINGS[encoding] != "UTF-8":
                self._notes.append(self._announcement(sample, encoding))
            self.encoding = encoding
            yield from self._strictly(itertools.chain([sample], pieces, [b""]), encoding)

    def _strictly(self, pieces: Iterator[bytes], encoding: str) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(encoding)()
        for piece in pieces:
            try:
                decoded = decoder.decode(piece, final=not piece)
            except UnicodeDecodeError as error:
                above = error.object[: error.start].decode(encoding, "replace").count("\n")
                raise InputError(
                    f"{self.name}, line {self._lines_decoded + above + 1}: the byte "
                    f"{error.object[error.start]:#04x} is not {_ENCODINGS.get(encoding, encoding)}"
                    " text. Mend that line, or name the file's encoding with `encoding`."
                ) from None
            self._lines_decoded += decoded.count("\n")
            yield decoded

    def _announcement(self, sample: bytes, encoding: str) -> str:
        decoded = sample.decode(encoding, "replace")
        telling = re.search(r"[^\0-\x7f]", decoded) or re.search(_IN_A_CELL, decoded)
        at = telling.start() if telling else 0
        before = re.findall(rf"{_IN_A_CELL}*\Z", decoded[max(0, at - 20) : at])[0]
        after = re.findall(rf"\A{_IN_A_CELL}*", decoded[at : at + 20])[0]
        line = self._lines_decoded + decoded.count("\n", 0, at) + 1
        return (
            f"{self.name} is not UTF-8, and is read as {_ENCODINGS[encoding]}, in which line "
            f"{line} has {quote(before + after)}. If that is garbled, name the file's encoding "
            "with `encoding`."
        )


@contextlib.contextmanager
def open_text(path: str, name: str, encoding: str | None) -> Iterator[Text]:
    with streams.open_bytes(path) as stream:
        yield Text(stream, name, encoding)
