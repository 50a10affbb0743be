"""The interface that a remote file system must have."""

from typing import IO, NamedTuple, Protocol


class About(NamedTuple):
    """A remote file's size and version."""

    size: int
    tag: str  # changes when the content does
    generation: str = ""  # changes with every write, where the server counts them


class FileSystem(Protocol):
    """A remote file system.

    Its methods raise `OSError`, and `FileNotFoundError` only if the server said that the file is
    missing.
    """

    def about(self, path: str) -> About: ...

    def read(self, path: str, offset: int, length: int | None) -> tuple[bytes, About]:
        """Returns up to `length` bytes, fewer only at the file's end. None reads the whole file."""

    def list(self, folder: str, deep: bool) -> dict[str, int | None]:
        """Returns the size of each file by its path within the folder, and None for a subfolder.

        A `deep` listing has the subfolders' files instead of the subfolders. It may also show a
        subfolder as an empty file, if a cloud console has put a marker there.
        """

    def upload(self, path: str, content: IO[bytes]) -> None:
        """Writes the file, which appears whole or not at all."""

    def upload_if(self, path: str, content: IO[bytes], before: About | None) -> bool:
        """Writes the file only if it matches `before` (None: absent). Returns whether it did."""

    def delete(self, path: str) -> None: ...
