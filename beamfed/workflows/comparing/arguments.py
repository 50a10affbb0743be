"""`compare`, which builds a study's spec from its arguments and runs the study."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from beamfed.data.dataset import Dataset, as_dataset
from beamfed.data.store import Store
from beamfed.errors import InputError, suggest
from beamfed.learning.algorithm import Algorithm
from beamfed.learning.fedavg import FedAvg, fedavg
from beamfed.learning.parts import setting_of
from beamfed.privacy.settings import Privacy
from beamfed.records import files
from beamfed.workflows.comparing.running import run_study
from beamfed.workflows.comparing.study import Study
from beamfed.workflows.comparing.variants import (
    USUAL_SEEDS,
    StudySpec,
    Variant,
    combinations,
    naming,
)
from beamfed.workflows.progress import Watchers
from beamfed.workflows.spec import TrainSpec

_OF_TRAIN = {field.name for field in dataclasses.fields(TrainSpec)} - {"data", "out"}
_OF_PRIVACY = {field.name for field in dataclasses.fields(Privacy)}
_AMOUNTS = ("epsilon", "noise_multiplier")
_OF_FEDAVG = (
    *("model", "client", "server", "client_lr", "server_lr"),
    *("epochs", "batch_size", "local_steps", "weighting", "dropout"),
)


def compare(
    algorithm: Algorithm | Mapping[str, Algorithm] | Callable[..., Algorithm],
    data: Dataset | Store | Callable[..., Dataset | Store],
    *,
    out: files.PathLike,
    vary: Mapping[str, Iterable[Any] | Mapping[str, Any]] | None = None,
    seeds: int = USUAL_SEEDS,
    progress: Watchers = None,
    **settings: Any,
) -> Study:
    """Trains each combination of `vary` with each seed, beside a pooled and a local baseline.

    The same call resumes an unfinished study, and a call with more values or seeds extends it.

    Args:
      algorithm: An algorithm, a dict of algorithms by name, or a function that makes an algorithm
        from the varied settings.
      data: What `bf.load` returns, a store, or a function that makes either from the varied
        settings.
      out: The study's folder.
      vary: The values of each setting, as a list, or as a dict that names them. A setting is a
        parameter of one of those two functions, an argument of `train` or of `bf.Privacy`, or one
        of `model`, `client`, `server`, `client_lr`, `server_lr`, `epochs`, `batch_size`,
        `local_steps`, `weighting` and `dropout`. An `epsilon` of None means no privacy.
      seeds: The number of seeds, which count up from `seed`.
      progress: As in `train`. The dict that a function gets also has the row's `name` and the
        `seed`.
      **settings: Other arguments of `train`, which apply to every run.
    """
    if unknown := settings.keys() - _OF_TRAIN:
        name = min(unknown)
        raise InputError(f"compare has no argument {name!r}.{suggest(name, _OF_TRAIN)}")
    if not isinstance(vary, Mapping | None):
        raise InputError(f"`vary` is a dict, such as {{'client_lr': [0.03, 0.1]}}, not {vary!r}.")
    varied = {"algorithm": algorithm} if isinstance(algorithm, Mapping) else {}
    named = {
        str(key).replace("_", "-"): _named(key, values)
        for key, values in {**varied, **(vary or {})}.items()
    }
    variants = []
    for pairs in combinations(named):
        labels = {key: label for key, (label, _) in pairs.items()}
        values = {key.replace("-", "_"): value for key, (_, value) in pairs.items()}
        with naming(labels):
            given = _arguments({"algorithm": algorithm, "data": data, **settings}, values)
            choosing = given.pop("keep_best", None), given.pop("patience", None)
            variants.append(Variant.of(labels, TrainSpec(out=out, **given), *choosing))
    return run_study(StudySpec(out, variants, seeds), progress)


def _named(key: str, values: Any) -> list[tuple[Any, Any]]:
    """Returns a pair for each value of one setting: its label in the table, and the value."""
    if isinstance(values, Mapping):
        return [(str(name), value) for name, value in values.items()]
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"`vary` takes a list of values for {key!r}, not {values!r}.")
    plain = [value.item() if isinstance(value, np.generic) else value for value in values]
    if any(hasattr(value, "bind") for value in plain):
        raise InputError("Name the algorithms in `vary`, as in {'avg': bf.fedavg(model), ...}.")
    return [(_label(value), value) for value in plain]


def _label(value: Any) -> Any:
    found = setting_of(tuple(value) if isinstance(value, list) else value)
    return ",".join(map(str, found)) if isinstance(found, list) else found


def _arguments(given: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `train` for one combination of the varied `values`."""
    if "algorithm" in values:
        given["algorithm"] = values.pop("algorithm")
    taken: set[str] = set()
    for name in ("algorithm", "data"):
        if callable(make := given[name]) and not hasattr(make, "bind"):
            own = values.keys() & inspect.signature(make).parameters.keys()
            given[name] = _called(name, make, {key: values[key] for key in own})
            taken |= own
    left = {key: value for key, value in values.items() if key not in taken}
    given |= {key: left.pop(key) for key in _OF_TRAIN & left.keys()}
    if private := {key: left.pop(key) for key in _OF_PRIVACY & left.keys()}:
        given["privacy"] = _privacy(given.get("privacy"), private)
    # Rates are set last, so that they apply to an optimizer that is varied too.
    for key in sorted(left, key=lambda key: key.endswith("_lr")):
        given["algorithm"] = _changed(given["algorithm"], key, left[key])
    return given | {"data": as_dataset(given["data"])}


def _called(name: str, make: Callable[..., Any], values: Mapping[str, Any]) -> Any:
    try:
        inspect.signature(make).bind(**values)
    except TypeError as error:
        raise InputError(f"`vary` must give what the {name}'s function takes: {error}.") from None
    return make(**values)


def _privacy(usual: Privacy | None, changes: dict[str, Any]) -> Privacy | None:
    if changes.keys() & _AMOUNTS:
        changes = dict.fromkeys(_AMOUNTS) | changes
        if all(changes[name] is None for name in _AMOUNTS):
            return None
    return replace(usual, **changes) if isinstance(usual, Privacy) else Privacy(**changes)


def _changed(algorithm: Any, key: str, value: Any) -> FedAvg:
    """Returns the algorithm with one setting changed."""
    if key not in _OF_FEDAVG or not isinstance(algorithm, FedAvg):
        hint = suggest(key, {*_OF_FEDAVG, *_OF_TRAIN, *_OF_PRIVACY} - {key})
        raise InputError(
            f"`vary` cannot set {key!r} here.{hint} To vary anything else, give a function of it "
            "in place of the algorithm or the data."
        )
    if key.endswith("_lr"):
        key = key.removesuffix("_lr")
        if not hasattr(optimizer := getattr(algorithm, key), "rate"):
            raise InputError(f"The {key}'s optimizer has no rate for `vary` to set.")
        value = replace(optimizer, rate=value)
    changed = replace(algorithm, **{key: value})
    if key == "client" or (key == "model" and algorithm._automatic_rate):
        # The default rate depends on the model, so `fedavg` must choose it again.
        client: Any = changed.client
        made = fedavg(
            changed.model, client=value if key == "client" else replace(client, rate=None)
        )
        changed = replace(changed, client=made.client, _automatic_rate=made._automatic_rate)
    return changed
