"""Notices when training has diverged. A damaged commit has no metrics, so it is skipped."""

import logging
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beamfed.errors import DivergedError
from beamfed.runs.history import Commit, History

Metrics = Mapping[str, Any]
_RECENT_ROUNDS = 3
_GROWTH = 100
# A cross-entropy, or the squared error of a standardized label, starts within this range.
_USUAL_FIRST_LOSS = (1, 10)
_HUGE_LOSS = 1e9  # A single outlying row cannot explain a loss above this.
_ADVICE = "Try a lower `client.rate` or `server.rate`, in a new `out`."
_log = logging.getLogger(__name__)


def screen(state: Sequence[Any] | None, metrics: Metrics) -> dict[str, Any]:
    """Checks a round before it is committed, and returns the metrics that may be committed.

    `state` is the round's new state, or None after an evaluation. A state that is not finite raises
    `DivergedError`.
    """
    for leaf in map(np.asarray, state or ()):
        if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
            raise DivergedError(
                f"Training diverged: the model is not finite, so this round is not kept. {_ADVICE}"
            )
    kept = dict(metrics)
    if kept.get("train/examples") == 0:
        # The mean over no examples is 0, which would look like a perfect fit.
        kept.pop("train/loss", None)
    for name, value in metrics.items():
        side = name.partition("/")[0]
        if side in ("train", "test") and isinstance(value, float) and not math.isfinite(value):
            del kept[name]
            # If the model knows none of the labels, the loss is NaN and the accuracy is 0. That is
            # not an overflow.
            is_undefined = math.isnan(value) and metrics.get(f"{side}/accuracy") == 0
            if name == f"{side}/loss" and not is_undefined:
                kept[f"{side}/overflowed"] = 1
    return kept


def stop_if_hopeless(commit: Commit, history: History) -> None:
    """Raises if all clients were dropped in several rounds in a row, to save the later rounds."""
    if commit.round < _RECENT_ROUNDS or not _dropped_all(commit.metrics):
        return
    earlier = history.read_span(range(commit.round - _RECENT_ROUNDS + 1, commit.round))
    if all(_dropped_all(each.metrics) for each in earlier):
        raise DivergedError(
            f"Training diverged: every client's update was non-finite for {_RECENT_ROUNDS} rounds "
            f"in a row, up to round {commit.round}. {_ADVICE}"
        )


def check_ending(history: Sequence[Metrics], has_usual_loss: bool) -> None:
    """Raises if a run had diverged when it ended.

    `has_usual_loss` is False for k-means and for a user's own loss, whose normal size we do not
    know. The size of the loss is then not judged.
    """
    last = history[-1]
    if _dropped_all(last):
        cause = "every client's update was non-finite in the last round"
    elif last.get("train/overflowed") or last.get("test/overflowed"):
        cause = "the loss is no longer finite"
    elif has_usual_loss and (loss := _blown_up_loss(history)):
        cause = f"the loss has reached {loss:.3g}"
    else:
        if dropped := last.get("train/dropped"):
            _log.warning("The last round dropped non-finite updates: %d. %s", dropped, _ADVICE)
        _warn_if_idle(history)
        return
    raise DivergedError(f"Training diverged: {cause}. {_ADVICE}")


def _warn_if_idle(history: Sequence[Metrics]) -> None:
    """Warns of a run that ended without error, but did not do what its settings suggest."""

    def was_never(name: str) -> bool:
        return {row[name] for row in history if name in row} == {0}

    if was_never("train/examples"):
        is_late = any(row.get("train/late") for row in history)
        advice = " Clients were late: raise `deadline`." if is_late else ""
        _log.warning("No client reported in any round, so the model is as it began.%s", advice)
        return
    if was_never("train/attackers"):
        _log.warning(
            "No attacker took part. Each client is an attacker with the probability `attackers`, "
            "so among few clients there may be none. Raise it, or try another `seed`."
        )
    if history[-1].get("test/recall") == 0 and "test/precision" not in history[-1]:
        _log.warning(
            "No class has a probability above a half in any test row, so F1 is 0. Rare classes "
            "take more `rounds`. Evaluate the run to see its AUC, which needs no threshold."
        )


def _dropped_all(metrics: Metrics) -> bool:
    return bool(metrics.get("train/dropped")) and not metrics["train/examples"]


def _blown_up_loss(history: Sequence[Metrics]) -> float | None:
    """Returns the last loss if it has grown far beyond the first one, and otherwise None."""
    worst: float = max(history[-1].get(name, 0.0) for name in ("train/loss", "test/loss"))
    if worst > _HUGE_LOSS:
        return worst
    losses: list[float] = [row["train/loss"] for row in history if "train/loss" in row]
    if not losses:
        return None
    limit = _GROWTH * float(np.clip(losses[0], *_USUAL_FIRST_LOSS))
    # One cohort may just hold an outlier, so a high loss must last, or show in the test loss too.
    lasting = statistics.median_high(losses[-_RECENT_ROUNDS:])
    confirmed = min(losses[-1], history[-1].get("test/loss", 0.0))
    return losses[-1] if min(losses[-1], max(lasting, confirmed)) > limit else None
