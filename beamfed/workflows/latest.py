"""`latest:PATTERN`, which names the newest finished run among the folders that match."""

import dataclasses
import fnmatch
import logging
import os
import re
from collections.abc import Iterator
from typing import TypeVar

from beamfed.errors import InputError
from beamfed.records import files
from beamfed.runs import outcome
from beamfed.runs.directory import is_run
from beamfed.runs.stored import StoredRun
from beamfed.workflows.spec import RunSpec
from beamfed.workflows.study_folder import refuse_study

PREFIX = "latest:"
_WILDCARD = re.compile(r"[*?\[]")
_log = logging.getLogger(__name__)
_Spec = TypeVar("_Spec", bound=RunSpec)


def with_starting_run(spec: _Spec) -> _Spec:
    """Returns the spec with any `latest:PATTERN` in `init_from` replaced by a run's path."""
    return dataclasses.replace(spec, init_from=starting_run(spec.init_from, spec.out))


def starting_run(given: files.PathLike | None, out: files.PathLike) -> files.PathLike | None:
    """Returns the run that `init_from` means. A run that has begun keeps its recorded choice."""
    if is_run(out):
        if not _is_latest(given):
            return given
        recorded: str | None = StoredRun(out).manifest.settings.get("init_from")
        return recorded
    found = named_run(given, beside=out)
    if found is None and given is not None:
        _log.warning("No finished run matches %s yet, so this one starts from scratch.", given)
    return found


def named_run(given: files.PathLike | None, beside: files.PathLike) -> files.PathLike | None:
    """Returns the run that `given` names, either by its path or by `latest:PATTERN`.

    `beside` is the run that is asking, which a pattern never selects. The result is None if no
    finished run matches but `beside` does, since `beside` is then the first run of its series.
    """
    if not _is_latest(given):
        if given is not None:
            refuse_study(given)
        return given
    pattern = str(given).removeprefix(PREFIX)
    if not pattern or "**" in pattern:
        raise InputError(f"{PREFIX} takes a pattern with a * for each folder, as in latest:runs/*.")
    fixed, wild = _split(pattern if files.is_remote(pattern) else os.path.expanduser(pattern))
    others = [path for path in _matching(fixed, wild) if _real(path) != _real(beside)]
    times = zip(files.map_requests(fixed, _time_finished, others), others, strict=True)
    if finished := [(time, path) for time, path in times if time is not None]:
        return max(finished)[1]
    inner = _real(beside).removeprefix(files.join(_real(fixed), "")).split("/")
    if len(inner) != len(wild) or not all(map(fnmatch.fnmatchcase, inner, wild)):
        raise InputError(
            f"No finished run matches {given}. The pattern does not match {beside} either, so "
            "this is not the first run of its series. Check the pattern."
        )
    return None


def _is_latest(given: files.PathLike | None) -> bool:
    return isinstance(given, str) and given.startswith(PREFIX)


def _split(pattern: str) -> tuple[str, list[str]]:
    """Returns the folder before the first wildcard, and the rest of the pattern, name by name."""
    names = pattern.rstrip("/").split("/")
    first = next((at for at, name in enumerate(names) if _WILDCARD.search(name)), len(names) - 1)
    return files.absolute("".join(f"{name}/" for name in names[:first])), names[first:]


def _matching(folder: str, patterns: list[str]) -> Iterator[str]:
    for name in files.list_names(folder):
        if fnmatch.fnmatchcase(name, patterns[0]):
            path = files.join(folder, name)
            yield from _matching(path, patterns[1:]) if patterns[1:] else [path]


def _real(path: files.PathLike) -> str:
    path = files.absolute(path)
    return path if files.is_remote(path) else os.path.realpath(path)


def _time_finished(path: str) -> float | None:
    """Returns the time of a finished run's last round, or None for any other folder.

    That time does not change when the command of a finished run is repeated.
    """
    try:
        if is_run(path) and outcome.status_of(path) == "finished":
            return outcome.last_progress(path, outcome.Outcome())
    except InputError as error:
        _log.warning("%s is passed over. %s", path, error)
    return None
