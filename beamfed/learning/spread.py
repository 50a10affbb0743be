"""How a metric varies across clients, in memory that does not grow with their number."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from beamfed.federated.aggregations import federated_max, federated_min, federated_sum
from beamfed.federated.placed import federated_map, federated_zip
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.learning.objectives import Objective, Regression
from beamfed.records.tensors import Array

PREFIX = "_spread"  # of the metrics that a commit keeps and the history leaves out
_STEPS = 200
# An error has no upper bound, so its grid is geometric: from 2**-10 to 2**6 label deviations.
_LOWEST_OCTAVE, _OCTAVES = -10, 16
_QUANTILES = {"p10": 0.1, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9}


def gather(objective: Objective, totals: Any) -> Any:
    """From the totals at the clients to a histogram and moments at the server.

    Each client that has an example counts once, whatever its size.
    """

    def own(totals: Any) -> dict[str, Any]:
        metric = objective.metrics(totals)[objective.metric]
        counted = ops.isfinite(metric)
        value = place = ops.where(counted, metric, 0)
        if isinstance(objective, Regression):
            place = (ops.log2(value / objective.deviation) - _LOWEST_OCTAVE) / _OCTAVES
        step = ops.cast(ops.round(ops.clip(place, 0, 1) * _STEPS), np.int32)
        counts = ops.one_hot(step, _STEPS + 1, np.int32) * ops.cast(counted, np.int32)
        return {
            "sums": {"counts": counts, "sum": value, "squares": value * value},
            "min": ops.where(counted, metric, np.inf),
            "max": value,
        }

    each: Value = federated_map(own, totals)
    sums = federated_sum(each["sums"])
    return federated_zip(
        {
            **{name: sums[name] for name in ("counts", "sum", "squares")},
            "min": federated_min(each["min"]),
            "max": federated_max(each["max"]),
        }
    )


def grid(objective: Objective) -> Array:
    """The value of the metric that each of the histogram's counts is nearest to."""
    places = np.linspace(0, 1, _STEPS + 1)
    if isinstance(objective, Regression):
        return np.asarray(objective.deviation * 2 ** (_LOWEST_OCTAVE + places * _OCTAVES))
    return places


def summarize(objective: Objective, gathered: Mapping[str, Any]) -> dict[str, float]:
    """The quantiles are on the grid, and the rest is exact. Empty if no client counted."""
    running = np.cumsum(gathered["counts"])
    if not (clients := int(running[-1])):
        return {}
    low, high, mean = float(gathered["min"]), float(gathered["max"]), gathered["sum"] / clients
    values = grid(objective).round(12).clip(low, high)
    return {
        "min": low,
        **{n: float(values[np.searchsorted(running, q * clients)]) for n, q in _QUANTILES.items()},
        "max": high,
        "mean": float(mean),
        "deviation": float(max(gathered["squares"] / clients - mean**2, 0) ** 0.5),
    }
