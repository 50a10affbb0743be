"""Notices when training cannot go well, or has not. A damaged commit has no metrics."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from beamfed.data.names import listing
from beamfed.data.store import Store
from beamfed.errors import JobError
from beamfed.learning.features import Features
from beamfed.learning.objectives import Classification
from beamfed.runtime.directory import Commit

_ROUNDS_OF_DIVERGENCE = 3
_GROWTH, _HUGE_LOSS = 100, 1e6  # a regression's label is standardized, so losses start near 1
_ADVICE = "Try a lower --client-lr or --server-lr, in a new --out."
_log = logging.getLogger(__name__)


def stop_if_diverged(commits: Sequence[Commit]) -> None:
    recent = [commit.metrics for commit in commits[-_ROUNDS_OF_DIVERGENCE:]]
    if len(recent) == _ROUNDS_OF_DIVERGENCE and all(
        metrics.get("train/dropped") and not metrics["train/examples"] for metrics in recent
    ):
        raise JobError(
            f"Every client's update was non-finite for {len(recent)} rounds, up to round "
            f"{commits[-1].round}. {_ADVICE}"
        )


def warn_if_diverging(history: Sequence[Mapping[str, Any]]) -> None:
    losses = [row["train/loss"] for row in history if row.get("train/loss")]
    if losses and losses[-1] > min(_GROWTH * losses[0], _HUGE_LOSS):
        _log.warning("Training diverged: the loss has reached %.3g. %s", losses[-1], _ADVICE)
    elif dropped := history[-1].get("train/dropped"):
        _log.warning("The last round dropped non-finite updates: %d. %s", dropped, _ADVICE)


def warn_of_other_labels(features: Features, store: Store, what: str) -> None:
    """Only on the terminal, since a private run's files take nothing from the summaries."""
    label = features.objective
    if isinstance(label, Classification):
        known = [name for name in label.classes if name not in label.absent]
        if others := sorted(set(store.column(label.column).summary.values) - set(known)):
            _log.warning(
                "%s has labels that are not among the model's classes (%s): %s. Their rows teach "
                "nothing, and count as wrong.",
                *(what, listing(known, 5), listing(others, 5)),
            )
