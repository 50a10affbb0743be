"""Claims a folder for a run, and leaves the folder as it was if the run never starts."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from beamfed.data.store import is_store
from beamfed.errors import InputError, JobError
from beamfed.interop.model_files import check_replaceable
from beamfed.interop.saved import FILE_IN_RUN
from beamfed.records import files, ownership
from beamfed.records.locks import LOCK
from beamfed.runs import outcome
from beamfed.runs.directory import (
    KEY_FILE,
    MANIFEST,
    OUTCOME_FILE,
    PLAN_FILE,
    STATEMENT_FILE,
    RunDirectory,
    is_run,
)
from beamfed.runs.frozen_file import FROZEN_FILE
from beamfed.runs.names import has_run_id, new_run_id
from beamfed.runs.permit import Permit
from beamfed.runs.submitted import SUBMITTED

_STORES = ("data", "test-data")
_NUMBERED_FOLDERS = ("states", "history", "events", "clients")
_PRIVATE_FILES = (KEY_FILE, STATEMENT_FILE)
# All that a run may have written before its first round is committed.
_FIRST_FOLDERS = (*_STORES, "keys", "states", "clients", SUBMITTED)
_FIRST_FILES = (PLAN_FILE, FROZEN_FILE, OUTCOME_FILE, *_PRIVATE_FILES)
_FIRST_NAMES = {*_FIRST_FOLDERS, *_FIRST_FILES, LOCK, ownership.MARK}
_RUN = ownership.Folder("a run", MANIFEST, {*_FIRST_FOLDERS, *_FIRST_FILES}.__contains__)
_log = logging.getLogger(__name__)


@contextlib.contextmanager
def claimed(out: files.PathLike, beam_flags: Sequence[str] = ()) -> Iterator[RunDirectory]:
    """Locks the run's folder for a driver, and yields the existing run or a new one.

    If the block raises anything but a `JobError` before the run has a manifest, whatever it added
    is deleted.
    """
    path = files.absolute(out)
    before = set(files.list_names(path))
    if is_run(path):
        RunDirectory(path)  # a newer format is refused before anything is touched
        check_replaceable(files.join(path, FILE_IN_RUN))
        outcome.check_replaceable(path)
    with _locked(path, wait=False):
        _check_no_live_job(path, beam_flags)
        _delete_partial_files(path)
        if is_run(path) and _never_began(RunDirectory(path)):
            _start_afresh(path)
        try:
            yield _opened(path)
        except JobError:
            raise  # The finished stores are kept, since a retry can use them.
        except Exception:
            if not is_run(path) and MANIFEST not in before:
                _delete_added_files(path, before)
            raise


@contextlib.contextmanager
def claimed_by_job(permit: Permit) -> Iterator[RunDirectory]:
    """Locks the run's folder on a worker, provided that the job holds or can take its permit."""
    # Checked before locking too, so that a stale job does not recreate a deleted folder.
    permit.check_free()
    with _locked(permit.run, wait=True):
        permit.check_free()
        yield _opened(permit.run)


def _locked(path: str, wait: bool) -> contextlib.AbstractContextManager[None]:
    def is_harmless(name: str) -> bool:
        if name in _STORES:  # the user may have partitioned into the folder beforehand
            return is_store(files.join(path, name))
        if name not in _NUMBERED_FOLDERS:
            return False
        # The job of a deleted run may have been in the middle of a write.
        inside = files.list_names(files.join(path, name))
        return bool(inside) and all(has_run_id(n) or files.is_partial(n) for n in inside)

    return ownership.claimed(path, _RUN, allowed=is_harmless, wait=wait)


def _opened(path: str) -> RunDirectory:
    """Returns the folder's run. If there is none, clears what an interrupted planning step left."""
    if is_run(path):
        return RunDirectory(path)
    states = files.list_names(files.join(path, "states"))
    left = [f"states/{name}" for name in states if name.startswith("round-000000.")]
    left += {PLAN_FILE, FROZEN_FILE, *_PRIVATE_FILES}.intersection(files.list_names(path))
    files.delete(files.join(path, name) for name in left)
    return RunDirectory(path, new_run_id())


def _check_no_live_job(path: str, beam_flags: Sequence[str]) -> None:
    """Refuses a run whose detached job is alive. Such a job holds no lock, so we ask its runner."""
    found = outcome.read(path)
    if found is None or found.status not in ("running", "failed"):
        return
    job = f" {ref.id}" if (ref := found.job_ref) else ""
    if found.keeper == "driver":
        if job and found.status == "running":
            _log.warning(
                "The last driver died. If its job%s is still running, it will stop by itself.", job
            )
    elif outcome.status_of(path, beam_flags) == "running":
        if found.keeper == "job":
            raise InputError(
                f"{path} is being run by the detached job{job}. Wait for it with `beamfed wait`, "
                "or stop it with `beamfed cancel`."
            )
        _log.warning("A pipeline may still be running %s. If so, it stops by itself.", path)


def _never_began(directory: RunDirectory) -> bool:
    """Returns whether the run failed before its first round, and can safely start afresh."""
    names = {name for name in files.list_names(directory.path) if not name.startswith(".")}
    if not names <= {MANIFEST, *_FIRST_NAMES}:
        return False
    manifest = directory.read_manifest()
    if names & set(_PRIVATE_FILES) and not manifest.facts.ledger:
        # The run is not private, so these are not its files, and we must not overwrite them.
        return False
    if manifest.facts.ledger and manifest.facts.ledger.budget:
        return False  # Its budget may have been charged, and a fresh start would be charged again.
    # A job of release 1 could still be working on the old plan, and nothing would stop it.
    return directory.stored_states() == [0] and bool(manifest.run_id or manifest.provenance.direct)


def _start_afresh(path: str) -> None:
    """Removes the manifest, so that the user can retry a failed first round with other settings."""
    ownership.mark(path)
    files.delete(files.join(path, name) for name in (OUTCOME_FILE, MANIFEST))


def _delete_partial_files(path: str) -> None:
    """Removes the partial files that a killed driver left behind. An object store has none."""
    if files.is_remote(path):
        return
    for folder in (files.join(path, name) for name in ("", *_NUMBERED_FOLDERS)):
        names = filter(files.is_partial, files.list_names(folder))
        files.delete(files.join(folder, name) for name in names)


def _delete_added_files(path: str, before: set[str]) -> None:
    """Deletes what this attempt added to the folder. `before` lists the names that it found."""
    for name in set(_FIRST_FOLDERS) - before:
        files.delete_tree(files.join(path, name))
    files.delete(files.join(path, name) for name in set(_FIRST_FILES) - before)
