"""Files on a local disk or on any of Beam's `FileSystems` (`gs://`, `s3://`).

Local paths go straight to the operating system, which spares `inspect` and the interpreter the
import of Beam, and allows an atomic rename.
"""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

PathLike = str | os.PathLike[str]
PARTIAL_PREFIX = ".partial-"


def is_remote(path: str) -> bool:
    return "://" in path


def absolute(path: PathLike) -> str:
    """The path as a worker with another working directory must see it."""
    text = os.fspath(path)
    return text.rstrip("/") if is_remote(text) else os.path.abspath(text)


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def exists(path: str) -> bool:
    return bool(_beam().exists(path)) if is_remote(path) else os.path.exists(path)


def size(path: str) -> int:
    return (
        int(_beam().get_filesystem(path).size(path)) if is_remote(path) else os.stat(path).st_size
    )


def list_names(folder: str) -> list[str]:
    """The sorted names directly inside a folder; none if it does not exist."""
    if not is_remote(folder):
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    prefix = join(folder, "")
    found = _beam().match([prefix + "**"])[0].metadata_list
    return sorted({entry.path.removeprefix(prefix).split("/")[0] for entry in found})


def open_read(path: str) -> IO[bytes]:
    if not is_remote(path):
        return open(path, "rb")
    if not exists(path):
        raise FileNotFoundError(2, "No such file", path)
    stream: IO[bytes] = _beam().open(path, compression_type="uncompressed")
    return stream


@contextlib.contextmanager
def open_ranges(path: str) -> Iterator[Callable[[int, int], bytes]]:
    """Yields `read(length, offset)`, which gives fewer bytes only at the end of the file."""
    if is_remote(path):
        with open_read(path) as stream:

            def read(length: int, offset: int) -> bytes:
                stream.seek(offset)
                return stream.read(length)

            yield read
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield lambda length, offset: os.pread(descriptor, length, offset)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def open_atomic(path: str) -> Iterator[IO[bytes]]:
    """Opens a file that appears whole when the block ends, or not at all."""
    if is_remote(path):
        # An upload appears when it is closed, so a failed block must never reach the stream.

        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with _beam().create(path, compression_type="uncompressed") as upload:
                shutil.copyfileobj(spool, upload)
        return
    folder = os.path.dirname(path) or "."
    os.makedirs(folder, exist_ok=True)
    aside = os.path.join(folder, PARTIAL_PREFIX + uuid.uuid4().hex)
    try:
        with open(aside, "wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(aside, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.remove(aside)
        raise


def write_atomic(path: str, content: bytes) -> None:
    with open_atomic(path) as stream:
        stream.write(content)


def delete(paths: Iterable[str]) -> None:
    """Deletes files; those already gone are no error."""
    for path in paths:
        if not is_remote(path):
            with contextlib.suppress(FileNotFoundError):
                os.remove(path)
        elif exists(path):
            _beam().delete([path])


def delete_tree(folder: str) -> None:
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif list_names(folder):
        _beam().delete([join(folder, "")])


def _beam() -> Any:
    from apache_beam.io.filesystems import FileSystems

    return FileSystems
