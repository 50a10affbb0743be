"""A run's TensorBoard events, which are derived from its commits.

TensorBoard keeps every event file open, and reads each name only once. So we keep few files, and
never reuse a name. On a disk there is one file, which grows. An object store cannot append, so
there each round gets a file. Every tenth round's file then replaces ten files, every hundredth
round's replaces a hundred, and a finished run has one file. When TensorBoard reads a step a second
time, it replaces the earlier value.
"""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beamfed.protos.event_pb2 import Event, SessionLog
from beamfed.records import files, summaries, tfrecord
from beamfed.records.events import FILE_VERSION
from beamfed.runs.history import Commit, History

# The parts of a name: the last round when the file was created, its first round, a random number
# and the run's id.
_NAME = re.compile(r"events\.out\.tfevents\.(\d{10})\.(\d+)\.\d+\.([0-9a-f]{16})\.beamfed")
_NAME_IN_FORMAT_1 = re.compile(r"events\.out\.tfevents\.\d{10}\.beamfed")
_NO_ID = "0" * 16


@dataclass(frozen=True)
class EventLog:
    folder: str
    history: History

    def update(self, commit: Commit, check_permit: Callable[[], None], whole: bool = False) -> None:
        """Updates the event files so that they hold each round up to this commit exactly once.

        `whole` is for the end of a run: a local file is then checked in full, and the files in an
        object store are merged into one.
        """
        names = [name for name in files.list_names(self.folder) if _is_ours(name)]
        own = {
            m[0]: range(int(m[2]), int(m[1]) + 1)
            for m in map(_NAME.fullmatch, names)
            if m and m[3] == self._run_id and int(m[1]) <= commit.round
        }
        bring_up = self._merge if files.is_remote(self.folder) else self._grow
        kept = bring_up(own, commit, whole)
        if unwanted := [name for name in names if name not in kept]:
            # The permit is checked after the listing, so no listed file can belong to a later run
            # at this path.
            check_permit()
            files.delete(files.join(self.folder, name) for name in unwanted)

    def _grow(self, own: dict[str, range], commit: Commit, whole: bool) -> list[str]:
        """Appends to the local file, or writes a new one. Returns the existing files to keep."""
        name = max((name for name, span in own.items() if span.start == 1), default=None)
        if name is None:
            self._write(self._commits(1, commit))
            return []
        with open(files.join(self.folder, name), "r+b") as stream:
            if not whole and (before := self.history.read_sound(commit.round - 1)):
                ending = _framed(_events_of(before))
                stream.seek(max(stream.seek(0, os.SEEK_END) - len(ending), 0))
                if stream.read() == ending:
                    stream.write(_framed(_events_of(commit)))
                    return [name]
            # The driver may have been killed after a commit, before all its events were written.
            commits = self._commits(1, commit)
            stream.seek(0)
            found, wanted = stream.read(), _content(commits)
            if wanted.startswith(found):
                stream.write(wanted[len(found) :])
                return [name]
        self._write(commits)
        return []

    def _merge(self, own: dict[str, range], commit: Commit, whole: bool) -> list[str]:
        """Writes a remote file that ends with this round. Returns the existing files to keep."""
        last, cover, start = commit.round, {}, 1
        for name in sorted(own, key=lambda name: (own[name].start, -own[name].stop)):
            if own[name].start == start:
                cover[name], start = own[name], own[name].stop
        if start <= last or (whole and len(cover) > 1):
            merged = last if whole else 10 ** (len(str(last)) - len(str(last).rstrip("0")))
            cover = {name: span for name, span in cover.items() if span[-1] <= last - merged}
            first = max((span.stop for span in cover.values()), default=1)
            self._write(self._commits(first, commit))
        return list(cover)

    def _commits(self, first: int, last: Commit) -> list[Commit]:
        earlier = self.history.read_span(range(first, last.round)) if first < last.round else []
        return [*earlier, last]

    def _write(self, commits: Sequence[Commit]) -> None:
        rounds = f"{commits[-1].round:010d}.{commits[0].round}"
        name = f"events.out.tfevents.{rounds}.{secrets.randbelow(10**9)}.{self._run_id}.beamfed"
        files.write_atomic(files.join(self.folder, name), _content(commits))

    @property
    def _run_id(self) -> str:
        return self.history.names.run_id or _NO_ID


def _is_ours(name: str) -> bool:
    return bool(_NAME.fullmatch(name) or _NAME_IN_FORMAT_1.fullmatch(name))


def _content(commits: Sequence[Commit]) -> bytes:
    first = commits[0]
    events = [Event(wall_time=first.wall_time, file_version=FILE_VERSION)]
    if first.round == 1 or len(commits) > 1:
        # TensorBoard's Python reader discards its old values for these steps only after a START
        # event.
        restart = SessionLog(status=SessionLog.START)
        events.append(Event(wall_time=first.wall_time, step=first.round, session_log=restart))
    return _framed([*events, *(event for commit in commits for event in _events_of(commit))])


def _framed(events: Iterable[Event]) -> bytes:
    return b"".join(part for event in events for part in tfrecord.frame(event.SerializeToString()))


def _events_of(commit: Commit) -> Iterator[Event]:
    if not commit.state_sha256:  # The commit was lost to damage.
        return
    for tag, value in {"seconds": commit.seconds, **commit.shown_metrics}.items():
        array = np.asarray(value)
        if array.dtype.kind in "OU":
            event = summaries.text(tag, value, commit.round)
        elif array.ndim:
            event = summaries.histogram(tag, array, commit.round)
        else:
            event = summaries.scalar(tag, value, commit.round)
        event.wall_time = commit.wall_time
        yield event
