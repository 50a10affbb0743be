"""Taking a folder for a run, and giving it back untouched if the run never starts."""

import contextlib
import os
from collections.abc import Iterator

from beamfed.errors import InputError, JobError
from beamfed.records import files
from beamfed.runtime.directory import (
    KEY_FILE,
    MANIFEST,
    PLAN_FILE,
    STATEMENT_FILE,
    RunDirectory,
    is_run,
)
from beamfed.runtime.locks import LOCK, locked

# What a driver killed before its manifest may have left.
_PRIVATE_FILES = (KEY_FILE, STATEMENT_FILE)
_OWN_NAMES = ("data", "test-data", PLAN_FILE, "states", *_PRIVATE_FILES, LOCK)


@contextlib.contextmanager
def claimed(out: files.PathLike) -> Iterator[RunDirectory]:
    """Locks the run's folder. A refused input leaves no trace in a folder that was new."""
    directory = RunDirectory(files.absolute(out))
    _check_is_free(directory, out)
    created = _missing_folders(directory.path)
    try:
        with locked(directory.path):
            before = set(files.list_names(directory.path))
            _delete_partial_files(directory)
            if _never_began(directory, before):
                files.delete(map(directory.file, (MANIFEST, *_PRIVATE_FILES)))
            try:
                yield directory
            except JobError:
                raise  # a retry may get further, with the stores that are done
            except Exception:
                if before <= {LOCK} and not is_run(directory.path):
                    _empty(directory)
                raise
    finally:
        for folder in created:
            with contextlib.suppress(OSError):  # unless it is empty
                os.rmdir(folder)


def _check_is_free(directory: RunDirectory, out: files.PathLike) -> None:
    names = files.list_names(directory.path)
    if is_run(directory.path):
        directory.read_manifest()  # a newer format is refused before anything is touched
    elif os.path.isfile(directory.path) or any(
        name not in _OWN_NAMES and not name.startswith(".") for name in names
    ):
        raise InputError(f"{out} holds files that are not a run's. Choose another --out.")


def _never_began(directory: RunDirectory, names: set[str]) -> bool:
    """Such a run starts afresh, so that the user may mend whatever failed in its first round."""
    if MANIFEST not in names or not names <= {MANIFEST, *_OWN_NAMES}:
        return False
    # On another runner, a job could still be working on the old plan.
    return directory.stored_states() == [0] and bool(directory.read_provenance().get("direct"))


def _delete_partial_files(directory: RunDirectory) -> None:
    """Those of a killed driver. An object store has none."""
    if files.is_remote(directory.path):
        return
    for folder in map(directory.file, ("", "states", "history", "events")):
        names = [name for name in files.list_names(folder) if name.startswith(files.PARTIAL_PREFIX)]
        files.delete(files.join(folder, name) for name in names)


def _empty(directory: RunDirectory) -> None:
    for name in set(files.list_names(directory.path)) & set(_OWN_NAMES) - {LOCK}:
        files.delete_tree(directory.file(name))
        files.delete([directory.file(name)])


def _missing_folders(path: str) -> list[str]:
    """Deepest first."""
    missing = []
    while not files.is_remote(path) and not os.path.exists(path):
        missing.append(path)
        path = os.path.dirname(path)
    return missing
