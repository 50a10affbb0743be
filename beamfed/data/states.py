"""The states of a store: its manifest as it is now, and as it was before each append.

A fingerprint identifies one state. An append changes no existing file but the manifest, so a run
that began on an earlier state can go on reading it. Forgetting clients makes every earlier state
unreadable.
"""

import contextlib
import functools
import hashlib
from collections.abc import Iterator

from beamfed.data.names import fold
from beamfed.errors import InputError, check_format_version
from beamfed.protos import store_pb2 as pb
from beamfed.records import files, tfrecord

FORMAT_VERSION = 2
MANIFEST = "store.tfrecord"
CHANGES = "changes"  # the folder for everything that is written after the store was built
FINGERPRINT_START = 16  # the characters of a forgotten state's fingerprint that are kept


def fingerprint_of(manifest: pb.StoreManifest) -> str:
    schema = [(fold(c.name), c.dtype, list(c.shape)) for c in manifest.columns]
    digests = b"".join(shard.sha256 for shard in manifest.shards)
    return hashlib.sha256(repr(schema).encode() + digests).hexdigest()


def read_manifest(path: files.PathLike) -> pb.StoreManifest:
    try:
        found = tfrecord.read_message(pb.StoreManifest, files.join(files.absolute(path), MANIFEST))
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(
            f"{path} is not a client store. Make one with `beamfed partition`."
        ) from None
    check_format_version(f"The store {path}", found.format_version, FORMAT_VERSION)
    return found


def manifest_at(path: str, now: pb.StoreManifest, fingerprint: str) -> pb.StoreManifest | None:
    """Returns the manifest of the state with this fingerprint, or None if there never was one.

    `now` is the current manifest. Raises InputError if clients were forgotten since that state.
    """
    if fingerprint_of(now) == fingerprint:
        return now
    for number, append in enumerate(now.appends):
        if append.earlier_fingerprint == fingerprint:
            earlier = tfrecord.read_message(pb.StoreManifest, files.join(path, append.earlier_file))
            earlier.shards.extend(now.shards[: append.earlier_shards])
            earlier.appends.extend(now.appends[:number])
            return earlier
    if fingerprint[:FINGERPRINT_START] in now.forgotten_states:
        raise _forgotten(path)
    return None


def check_unchanged(path: str, fingerprint: str) -> None:
    """Raises InputError unless the state with this fingerprint can still be read at `path`."""
    manifest = files.join(path, MANIFEST)
    try:
        readable, forgotten = _states_in(manifest, _version(manifest))
    except FileNotFoundError:
        raise InputError(
            f"The store {path} was deleted while it was in use. Put it back to go on."
        ) from None
    if fingerprint not in readable:
        raise _forgotten(path) if fingerprint[:FINGERPRINT_START] in forgotten else replaced(path)


@contextlib.contextmanager
def blaming_changes(path: str, fingerprint: str) -> Iterator[None]:
    """Turns a failed read into an error that says why, if the store's state is gone."""
    try:
        yield
    except (InputError, FileNotFoundError):
        check_unchanged(path, fingerprint)
        raise


def _version(manifest: str) -> object:
    """Returns a value that changes with the manifest, without reading all of it.

    Every round calls this, and a manifest grows with each append. If the file system gives no
    version, we use the manifest's size and its last four bytes, which are its checksum.
    """
    if version := files.version(manifest):
        return version
    size = files.size(manifest)
    return size, *files.read_ranges(manifest, [(max(size - 4, 0), 4)])[1]


@functools.lru_cache(maxsize=8)
def _states_in(path: str, version: object) -> tuple[set[str], set[str]]:
    manifest = tfrecord.read_message(pb.StoreManifest, path)
    earlier = (append.earlier_fingerprint for append in manifest.appends)
    return {fingerprint_of(manifest), *earlier}, set(manifest.forgotten_states)


def replaced(path: str) -> InputError:
    return InputError(
        f"The store {path} was replaced by other data while it was in use. "
        "Put the original store back to go on, or start a new run on the new data."
    )


def _forgotten(path: str) -> InputError:
    return InputError(
        f"The store {path} had clients forgotten since this run began, so the run cannot go on "
        "with the same data. Start a new run in another `out`. With `init_from`, the new run "
        "keeps what this one has learnt, including what it learnt from those clients."
    )
