"""Taking a folder for a run, and giving it back untouched if the run never starts."""

import contextlib
import os
from collections.abc import Iterator

from beamfed.errors import InputError
from beamfed.records import files
from beamfed.runtime.directory import RunDirectory, is_run

# What a driver killed before its manifest may have left.
_OWN_NAMES = ("data", "test-data", "plan.tfrecord", "states", "secret.key", "lock")


@contextlib.contextmanager
def claimed(out: files.PathLike) -> Iterator[RunDirectory]:
    directory = RunDirectory(files.absolute(out))
    names = files.list_names(directory.path)
    foreign = [n for n in names if n not in _OWN_NAMES and not n.startswith(".")]
    if not is_run(directory.path) and (foreign or os.path.isfile(directory.path)):
        raise InputError(f"{out} holds files that are not a run's. Choose another --out.")
    created = _missing_folders(directory.path)
    try:
        yield directory
    except (ValueError, TypeError):
        if not names and not is_run(directory.path):
            for name in files.list_names(directory.path):
                files.delete_tree(directory.file(name))
                files.delete([directory.file(name)])
            for folder in created:
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        raise


def _missing_folders(path: str) -> list[str]:
    """Deepest first."""
    missing = []
    while not files.is_remote(path) and not os.path.exists(path):
        missing.append(path)
        path = os.path.dirname(path)
    return missing
