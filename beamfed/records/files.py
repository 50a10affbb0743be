"""Files on a local disk or in an object store (`gs://`, `s3://`, or any that Beam knows).

Local paths go straight to the operating system. That allows an atomic rename, and lets `beamfed
inspect` and the model interpreter start without importing Beam.
"""

import contextlib
import errno
import functools
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TypeVar

from beamfed.records import remote_reading
from beamfed.records.remote import system_of

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"
_REMOTE_BUFFER_BYTES = 1 << 22
_REQUESTS_AT_ONCE = 32

T = TypeVar("T")
R = TypeVar("R")


def is_remote(path: str) -> bool:
    return "://" in path


def is_partial(name: str) -> bool:
    """Returns whether this is the name of a file that `open_atomic` has not finished."""
    return re.fullmatch(rf"{re.escape(PARTIAL_PREFIX)}[0-9a-f]{{32}}", name) is not None


def absolute(path: PathLike) -> str:
    """Returns the path in a form that a worker with another working directory can use."""
    text = os.fspath(path)
    return text.rstrip("/") if is_remote(text) else os.path.abspath(text)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def exists(path: str) -> bool:
    if not is_remote(path):
        return os.path.exists(path)
    try:
        size(path)
    except FileNotFoundError:
        return False
    return True


def size(path: str) -> int:
    if not is_remote(path):
        return os.stat(path).st_size
    return system_of(path).about(path).size


def version(path: str) -> tuple[int, ...] | None:
    """Returns a value that changes when a local file is written; None if remote or missing."""
    with contextlib.suppress(OSError):
        if not is_remote(path):
            found = os.stat(path)
            return found.st_ino, found.st_size, found.st_ctime_ns
    return None


def list_names(folder: str) -> list[str]:
    """Returns the sorted names directly inside a folder, or an empty list if it does not exist."""
    if not is_remote(folder):
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    return sorted(system_of(folder).list(folder, deep=False))


def open_read(path: str) -> IO[bytes]:
    if not is_remote(path):
        return open(path, "rb")
    return io.BufferedReader(remote_reading.RemoteReader(path), _REMOTE_BUFFER_BYTES)


@contextlib.contextmanager
def open_ranges(path: str) -> Iterator[Callable[[int, int], bytes]]:
    """Yields `read(length, offset)`, which gives fewer bytes only at the end of the file."""
    if is_remote(path):
        yield functools.partial(remote_reading.read_range, path)
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield functools.partial(_pread_fully, descriptor)
    finally:
        os.close(descriptor)


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> tuple[int, list[bytes]]:
    """Returns the file's size, and the bytes at each (offset, length), up to the file's end."""
    if is_remote(path):
        return remote_reading.read_ranges(path, ranges)
    found = size(path)
    with open_ranges(path) as read:
        return found, [read(length, offset) for offset, length in ranges]


def map_requests(place: str, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Maps `request` over the items in order. If `place` is remote, the calls run concurrently."""
    if not is_remote(place) or len(items := list(items)) < 2:
        return map(request, items)
    pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "beamfed-request")
    try:
        return iter(list(pool.map(request, items)))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _pread_fully(descriptor: int, length: int, offset: int) -> bytes:
    """Reads in a loop, since Linux returns at most 2 GiB a call, and a network disk less."""
    pieces = []
    while length > 0 and (piece := os.pread(descriptor, length, offset)):
        pieces.append(piece)
        length, offset = length - len(piece), offset + len(piece)
    return b"".join(pieces)


@contextlib.contextmanager
def open_atomic(
    path: str, durable: bool = True, mode: int = 0o666, exclusive: bool = False
) -> Iterator[IO[bytes]]:
    """Opens a file that appears whole when the block ends, or not at all.

    Args:
        path: A local or remote path.
        durable: Whether to flush a local file to the disk. Otherwise a power cut may leave it
            empty.
        mode: The permissions of a local file, before the umask.
        exclusive: Whether to raise `FileExistsError` when the block ends, rather than replace an
            existing file.
    """
    if is_remote(path):
        # The content is spooled to a temporary file, so that a block that fails uploads nothing.
        with tempfile.TemporaryFile() as spool:
            yield spool
            if not exclusive:
                system_of(path).upload(path, spool)
            elif not system_of(path).upload_if(path, spool, None):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
        return
    folder = os.path.dirname(path) or "."
    os.makedirs(folder, exist_ok=True)
    aside = os.path.join(folder, PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        with open(aside, "wb", opener=functools.partial(os.open, mode=mode)) as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        (_rename_if_free if exclusive else os.replace)(aside, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(aside)
        if isinstance(error, OSError) and error.errno and error.filename in (None, aside):
            raise OSError(error.errno, error.strerror, path) from None
        raise


def _rename_if_free(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target) from None
        os.replace(source, target)  # this disk has no hard links
    else:
        os.remove(source)


def write_atomic(path: str, content: bytes) -> None:
    with open_atomic(path) as stream:
        stream.write(content)


def write_together(contents: Mapping[str, bytes]) -> None:
    """Writes all of the files or none. Each is complete before the first one gets its name."""
    new = [path for path in contents if not exists(path)]
    try:
        with contextlib.ExitStack() as stack:
            for path, content in contents.items():
                stream = stack.enter_context(open_atomic(path))
                stream.write(content)
                stream.flush()
                os.fsync(stream.fileno())
    except BaseException:
        delete(new)  # in an object store, one upload can fail after another has ended
        raise


def sync_folder(folder: str) -> None:
    """Flushes a local folder's entries so that they survive a power cut, where that is possible."""
    if is_remote(folder):
        return
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def delete(paths: Iterable[str]) -> None:
    """Deletes files in order, and ignores any that are already gone."""
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            if is_remote(path):
                system_of(path).delete(path)
            else:
                os.remove(path)


def delete_tree(folder: str) -> None:
    if is_remote(folder):
        names = system_of(folder).list(folder, deep=True)
        list(map_requests(folder, lambda name: delete([join(folder, name)]), names))
    else:
        shutil.rmtree(folder, ignore_errors=True)
