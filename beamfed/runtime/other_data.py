"""Data for a model that is already trained, read as its training data was."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from beamfed.data import builtin
from beamfed.data.dataset import Dataset, load
from beamfed.data.names import fold, listing, quote
from beamfed.learning.encodings import Category
from beamfed.learning.features import Features

_log = logging.getLogger(__name__)


def client_defaults(features: Features, source: Any) -> dict[str, Any]:
    """The arguments of `load` that find the clients of these files as training found its own."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    is_path = hasattr(first, "__fspath__") or (
        isinstance(first, str) and not builtin.is_named(first)
    )
    return {"client_per_file": True} if features.client_per_file and is_path else {}


def as_dataset(source: Any, features: Features | None) -> Dataset:
    if isinstance(source, Dataset):
        if features:
            _warn_of_ignored(source, features)
        return source
    return load(source, **(client_defaults(features, source) if features else {}))


def _warn_of_ignored(data: Dataset, features: Features) -> None:
    inputs = [e.column for e in features.encodings] or features.columns
    used, objective = set(map(fold, inputs)), features.objective
    chosen = {fold(n) for n in data.features or () if n != data.label and n not in data.exclude}
    if (chosen and chosen != used) or used & set(map(fold, data.exclude)):
        _log.warning("The model reads %s, whatever --features and --exclude say.", listing(inputs))
    if data.task and objective and data.task != objective.kind:
        _log.warning("The model's task is %s, so --task %s is ignored.", objective.kind, data.task)


def warn_of_new_values(category: Category, counts: Mapping[str, int]) -> None:
    """`counts` has the rows for each value of the column, or just for those that may be new."""
    known = {"", *category.values}
    if new := {value: count for value, count in counts.items() if value not in known}:
        _log.warning(
            "Rows whose %r training never saw, so that the model ignores the cell: %s, such as "
            "%s. It knows: %s.",
            category.column,
            f"{sum(new.values()):,}",
            quote(max(new, key=new.__getitem__)),
            listing(category.values, 5),
        )


def aligned(data: Dataset, features: Features, names: Sequence[str], label: str | None) -> Dataset:
    """With these columns in the place of any that the user chose."""
    predicted = features.objective and features.objective.column
    if predicted and data.label and fold(data.label) != fold(predicted) and not data._store:
        _log.warning("The model predicts %r, so %r is not its label.", predicted, data.label)
    is_settled = data.client or data.client_per_file or data.split_into
    return dataclasses.replace(
        data,
        client=data.client if is_settled else features.client,
        label=label,
        features=tuple(name for name in names if name != label),
        exclude=(),
        columns={},
    )
