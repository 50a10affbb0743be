"""Keeps a small local store decoded in memory between rounds."""

import contextlib
import threading
from collections.abc import Sequence

import numpy as np

from beamfed.data.store import Clients, Store, pieces_of_clients
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.records.tensors import STRING, Array, storage_dtype

_MOST_BYTES = 1 << 26
_BYTES_OF_A_TEXT = 64  # what Python needs for a string, besides its characters
_STEP_BYTES = 1 << 21  # decoded at a time
_SHARE_READ_FIRST = 0.25  # the share of the store that a run must read before all of it is decoded


class _Decoded:
    def __init__(self, store: Store, names: Sequence[str], stored_bytes: int) -> None:
        self.sizes, everyone = store.all_sizes(), np.arange(store.clients)
        self._starts = np.cumsum(self.sizes) - self.sizes
        pieces = pieces_of_clients(store, everyone)
        self._stored_bytes = np.bincount(pieces["position"], pieces["bytes"], store.clients)
        self._ids = np.empty(store.clients, object)
        self._columns = {
            name: np.empty((store.examples, *column.shape), storage_dtype(column.dtype))
            for name, column in zip(names, map(store.column, names), strict=True)
        }
        steps = min(stored_bytes // _STEP_BYTES + 1, store.clients)
        for positions in np.array_split(everyone, steps):
            clients, start = store.read(positions, names), self._starts[positions[0]]
            self._ids[positions] = clients.ids
            for name, rows in clients.columns.items():
                self._columns[name][start : start + len(rows)] = rows

    def read(self, positions: Array) -> Clients:
        size = int(self.sizes[positions[0]])
        rows = (self._starts[positions, None] + np.arange(size)).ravel()
        columns = {name: column.take(rows, 0) for name, column in self._columns.items()}
        ids, stored_bytes = self._ids[positions].tolist(), self._stored_bytes[positions].tolist()
        return Clients(ids, [size] * len(ids), columns, int(sum(stored_bytes)))


class RepeatedReader:
    """Reads some columns of a store, and keeps them in memory once a run has read enough."""

    def __init__(self, store: Store, names: Sequence[str]) -> None:
        self.store, self._names = store, names
        self.stored_bytes = sum(shard.bytes for shard in store.manifest.shards)
        columns = map(store.column, names)
        texts = store.clients + sum(
            store.examples * int(np.prod(c.shape)) for c in columns if c.dtype == STRING
        )
        is_small = self.stored_bytes + texts * _BYTES_OF_A_TEXT <= _MOST_BYTES
        self._may_decode = is_small and not files.is_remote(store.path)
        self._bytes_read, self._lock = 0, threading.Lock()
        self._decoded: _Decoded | None = None

    @property
    def is_decoded(self) -> bool:
        return self._decoded is not None

    def begin_pass(self) -> None:
        """Decodes the whole store if earlier passes have read enough of it.

        It is called before each round and never during one, so a single pass over the store decodes
        nothing twice.
        """
        with self._lock:
            if self._may_decode and self._bytes_read > _SHARE_READ_FIRST * self.stored_bytes:
                self._may_decode = False
                # A damaged store should stop a run only when the run reads a damaged client.
                with contextlib.suppress(InputError):
                    self._decoded = _Decoded(self.store, self._names, self.stored_bytes)

    def sizes(self, positions: Array) -> Array:
        if self._decoded is None:
            return np.asarray(self.store.sizes(positions), np.int64)
        sizes: Array = self._decoded.sizes[positions]
        return sizes

    def read(self, positions: Array) -> Clients:
        """Reads these clients, which must all have the same number of rows."""
        if self._decoded is not None:
            return self._decoded.read(positions)
        clients = self.store.read(positions, self._names)
        self._bytes_read += clients.stored_bytes
        return clients
