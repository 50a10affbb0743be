"""Writing and reading the event files that TensorBoard shows."""

import itertools
import os
import socket
import time
import weakref
from collections.abc import Iterator
from typing import IO, Self

from beamfed.errors import InputError
from beamfed.protos.event_pb2 import Event
from beamfed.records import files, tfrecord

FILE_VERSION = "brain.Event:2"


class EventsWriter:
    """Appends events to a local file named `<prefix>.out.tfevents.<seconds>.<host>`.

    The file is created on first use. Every event is readable once the writer is flushed, closed or
    garbage-collected. A write after `close()` starts a new file.
    """

    def __init__(self, prefix: files.PathLike) -> None:
        self._prefix = os.fspath(prefix)
        if files.is_remote(self._prefix):
            raise InputError(f"An EventsWriter appends, so it needs a local path, not {prefix}.")
        self._names: list[str] = []
        self._stream: IO[bytes] | None = None

    @property
    def filename(self) -> str:
        """The path of the latest file. If there is none yet, it is created."""
        if not self._names:
            self.init()
        return self._names[-1]

    def init(self) -> None:
        """Starts a file, unless this writer has one open that still exists."""
        if self._stream is not None:
            if self._file_exists(self._stream):
                return
            self._stream.close()
        self._stream = self._create()
        weakref.finalize(self, self._stream.close)
        self.write_event(Event(wall_time=time.time(), file_version=FILE_VERSION))
        self._stream.flush()

    def write_event(self, event: Event) -> None:
        """Appends an event to the file. It may stay in a buffer until `flush()`."""
        if not isinstance(event, Event):
            raise TypeError(f"write_event takes a bf.events.Event, not {type(event).__name__}.")
        if self._stream is None:
            self.init()
        assert self._stream is not None
        self._stream.write(b"".join(tfrecord.frame(event.SerializeToString())))

    def flush(self) -> None:
        """Writes out the buffered events.

        Raises `FileNotFoundError` if the file was deleted. `init()` then starts another file.
        """
        if self._stream is None:
            return
        self._stream.flush()
        if not self._file_exists(self._stream):
            raise FileNotFoundError(
                f"The events file {self.filename} was deleted. Call init() to start a new one."
            )

    def close(self) -> None:
        """Flushes and closes the file. A writer that has written nothing still creates one."""
        if not self._names:
            self.init()
        try:
            self.flush()
        finally:
            if self._stream is not None:
                self._stream.close()
            self._stream = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _create(self) -> IO[bytes]:
        stem = f"{self._prefix}.out.tfevents.{int(time.time()):010d}.{socket.gethostname()}"
        os.makedirs(os.path.dirname(stem) or ".", exist_ok=True)
        for attempt in itertools.count():
            name = f"{stem}.{attempt}" if attempt else stem
            if name in self._names:
                continue
            try:
                stream = open(name, "xb")  # noqa: SIM115 - it lives as long as the writer
            except FileExistsError:
                continue
            self._names.append(name)
            self._path = os.path.abspath(name)
            return stream
        raise AssertionError("unreachable")

    def _file_exists(self, stream: IO[bytes]) -> bool:
        """Returns whether the path still names our file, and not a new one with the same name."""
        try:
            return os.path.samestat(os.stat(self._path), os.fstat(stream.fileno()))
        except FileNotFoundError:
            return False


def read_events(path: files.PathLike) -> Iterator[Event]:
    """Yields the events of a file, or of all the event files in a folder, in order of name."""
    location = os.fspath(path)
    inside = [files.join(location, n) for n in files.list_names(location) if "tfevents" in n]
    for name in inside or ([] if os.path.isdir(location) else [location]):
        for payload in tfrecord.read_records(name):
            yield tfrecord.parse(Event, payload, name)
