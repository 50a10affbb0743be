"""Finds where a large text file can be cut, so that several workers can read it.

One quick pass decodes the file and counts its lines. It cuts only between the blocks that a single
reader would take, so every block is parsed in the same way and with the same line numbers.
"""

import codecs
import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from beamfed.data.formats import streams
from beamfed.data.formats.text import Text, open_text, with_newlines
from beamfed.records import files

# In these, text encodes back to the bytes that it came from, and a line can be decoded by itself.
_SAFE_ENCODINGS = re.compile(r"utf-8|ascii|cp125\d|iso8859-\d+|koi8-[ru]")


@dataclass
class Extent:
    start: int  # in bytes
    stop: int
    lines_before: int
    encoding: str = "utf-8"
    notes: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def open(self, path: str, name: str) -> Iterator[Text]:
        with streams.open_range(path, self.start, self.stop) as stream:
            yield Text(stream, name, self.encoding)


def extents(
    path: str,
    name: str,
    encoding: str | None,
    size: int,
    blocks_of: Callable[[Text], Iterator[str]],
) -> list[Extent]:
    """Returns extents of about `size` bytes that cover the file, or none if cutting is unsafe.

    `blocks_of` yields all of the text in blocks of whole rows. If it stops early, the file is not
    cut.
    """
    with files.open_read(path) as stream:
        has_mark = stream.read(3) == codecs.BOM_UTF8
    found, lines, codec = [Extent(0, 0, 0)], 0, "utf-8"
    with open_text(path, name, encoding) as text:
        for block in blocks_of(text):
            codec = codecs.lookup(text.encoding or "utf-8").name.removesuffix("-sig")
            if not _SAFE_ENCODINGS.fullmatch(codec):
                return []
            last = found[-1]
            if not lines and has_mark and codec == "utf-8":
                last.stop = len(codecs.BOM_UTF8)
            # The last extent must hold the last row, which may be a row of totals.
            has_rows = re.search(r"\w", block) and not block.startswith("\ufeff")
            if last.stop - last.start >= size and has_rows:
                found.append(last := Extent(last.stop, last.stop, lines))
            last.stop += len(block) if block.isascii() else len(block.encode(codec))
            last.notes += text.take_notes()
            lines += with_newlines(block).count("\n")
    for extent in found:
        extent.encoding = codec
    # `read_lines` may have added an ending to the last line, which counts as one more byte.
    return found if found[-1].stop - files.size(path) in (0, 1) else []
