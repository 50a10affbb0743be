"""`forget`: removes clients from a store, or from everything that a run holds."""

import json
import logging
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from beamfed.data.changes.forgetting import Removed, forget_in_store
from beamfed.data.changes.ids import FORGOTTEN, as_ids, mentions, read_ids
from beamfed.data.ingest import attempts
from beamfed.data.ingest.listing import check_scheme
from beamfed.data.names import listing, quote
from beamfed.data.settings import Settings, client_columns
from beamfed.data.store import is_store
from beamfed.errors import InputError
from beamfed.protos import run_pb2 as pb
from beamfed.records import files, ownership, tfrecord
from beamfed.records.locks import locked
from beamfed.rounds import keyed
from beamfed.runners import Runner
from beamfed.runs.directory import MANIFEST, OUTCOME_FILE, RunDirectory, is_run
from beamfed.runs.stored import RunView
from beamfed.runs.submitted import SUBMITTED
from beamfed.workflows import tables
from beamfed.workflows.study_folder import is_study
from beamfed.workflows.table_forgetting import drop_from_table

_COPIES = ("data", "test-data")
_OWN_FOLDERS = (*_COPIES, "clients", "events", "history", "keys", "records", "states")
_log = logging.getLogger(__name__)


def forget(
    path: files.PathLike,
    clients: files.PathLike | Iterable[str | int],
    *,
    encoding: str | None = None,
    beam_flags: Sequence[str] = (),
) -> dict[str, Any]:
    """Removes clients from a store, or from a run's data, clients' states and tables of results.

    Shared models are not changed. If the process is killed, the same call finishes the work.

    Args:
      path: The folder of a store or a run.
      clients: A file with one id on each line, or a list of ids.
      encoding: The encoding of that file, if it is not UTF-8, UTF-16 or Windows-1252.

    Returns:
      A dict with the numbers of `clients` and of their rows (`examples`) that were removed, the ids
      that were `not_found`, and the stores and files that were `rewritten`.
    """
    runner, folder = Runner(beam_flags), files.absolute(path)
    check_scheme(folder)
    Settings(encoding=encoding)  # This refuses an unknown encoding.
    given = (
        read_ids(clients, encoding) if isinstance(clients, str | os.PathLike) else as_ids(clients)
    )
    ids = list(dict.fromkeys(given))
    if not ids:
        _log.warning("`clients` has no ids, so no client is removed.")
    if is_store(folder):
        removed = {folder: forget_in_store(folder, ids, runner)}
    elif is_run(folder) or any(is_store(files.join(folder, name)) for name in _COPIES):
        removed = _forget_in_run(folder, ids, runner)
    elif is_study(folder):
        raise InputError(
            f"{path} is a study, and clients cannot be forgotten in a study, because its scores "
            f"and its page rest on them. Remove the clients from the data, delete {path}, and run "
            "the study again."
        )
    else:
        raise InputError(f"{path} is not a store or a run. Name the folder of one.")
    found = {client for place in removed.values() for client in place.ids}
    if absent := [client for client in ids if client not in found]:
        _log.warning(
            "Ids that %s does not have, or has forgotten already: %s of %s (%s).",
            *(path, f"{len(absent):,}", f"{len(ids):,}", listing(list(map(quote, absent)), 3)),
        )
    return {
        "clients": len(found),
        "examples": sum(place.rows for place in removed.values()),
        "not_found": absent,
        "rewritten": [name for name, place in removed.items() if place.ids],
    }


def _forget_in_run(path: str, ids: Sequence[str], runner: Runner) -> dict[str, Removed]:
    """Removes the clients from a run's folder, and returns what was removed from each path.

    The folder may have no manifest yet, if the run was killed before its first round.
    """
    if is_run(path) and RunView(path).status == "running":
        raise InputError(f"{path} is running. Wait for it or stop it, and then forget its clients.")
    removed, wanted = {}, set(ids)
    with locked(path):
        is_ours = is_run(path) or files.exists(files.join(path, ownership.MARK))
        for copy in (files.join(path, name) for name in _COPIES):
            if is_store(copy):
                removed[copy] = forget_in_store(
                    copy, ids, runner, lambda f: _redact_manifest(path, f)
                )
            elif files.exists(files.join(copy, ownership.MARK)):
                _delete_unfinished(copy)
        if is_ours:
            for name in ("keys", SUBMITTED):  # The next command writes these again.
                files.delete_tree(files.join(path, name))
            _clear_error(path, wanted)
        for table in _tables_in(path):
            if (found := drop_from_table(table, wanted, _client_columns_of(path))) is None:
                _log.warning("%s does not say whose rows it has, so it is left as it is.", table)
            removed[table] = Removed(found or [], 0)
        for name in files.list_names(records := files.join(path, "records")) if is_ours else ():
            folder = files.join(records, name)
            removed[folder] = Removed(keyed.drop_clients(folder, wanted), 0)
        if is_run(path):
            states = RunDirectory(path).clients
            removed[states.folder] = Removed(sorted(states.forget(wanted)), 0)
    if is_run(path):
        _warn_of_other_stores(path)
    return removed


def _client_columns_of(path: str) -> tuple[str, ...]:
    return client_columns(RunDirectory(path).read_manifest().facts.client) if is_run(path) else ()


def _delete_unfinished(copy: str) -> None:
    """Deletes a half-built copy of the data. It holds clients' rows, and no run has read it."""
    # An attempt clears away the files of dead attempts, so an empty one is enough.
    with attempts.driven(copy):
        pass


def _redact_manifest(path: str, ids: Collection[str]) -> None:
    """Blanks out the paths in the run's manifest that are named after these clients."""
    if not is_run(path):
        return

    def redacted(saved: Any, is_data: bool = False) -> Any:
        if isinstance(saved, dict):
            return {key: redacted(value, key == "data") for key, value in saved.items()}
        if isinstance(saved, list):
            return [redacted(item, is_data) for item in saved]
        return FORGOTTEN if is_data and isinstance(saved, str) and mentions(saved, ids) else saved

    RunDirectory(path).read_manifest()  # This refuses a run in a newer format.
    manifest = tfrecord.read_message(pb.RunManifest, file := files.join(path, MANIFEST))
    before = [json.loads(text or "null") for text in (manifest.spec, manifest.notes)]
    if (after := redacted(before)) != before:
        manifest.spec, manifest.notes = map(json.dumps, after)
        tfrecord.write_message(file, manifest)


def _clear_error(path: str, ids: Collection[str]) -> None:
    """Blanks out the run's stored error message if it names one of these clients."""
    try:
        with files.open_read(file := files.join(path, OUTCOME_FILE)) as stream:
            outcome = dict(json.load(stream))
    except (FileNotFoundError, TypeError, ValueError):
        return
    if mentions(str(outcome.get("error", "")), ids):
        files.write_atomic(file, json.dumps(outcome | {"error": FORGOTTEN}).encode())


def _tables_in(folder: str, passed_over: Collection[str] = _OWN_FOLDERS) -> Iterator[str]:
    """Yields the tables that `evaluate` and `predict` wrote, and deletes any partial files."""
    for name in files.list_names(folder):
        path = files.join(folder, name)
        if name in passed_over or os.path.islink(path):
            continue
        if files.is_partial(name):
            files.delete([path])
        elif tables.is_table_name(name) and not os.path.isdir(path):
            if tables.is_results(path):
                yield path
            else:
                _log.warning("beamfed did not write %s, so it is left as it is.", path)
        elif is_store(path):
            _log.warning("%s is a store of its own. Forget the clients there too.", path)
        else:
            yield from _tables_in(path, ())


def _warn_of_other_stores(path: str) -> None:
    facts, copy = RunDirectory(path).read_manifest().facts, files.join(path, _COPIES[0])
    stores = [name for name in (facts.data, facts.test_store) if name and is_store(name)]
    for store in dict.fromkeys(map(files.absolute, stores)):
        if store != copy:
            _log.warning("The run has read the store %s. Forget the clients there too.", store)
    if facts.data not in stores and not is_store(copy):
        _log.warning("The run has no copy of %s. Forget the clients there too.", facts.data)
