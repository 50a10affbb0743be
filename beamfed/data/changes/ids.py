"""Reads the ids of clients to forget, and finds the names that mention one of those ids."""

import numbers
import os
import re
import urllib.parse
from collections.abc import Collection, Iterable

from beamfed.data.formats.text import open_text, with_newlines
from beamfed.data.ingest.listing import check_scheme
from beamfed.errors import InputError
from beamfed.records import files

FORGOTTEN = "(forgotten)"  # replaces a name that mentioned a forgotten client
_NOT_TEXT = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_WORD = re.compile(r"[^\W_]+|.", re.DOTALL)


def read_ids(path: files.PathLike, encoding: str | None) -> list[str]:
    """Reads one id from each line. Spaces around an id are dropped, except in double quotes."""
    name, ids = os.fspath(path), list[str]()
    check_scheme(name)
    if os.path.isdir(name) or not files.exists(files.absolute(name)):
        raise InputError(f"There is no file {name}. `clients` takes a file with one id a line.")
    with open_text(files.absolute(name), name, encoding) as text:
        while block := text.read_lines():
            if _NOT_TEXT.search(block):
                raise InputError(f"{name} is not a text file. Save the ids as text, one a line.")
            ids += filter(None, map(_id_in, with_newlines(block).split("\n")))
    return ids


def _id_in(line: str) -> str:
    quoted = _QUOTED.fullmatch(line := line.strip(" \t"))
    return quoted[1].replace('""', '"') if quoted else line


def as_ids(clients: Iterable[object]) -> list[str]:
    given = list(clients)
    for client in given:
        if isinstance(client, bool) or not isinstance(client, str | numbers.Integral):
            raise InputError(f"A client's id is text or a whole number, not {client!r}.")
    return list(map(str, given))


def mentions(text: str, ids: Collection[str]) -> bool:
    """Whether one of the ids occurs in a path or a message, other than as part of a longer word."""
    for spelling in {text, urllib.parse.unquote(text)}:
        words = _WORD.findall(spelling)
        for start in range(len(words)):
            run = ""
            for word in words[start:]:
                if (run := run + word) in ids:
                    return True
    return False
