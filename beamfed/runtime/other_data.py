"""Data for a model that is already trained, read as its training data was."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from beamfed.data import builtin
from beamfed.data.dataset import Dataset, load
from beamfed.data.names import fold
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
        return source
    return load(source, **(client_defaults(features, source) if features else {}))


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
