"""Divides a store into a training population and a test population, its two sides."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from beamfed.data import states
from beamfed.data.entries import by_shard
from beamfed.data.keys import HELD_OUT_SHARE, keys_file, keys_of, write_keys
from beamfed.data.sampling import GOLDEN, Population
from beamfed.data.store import MANIFEST, Store, open_state
from beamfed.protos import store_pb2 as pb
from beamfed.records import files, tfrecord
from beamfed.records.tensors import Array

Mode = Literal["clients", "rows"]
LEAST_TO_HOLD_OUT_CLIENTS = 10
MOST_TEST_CLIENTS = 10_000  # in one evaluation; more may be held out
_CLIENTS_A_READ = 4096


class Sides(NamedTuple):
    train: Population
    test: Population


def usual_mode(store: Store) -> Mode:
    return "clients" if store.clients >= LEAST_TO_HOLD_OUT_CLIENTS else "rows"


def hold_out_rows(store: Store, most: int = MOST_TEST_CLIENTS) -> Sides:
    """Holds out some rows of each client. The test side is empty if no client can spare a row."""
    train, test = (Population(store.clients, rows) for rows in ("train", "test"))
    kept = test.kept_rows(int(store.all_sizes().max(initial=0)))
    assert kept is not None
    return Sides(train, test.at_most(most if len(kept) else 0))


def set_aside_validation(train: Population) -> tuple[Population, Population]:
    """Sets aside some rows of each client. Returns the rest for training, and then those rows."""
    validation = replace(train, rows="validation").at_most(MOST_TEST_CLIENTS)
    return replace(train, spares_validation=True), validation


def hold_out_clients(store: Store, spare_folder: str, most: int = MOST_TEST_CLIENTS) -> Sides:
    """Holds out the clients with the lowest keys. Either side may be empty.

    A store of format 1 has no keys files, so they are written to `spare_folder`.
    """
    spare = spare_keys(store, spare_folder)
    train, test = (_ByKey(store.path, store.fingerprint, side, spare) for side in (False, True))
    testers = Population(test.size, locate=test).at_most(most)
    return Sides(Population(train.size, locate=train), testers)


def hold_out_by_position(store: Store) -> Sides:
    """Holds out what release 1 did. This is used only to resume that release's runs."""
    total = store.clients
    if usual_mode(store) == "rows":
        return Sides(Population(total, "train"), Population(total, "test"))
    held = min(round(total * HELD_OUT_SHARE), MOST_TEST_CLIENTS)
    return Sides(
        Population(total - held, locate=_ByPosition(total, held)),
        Population(held, locate=_ByPosition(total, 0)),
    )


@dataclass(frozen=True)
class _ByKey:
    """Maps the members of one side to positions in the store.

    Members are numbered shard by shard, and in order of key within a shard.
    """

    path: str
    fingerprint: str
    held_out: bool
    spare_folder: str | None  # where the keys are, if the store has none

    @property
    def size(self) -> int:
        return int(_layout(self).firsts_of_side[-1])

    def __call__(self, members: Array) -> Array:
        shards, firsts, firsts_of_side = _layout(self)

        def look_up(run: tuple[int, list[int]]) -> Array:
            number, places = run
            shard = shards[number]
            slots = places if self.held_out else [shard.held_out + place for place in places]
            entries = keys_file(self.spare_folder or self.path, shard).at(slots)
            positions: Array = firsts[number] + entries["slot"].astype(np.int64)
            return positions

        order = np.argsort(members)
        with states.blaming_changes(self.path, self.fingerprint):
            found = files.map_requests(self.path, look_up, by_shard(members[order], firsts_of_side))
            return np.concatenate([np.empty(0, np.int64), *found])[np.argsort(order)]


class _Layout(NamedTuple):
    shards: list[pb.Shard]
    firsts: Array  # the number of each shard's first client in the store, and then the total
    firsts_of_side: Array


@functools.lru_cache(maxsize=16)
def _layout(side: _ByKey) -> _Layout:
    shards = shards_with_keys(side.path, side.fingerprint, side.spare_folder)
    sizes = [s.held_out if side.held_out else s.clients - s.held_out for s in shards]
    firsts = np.cumsum([0, *(shard.clients for shard in shards)])
    return _Layout(shards, firsts, np.cumsum([0, *sizes]))


def shards_with_keys(path: str, fingerprint: str, spare_folder: str | None) -> list[pb.Shard]:
    if spare_folder is None:
        return list(open_state(path, fingerprint).manifest.shards)
    return list(tfrecord.read_message(pb.StoreManifest, files.join(spare_folder, MANIFEST)).shards)


def spare_keys(store: Store, spare_folder: str) -> str | None:
    """Returns the folder with the keys of a format 1 store, and writes them there if needed.

    The store itself is not changed, since it may be read-only. Returns None for a later format,
    which has its own keys.
    """
    if store.manifest.format_version > 1:
        return None
    folder = files.join(spare_folder, store.fingerprint[:16])
    if not files.exists(files.join(folder, MANIFEST)):
        listing = pb.StoreManifest(shards=add_keys(store, folder))
        tfrecord.write_message(files.join(folder, MANIFEST), listing)
    return folder


def add_keys(store: Store, folder: str) -> list[pb.Shard]:
    """Writes the keys of a store of format 1, and returns its shards as format 2 describes them."""
    shards, first = pb.StoreManifest(shards=store.manifest.shards).shards, 0
    for shard in shards:
        positions = range(first, first + shard.clients)
        first += shard.clients
        ids = []
        for start in range(0, shard.clients, _CLIENTS_A_READ):
            ids += store.read(positions[start : start + _CLIENTS_A_READ], []).ids
        write_keys(folder, shard, keys_of(ids))
    return list(shards)


@dataclass(frozen=True)
class _ByPosition:
    """Maps members to positions, from place `start` of a fixed order that spans the store."""

    total: int
    start: int

    def __call__(self, members: Array) -> Array:
        step = round(self.total * GOLDEN)
        while math.gcd(step, self.total) != 1:
            step += 1
        positions: Array = (members + self.start) * step % self.total
        return positions
