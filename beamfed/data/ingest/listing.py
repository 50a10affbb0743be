"""Lists the data files that a path, a folder or a glob names."""

import os
import re
import urllib.parse
from typing import NamedTuple

from beamfed.data.formats.streams import NOT_DATA
from beamfed.data.media.preparation import are_mostly_media
from beamfed.data.store import MANIFEST
from beamfed.errors import InputError, suggest
from beamfed.records import files, patterns
from beamfed.records.remote import system_of

_UNFINISHED = re.compile(r"shard-\d{5}(-[0-9a-f]{16})?\.index$|\.partitioning/")
_RUN_STATE = re.compile(r"(.*/)states/round-\d+(?:\.[0-9a-f]{16})?\.tfrecord")
# Fewer names are skipped among pictures and sound than among tables, since a camera writes
# _DSC0001.JPG and a class may be called license_plate.
_NOT_MEDIA = re.compile(r"^(\.|__MACOSX$|@eaDir$)")
_FOLDER_COLUMN = re.compile(r"([^/=]+)=([^/]*)/")


class Listed(NamedTuple):
    path: str
    name: str  # as the user wrote it
    size: int
    constants: tuple[tuple[str, str], ...] = ()  # from folders named like `country=FR`
    inner: str = ""  # its path within the folder


def stamp(path: str) -> tuple[object, ...]:
    if files.is_remote(path):
        return path, system_of(path).about(path).tag
    status = os.stat(path)
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def expand(pattern: str, as_media: bool = False) -> list[Listed]:
    path = pattern if files.is_remote(pattern) else os.path.expanduser(pattern)
    root, sizes = patterns.find(path)
    if list(sizes) == [path]:
        return [Listed(files.absolute(path), path, sizes[path], (), os.path.basename(path))]
    if any(_UNFINISHED.match(name.removeprefix(root)) for name in sizes):
        raise InputError(
            f"{pattern} is an unfinished store, or part of one. Finish `beamfed partition`, "
            "and give the store's folder alone."
        )
    stores = tuple(name.removesuffix(MANIFEST) for name in sizes if name.endswith("/" + MANIFEST))
    runs = tuple({state[1] for name in sizes if (state := _RUN_STATE.fullmatch(name))})
    hidden = _NOT_MEDIA if as_media or are_mostly_media(sizes) else NOT_DATA
    found = [
        Listed(files.absolute(name), name, size, _folder_columns(inner), inner)
        for name, size in sorted(sizes.items())
        if not any(map(hidden.search, (inner := name.removeprefix(root)).split("/")))
        and not name.startswith(stores + runs)
    ]
    if found:
        return found
    if sizes or os.path.isdir(path):
        raise InputError(f"{pattern} holds no data files.")
    if root != files.join(path, ""):
        raise InputError(f"No file matches {pattern}.")
    folder, name = os.path.split(path)
    near = [] if files.is_remote(path) else files.list_names(folder or ".")
    hint = suggest(name, near if folder else [*near, "digits", "synthetic"])
    raise InputError(f"{pattern} does not exist.{hint}")


def _folder_columns(path: str) -> tuple[tuple[str, str], ...]:
    found = _FOLDER_COLUMN.findall(path.replace("=__HIVE_DEFAULT_PARTITION__/", "=/"))
    return tuple((name, urllib.parse.unquote(value)) for name, value in found)


def check_scheme(path: str) -> None:
    """Raises InputError for a URL whose scheme beamfed cannot reach."""
    if files.is_remote(path):
        system_of(path)
