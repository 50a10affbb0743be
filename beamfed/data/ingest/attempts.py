"""An attempt to build a store, and what the attempt may write and remove in the folder.

Several attempts can be at work in one folder, since a cancelled job may keep running. Their files
cannot mix: each attempt has its own scratch folder, a shard's name holds a digest of its content,
and the manifest is created only if it is absent. So the first attempt to finish makes the store.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from beamfed.data.states import CHANGES
from beamfed.data.store import MANIFEST, Store, is_store
from beamfed.protos import store_pb2 as pb
from beamfed.records import conditional, files, ownership, tfrecord

SCRATCH = ".partitioning"
_BEGUN = "begun"
_DRIVEN = "driver-"
_ID = re.compile(rf"({_DRIVEN}|[0-9a-f]{{32}}-)?[0-9a-f]{{32}}")
_SHARD_FILE = re.compile(
    r"(shard-\d{5,}(?:-[0-9a-f]{16})?|sources-[0-9a-f]{16})\.(tfrecord|index|keys|marks)"
)


class Attempt(NamedTuple):
    folder: str
    id: str

    def scratch(self, *names: str) -> str:
        return files.join(self.folder, SCRATCH, self.id, *names)

    @property
    def has_driver(self) -> bool:
        """Whether a process waits for the job, and will clean up if it fails."""
        return self.id.startswith(_DRIVEN)

    def is_open(self) -> bool:
        """Whether the attempt may still commit.

        It is closed once its scratch files are removed, by itself or by the attempt that won.
        """
        return files.exists(self.scratch(_BEGUN))


def begin(folder: str, staging: Attempt | None = None) -> Attempt:
    """Begins an attempt on a worker, which cannot hold a lock as a driver does.

    Raises InputError unless the folder is new, empty or already beamfed's. The attempt takes over
    the files of `staging`, and removes them when it ends.
    """
    claim(folder)
    attempt = Attempt(folder, f"{staging.id}-{uuid.uuid4().hex}" if staging else uuid.uuid4().hex)
    return _opened(attempt)


def new_staging(folder: str) -> Attempt:
    """Names a place for the rows that a job saves before its attempt begins. It writes nothing."""
    return Attempt(folder, uuid.uuid4().hex)


def claim(folder: str) -> None:
    ownership.claim(folder, _STORE)


@contextlib.contextmanager
def driven(folder: str) -> Iterator[Attempt]:
    """Runs an attempt for a driver. It waits for any other driver, and cleans up at the end."""
    with ownership.claimed(folder, _STORE, wait=True):
        # We hold the lock, so any other driver's scratch files are those of a dead process.
        _close(folder, [name for name in _in_scratch(folder) if name.startswith(_DRIVEN)])
        attempt = _opened(Attempt(folder, _DRIVEN + uuid.uuid4().hex))
        try:
            yield attempt
        finally:
            end(attempt)


def check(folder: str) -> None:
    """Raises the error that `begin` would raise for this folder, without writing anything."""
    ownership.check_folder(folder, _STORE)


def publish(attempt: Attempt, manifest: pb.StoreManifest) -> None:
    """Writes the manifest, unless the folder already has one or has lost this attempt's shards."""
    path = files.join(attempt.folder, MANIFEST)
    content = b"".join(tfrecord.frame(manifest.SerializeToString(deterministic=True)))
    marks = f"{manifest.first_sources.name}.marks"
    if not conditional.create(path, content):
        if manifest.first_sources.name not in _in_use(attempt.folder):
            _delete(attempt.folder, [marks])
        return
    # The folder may have been deleted while this worker was paused. Only a check after the write
    # can be sure that the shards are there.
    names = set(files.list_names(attempt.folder))
    if not names >= {marks, *(f"{shard.name}.tfrecord" for shard in manifest.shards)}:
        found = conditional.read(path)
        if found and found.content == content:
            _delete(attempt.folder, [MANIFEST, marks])


def end(attempt: Attempt, shards: Iterable[str] = ()) -> None:
    """Removes an attempt's files that are not part of the store. `shards` are those it wrote."""
    folder, written = attempt.folder, set(shards)
    staging = attempt.id.rpartition("-")[0]
    _close(folder, filter(_ID.fullmatch, [attempt.id, staging]))
    names = files.list_names(folder)
    if is_store(folder):
        tidy(folder)
        written -= _in_use(folder)
        _delete(folder, (name for name in names if _shard_of(name) in written))
    elif any(map(_ID.fullmatch, _in_scratch(folder))):
        return  # another attempt is open, and may be about to commit shards of the same content
    elif ownership.MARK in names:
        _close(folder, _in_scratch(folder))
        _delete(folder, filter(is_own_file, names))
        if not attempt.has_driver:
            ownership.unmark(folder)
    elif not os.path.dirname(folder).endswith(f"/{CHANGES}"):  # a store may use a segment's shards
        # The folder was deleted meanwhile, so we remove only the shards that this attempt wrote.
        _delete(folder, (name for name in names if _shard_of(name) in written))


def tidy(folder: str) -> None:
    """Removes what any attempts left beside a finished store.

    It does nothing unless the folder still has the mark that says it is being built.
    """
    if not files.exists(files.join(folder, ownership.MARK)):
        return
    # We list before we read the manifest. If the store is deleted in between and another attempt
    # begins, its files are then not among those that we remove.
    names, scratch = files.list_names(folder), _in_scratch(folder)
    kept = _in_use(folder)
    _close(folder, scratch)
    _delete(folder, (name for name in names if is_own_file(name) and _shard_of(name) not in kept))
    ownership.unmark(folder)


def _in_use(folder: str) -> set[str]:
    manifest = Store(folder).manifest
    return {manifest.first_sources.name, *(shard.name for shard in manifest.shards)}


def _opened(attempt: Attempt) -> Attempt:
    files.write_atomic(attempt.scratch(_BEGUN), b"")
    return attempt


def _close(folder: str, names: Iterable[str]) -> None:
    """Removes these entries of the scratch folder."""
    for name in names:
        path = files.join(folder, SCRATCH, name)
        if _ID.fullmatch(name):
            files.delete([files.join(path, _BEGUN)])  # first, so that the attempt cannot commit
            files.delete_tree(path)
        else:  # release 1 kept its files at this level
            files.delete([path])
    if not files.is_remote(folder):
        with contextlib.suppress(OSError):
            os.rmdir(files.join(folder, SCRATCH))


def _in_scratch(folder: str) -> list[str]:
    with contextlib.suppress(FileNotFoundError):
        return files.list_names(files.join(folder, SCRATCH))
    return []


def _delete(folder: str, names: Iterable[str]) -> None:
    files.delete(files.join(folder, name) for name in names)


def _shard_of(name: str) -> str | None:
    found = _SHARD_FILE.fullmatch(name)
    return found[1] if found else None


def is_own_file(name: str) -> bool:
    return bool(_shard_of(name)) or files.is_partial(name)


_STORE = ownership.Folder(
    "a client store", MANIFEST, lambda name: name == SCRATCH or is_own_file(name)
)
