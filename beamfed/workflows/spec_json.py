"""Converts a run's spec to and from the JSON that the run's manifest holds.

Data is stored by its paths, and the user's code by its module and name. A value that has neither,
such as a DataFrame or a function of `__main__`, is only described. A spec with such a value cannot
be read back.
"""

import dataclasses
import importlib
import os
import sys
import sysconfig
from collections.abc import Mapping
from typing import Any

import numpy as np

from beamfed.data import builtin
from beamfed.data.dataset import Dataset, load, source_of
from beamfed.data.settings import Settings
from beamfed.errors import InputError
from beamfed.interop.imported import ImportedModel
from beamfed.interop.model_files import import_model
from beamfed.learning.parts import PARTS, fields_of
from beamfed.privacy.settings import Privacy
from beamfed.records import files
from beamfed.workflows.spec import ProcessSpec, RunSpec, TrainSpec

_COMMANDS: dict[str, type[RunSpec]] = {"train": TrainSpec, "run": ProcessSpec}
_BY_NAME = {part.name: kind for kind, part in PARTS.items()}
_NO_HOMES = ("__main__", "__mp_main__", "builtins")
_NOT_STORED = ("beam_flags",)  # Some of Beam's flags hold credentials.


def to_json(spec: RunSpec) -> dict[str, Any]:
    names = (f.name for f in dataclasses.fields(spec) if f.name not in _NOT_STORED)
    command = next(name for name, kind in _COMMANDS.items() if isinstance(spec, kind))
    found = {"command": command, **{name: encode(getattr(spec, name)) for name in names}}
    return found | {"process": _code(spec.process)} if isinstance(spec, ProcessSpec) else found


def from_json(saved: Mapping[str, Any]) -> RunSpec:
    """Returns the spec. It imports the modules that the spec names, so the spec must be trusted."""
    given = {name: decode(value) for name, value in saved.items() if name != "command"}
    return _COMMANDS[saved["command"]](**given)


def encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bool | int | float | str | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value) in (tuple, list, range, np.ndarray):
        return list(map(encode, value))
    if isinstance(value, Mapping):
        return {"map": _encode_each(value)}
    if isinstance(value, Privacy):
        return {"privacy": value.to_json()}
    if isinstance(value, Dataset) and (source := source_of(value)):
        settings = {f.name: getattr(value, f.name) for f in dataclasses.fields(Settings)}
        return {"data": list(map(_located, source)), "settings": _encode_each(settings)}
    if isinstance(value, ImportedModel) and value.file:
        return {"model_file": value.file}
    if type(value) in PARTS:
        return {"part": PARTS[type(value)].name, "fields": _encode_each(fields_of(value))}
    return {"described": "Dataset"} if isinstance(value, Dataset) else _code(value)


def _located(source: str) -> str:
    return source if builtin.is_named(source) else files.absolute(os.path.expanduser(source))


def reference_of(code: Mapping[str, str]) -> str:
    """Returns stored code as the command line names it: `MODULE:NAME` or `FILE:NAME`."""
    module, _, name = code["code"].partition(":")
    return f"{code.get('file', module)}:{name}"


def _code(value: Any) -> dict[str, str]:
    """Returns a reference to `value` by its top-level name in a module, or else a description.

    The module that defines the value is preferred to any that imports it.
    """
    modules = [*sys.modules.items()]
    modules.sort(key=lambda item: item[0] != getattr(value, "__module__", None))
    for home, module in modules:
        names = getattr(module, "__dict__", {}) if home not in _NO_HOMES else {}
        if name := next((n for n, found in [*names.items()] if found is value), None):
            return {"code": f"{home}:{name}", **_loose_file(home, names.get("__file__"))}
    return {"described": getattr(value, "__name__", type(value).__name__)}


def _loose_file(module: str, path: str | None) -> dict[str, str]:
    """Returns the path of a module that is neither installed nor in a package.

    Such a module could not be found again by its name alone.
    """
    installed = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    is_loose = path and os.path.basename(path) == f"{module}.py" and not path.startswith(installed)
    return {"file": os.path.abspath(path)} if path and is_loose else {}


def _encode_each(values: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): encode(value) for name, value in values.items()}


def decode(saved: Any) -> Any:
    match saved:
        case list():
            return tuple(map(decode, saved))
        case {"map": values}:
            return _decode_each(values)
        case {"privacy": settings}:
            return Privacy(**settings)
        case {"data": source, "settings": settings}:
            return load(source, **_decode_each(settings))
        case {"model_file": path}:
            return import_model(path)
        case {"part": name, "fields": fields}:
            kind = _BY_NAME[name]
            return kind(*(decode(fields[field]) for field in PARTS[kind].fields))
        case {"code": reference}:
            module, _, name = reference.partition(":")
            return getattr(importlib.import_module(module), name)
        case {"described": what}:
            raise InputError(f"This run's {what} has no path or module, so it was not stored.")
    return saved


def _decode_each(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {name: decode(value) for name, value in saved.items()}
