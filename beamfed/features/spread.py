"""How a metric varies across clients, in memory that does not grow with their number."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from beamfed.features.objective import Objective
from beamfed.federated.aggregations import federated_max, federated_sum
from beamfed.federated.placed import federated_map
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.records.tensors import Array

PREFIX = "_spread"  # Metrics with this prefix are kept in a commit, but left out of the history.
_STEPS = 200
# An error has no upper bound, so its grid is geometric: from 2**-10 to 2**6 label deviations.
_LOWEST_OCTAVE, _OCTAVES = -10, 16
_QUANTILES = {"p10": 0.1, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9}


def gather(objective: Objective, totals: Any) -> Any:
    """Aggregates the clients' main metric into a histogram, moments and extremes at the server.

    `totals` are at the clients. Each client that has an example counts once, whatever its size.
    """
    if not objective.metric:
        return {}

    def own(totals: Any) -> dict[str, Any]:
        metric = objective.metrics(totals)[objective.metric]
        counted = ops.isfinite(metric)
        value = place = ops.where(counted, metric, 0)
        if unit := objective.error_unit:
            place = (ops.log2(value / unit) - _LOWEST_OCTAVE) / _OCTAVES
        step = ops.cast(ops.round(ops.clip(place, 0, 1) * _STEPS), np.int32)
        counts = ops.one_hot(step, _STEPS + 1, np.int32) * ops.cast(counted, np.int32)
        return {
            "sums": {"counts": counts, "sum": value, "squares": value * value},
            "extremes": ops.where(counted, ops.stack([-metric, metric]), -np.inf),
        }

    each: Value = federated_map(own, totals)
    return federated_map(
        lambda sums, extremes: {**sums, "min": -extremes[0], "max": extremes[1]},
        (federated_sum(each["sums"]), federated_max(each["extremes"])),
    )


def summarize(objective: Objective, gathered: Mapping[str, Any]) -> dict[str, float]:
    """Returns the statistics of what `gather` found, or {} if no client counted.

    The quantiles are within half a step of the histogram from NumPy's. The other values are exact.
    """
    running = np.cumsum(gathered["counts"])
    if not (clients := int(running[-1])):
        return {}
    low, high, mean = float(gathered["min"]), float(gathered["max"]), gathered["sum"] / clients
    values = _grid(objective, gathered)

    def quantile(share: float) -> float:
        rank = share * (clients - 1)
        ranks = [math.floor(rank), math.ceil(rank)]
        below, above = values[np.searchsorted(running, ranks, side="right")]
        return float(below + (above - below) * (rank % 1))

    return {
        "min": low,
        **{name: quantile(share) for name, share in _QUANTILES.items()},
        "max": high,
        "mean": float(mean),
        "deviation": float(max(gathered["squares"] / clients - mean**2, 0) ** 0.5),
    }


def ranking(objective: Objective, gathered: Mapping[str, Any]) -> list[tuple[float, float]]:
    """Returns the points of a step plot of the metric against the percentage of clients.

    The clients are in order of the metric, lowest first.
    """
    edges = 100 * np.cumsum([0, *gathered["counts"]]) / sum(gathered["counts"])
    values = _grid(objective, gathered)
    filled = np.flatnonzero(gathered["counts"])
    return [(float(edge), float(values[i])) for i in filled for edge in edges[i : i + 2]]


def _grid(objective: Objective, gathered: Mapping[str, Any]) -> Array:
    """Returns the value of the metric that each bin of the histogram stands for."""
    values = np.arange(_STEPS + 1) / _STEPS
    if unit := objective.error_unit:
        values = unit * 2 ** (_LOWEST_OCTAVE + values * _OCTAVES)
    return np.asarray(values.clip(gathered["min"], gathered["max"]))
