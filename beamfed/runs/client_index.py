"""The index files that say where each client's state is stored.

An entry has a key (a hash of the client's id), a pack (the file that holds the state), an offset
and a length. Entries are sorted by key and cut into pages. The first key of every page is listed at
the end of the file, so a search reads one page, however many clients there are.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from beamfed.errors import InputError
from beamfed.records import files, tfrecord
from beamfed.records.tensors import Array

KEY = np.dtype("S16")
PACK = np.dtype([("round", "<u4"), ("group", "<u4")])
ENTRY = np.dtype([("key", KEY), ("pack", PACK), ("offset", "<u8"), ("length", "<u8")])
_PAGE_ENTRIES = 64
_PAGES_A_MERGE = 512
_FRAMING = sum(map(len, tfrecord.frame(b"")))
_PAGE_BYTES = _PAGE_ENTRIES * ENTRY.itemsize + _FRAMING
_FOOTER = struct.Struct("<Q")  # where the pages end


def keys_of(ids: Sequence[str]) -> Array:
    texts = (client.encode(errors="surrogatepass") for client in ids)
    return np.array([hashlib.sha256(text).digest()[: KEY.itemsize] for text in texts], KEY)


def read_pieces(path: str, ranges: Sequence[tuple[int, int]]) -> list[list[bytes]]:
    """Returns the records at each (offset, length) of a pack or an index file."""
    try:
        _, blocks = files.read_ranges(path, ranges)
    except FileNotFoundError:
        raise MissingStatesError(path) from None
    if [len(block) for block in blocks] != [length for _, length in ranges]:
        raise tfrecord.DamagedFileError(path, "it is cut short")
    return [tfrecord.split_records(b, path, at) for b, (at, _) in zip(blocks, ranges, strict=True)]


class MissingStatesError(InputError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"{path} is missing, so the states of some clients cannot be read. Restore it from a "
            "copy, or start a new run in another `out`."
        )


class IndexFile:
    """An open index file. Only the first key of each page is kept in memory."""

    def __init__(self, path: str) -> None:
        self.path, footer = path, _FOOTER.size + _FRAMING
        try:
            end = max(files.size(path) - footer, 0)
        except FileNotFoundError:
            raise MissingStatesError(path) from None
        ((last,),) = read_pieces(path, [(end, footer)])
        (self._pages_end,) = _FOOTER.unpack(last)
        ((first_keys, emptied),) = read_pieces(path, [(self._pages_end, end - self._pages_end)])
        self.first_keys = np.frombuffer(first_keys, KEY)
        # The packs whose states have all been replaced by newer ones, and which can be pruned.
        self.emptied = np.frombuffer(emptied, PACK)

    def search(self, keys: Array) -> Array:
        """Returns the entries for these keys, leaving out the keys that the file lacks."""
        pages = np.unique(np.searchsorted(self.first_keys, keys, "right") - 1)
        entries = self._read([(page, page + 1) for page in pages.tolist() if page >= 0])
        if not len(entries):
            return entries
        nearest = entries[np.searchsorted(entries["key"], keys).clip(max=len(entries) - 1)]
        found: Array = nearest[nearest["key"] == keys]
        return found

    def between(self, low: bytes, high: bytes | None) -> Array:
        """Returns the entries with `low <= key < high`. A `high` of None sets no upper limit."""
        first = max(int(np.searchsorted(self.first_keys, low, "right")) - 1, 0)
        stop = len(self.first_keys) if high is None else int(np.searchsorted(self.first_keys, high))
        return _between(self._read([(first, stop)] if first < stop else []), low, high)

    def _read(self, spans: Sequence[tuple[int, int]]) -> Array:
        ends = ((a * _PAGE_BYTES, min(b * _PAGE_BYTES, self._pages_end)) for a, b in spans)
        pieces = read_pieces(self.path, [(a, b - a) for a, b in ends]) if spans else []
        return np.frombuffer(b"".join(page for piece in pieces for page in piece), ENTRY)


def in_stretches(indexes: Sequence[IndexFile], newest: Array | None = None) -> Iterator[Array]:
    """Yields all entries, one range of keys at a time, so that memory stays bounded.

    Within a range, the entries of `newest` come first, and then the entries of each index in turn.
    """
    newest = np.empty(0, ENTRY) if newest is None else np.sort(newest, order="key")
    cuts = {key for index in indexes for key in index.first_keys[::_PAGES_A_MERGE][1:].tolist()}
    bounds = sorted(cuts)
    for low, high in zip([b"", *bounds], [*bounds, None], strict=True):
        yield np.concatenate(
            [_between(newest, low, high), *(i.between(low, high) for i in indexes)]
        )


def latest(entries: Array) -> Array:
    """Returns the first entry for each key, sorted by key. Newer entries must come first."""
    found: Array = entries[np.unique(entries["key"], return_index=True)[1]]
    return found


def merged(stretches: Iterable[Array], emptied: Array | None = None) -> Iterator[bytes]:
    """Yields the records of an index file that has the latest entry for each key.

    The records are the pages, the first key of each page, the emptied packs and a footer. `emptied`
    lists packs that are already known to hold no current state.
    """
    first_keys, pending, size = [], np.empty(0, ENTRY), 0
    live = np.empty(0, "<u8")
    seen = live if emptied is None else emptied.view("<u8")

    def pages(entries: Array) -> Iterator[bytes]:
        nonlocal size
        for start in range(0, len(entries), _PAGE_ENTRIES):
            page = entries[start : start + _PAGE_ENTRIES]
            first_keys.append(page["key"][0])
            size += page.nbytes + _FRAMING
            yield page.tobytes()

    for entries in stretches:
        kept = latest(entries)
        seen, live = np.union1d(seen, _packs(entries)), np.union1d(live, _packs(kept))
        pending = np.concatenate([pending, kept])
        whole = len(pending) // _PAGE_ENTRIES * _PAGE_ENTRIES
        yield from pages(pending[:whole])
        pending = pending[whole:]
    yield from pages(pending)
    yield np.array(first_keys, KEY).tobytes()
    yield np.setdiff1d(seen, live).tobytes()
    yield _FOOTER.pack(size)


def without(index: IndexFile, keys: Array) -> Iterator[bytes]:
    """Yields the records of a copy of this index file that lacks these keys."""
    stretches = (entries[~np.isin(entries["key"], keys)] for entries in in_stretches([index]))
    return merged(stretches, index.emptied)


def _packs(entries: Array) -> Array:
    return np.ascontiguousarray(entries["pack"]).view("<u8")


def _between(entries: Array, low: bytes, high: bytes | None) -> Array:
    stop = None if high is None else np.searchsorted(entries["key"], high)
    return entries[np.searchsorted(entries["key"], low) : stop]
