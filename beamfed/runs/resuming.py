"""Checks that a command describes the same run as the one in its folder.

The settings must be the same. The traced plan may differ for two reasons. If the user's code
changed, the command is refused. If only beamfed changed, the run continues with its saved plan.
"""

import functools
import hashlib
import inspect
import json
import linecache
import logging
import os
import traceback
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from beamfed.errors import InputError
from beamfed.federated.computation import Computation
from beamfed.graph.frozen import FrozenWeights
from beamfed.graph.function import extension_ops
from beamfed.runs.directory import RunDirectory
from beamfed.runs.manifest import Provenance

_PACKAGE = Path(__file__).parent.parent
_TRACED_SETTINGS = ("initialize", "computation")
_DATA_SETTINGS = {"data": "the data", "test": "the test data"}
# Messages describe these settings in words, since they match no single parameter or flag.
_IN_WORDS = {
    "aggregators": "the stack of aggregators",
    "client": "the clients' optimizer",
    "columns": "the list of columns",
    "penalty": "the penalty",
    "privacy": "privacy",
    "server": "the server's optimizer",
}
_log = logging.getLogger(__name__)


def provenance_of(computations: Mapping[str, Computation]) -> Provenance:
    return Provenance(
        plan=_fingerprints(computations),
        kernels=_kernels(computations),
        user_code=_user_code(computations),
        library=_library(),
    )


def match(
    directory: RunDirectory,
    settings: Mapping[str, Any],
    computations: Mapping[str, Computation],
    initial_state: Callable[[], Sequence[Any]],
    frozen: Callable[[], FrozenWeights | None],
) -> Mapping[str, Computation]:
    """Returns the computations to resume with. Raises if the folder holds a different run."""
    changed = match_settings(directory, settings)
    before = directory.read_manifest().provenance
    if before.kernels != (kernels := _kernels(computations)):
        names = [name for name, code in before.kernels.items() if kernels.get(name) != code]
        _refuse(directory, f"the code of the op {', '.join(names or kernels)} changed")
    same_plan = not changed and before.plan == _fingerprints(computations)
    # The initial state is not compared, because the run that `init_from` names may have trained
    # further since.
    if same_plan and settings.get("init_from"):
        return computations
    if same_plan and _starts_alike(directory, initial_state):
        now = frozen()
        if now and not _are_alike(directory.frozen().arrays.values(), now.arrays.values()):
            _refuse(directory, "the frozen weights changed")
        return computations
    if before.library == _library():
        what = "the initial state" if same_plan else "what the model or process computes"
        _refuse(directory, f"{what} changed")
    if (code := _user_code(computations)) is None or code != before.user_code:
        _refuse(directory, "beamfed changed, and so may have your model or process")
    _log.warning("Another version of beamfed started this run. It goes on with its saved plan.")
    return {name: directory.read_computation(name) for name in computations if name in before.plan}


def match_settings(directory: RunDirectory, settings: Mapping[str, Any]) -> list[str]:
    """Raises if a user's setting has changed. Returns the traced settings that have changed."""
    saved, now = directory.read_manifest().settings, json.loads(json.dumps(settings))
    # A setting that only one of the two versions of beamfed has is a change only if it is on.
    changed = [
        key
        for key in {**now, **saved}
        if (saved[key] != now[key] if key in saved and key in now else saved.get(key, now.get(key)))
    ]
    if chosen := [key for key in changed if key not in _TRACED_SETTINGS]:
        _refuse(directory, "; ".join(_change(k, saved.get(k), now.get(k)) for k in chosen))
    return changed


def _refuse(directory: RunDirectory, difference: str) -> NoReturn:
    raise InputError(
        f"{directory.path} holds a run with other settings: {difference}. Give the same ones to "
        "go on, or start a new run in another `out`; `init_from` keeps what this one has learnt."
    )


def _change(key: str, before: Any, now: Any) -> str:
    if key in _DATA_SETTINGS and (_is_digest(before) and _is_digest(now)):
        return f"{_DATA_SETTINGS[key]} changed"
    if _is_digest(before) and _is_digest(now):
        return f"{key} changed"
    if isinstance(before, dict) and isinstance(now, dict):
        inner = [name for name in {**now, **before} if before.get(name) != now.get(name)]
        return "; ".join(
            _change(k if key == "privacy" else f"{key} {k}", before.get(k), now.get(k))
            for k in inner
        )
    name = _DATA_SETTINGS.get(key) or _IN_WORDS.get(key) or (f"`{key}`" if " " not in key else key)
    return f"{name} was {_shown(before)} and is now {_shown(now)}"


def _shown(value: Any) -> str:
    if value is None or value is False or value == []:
        return "off" if value is False else "none"
    if isinstance(value, list):
        more = f" and {len(value) - 12:,} more" if len(value) > 12 else ""
        return ",".join(map(_shown, value[:12])) + more
    return "given" if _is_digest(value) else "on" if value is True else str(value)


def _is_digest(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 64 and set(value) <= set("0123456789abcdef")


def _starts_alike(directory: RunDirectory, initial_state: Callable[[], Sequence[Any]]) -> bool:
    try:
        saved = directory.read_state(0)
    except (FileNotFoundError, InputError):
        return True
    saved = saved[:-1] if directory.read_manifest().has_client_states else saved
    return _are_alike(saved, [np.asarray(leaf) for leaf in initial_state()])


def _are_alike(saved: Collection[Any], now: Collection[Any]) -> bool:
    """Compares arrays to within rounding, since another CPU may draw different last bits."""
    return [a.shape for a in saved] == [a.shape for a in now] and all(
        np.all(a == b) or (a.dtype.kind == "f" and np.allclose(a, b, 1e-4, 1e-6, equal_nan=True))
        for a, b in zip(saved, now, strict=True)
    )


def _fingerprints(computations: Mapping[str, Computation]) -> dict[str, str]:
    return {name: comp.function.fingerprint for name, comp in computations.items()}


def _kernels(computations: Mapping[str, Computation]) -> dict[str, str]:
    """Returns a digest of the source of each user's op, since the plan holds only the op's name."""
    found = {}
    for op in (op for comp in computations.values() for op in extension_ops(comp.function)):
        try:
            assert op.kernel is not None
            source = inspect.getsource(op.kernel)
        except (OSError, TypeError):  # such as a ufunc
            source = ""
        found[op.name] = _digest([source.encode()])
    return found


def _user_code(computations: Mapping[str, Computation]) -> str | None:
    """Returns a digest of the user's traced source files, or None if one is unreadable."""
    # The nodes of a built-in part are located at the line that called beamfed. Those lines are left
    # out, since they are not part of the model.
    calls = {f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None)}
    places = {op.location for comp in computations.values() for op in comp.function.walk()}
    names = {place.rpartition(":")[0] for place in places - calls - {""}}
    sources = sorted("".join(linecache.getlines(name)).encode() for name in names)
    return _digest(sources) if all(sources) else None


@functools.cache
def _library() -> str:
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(_PACKAGE) for name in names)
    return _digest(Path(path).read_bytes() for path in sorted(paths) if path.endswith(".py"))


def _digest(pieces: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(pieces)).hexdigest()
