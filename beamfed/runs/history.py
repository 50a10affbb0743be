"""A run's commits.

Each round's commit is first written to a file of its own. Old commits are later moved into blocks,
which are files of 100 rounds.
"""

import contextlib
import json
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from beamfed.protos import run_pb2 as pb
from beamfed.records import files, tfrecord
from beamfed.runs import best
from beamfed.runs.names import Names

BLOCK_ROUNDS = 100
SINGLE_ROUNDS = 200  # At least this many of the latest rounds keep a file each.
_REMOTE_READERS = 16


@dataclass(frozen=True)
class Commit:
    """The record whose presence makes a round count."""

    round: int
    state_sha256: str
    seconds: float
    metrics: dict[str, Any]
    wall_time: float = field(default_factory=time.time)

    @classmethod
    def lost(cls, number: int) -> "Commit":
        """Returns a placeholder for a commit whose record is damaged."""
        return cls(number, "", 0.0, {}, 0.0)

    @property
    def shown_metrics(self) -> dict[str, Any]:
        """The metrics without beamfed's internal ones, such as the spread over clients."""
        hidden = ("_spread/", best.PREFIX)
        return {k: v for k, v in self.metrics.items() if not k.startswith(hidden)}


@dataclass(frozen=True)
class History:
    folder: str
    names: Names

    def append(self, commit: Commit) -> bool:
        """Writes a commit and returns True. If the round is already committed, returns False."""
        try:
            tfrecord.write_records(self.file(commit.round), [_encode(commit)], exclusive=True)
        except FileExistsError:
            return False
        return True

    def in_block(self, number: int) -> bool:
        return files.exists(self._block(_block_of(number)))

    def read_latest(self, number: int) -> Commit | None:
        """Returns the commit in a round's own file, or None. It does not look in blocks."""
        try:
            return _decode(tfrecord.read_message(pb.Commit, self.file(number)))
        except FileNotFoundError:
            return None

    def read_sound(self, number: int) -> Commit | None:
        """Does as `read_latest`, but also returns None for a damaged commit."""
        try:
            return self.read_latest(number)
        except tfrecord.DamagedFileError:
            return None

    def read(self, wanted: range | None = None) -> tuple[dict[int, Commit], int]:
        """Returns the readable commits by round, and the last round that has a file.

        If `wanted` is given, only the files that hold one of those rounds are opened.
        """
        while True:
            singles, blocks = listed = self._listed()
            last = max([*singles, *(span[-1] for span in blocks)], default=0)
            if wanted is not None:
                singles = [number for number in singles if number in wanted]
                blocks = [b for b in blocks if b.start < wanted.stop and wanted.start < b.stop]
            paths = [*map(self._block, blocks), *map(self.file, _outside(singles, blocks))]
            try:
                if files.is_remote(self.folder):
                    with ThreadPoolExecutor(_REMOTE_READERS) as pool:
                        found = list(pool.map(_read_sound, paths))
                else:
                    found = list(map(_read_sound, paths))
                return {commit.round: commit for commits in found for commit in commits}, last
            except FileNotFoundError:
                if listed == self._listed():
                    raise  # If the listing changed, a live job has just made a block, so we retry.

    def read_span(self, span: range) -> list[Commit]:
        found, _ = self.read(span)
        return [found.get(number) or Commit.lost(number) for number in span]

    def cut(self, last: int) -> None:
        """Removes the commits of the rounds after `last`."""
        singles, _ = self._listed()
        files.delete(self.file(number) for number in reversed(singles) if number > last)

    def compact(self, latest: int) -> None:
        """Moves old commits into blocks.

        The single files are deleted after their block is written, so a kill loses nothing.
        """
        last = (latest - SINGLE_ROUNDS) // BLOCK_ROUNDS * BLOCK_ROUNDS
        if last <= 0:
            return
        singles, blocks = self._listed()
        for span in dict.fromkeys(_block_of(n) for n in singles if n <= last):
            if span not in blocks:
                payloads = list(map(_encode, self.read_span(span)))
                with contextlib.suppress(FileExistsError):
                    tfrecord.write_records(self._block(span), payloads, exclusive=True)
                files.sync_folder(self.folder)
            files.delete(map(self.file, span))

    def file(self, number: int) -> str:
        return files.join(self.folder, self.names.round(number))

    def _listed(self) -> tuple[list[int], list[range]]:
        names = files.list_names(self.folder)
        return self.names.rounds_among(names), self.names.blocks_among(names)

    def _block(self, span: range) -> str:
        return files.join(self.folder, self.names.block(span))


def _block_of(number: int) -> range:
    first = (number - 1) // BLOCK_ROUNDS * BLOCK_ROUNDS + 1
    return range(first, first + BLOCK_ROUNDS)


def _outside(singles: Sequence[int], blocks: Sequence[range]) -> list[int]:
    return [number for number in singles if not any(number in span for span in blocks)]


def _read_sound(path: str) -> list[Commit]:
    """Returns the commits in a file, stopping at the first damaged record."""
    found = []
    try:
        for payload in tfrecord.read_records(path):
            found.append(_decode(tfrecord.parse(pb.Commit, payload, path)))
    except tfrecord.DamagedFileError:
        pass
    return [commit for commit in found if commit.state_sha256]


def _encode(commit: Commit) -> bytes:
    message = pb.Commit(
        round=commit.round,
        state_sha256=commit.state_sha256,
        seconds=commit.seconds,
        wall_time=commit.wall_time,
    )
    for name, value in commit.metrics.items():
        message.metrics.add(name=name, value=json.dumps(value))
    return message.SerializeToString()


def _decode(message: pb.Commit) -> Commit:
    values = json.loads(f"[{','.join(metric.value for metric in message.metrics)}]")
    metrics = {metric.name: value for metric, value in zip(message.metrics, values, strict=True)}
    return Commit(message.round, message.state_sha256, message.seconds, metrics, message.wall_time)
