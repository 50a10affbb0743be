"""Finds the files that a path names, by the same rules on a disk and in a bucket.

If a file or a folder has exactly that name, it is used. Any other path is a pattern, as for
Python's `glob`: `*`, `?` and `[...]` match within a name, `**` spans folders, and none of them
matches a leading dot. A folder stands for all the files under it.
"""

import contextlib
import fnmatch
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from beamfed.errors import InputError
from beamfed.records import files
from beamfed.records.remote import system_of

_MOST_LISTINGS = 100  # for more subfolders than this, one listing of their parent is quicker
_log = logging.getLogger(__name__)


class Found(NamedTuple):
    root: str  # the folders before the first wildcard, with their last slash
    sizes: dict[str, int]  # by path, which begins with the root


class _Matcher(NamedTuple):
    """A pattern's parts, and each possible number of parts that the folders so far have matched."""

    parts: Sequence[str]
    used: frozenset[int]

    @classmethod
    def of(cls, parts: Sequence[str], used: Iterable[int] = (0,)) -> "_Matcher":
        reached = set(used)
        for count, part in enumerate(parts):
            if part == "**" and count in reached:  # it may stand for no folder at all
                reached.add(count + 1)
        return cls(parts, frozenset(reached))

    def inside(self, folder: str, is_link: bool = False) -> "_Matcher":
        """Returns a subfolder's matcher. A link is followed only if the pattern matches it."""
        used = {n + (self.parts[n] != "**") for n in self.used if self._fits(folder, n)}
        return self.of(self.parts, used if is_link else used | (self.used & {len(self.parts)}))

    def takes(self, path: str) -> bool:
        """Returns whether the pattern matches the file at this path within the current folder."""
        *folders, name = path.split("/")
        matcher, last = self, len(self.parts) - 1
        for folder in folders:
            matcher = matcher.inside(folder)
        return last + 1 in matcher.used or (last in matcher.used and self._fits(name, last))

    def _fits(self, name: str, position: int) -> bool:
        if position == len(self.parts):
            return False
        part = self.parts[position]
        return fnmatch.fnmatchcase(name, part) and (part[0] == "." or name[0] != ".")


def find(path: str) -> Found:
    walk = _walk_bucket if files.is_remote(path) else _walk_disk
    folder = files.join(path, "")
    if (path and (sizes := dict(walk(folder, _Matcher.of([]))))) or os.path.isdir(path):
        return Found(folder, sizes)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        size = files.size(path) if files.is_remote(path) else _regular_size(path)
        return Found(path[: path.rfind("/") + 1], {path: size})
    if not (wildcard := re.search(r"[*?\[]", path)):
        return Found(folder, {})
    root = path[: path.rfind("/", 0, wildcard.start()) + 1]
    parts = [part for part in path.removeprefix(root).split("/") if part not in ("", ".")]
    if path.endswith("/"):
        parts.append("**")  # so that only folders match
    return Found(root, dict(walk(root, _Matcher.of(parts))))


def _walk_disk(folder: str, matcher: _Matcher) -> Iterator[tuple[str, int]]:
    if not os.path.isdir(folder or "."):
        return
    try:
        entries = list(os.scandir(folder or "."))
    except PermissionError:
        _log.warning("%s may not be read, so its files are left out.", folder)
        return
    for entry in entries:
        path = folder + entry.name
        if not os.path.isdir(path):
            if matcher.takes(entry.name):
                yield path, _regular_size(path)
            continue
        inner = matcher.inside(entry.name, entry.is_symlink())
        is_circle = entry.is_symlink() and "**" in matcher.parts and _leads_up(path)
        if inner.used and not is_circle:
            yield from _walk_disk(f"{path}/", inner)


def _leads_up(link: str) -> bool:
    target = os.path.realpath(link)
    return os.path.commonpath([target, os.path.realpath(os.path.dirname(link))]) == target


def _regular_size(path: str) -> int:
    if os.path.lexists(path) and not os.path.isfile(path):
        raise InputError(f"{path} is not a regular file. Save the data to one first.")
    return os.path.getsize(path)


def _walk_bucket(folder: str, matcher: _Matcher) -> Iterator[tuple[str, int]]:
    """Yields the matching files. It skips subfolders that cannot match, which may be huge."""
    system = system_of(folder)
    deep = not matcher.parts or matcher.parts[0] == "**"
    sizes = system.list(folder, deep)
    inner = [name for name, size in sizes.items() if size is None and matcher.inside(name).used]
    if len(inner) > _MOST_LISTINGS:
        sizes = system.list(folder, deep=True)
    else:
        listings = files.map_requests(folder, lambda name: system.list(folder + name, True), inner)
        for name, listing in zip(inner, listings, strict=True):
            sizes |= {f"{name}/{path}": size for path, size in listing.items()}
    found = {
        folder + path: size
        for path, size in sizes.items()
        if size is not None and matcher.takes(path)
    }
    # A folder's marker is listed as an empty file, so we check that each empty file exists.
    empty = [path for path, size in found.items() if not size]
    for path, is_file in zip(empty, files.map_requests(folder, files.exists, empty), strict=True):
        if not is_file:
            del found[path]
    return iter(found.items())
