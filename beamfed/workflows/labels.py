"""Notices data whose labels are not among the model's classes.

The findings are only logged, because they come from the store's summaries, and nothing from those
may reach a private run's files.
"""

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np

from beamfed.data.by_rule import View
from beamfed.data.names import listing
from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.features.fitted import Features
from beamfed.features.objective import Objective

_log = logging.getLogger(__name__)


def warn_of_others(features: Features, store: Store, what: str) -> None:
    """Warns of labels that the model does not know. `what` names the data in the warning."""
    for label, others, _ in _unknown_values(features, store):
        _log.warning(
            "%s has labels that are not among the model's classes (%s): %s. %s",
            *(what, listing(label.known_labels or (), 5), listing(sorted(others), 5)),
            label.unknown_labels,
        )


def check_test_data(features: Features, store: Store) -> None:
    """Refuses test data on which most answers would be wrong whatever the model learnt."""
    for label, others, total in _unknown_values(features, store):
        if 2 * sum(others.values()) > total:
            raise InputError(
                f"Most of the test data has labels that training does not. Training has: "
                f"{listing(label.known_labels or (), 10)}. The test data has: "
                f"{listing(sorted(others), 10)}. Spell them alike in both."
            )


def _unknown_values(
    features: Features, store: Store
) -> Iterator[tuple[Objective, dict[str, int], int]]:
    """Yields each label that has unknown values, their counts, and the count of all its values."""
    for label in features.objective.by_label if features.objective else ():
        if (known := label.known_labels) is None:
            continue
        column, counts = store.column(label.column), Counter[str]()
        summary, names = column.summary, np.array(column.summary.values, object)
        if features.by_rule and not (summary.name_lists or column.is_date):
            read = View.of(column, "name", features.by_rule, known)(names)
            names = np.where(read == "", names, read)
        for name, count in zip(names, summary.counts, strict=True):
            counts[name] += count
        if others := {name: counts[name] for name in counts.keys() - set(known)}:
            yield label, others, sum(summary.counts)
