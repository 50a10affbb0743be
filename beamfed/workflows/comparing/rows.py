"""Combines the trials of all seeds into one row of the study's table, as JSON."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from beamfed.runs.best import Choice
from beamfed.workflows.comparing.trials import UPLOADED, Trial
from beamfed.workflows.keeping_best import TEST

Row = dict[str, Any]
_MOST_NAMED = 5
_MOST_STEPS = 50
_TIE = 1e-6  # A relative tolerance, since equal means may differ in their last bits.


class Measure(NamedTuple):
    """The test metric that a study reports first."""

    name: str
    sign: int  # 1 if higher is better, and -1 if lower is


def over_seeds(values: Iterable[float]) -> dict[str, Any]:
    """Returns the values with their mean and sample standard deviation, which is 0 for one seed."""
    listed = list(values)
    deviation = statistics.stdev(listed) if len(listed) > 1 else 0.0
    return {"mean": statistics.fmean(listed), "std": deviation, "values": listed}


def best_of(candidates: Sequence[Sequence[Trial]], choice: Choice) -> int | None:
    """Returns the index of the candidate with the best validation mean. The first wins a tie."""
    means = {
        at: choice.sign * statistics.fmean(trial.reported[choice.metric] for trial in trials)
        for at, trials in enumerate(candidates)
        if all(choice.metric in trial.reported for trial in trials)
    }
    return max(means, key=means.__getitem__, default=None)


def row_of(trials: Sequence[Trial], measure: Measure, alone: Sequence[Trial] | None) -> Row:
    """Returns the row for these trials. `alone` has the local baseline's, to compare clients with.

    A metric is left out unless every seed has it, so that lucky seeds do not stand for all.
    """
    names = [name for name in _shared(t.reported for t in trials) if "/" in name]
    sent = [trial.reported.get(UPLOADED) for trial in trials]
    spent = [trial.privacy for trial in trials if trial.privacy]
    return {
        "metrics": {name: over_seeds(trial.reported[name] for trial in trials) for name in names},
        "rounds": [trial.round or None for trial in trials],
        "diverged": sum(trial.diverged for trial in trials),
        "test_examples": sum(score.examples for score in trials[0].clients.values()),
        UPLOADED: None if None in sent else statistics.fmean(x or 0 for x in sent),
        "privacy": dict(max(spent, key=lambda each: each["epsilon"])) if spent else None,
        "clients": _gains(trials, alone, measure.sign) if alone else None,
        "runs": [trial.run for trial in trials if trial.run],
        "curve": _curve(trials, TEST + measure.name),
    }


def _shared(mappings: Iterable[Mapping[Any, Any]]) -> list[Any]:
    first, *others = mappings
    return [key for key in first if all(key in other for other in others)]


def _curve(trials: Sequence[Trial], metric: str) -> list[dict[str, float]]:
    """Returns the metric's mean and deviation in each evaluated round that every seed reached."""
    by_round = [{p["round"]: p for p in trial.curve if metric in p} for trial in trials]
    curve = []
    for number in _shared(by_round):
        points = [each[number] for each in by_round]
        found = over_seeds(point[metric] for point in points)
        curve.append({"round": number, "mean": found["mean"], "std": found["std"]})
        if UPLOADED in points[0]:
            curve[-1][UPLOADED] = statistics.fmean(point[UPLOADED] for point in points)
    return curve


def _gains(trials: Sequence[Trial], alone: Sequence[Trial], sign: int) -> dict[str, Any] | None:
    """Compares each client's score with that of its own model. Both are means over the seeds."""
    found: list[dict[str, Any]] = []
    for client in _shared(trial.clients for trial in (*trials, *alone)):
        score, own = (
            sum(t.clients[client].value for t in each) / len(each) for each in (trials, alone)
        )
        if math.isfinite(score - own):
            gain = 0.0 if math.isclose(score, own, rel_tol=_TIE) else sign * (score - own)
            scores = {"score": score, "local": own, "gain": gain}
            found.append(
                {"client": client, "examples": alone[0].clients[client].examples, **scores}
            )
    if not found:
        return None
    found.sort(key=lambda each: (each["gain"], each["client"]))
    gains = [each["gain"] for each in found]
    steps = min(len(gains), _MOST_STEPS)
    return {
        "count": len(gains),
        "gain": sum(gain > 0 for gain in gains),
        "lose": sum(gain < 0 for gain in gains),
        "lose_most": [each for each in found[:_MOST_NAMED] if each["gain"] < 0],
        # We cut the sorted clients into `steps` equal parts, and take the middle gain of each.
        "ranking": [gains[(2 * at + 1) * len(gains) // (2 * steps)] for at in range(steps)],
    }
