"""The states that a run keeps for its clients.

Each group of clients writes its new states to one file, called a pack, which never changes. The
server then writes the round's index file. Round N finds states through the index of round N - 1, so
a retry reads what the first try read.

A round's index consists of at most four files: its own, and those of the latest rounds that are
multiples of 16, 256 and 4,096. Each file covers the rounds since the next older of the four. So the
cost of a search does not grow with the rounds, and a round rewrites few entries on average.
"""

import contextlib
import functools
import hashlib
import itertools
import re
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

import numpy as np

from beamfed.protos.run_pb2 import ClientState
from beamfed.protos.tensor_pb2 import Tensor
from beamfed.records import files, tfrecord
from beamfed.records.tensors import Array, decode_tensor, serialize_tensor
from beamfed.runs import client_index
from beamfed.runs.client_index import ENTRY, IndexFile, keys_of, read_pieces

FOLDER = "clients"
_PERIODS = (1, 16, 256, 4096)
_READ_BYTES = 1 << 24
_STATES_A_COPIED_PACK = 32


class Pack(NamedTuple):
    """The index entries and the digest of a pack, which a group sends to the server."""

    entries: Array
    # A digest of the states' digests, so that erasing one state does not invalidate the run.
    digest: bytes


class _EmptyPackError(Exception):
    """Aborts the write of an empty pack. No index would name it, so it would never be pruned."""


class PackWriter:
    def __init__(self, stream: IO[bytes], number: int, group: int) -> None:
        self._stream, self._place = stream, (number, group)
        self._ids: list[str] = []
        self._ends, self._digest = [0], hashlib.sha256()

    def append(self, record: tuple[str, Sequence[Any]]) -> None:
        client, leaves = record
        encoded = [serialize_tensor(np.asarray(leaf)) for leaf in leaves]
        payload = ClientState(client=client, leaves=encoded).SerializeToString()
        self._digest.update(hashlib.sha256(payload).digest())
        self._ids.append(client)
        self._ends.append(self._ends[-1] + sum(map(self._stream.write, tfrecord.frame(payload))))

    def pack(self) -> Pack:
        entries = np.zeros(len(self._ids), ENTRY)
        entries["key"], entries["pack"] = keys_of(self._ids), self._place
        entries["offset"], entries["length"] = self._ends[:-1], np.diff(self._ends)
        return Pack(entries, self._digest.digest())


@dataclass(frozen=True)
class ClientStates:
    """Reads, writes and prunes the packs and index files in a run's `clients` folder."""

    folder: str
    run_id: str
    # Part of the key under which workers cache index files. It is new for each instance, because
    # `forget` may rewrite the files between jobs.
    reader: str = field(default_factory=lambda: uuid.uuid4().hex)

    def has_round(self, number: int) -> bool:
        return files.exists(self._index_file(number))

    def read(self, number: int, ids: Sequence[str]) -> Iterator[list[Array] | None]:
        """Yields each client's state after this round, or None for a client that has none yet."""
        keys = keys_of(ids)
        searched = files.map_requests(self.folder, lambda i: i.search(keys), self._index(number))
        by_key = {entry["key"]: entry for entry in client_index.latest(np.concatenate([*searched]))}
        entries = np.array([by_key[key] for key in keys if key in by_key], ENTRY)
        found = self._fetch(entries)
        for client, key in zip(ids, keys, strict=True):
            if key not in by_key:
                yield None
            elif (state := next(found)).client != client:
                path = self._pack_file(*by_key[key]["pack"].tolist())
                raise tfrecord.DamagedFileError(path, "it disagrees with its index")
            else:
                yield _leaves(state)

    def read_all(self, number: int) -> Iterator[tuple[str, list[Array]]]:
        """Yields the id and state of every client that has one after this round, in any order."""
        for entries in client_index.in_stretches(self._index(number)):
            for state in self._fetch(client_index.latest(entries)):
                yield state.client, _leaves(state)

    @contextlib.contextmanager
    def writing(self, number: int, group: int) -> Iterator[PackWriter]:
        """Opens a group's pack. If an earlier try wrote it, that identical file is kept."""
        path = self._pack_file(number, group)
        with (
            contextlib.suppress(FileExistsError, _EmptyPackError),
            files.open_atomic(path, exclusive=True) as stream,
        ):
            yield PackWriter(stream, number, group)
            if not stream.tell():
                raise _EmptyPackError

    def write_index(self, number: int, packs: Sequence[Pack], digest_before: Array) -> Array:
        """Writes the round's index file, and returns a digest of all the clients' states so far.

        The caller stores that digest as the last leaf of the server's state.
        """
        new = np.concatenate([np.empty(0, ENTRY), *(pack.entries for pack in packs)])
        older = [self._open(n) for n in _replaced_by(number)]
        records = client_index.merged(client_index.in_stretches(older, new))
        with contextlib.suppress(FileExistsError):
            tfrecord.write_records(self._index_file(number), records, exclusive=True)
        files.sync_folder(self.folder)
        digests = [digest_before.tobytes(), *(pack.digest for pack in packs)]
        return np.frombuffer(hashlib.sha256(b"".join(digests)).digest(), np.uint8)

    def begin(self, states: Iterable[tuple[str, Sequence[Any]]]) -> Array:
        """Writes round 0 from the states that another run ended with, and returns their digest."""
        packs, remaining = [], iter(states)
        for group, first in enumerate(remaining):
            with self.writing(0, group) as writer:
                for state in itertools.chain(
                    [first], itertools.islice(remaining, _STATES_A_COPIED_PACK - 1)
                ):
                    writer.append(state)
            packs.append(writer.pack())
        return self.write_index(0, packs, np.empty(0, np.uint8))

    def prune(self, number: int) -> None:
        """Deletes the packs and index files that only the rounds before this one needed."""
        # The index file is missing if an earlier try has already pruned past this round.
        with contextlib.suppress(client_index.MissingStatesError):
            emptied = self._open(number).emptied.tolist()
            paths = [
                *itertools.starmap(self._pack_file, emptied),
                *map(self._index_file, _replaced_by(number)),
            ]
            list(files.map_requests(self.folder, lambda path: files.delete([path]), paths))

    def forget(self, ids: Collection[str]) -> set[str]:
        """Erases every version of these clients' states, and returns the ids that had any.

        The index files are rewritten before the packs. So if the process is killed, the run stays
        readable, and the call can be repeated.
        """
        names, keys, found = files.list_names(self.folder), keys_of(list(ids)), set()
        files.delete(files.join(self.folder, name) for name in filter(files.is_partial, names))
        for name in filter(re.compile(r"index-\d+\.\w+\.tfrecord").fullmatch, names):
            if len((index := IndexFile(files.join(self.folder, name))).search(keys)):
                tfrecord.write_records(index.path, client_index.without(index, keys))
        for name in filter(re.compile(r"round-\d+-\d+\.\w+\.tfrecord").fullmatch, names):
            found |= _erase(files.join(self.folder, name), ids)
        return found

    def _fetch(self, entries: Array) -> Iterator[ClientState]:
        """Yields the states of these entries in order, reading many at a time."""

        def fetch(entry: tuple[Any, ...]) -> ClientState:
            _, pack, offset, length = entry
            ((payload,),) = read_pieces(path := self._pack_file(*pack), [(offset, length)])
            return tfrecord.parse(ClientState, payload, path)

        step = max(_READ_BYTES // int(entries["length"].max(initial=1)), 1)
        for start in range(0, len(entries), step):
            yield from files.map_requests(
                self.folder, fetch, entries[start : start + step].tolist()
            )

    def _index(self, number: int) -> list[IndexFile]:
        return list(map(self._open, _files_of(number)))

    def _open(self, number: int) -> IndexFile:
        return _opened(self._index_file(number), self.reader)

    def _index_file(self, number: int) -> str:
        return files.join(self.folder, f"index-{number:06d}.{self.run_id}.tfrecord")

    def _pack_file(self, number: int, group: int) -> str:
        return files.join(self.folder, f"round-{number:06d}-{group:05d}.{self.run_id}.tfrecord")


@functools.lru_cache(maxsize=4 * len(_PERIODS))
def _opened(path: str, _reader: str) -> IndexFile:
    return IndexFile(path)


def _files_of(number: int) -> list[int]:
    """Returns the rounds whose files make up this round's index, the latest first."""
    return list(dict.fromkeys(number // period * period for period in _PERIODS))


def _replaced_by(number: int) -> list[int]:
    """Returns the rounds whose index files are merged into this round's file."""
    return [n for n in _files_of(number - 1) if n not in _files_of(number)] if number else []


def _leaves(state: ClientState) -> list[Array]:
    return [decode_tensor(Tensor.FromString(leaf)) for leaf in state.leaves]


def _erase(path: str, ids: Collection[str]) -> set[str]:
    """Erases these clients from a pack, and returns the ids that it held.

    Each record is replaced by zeros of the same length, so that no other record moves.
    """

    def owners() -> Iterator[tuple[str | None, bytes]]:
        for payload in tfrecord.read_records(path):
            is_erased = payload.startswith(b"\0")
            yield None if is_erased else tfrecord.parse(ClientState, payload, path).client, payload

    held = {client for client, _ in owners() if client is not None}
    if (found := {client for client in held if client in ids}) == held:
        files.delete([path])
    elif found:
        tfrecord.write_records(path, (bytes(len(p)) if c in found else p for c, p in owners()))
    return found
