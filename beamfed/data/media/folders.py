"""Reads a folder of pictures or sound, in which each file is a row. Many files make one part."""

import hashlib
import itertools
import json
import logging
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from beamfed.data import limits
from beamfed.data.formats.streams import NOT_DATA
from beamfed.data.ingest import listing
from beamfed.data.ingest.listing import Listed
from beamfed.data.media import preparation
from beamfed.data.media.patterns import Pattern
from beamfed.data.media.preparation import kind_by_suffix
from beamfed.data.names import fold, quote
from beamfed.data.rows import BLOCK_BYTES, Request, Rows
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.records import files

FILE_COLUMN = "file"  # the column of file names, which exists only if it is asked for
_log = logging.getLogger(__name__)
_PART_BYTES = 32 * 2**20
_COST_OF_A_FILE = 8192  # in bytes, so that many small files are spread over workers too
_EXAMPLES = 32
_EXAMPLE = "`path='{client}/{label}/*.png'`"


class NoMatchError(InputError):
    """No picture or sound file fits the pattern."""


@dataclass(frozen=True)
class Folder:
    """What all the parts of one folder have in common."""

    name: str
    kind: str
    pattern: str | None
    examples: tuple[str, ...]  # paths from all over the folder, used to test which pattern fits

    def layout(self, request: Request) -> Pattern | None:
        """Returns the folder's own pattern, or else the earlier data's, or None if none is needed.

        Test data often has no subfolder for each client, so the earlier pattern is also tried
        without that level.
        """
        if self.pattern:
            return Pattern(self.pattern)
        saved = (preparation.from_json(c.preparation) for c in (request.like or {}).values())
        earlier = [Pattern(found.path) for found in saved if found and found.path]
        patterns = [*earlier, *(each.without_folders(request.client_columns) for each in earlier)]
        if (best := max(patterns, key=self._matches, default=None)) and self._matches(best):
            return best
        settings, example = request.settings, quote(self.examples[0], 200)
        if earlier and settings.label:
            raise InputError(
                f"The files of {self.name} are like {example}, and those of the training data like "
                f"{earlier[0].text!r}. Say with `path` which part of a path is the label."
            )
        needs_none = settings.split_into or settings.client_per_file or request.like
        if settings.label or not (needs_none or FILE_COLUMN in request.named):
            raise InputError(
                f"Say which parts of a path such as {example} in {self.name} name the client and "
                f"the label, as in {_EXAMPLE}."
            )
        return None

    def _matches(self, pattern: Pattern) -> int:
        return sum(pattern.match(path) is not None for path in self.examples)


@dataclass(frozen=True)
class Files:
    """A part: some of a folder's files."""

    folder: Folder
    size: int
    listed: bytes = field(repr=False)  # compressed, since a job holds every part
    # The digest of each file as `read` last found it, so that a worker need not read it twice.
    read_digests: list[str] = field(default_factory=list, compare=False, repr=False)

    @classmethod
    def of(cls, folder: Folder, some: Sequence[Listed]) -> "Files":
        listed = json.dumps([(file.path, file.name, file.size, file.inner) for file in some])
        return cls(folder, sum(map(_cost, some)), zlib.compress(listed.encode()))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def files(self) -> list[Listed]:
        saved = json.loads(zlib.decompress(self.listed))
        return [Listed(path, name, size, inner=inner) for path, name, size, inner in saved]

    def read(self, request: Request) -> Iterator[Rows]:
        pattern = self.folder.layout(request)
        self.read_digests.clear()
        column = _content_column(self.folder.kind, request.like or {})
        for block, contents in self._blocks():
            self.read_digests.extend(map(_digest, block, contents))
            names = _text(file.name for file in block)
            fields = _fields(pattern, block) if pattern else {}
            named = {FILE_COLUMN: names} if FILE_COLUMN in request.named else {}
            content = {
                f"{column}.bytes": pa.array(contents, pa.large_binary()),
                f"{column}.path": names,
            }
            inner = _text(file.inner for file in block)
            clients = inner if request.settings.client_per_file else None
            places = np.array([file.name for file in block], object)
            yield Rows(content | named | fields, places, "file", frozenset(fields), clients=clients)

    def digest(self) -> str:
        return joined(self.digests())

    def stamp(self) -> str:
        return joined(self.stamps())

    def digests(self) -> list[str]:
        return [each for block in self._blocks() for each in map(_digest, *block)]

    def stamps(self) -> list[str]:
        own = self.files
        stamps = files.map_requests(own[0].path, listing.stamp, [file.path for file in own])
        return [ascii((stamp, file.inner)) for stamp, file in zip(stamps, own, strict=True)]

    def only(self, chosen: Iterable[bool]) -> "Files | None":
        some = list(itertools.compress(self.files, chosen))
        return Files.of(self.folder, some) if some else None

    def _blocks(self) -> Iterator[tuple[Sequence[Listed], list[bytes]]]:
        for block in _runs(self.files, BLOCK_BYTES):
            yield block, list(files.map_requests(block[0].path, _content, block))


def find(paths: Sequence[str], name: str, text: str | None) -> list[Files]:
    """Returns the parts of these folders, globs or files. `text` is the `path` pattern, if any."""
    listed = {file.path: file for path in paths for file in listing.expand(path, as_media=True)}
    every, pattern = list(listed.values()), None if text is None else Pattern(text)
    media = [file for file in every if kind_by_suffix(file.inner)]
    fitting = [file for file in media if not pattern or pattern.match(file.inner) is not None]
    if not fitting:
        raise _nothing_matches(name, text, every, media)
    kinds = Counter(str(kind_by_suffix(file.inner)) for file in fitting)
    if len(kinds) > 1 and pattern:
        raise InputError(
            f"{name} holds both pictures and sound. Choose one by its suffix in `path`."
        )
    kind = kinds.most_common(1)[0][0]
    chosen = [file for file in fitting if kind_by_suffix(file.inner) == kind]
    _warn_of_left_out(every, chosen, kind, text)
    examples = tuple(file.inner for file in chosen[:: len(chosen) // _EXAMPLES + 1])
    folder = Folder(name, kind, text, examples)
    return [Files.of(folder, some) for some in _runs(chosen, _PART_BYTES)]


def defaults(folder: Folder, given: Mapping[str, object]) -> dict[str, object]:
    """Returns the arguments of `load` that the pattern implies, where the user gave none."""
    fields = {fold(name): name for name in Pattern(folder.pattern).fields} if folder.pattern else {}
    found: dict[str, object] = {}
    if given["client"] is None and not given["client_per_file"] and "client" in fields:
        found["client"] = fields["client"]
    if given["label"] is None and "label" in fields:
        found["label"] = fields["label"]
    # Another field, such as the number of a take, is seldom meant as input.
    if fields.keys() - {"client", "label"} and given["features"] is None and not given["exclude"]:
        found["features"] = (folder.kind,)
    return found


def _cost(file: Listed) -> int:
    return file.size + _COST_OF_A_FILE


def _runs(listed: Iterable[Listed], enough: int) -> Iterator[list[Listed]]:
    run, total = [], 0
    for file in listed:
        run.append(file)
        if (total := total + _cost(file)) >= enough:
            yield run
            run, total = [], 0
    if run:
        yield run


def _warn_of_left_out(
    every: Sequence[Listed], chosen: Sequence[Listed], kind: str, pattern: str | None
) -> None:
    taken = {file.path for file in chosen}
    causes: dict[str, list[Listed]] = {}
    for file in (file for file in every if file.path not in taken):
        if kind_by_suffix(file.inner) == kind:
            causes.setdefault(f"do not match {pattern!r}", []).append(file)
        elif not any(map(NOT_DATA.search, file.inner.split("/"))):
            causes.setdefault(f"are not {kind} files", []).append(file)
    for cause, some in causes.items():
        count, example = f"{len(some):,}", quote(some[0].name, 200)
        _log.warning("Files left out, since they %s: %s, such as %s.", cause, count, example)


def _nothing_matches(
    name: str, pattern: str | None, every: Sequence[Listed], media: Sequence[Listed]
) -> InputError:
    if not media:
        return NoMatchError(
            f"`path` chooses pictures or sound, and {name} holds none: its files are like "
            f"{quote(every[0].inner, 200)}. For tables, give a glob as the data, and no `path`."
        )
    return NoMatchError(
        f"No picture or sound in {name} matches {pattern!r}. Its files are like "
        f"{quote(media[0].inner, 200)}. Describe such a path with `path`."
    )


def _content_column(kind: str, like: Mapping[str, Column]) -> str:
    """Returns the name of the content's column.

    Earlier data may have used another, such as `img`.
    """
    arrays = [name for name, column in like.items() if column.shape]
    decoded = [name for name in arrays if like[name].preparation] or arrays
    return decoded[0] if len(decoded) == 1 else kind


def _fields(pattern: Pattern, block: Sequence[Listed]) -> dict[str, pa.Array]:
    """Returns the pattern's fields as columns. They are empty for a file that does not match.

    That can happen when the pattern comes from the earlier data.
    """
    missing = ("",) * len(pattern.fields)
    values = zip(*(pattern.match(file.inner) or missing for file in block), strict=True)
    return dict(zip(pattern.fields, map(_text, values), strict=True))


def _text(names: Iterable[str]) -> pa.Array:
    """Converts file names to text. A byte that is not UTF-8 is escaped, as in `\\xe9`."""
    spelt = (name.encode(errors="surrogateescape") for name in names)
    return pa.array([name.decode(errors="backslashreplace") for name in spelt], pa.string())


def _content(file: Listed) -> bytes:
    if file.size > limits.MEDIA_FILE_BYTES:
        raise InputError(f"{file.name} is over 1 GiB, the limit for a picture or a clip.")
    try:
        with files.open_read(file.path) as stream:
            return stream.read()
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{file.name} cannot be opened: {error.strerror}.") from None


def _digest(file: Listed, content: bytes) -> str:
    """Digests a file's content and its path, since the path holds the client and the label."""
    return hashlib.sha256(ascii(file.inner).encode() + content).hexdigest()


def joined(digests: Iterable[str]) -> str:
    """Combines the digests or stamps of a part's files into one."""
    return hashlib.sha256("".join(digests).encode()).hexdigest()
