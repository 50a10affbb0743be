"""Reads new data for a trained model in the way that its training data was read."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from beamfed.data import builtin
from beamfed.data.dataset import Dataset, load, store_of
from beamfed.data.names import fold, listing, quote, with_fields
from beamfed.data.settings import TEXT_KINDS, client_columns, label_columns, label_setting
from beamfed.data.store import Column, Store
from beamfed.features.encodings import Category, Number, scale_in_words
from beamfed.features.fitted import Features
from beamfed.records.tensors import STRING

_log = logging.getLogger(__name__)


def client_defaults(features: Features, source: Any) -> dict[str, Any]:
    """Returns the arguments of `load` that find the clients of `source` as training did."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    is_path = hasattr(first, "__fspath__") or (
        isinstance(first, str) and not builtin.is_named(first)
    )
    return {"client_per_file": True} if features.client_per_file and is_path else {}


def for_model(source: Any, features: Features | None) -> Dataset:
    """Returns `source` as a `Dataset`, and warns of any settings that the model ignores."""
    if isinstance(source, Dataset):
        if features:
            warn_of_ignored(source, features)
        return source
    return load(source, **(client_defaults(features, source) if features else {}))


def warn_of_ignored(data: Dataset, features: Features) -> None:
    """Warns of each choice of columns, kinds or task that a trained model cannot follow."""
    inputs = [e.column for e in features.encodings] or features.columns
    used, objective = set(map(fold, inputs)), features.objective
    excluded = set(map(fold, with_fields(data.exclude, inputs)))
    labels = label_columns(data)
    chosen = {fold(n) for n in with_fields(data.features or (), inputs) if n not in labels}
    if (chosen - excluded and chosen - excluded != used) or used & excluded:
        _log.warning("The model reads %s, whatever `features` and `exclude` say.", listing(inputs))
    if (
        data.task
        and objective
        and data.task not in (p.kind for p in (objective, *objective.by_label))
    ):
        _log.warning("The model's task is %s, so `task=%r` is ignored.", objective.kind, data.task)
    if store_of(data) is None:  # A store's kinds were settled when it was built.
        _warn_of_other_kinds(data, features)


def _warn_of_other_kinds(data: Dataset, features: Features) -> None:
    kinds = {fold(name): kind for name, kind in _kinds_of(features).items()}
    others = set(map(fold, (*data.exclude, *client_columns(data.client))))
    for name, kind in data.columns.items():
        trained = kinds.get(fold(name))
        if trained is None and fold(name) not in others:
            _log.warning("The model does not read %r, so `columns` is ignored for it.", name)
        elif trained and kind not in trained:
            _log.warning(
                "The model reads %r as it did in training (%s), so `columns=%r` is ignored.",
                *(name, trained[0], {name: kind}),
            )


def _kinds_of(features: Features) -> dict[str, tuple[str, ...]]:
    """Maps each column to the values of `columns` that agree with how the model reads it."""
    kinds: dict[str, tuple[str, ...]] = {
        name: TEXT_KINDS if c.dtype == STRING else ("date",) if c.is_date else ("number",)
        for name, c in features.like.items()
    }
    for encoding in features.encodings:
        for kind in TEXT_KINDS:
            if encoding.kind.endswith(kind):  # as in "hashed category"
                kinds[encoding.column] = (kind,)
    for label in features.objective.by_label if features.objective else ():
        if label.known_labels is not None:
            kinds[label.column] += ("category",)
    return kinds


def warn_of_new_values(category: Category, counts: Mapping[str, int]) -> None:
    """Warns of the values of a category that training never saw.

    `counts` has the number of rows for each value. It may leave out values that are known.
    """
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


def far_dates(store: Store, features: Features) -> Iterator[tuple[Number, Column]]:
    """Yields the encoding and the column of each date whose mean is far from that of training."""
    for date in features.encodings:
        if isinstance(date, Number) and (column := store.column(date.column)).is_date:
            has_values = column.summary.missing < store.examples
            if has_values and date.is_outrun_by(column.summary.mean):
                yield date, column


def warn_of_far_dates(date: Number) -> None:
    _log.warning(
        "The dates of %r are far from those of training (%s), so the model's answers may be poor. "
        "If it is a timestamp, train again with that column in `exclude`.",
        *(date.column, scale_in_words(date.mean, date.deviation, date=True)),
    )


def quoted(names: Sequence[str]) -> str:
    return " and ".join(map(repr, names))


def predicted_columns(features: Features) -> list[str]:
    """Returns the label columns, or the column whose characters or tokens are predicted."""
    objective = features.objective
    return objective.labels or [part.column for part in objective.by_label] if objective else []


def aligned(
    data: Dataset, features: Features, names: Sequence[str], label: Sequence[str] | None
) -> Dataset:
    """Returns the data set with the columns `names` and `label` in place of the user's choice."""
    predicted = predicted_columns(features)
    others = [name for name in label_columns(data) if fold(name) not in map(fold, predicted)]
    if predicted and others and not store_of(data):
        _log.warning("The model predicts %s, so %r is not its label.", quoted(predicted), others[0])
    is_settled = data.client or data.client_per_file or data.split_into
    return dataclasses.replace(
        data,
        client=data.client if is_settled else features.client,
        label=label_setting(label),
        task=None,
        features=tuple(name for name in names if name not in (label or ())),
        exclude=(),
        columns={},
        _expects_clients=data.client is not None,
    )
