"""The rule for deleting and replacing files: beamfed must be able to prove that it wrote them.

A name is no proof. A folder is ours if it holds our manifest or our mark, which is an empty file
that we only ever put in an empty folder. A single file is ours if its content says so.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import IO

from beamfed.errors import InputError
from beamfed.records import files
from beamfed.records.locks import LOCK, locked

MARK = ".beamfed-unfinished"


@dataclass(frozen=True)
class Folder:
    """A kind of folder that beamfed writes."""

    what: str  # for messages
    manifest: str
    # Whether we may write this name in the folder before its manifest exists.
    is_own_name: Callable[[str], bool]


@contextlib.contextmanager
def claimed(
    path: str, kind: Folder, *, allowed: Callable[[str], bool] = lambda _: False, wait: bool = False
) -> Iterator[None]:
    """Holds the lock on a folder that is ours, new or empty, and refuses any other.

    The folder keeps the mark for as long as it has our files and no manifest. It still counts as
    empty if it holds only `allowed` names, and hidden files such as `.DS_Store`.
    """

    def has_manifest() -> bool:
        return files.exists(files.join(path, kind.manifest))

    check_folder(path, kind, allowed)
    with _made(path):
        try:
            if not has_manifest():
                mark(path)
            with locked(path, wait):
                if not has_manifest():
                    # Marked again, since a holder that we waited for may have removed the mark.
                    mark(path)
                yield
        finally:
            if has_manifest() or not _own(files.list_names(path), kind, allowed):
                unmark(path)


def claim(path: str, kind: Folder, *, allowed: Callable[[str], bool] = lambda _: False) -> None:
    """Checks and marks a folder from a step of a job, with no lock. A later step unmarks it."""
    check_folder(path, kind, allowed)
    if not files.exists(files.join(path, kind.manifest)):
        if not files.is_remote(path):
            os.makedirs(path, exist_ok=True)
        mark(path)


def check_folder(path: str, kind: Folder, allowed: Callable[[str], bool] = lambda _: False) -> None:
    """Refuses a folder unless it is ours, new or empty."""
    if os.path.isfile(path):
        raise InputError(f"{path} exists and is not {kind.what}. Choose another `out`.")
    names = set(files.list_names(path))
    if kind.manifest not in names:
        own = _own(names, kind, allowed)
        tolerated = {n for n in names - own if allowed(n) or n.startswith(".")}
        _refuse_any(names - tolerated - (own if MARK in names else set()), path, kind.what)


def _own(names: Collection[str], kind: Folder, allowed: Callable[[str], bool]) -> set[str]:
    """Returns the names that beamfed might have written."""
    found = (n for n in names if n == LOCK or files.is_partial(n) or kind.is_own_name(n))
    return {name for name in found if not allowed(name)}


def _refuse_any(foreign: Collection[str], path: str, what: str) -> None:
    if foreign:
        more = f" and {len(foreign) - 1:,} more" if len(foreign) > 1 else ""
        raise InputError(
            f"{path} exists and is not {what}. It holds files that may be yours: "
            f"{min(foreign)}{more}. Choose another `out`."
        )


def mark(folder: str) -> None:
    path = files.join(folder, MARK)
    if files.is_remote(path):
        files.write_atomic(path, b"")
    else:
        # An atomic write could leave a partial file in a folder that is not marked yet.
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o666))
        files.sync_folder(folder)


def unmark(folder: str) -> None:
    files.delete([files.join(folder, MARK)])


@contextlib.contextmanager
def _made(folder: str) -> Iterator[None]:
    """Creates a folder and its parents, and afterwards removes the new ones that are empty."""
    made, above = [], folder
    while not files.is_remote(above) and not os.path.exists(above):
        made.append(above)
        above = os.path.dirname(above)
    if made:
        os.makedirs(folder, exist_ok=True)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for empty in made:
                os.rmdir(empty)


def check_file(path: str, what: str, is_ours: Callable[[IO[bytes]], bool]) -> None:
    """Refuses to replace a file unless it is empty, or `is_ours` recognizes its content."""
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder. Name a file.")
    if files.exists(path) and files.size(path):
        with files.open_read(path) as stream:
            if not is_ours(stream):
                raise InputError(
                    f"{path} exists, and is not {what} that beamfed wrote. "
                    "Choose another name, or delete it first."
                )
