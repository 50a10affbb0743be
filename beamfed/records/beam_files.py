"""Beam's other file systems, such as HDFS and Azure's."""

import contextlib
import errno
import shutil
from collections.abc import Iterator
from typing import IO, Any

from beamfed.errors import InputError
from beamfed.records.file_system import About
from beamfed.runners.importing import import_beam


class BeamFiles:
    """A `FileSystem` that goes through Beam.

    Beam has no conditional write, so `upload_if` checks and then writes, which is not atomic.
    """

    def __init__(self, path: str) -> None:
        self._beam: Any = import_beam().io.filesystems.FileSystems
        try:
            self._beam.get_filesystem(path)
        except ValueError:
            raise InputError(
                f"{path} cannot be reached. Use a local path, gs:// or s3://; "
                "other addresses must be downloaded first."
            ) from None

    def about(self, path: str) -> About:
        with _own_errors(path):
            if not self._beam.exists(path):
                raise FileNotFoundError(errno.ENOENT, "No such file", path)
            size = int(self._beam.get_filesystem(path).size(path))
            return About(size, str(self._beam.checksum(path)))

    def read(self, path: str, offset: int, length: int | None) -> tuple[bytes, About]:
        about = self.about(path)
        if offset >= about.size:
            return b"", about
        with _own_errors(path), self._beam.open(path, compression_type="uncompressed") as stream:
            stream.seek(offset)
            return bytes(stream.read(length or about.size)), about

    def list(self, folder: str, deep: bool) -> dict[str, int | None]:
        prefix = folder.rstrip("/") + "/"
        with _own_errors(folder):
            found = self._beam.match([prefix + "**"])[0].metadata_list
        sizes: dict[str, int | None] = {}
        for entry in found:
            name = entry.path.removeprefix(prefix)
            if not deep and "/" in name:
                sizes[name.partition("/")[0]] = None
            elif name and not name.endswith("/"):
                sizes[name] = entry.size_in_bytes
        return sizes

    def upload(self, path: str, content: IO[bytes]) -> None:
        content.seek(0)
        with _own_errors(path), self._beam.create(path, compression_type="uncompressed") as stream:
            shutil.copyfileobj(content, stream)

    def upload_if(self, path: str, content: IO[bytes], before: About | None) -> bool:
        now = None
        with contextlib.suppress(FileNotFoundError):
            now = self.about(path)
        if now == before:
            self.upload(path, content)
        return now == before

    def delete(self, path: str) -> None:
        with _own_errors(path):
            if self._beam.exists(path):
                self._beam.delete([path])


@contextlib.contextmanager
def _own_errors(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise
    except Exception as error:
        raise OSError(errno.EIO, str(error), path) from error
