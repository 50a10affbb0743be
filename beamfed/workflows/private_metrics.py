"""Test metrics with noise. Each is a mean over clients, so that all count equally."""

import math
from typing import Any

import numpy as np

from beamfed.data.store import Store
from beamfed.errors import InputError
from beamfed.features.fitted import Features
from beamfed.features.objective import Objective
from beamfed.features.scoring import metrics_of
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.placed import federated_map
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.privacy import intervals
from beamfed.privacy.answers import Allowance, Spending
from beamfed.records.tensors import Array
from beamfed.workflows.ledgers import unit_of

_MOST_ERROR = 2.0  # A client's RMSE is clipped to this many deviations of the label.


def pay(spending: Spending, what: str, features: Features, store: Store) -> Allowance:
    """Checks that private metrics are possible for this model and data, and spends the epsilon."""
    _bounds_of(features.objective)
    if store.manifest.arbitrary_clients:
        raise InputError(
            "Private metrics protect each client, and the test data names none. Give `client=COL` "
            "or `client_per_file=True`."
        )
    return spending.pay(what, unit_of(store), store.clients)


def _bounds_of(objective: Objective | None) -> dict[str, float]:
    """Returns the metrics that have a private form, each with the bound on one client's value."""
    if objective is None or not objective.metric:
        raise InputError("Private test metrics need a model with a label. Leave out `epsilon`.")
    unit, classes = objective.error_unit, objective.outputs or 2**16
    main = _MOST_ERROR * unit if unit else 1.0
    return {"loss": len(objective.by_label) * max(2 * math.log(classes), 2), objective.metric: main}


def gather(objective: Objective, totals: Any) -> Any:
    """Returns the sums of the clients' metrics, each scaled to [-1, 1], and the client count."""

    def terms(own: Any) -> Value:
        metrics, found = metrics_of(objective, own), []
        for name, bound in _bounds_of(objective).items():
            x = ops.cast(metrics[name], np.float64)
            if name == objective.metric and objective.error_unit:
                x, bound = x * x, bound**2  # The mean is taken over squared errors.
            worst = 1.0 if name == "loss" or objective.error_unit else 0.0
            found.append(2 * ops.where(ops.isnan(x), worst, ops.clip(x / bound, 0, 1)) - 1)
        return ops.where(own["examples"] > 0, ops.stack([*found, np.float64(1)]), 0)

    return federated_sum(federated_map(terms, totals))


def released(objective: Objective, gathered: Array, allowance: Allowance) -> dict[str, Any]:
    """Adds noise to the result of `gather`, and returns the metrics with their intervals."""
    deviation = allowance.noise * math.sqrt(len(gathered))
    *sums, clients = allowance.add_noise(gathered, deviation)
    figures = {}
    for (name, bound), summed in zip(_bounds_of(objective).items(), sums, strict=True):
        mean = intervals.mean(summed, clients, deviation).scaled(1 / 2, 1 / 2)
        is_squared = name == objective.metric and objective.error_unit
        figures[name] = (mean.root() if is_squared else mean).scaled(bound)
    return {
        **{name: figure.value for name, figure in figures.items()},
        "intervals": {name: [figure.low, figure.high] for name, figure in figures.items()},
        "privacy": allowance.summary,
    }
