"""Writes the job file that repeats a run, from the spec in the run's manifest."""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from beamfed.cli.commands import command_named
from beamfed.cli.jobs.algorithm_keys import algorithm_keys
from beamfed.cli.jobs.keys import key_of
from beamfed.cli.jobs.parameters import literal
from beamfed.data import builtin
from beamfed.data.settings import Settings
from beamfed.data.store import Store, is_store
from beamfed.errors import InputError
from beamfed.records import files
from beamfed.runs.stored import StoredRun
from beamfed.workflows import spec_json
from beamfed.workflows.scores import TEXT_FILE_OPTIONS

_Stored = Mapping[str, Any]
_Step = tuple[str, dict[str, Any]]
# Like Beam's flags, these settings only say how a run is computed, and do not change its result.
_LEFT_OUT = ("threads", "rounds_per_job", "retries", "detach")
_log = logging.getLogger(__name__)


def job_of(run: StoredRun) -> str:
    """Returns the text of a job file that repeats the run, or says why there can be none."""
    if (spec := run.manifest.spec) is None:
        raise InputError(f"{run.path} is from release 1, which did not record its job.")
    try:
        _check_all_is_named(spec)
        steps = [{name: _as_keys(name, given)} for name, given in _steps(run, dict(spec))]
    except InputError as error:
        raise InputError(f"No job file can make {run.path}. {error}") from None
    notes = []
    if run.round >= spec["rounds"]:
        notes.append(f"On the same data, it gives the state_sha256 {run.commits[-1].state_sha256}.")
        if spec["backend"] == "numpy":
            kernels = run.manifest.provenance.built_in_kernels
            how = "set BEAMFED_KERNELS=numpy" if kernels == "numpy" else "install with a C compiler"
            notes.append(f"That needs the run's kernels, {kernels}. To have them, {how}.")
    if doubts := list(_doubts(run, spec)):
        for doubt in doubts:
            _log.warning("%s", doubt)
        notes = doubts
    notes.append("Change 'out' for a second run. Beam's flags are not recorded.")
    is_printable = json.dumps(steps, ensure_ascii=False).isprintable()
    text = yaml.safe_dump({"steps": steps}, sort_keys=False, allow_unicode=is_printable, width=1000)
    return "".join(f"# {note}\n" for note in notes) + text


def _check_all_is_named(spec: _Stored) -> None:
    """Refuses a spec with data or code that it could only describe, and not name."""

    def described(value: Any, name: str) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and "described" in value:
            yield name, value["described"]
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from described(item, key)
        elif isinstance(value, list):
            for item in value:
                yield from described(item, name)

    for name, what in described(spec, ""):
        if name in ("data", "test"):
            raise InputError(f"Its `{name}` was in memory. Save it to a file, and train on that.")
        raise InputError(
            f"Its {name}, {what}, has no name in a module, as a lambda or a part of the main "
            "program has none. Define it at the top of a module, and import it from there."
        )


def _steps(run: StoredRun, spec: dict[str, Any]) -> Iterator[_Step]:
    command, data, seed = spec.pop("command"), spec.pop("data"), spec["seed"]
    read = _data_keys(data)
    if read.pop("seed", Settings.seed) != seed and _is_seeded(data):
        # A step has only one seed, and this run's rows were dealt to clients with a different one.
        store = files.join(run.path, "data")
        yield "partition", _data_keys(data) | {"out": store}
        read = {"data": store}
    given = {name: value for name, value in spec.items() if name not in _LEFT_OUT}
    given |= {
        "out": run.path,
        "rounds": max(spec["rounds"], run.round),
        "init_from": run.manifest.settings.get("init_from"),
    }
    if command == "run":
        read = {"process": spec_json.reference_of(given.pop("process"))} | read
    else:
        privacy = dict((given.pop("privacy") or {}).get("privacy", {}))
        given |= algorithm_keys(_with_clip(given.pop("algorithm"), privacy.pop("clip", None)))
        scales = (given.pop("scales") or {}).get("map", {})
        given["scale"] = [f"{name}={mean}:{spread}" for name, (mean, spread) in scales.items()]
        named = (given.pop("categories", None) or {}).get("map", {})
        given["categories"] = [f"{name}={','.join(_listed(x))}" for name, x in named.items()]
        given["labels"] = _listed(given["labels"])
        given["test"] = given["test"] and _test_source(given["test"], data, seed)
        given |= privacy
    yield command, read | given


def _data_keys(data: _Stored) -> dict[str, Any]:
    settings, usual = dict(data["settings"]), Settings()
    kinds = settings.pop("columns")["map"]
    given = {k: v for k, v in settings.items() if v != spec_json.encode(getattr(usual, k))}
    for name in given.keys() & {"features", "exclude"}:
        given[name] = _listed(given[name])
    return {"data": data["data"], **given, "kind": _listed([f"{k}={v}" for k, v in kinds.items()])}


def _is_seeded(data: _Stored) -> bool:
    return bool(data["settings"]["split_into"]) or builtin.is_named(data["data"][0])


def _listed(names: list[Any]) -> list[str]:
    """Returns the names as texts, and refuses any that a comma-separated flag cannot hold."""
    for name in map(str, names):
        if "," in name or name != name.strip():
            raise InputError(f"No flag can name {name!r}, for its comma or its outer spaces.")
    return list(map(str, names))


def _with_clip(algorithm: _Stored, norm: float | None) -> _Stored:
    """Adds the `clip` of `bf.Privacy` to the algorithm, as the aggregator that it stands for."""
    if norm is None or "fields" not in algorithm:
        return algorithm
    stack = list(algorithm["fields"]["aggregators"])
    ends_in_sum = bool(stack) and stack[-1].get("part") == "secure_sum"
    place = len(stack) - 1 if ends_in_sum else len(stack)  # A secure sum must stay last.
    stack.insert(place, {"part": "clip", "fields": {"norm": norm}})
    return {**algorithm, "fields": {**algorithm["fields"], "aggregators": stack}}


def _test_source(test: _Stored, data: _Stored, seed: int) -> str:
    """Returns the value for `--test`: one path, which is read with the training data's options."""
    first, *more = test["data"]
    if more:
        raise InputError("Its `test` is several paths. Partition them into one store.")
    ours, theirs = test["settings"], data["settings"]
    own = [n for n in TEXT_FILE_OPTIONS if ours[n] is not None and ours[n] != theirs[n]]
    if ours["split_into"] and not builtin.is_named(first):
        own.append("split_into")
    if builtin.is_named(first) and ours["seed"] != seed:
        own.append("seed")
    if own:
        raise InputError(f"Its `test` has a `{own[0]}` of its own. Partition it into a store.")
    return str(first)


def _as_keys(command: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Renames the settings to the command's keys, and leaves out those at their defaults."""
    parameters, keys = {p.name: p for p in command_named(command).params}, {}
    for name, value in given.items():
        if value is None or value in ([], ()):
            continue
        if name not in parameters:
            raise InputError(f"No flag of {command} sets its `{name}`.")
        is_off = value is False and not parameters[name].secondary_opts
        if not is_off and (value != parameters[name].default or name == "rounds"):
            keys[key_of(parameters[name])] = _written(value)
    return keys


def _written(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_written, value)) if len(value) > 1 else _written(value[0])
    return literal(value) if isinstance(value, str) else value


def _doubts(run: StoredRun, spec: _Stored) -> Iterator[str]:
    """Yields the reasons why the job would not give the same model again."""
    privacy = (spec.get("privacy") or {}).get("privacy")
    if privacy and not privacy.get("reproducible"):
        yield "This run is private. A second one has other noise, and spends the budget again."
    source = spec["data"]["data"][0]
    is_read_as_it_is = is_store(source) and not is_store(run.directory.file("data"))
    if is_read_as_it_is and Store(source).fingerprint != run.manifest.settings["data"]:
        yield "The store has changed since this run began, so a second one gives another model."
