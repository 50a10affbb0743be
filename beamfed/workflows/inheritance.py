"""What a training run takes from the run of `init_from`: its features and its state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from beamfed.data.dataset import Dataset
from beamfed.data.names import fold
from beamfed.data.settings import covering_fields, label_columns, label_setting
from beamfed.data.store import Store, is_store
from beamfed.data.testing import with_training_split
from beamfed.errors import InputError
from beamfed.features.fitted import Features
from beamfed.graph import tracing
from beamfed.graph.net import Model
from beamfed.learning import models
from beamfed.learning.algorithm import Algorithm, Program
from beamfed.learning.parts import setting_of
from beamfed.records import files
from beamfed.runs.directory import is_run
from beamfed.runs.manifest import Facts
from beamfed.runs.stored import StoredRun
from beamfed.workflows.other_data import predicted_columns, quoted, warn_of_ignored
from beamfed.workflows.starting import GetStore


def inherited_features(facts: Facts, data: Dataset, algorithm: Algorithm) -> Features:
    """Returns the earlier run's features, and refuses settings that contradict them."""
    if (features := facts.features) is None:
        raise InputError(
            "`init_from` takes a run that `beamfed train` made, and this run was made in another "
            "way."
        )
    if algorithm.labelled != (features.objective is not None):
        raise InputError("`init_from` cannot go between k-means and a model. Leave it out.")
    labels, given = predicted_columns(features), label_columns(data)
    if labels and given and set(map(fold, given)) != set(map(fold, labels)):
        raise InputError(
            f"The run of `init_from` predicts {quoted(labels)}, not {quoted(given)}. "
            "Give that `label`."
        )
    data = covering_fields(data, features.columns)
    chosen = (name for name in features.columns if name not in labels)
    if left_out := [name for name in chosen if not _uses(data, name)]:
        raise InputError(
            f"The run of `init_from` reads the column {left_out[0]!r}, so this one must too. "
            "Leave out `features` and `exclude`."
        )
    warn_of_ignored(data, features)
    return features


def _uses(data: Dataset, name: str) -> bool:
    chosen = not data.features or fold(name) in map(fold, data.features)
    return chosen and fold(name) not in map(fold, data.exclude)


def partition_like(features: Features, data: Dataset, folder: str, get_store: GetStore) -> Store:
    """Builds a store with the earlier data's column types, whatever the new cells suggest."""
    data = with_training_split(data)
    if data.label is None and features.objective and features.objective.labels:
        data = dataclasses.replace(data, label=label_setting(features.objective.labels))
    like = None if is_store(data.name) else features.like
    store = get_store(data, folder, like=like)
    if store.manifest.arbitrary_clients:
        raise InputError(
            f"Say who the clients of {data.name} are, with `client=COL`, `client_per_file=True` or "
            "`split_into=N`, and choose another `out`."
        )
    return store


def built_in_model_of(*paths: files.PathLike) -> Model | None:
    """Returns the model of the first path that is a run, if it is built in with default sizes."""
    for path in filter(is_run, paths):
        stored = StoredRun(path).manifest.settings.get("model")
        usual = (getattr(models, name)() for name in models.__all__)
        return next((model for model in usual if setting_of(model) == stored), None)
    return None


def inherited_state(earlier: StoredRun, program: Program) -> dict[str, Any]:
    """Returns the first state of a run that starts from `earlier`.

    It has the earlier weights, and each other part of the earlier state that has the same name and
    type under the new algorithm. Rounds count from zero again, so that a schedule starts over.
    """
    found, fresh, weights = earlier.state(), program.state, earlier.weights()
    frozen = program.frozen.arrays if program.frozen else {}
    old, new = _shapes(weights), _shapes({**fresh["weights"], **frozen})
    for name in {**new, **old}:
        if old.get(name) != new.get(name):
            settings = earlier.manifest.settings
            model = settings.get("model") or f"{settings['clusters']} clusters"
            raise InputError(
                f"The weight {name!r} is {old.get(name, 'absent')} in {earlier.path}, and "
                f"{new.get(name, 'absent')} in this model. Give that run's model: {model}."
            )
    shared = (name for name in fresh if name in dict(found))
    same = (name for name in shared if tracing.type_of(found[name]) == tracing.type_of(fresh[name]))
    return {
        **fresh,
        **{name: found[name] for name in same if name != "round"},
        "weights": {name: weights[name] for name in fresh["weights"]},
    }


def _shapes(weights: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(tracing.type_of(weight)) for name, weight in weights.items()}
