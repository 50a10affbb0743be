"""Applies one change to a store, which happens completely or not at all.

A change writes new files in a folder of its own. It then replaces the manifest, provided that the
manifest has not changed since it began. Otherwise it starts again. Once a change has replaced the
manifest, no change that began earlier can succeed, so their folders are deleted. That also cleans
up after a change that was killed.

An append first builds its rows into a segment. The segment has a separate folder, so it need not be
built again if the append loses a race. That folder is deleted by others only once the manifest
lists it as abandoned, after which the segment cannot join the store.
"""

import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from beamfed.data import holdout, marks, states
from beamfed.data.changes import known_sources
from beamfed.data.states import CHANGES
from beamfed.data.store import FORMAT_VERSION, MANIFEST, Store, index_file, with_manifest
from beamfed.errors import check_format_version
from beamfed.protos import store_pb2 as pb
from beamfed.records import conditional, files, tfrecord
from beamfed.records.locks import locked

_CHANGE = re.compile("[0-9a-f]{16}")
_SEGMENT = re.compile(r"rows-(?P<time>\d+)-(?P<sources>[0-9a-f]{8})-[0-9a-f]{8}")
_SECONDS_TO_BUILD = 2 * 24 * 3600  # a segment that has not joined by then is taken to be dead


@dataclass(frozen=True)
class Change:
    store: Store  # as the change found it
    id: str

    @property
    def folder(self) -> str:
        return files.join(self.store.path, CHANGES, self.id)

    def name(self, name: str) -> str:
        """Returns the path, relative to the store, of a file in this change's folder."""
        return files.join(CHANGES, self.id, name)

    def draft(self) -> pb.StoreManifest:
        """Returns a copy of the manifest in the current format, for the change to edit.

        Upgrading a store of format 1 reads every client's id.
        """
        store, draft = self.store, pb.StoreManifest()
        draft.CopyFrom(store.manifest)
        draft.changes.append(self.id)
        del draft.superseded[:]
        if not draft.first_sources.name and (old := known_sources.of_release_1(store)) is not None:
            draft.first_sources.CopyFrom(marks.write_first(store.path, old, self.name("")))
        if draft.format_version == 1:
            draft.format_version = FORMAT_VERSION
            keyed = holdout.add_keys(store, self.folder)
            for shard, with_keys in zip(draft.shards, keyed, strict=True):
                index = index_file(store.path, shard).read()
                shard.CopyFrom(with_keys)
                shard.listing = self.name(shard.name)
                index_file(store.path, shard).write(index)
        return draft


def apply(path: str, make: Callable[[Change], pb.StoreManifest | None]) -> Store:
    """Changes the store at `path`, and returns the result.

    `make` returns the next manifest, or None to leave the store as it is. It is called again if
    another change comes first.
    """
    states.read_manifest(path)  # so that no lock is put in a folder that is not a store
    # On a disk, a lock makes changes take turns, so that none has to try twice.
    with contextlib.nullcontext() if files.is_remote(path) else locked(path, wait=True):
        while (store := _attempt(path, make)) is None:
            pass
    return store


def new_segment(sources: str) -> str:
    """Returns a name for a segment's folder. `sources` is the same for each try of one append."""
    digest = hashlib.sha256(repr(sources).encode()).hexdigest()[:8]
    return f"rows-{int(time.time())}-{digest}-{secrets.token_hex(4)}"


def abandon_segments(path: str, manifest: pb.StoreManifest, but_for: str | None = None) -> None:
    """Lists as abandoned the segments that have not joined the store.

    With `but_for`, which names a segment, it abandons only dead segments and other tries of the
    same append.
    """
    own = _SEGMENT.fullmatch(but_for or "")
    for name in set(_unlisted(path, manifest)).difference(manifest.abandoned):
        if other := _SEGMENT.fullmatch(name):
            is_dead = time.time() - int(other["time"]) > _SECONDS_TO_BUILD
            if own is None or is_dead or other["sources"] == own["sources"]:
                manifest.abandoned.append(name)


def leftovers(path: str, manifest: pb.StoreManifest) -> list[str]:
    """Returns the paths within the store that can be deleted once this manifest is in place."""
    folders = (
        n for n in _unlisted(path, manifest) if _CHANGE.fullmatch(n) or n in manifest.abandoned
    )
    partial = filter(files.is_partial, files.list_names(path))
    return [*(files.join(CHANGES, name) for name in folders), *partial]


def _unlisted(path: str, manifest: pb.StoreManifest) -> list[str]:
    listed = set(manifest.changes)
    return [name for name in files.list_names(files.join(path, CHANGES)) if name not in listed]


def _attempt(path: str, make: Callable[[Change], pb.StoreManifest | None]) -> Store | None:
    file = files.join(path, MANIFEST)
    before = conditional.read(file)
    change = Change(_opened(path, before), secrets.token_hex(8))
    _delete_superseded(change.store)
    try:
        manifest = make(change)
        if manifest is None:
            files.delete_tree(change.folder)
            return change.store
        spare = leftovers(path, manifest)
    except BaseException as error:
        files.delete_tree(change.folder)
        # The winner of a race deletes the loser's files, which can cause any error in the loser.
        if isinstance(error, Exception) and conditional.read(file) != before:
            return None
        raise
    manifest.revision += 1
    content = b"".join(tfrecord.frame(manifest.SerializeToString(deterministic=True)))
    for folder in (change.folder, files.join(path, CHANGES), path):
        files.sync_folder(folder)
    is_replaced = conditional.replace(file, content, before)
    # If the write was sent twice, the second was refused although the first took effect.
    if not is_replaced and change.id not in states.read_manifest(path).changes:
        files.delete_tree(change.folder)
        return None
    files.sync_folder(path)
    store = with_manifest(path, manifest)
    _delete_superseded(store)
    for name in spare:
        if files.is_partial(name):
            files.delete([files.join(path, name)])
        else:
            files.delete_tree(files.join(path, name))
    return store


def _opened(path: str, found: conditional.Versioned | None) -> Store:
    file = files.join(path, MANIFEST)
    payloads = tfrecord.split_records(found.content, file, 0) if found else []
    if len(payloads) != 1:
        raise states.replaced(path)
    manifest = tfrecord.parse(pb.StoreManifest, payloads[0], file)
    check_format_version(f"The store {path}", manifest.format_version, FORMAT_VERSION)
    return with_manifest(path, manifest)


def _delete_superseded(store: Store) -> None:
    files.delete(files.join(store.path, name) for name in store.manifest.superseded)
