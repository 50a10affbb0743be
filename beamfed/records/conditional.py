"""Writes that take effect only if nobody else has written first.

On a disk they use hard links and locks. In a bucket they use the server's conditional writes.
"""

import contextlib
import fcntl
import hashlib
import io
import os
from collections.abc import Iterator
from typing import NamedTuple, cast

from beamfed.records import files
from beamfed.records.file_system import About
from beamfed.records.remote import system_of


class Versioned(NamedTuple):
    content: bytes
    version: object  # for `replace`


def read(path: str) -> Versioned | None:
    """Returns a small file's content and version, or None if there is no such file."""
    try:
        if files.is_remote(path):
            return Versioned(*system_of(path).read(path, 0, None))
        with files.open_read(path) as stream:
            content = stream.read()
    except FileNotFoundError:
        return None
    return Versioned(content, hashlib.sha256(content).digest())


def create(path: str, content: bytes) -> bool:
    """Writes a new file. Returns False, and changes nothing, if the name is taken."""
    try:
        with files.open_atomic(path, exclusive=True) as stream:
            stream.write(content)
    except FileExistsError:
        return False
    return True


def replace(path: str, content: bytes, before: Versioned | None, shared: bool = False) -> bool:
    """Writes the file if it is still as `read` found it, and returns whether it did.

    `shared` is for a file that several users write. Symbolic links to it are followed rather than
    replaced, and it keeps its permissions and group.
    """
    if before is None:
        return create(path, content)
    if files.is_remote(path):
        return system_of(path).upload_if(path, io.BytesIO(content), cast(About, before.version))
    path = os.path.realpath(path) if shared else path
    with contextlib.suppress(FileNotFoundError), _alone_with(path):
        if read(path) == before:
            (_write_shared if shared else files.write_atomic)(path, content)
            return True
    return False


def _write_shared(path: str, content: bytes) -> None:
    old = os.stat(path)
    with files.open_atomic(path) as stream:
        stream.write(content)
        with contextlib.suppress(OSError):  # some disks have no permissions
            os.fchmod(stream.fileno(), old.st_mode & 0o777)
            os.fchown(stream.fileno(), -1, old.st_gid)
    files.sync_folder(os.path.dirname(path))


@contextlib.contextmanager
def _alone_with(path: str) -> Iterator[None]:
    """Locks the local file at this path, trying again if it is replaced while we wait."""
    while True:
        with open(path, "r+b") as stream:
            with contextlib.suppress(OSError):  # some network disks have no locks
                fcntl.flock(stream, fcntl.LOCK_EX)
            if os.path.samestat(os.fstat(stream.fileno()), os.stat(path)):
                yield
                return
