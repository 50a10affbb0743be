"""Reads parts of a store's files, most of which are arrays of fixed-size entries."""

import bisect
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beamfed.errors import InputError
from beamfed.records import files, tfrecord
from beamfed.records.tensors import Array, DType

# One read of a whole range is faster than a read for each entry, as long as the range has at most
# this many entries for each one that is wanted.
_ENTRIES_A_READ = 128
# A binary search halves its stretch of the file until this many entries are left for each key, and
# then reads them all. It stops sooner in an object store, where each step is a request.
_ENTRIES_A_SEARCH = 16
_ENTRIES_A_REMOTE_SEARCH = 4096
_PROBES_KEPT = 4096


def read_checked(path: str, expected: int, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Reads each (offset, length) range of a store's file, which must have `expected` bytes."""
    try:
        found, blocks = files.read_ranges(path, ranges)
    except FileNotFoundError:
        raise InputError(
            f"{path} is missing from its store. Restore it from a copy, or delete the folder "
            f"{path.rpartition('/')[0].partition('/changes/')[0]} and run the command that made "
            "it again."
        ) from None
    if found != expected:
        raise tfrecord.DamagedFileError(path, f"it has {found} bytes instead of {expected}")
    return blocks


def by_shard(numbers: Array, starts: Array) -> Iterator[tuple[int, list[int]]]:
    """Yields a shard and the places in it, for each run of client numbers in the same shard."""
    shards = np.searchsorted(starts, numbers, side="right") - 1
    pairs = zip(shards.tolist(), (numbers - starts[shards]).tolist(), strict=True)
    for shard, run in itertools.groupby(pairs, key=operator.itemgetter(0)):
        yield shard, [place for _, place in run]


class _Stretch(NamedTuple):
    start: int
    stop: int
    keys: list[int]  # the wanted keys that may lie in this stretch of the file


class EntryFile:
    """A file of `count` entries. It never changes once it is written."""

    def __init__(self, path: str, entry: DType, count: int) -> None:
        self.path, self._entry, self._count = path, entry, count
        # Caches the keys that the first steps of every search read.
        self._probes: dict[int, int] = {}

    def write(self, entries: Array) -> None:
        assert (entries.dtype, len(entries)) == (self._entry, self._count)
        files.write_atomic(self.path, entries.tobytes())

    def read(self) -> Array:
        return self._read([(0, self._count)])

    def at(self, slots: Sequence[int]) -> Array:
        low, high = min(slots), max(slots) + 1
        if high - low > _ENTRIES_A_READ * len(slots):
            return self._read([(slot, slot + 1) for slot in slots])
        found: Array = self._read([(low, high)])[np.asarray(slots) - low]
        return found

    def search(self, keys: Array) -> Array:
        """Returns the entries whose first field is in `keys`. The file is sorted by that field."""
        assert self._entry.names
        field = self._entry.names[0]
        keys = np.unique(keys).astype(self._entry[field])
        enough = _ENTRIES_A_REMOTE_SEARCH if files.is_remote(self.path) else _ENTRIES_A_SEARCH
        short = []
        stretches = [_Stretch(0, self._count, keys.tolist())] if self._count else []
        while stretches:
            long = []
            for stretch in stretches:
                if stretch.stop - stretch.start > enough * len(stretch.keys) > 0:
                    long.append(stretch)
                elif stretch.keys:
                    short.append((stretch.start, stretch.stop))
            stretches = list(self._halves(long, field))
        found = self._read(sorted(short))
        matching: Array = found[np.isin(found[field], keys)]
        return matching

    def _halves(self, stretches: Sequence[_Stretch], field: str) -> Iterator[_Stretch]:
        middles = [(start + stop) // 2 for start, stop, _ in stretches]
        unread = [middle for middle in middles if middle not in self._probes]
        found = self._read([(middle, middle + 1) for middle in unread])[field].tolist()
        probes = dict(zip(unread, found, strict=True))
        for (start, stop, keys), middle in zip(stretches, middles, strict=True):
            key = probes[middle] if middle in probes else self._probes[middle]
            if (stop - start) * _PROBES_KEPT > self._count:
                self._probes[middle] = key
            # Entries with the same key as the middle entry may lie on both sides of it.
            yield _Stretch(start, middle, keys[: bisect.bisect_right(keys, key)])
            yield _Stretch(middle, stop, keys[bisect.bisect_left(keys, key) :])

    def _read(self, spans: Sequence[tuple[int, int]]) -> Array:
        width = self._entry.itemsize
        ranges = [(start * width, (stop - start) * width) for start, stop in spans if start < stop]
        blocks = read_checked(self.path, self._count * width, ranges) if ranges else []
        return np.frombuffer(b"".join(blocks), self._entry)
