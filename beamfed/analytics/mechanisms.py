"""The federated computations of private analytics. Each is one Gaussian mechanism.

`noise` is the noise's standard deviation over the most that one client can move the result, in
Euclidean norm. Whatever is done with their results costs no more privacy.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np

from beamfed.analytics.columns import hashed, present
from beamfed.analytics.tables import Table, federated_table
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.placed import federated_map
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.privacy.noise import add_gaussian_noise, secret_normal

FEW_CLIENTS = 5  # a value that so few hold is not revealed, whatever the epsilon
CAPACITY = 1 << 20  # a table that gave up entries would have no bounded sensitivity


def noised_sum(
    values: Any, summarize: Callable[[Value], Value], bound: float, noise: float, purpose: str
) -> Any:
    """The sum of what `summarize` makes of each client's values, shrunk to a norm of `bound`."""

    def contribution(x: Value) -> Value:
        vector = ops.cast(summarize(x), np.float64)
        return vector * (bound / ops.maximum(ops.sqrt((vector * vector).sum()), bound))

    total = federated_sum(federated_map(contribution, present(values)))
    return federated_map(lambda x: add_gaussian_noise(x, np.float64(noise * bound), purpose), total)


def common_values(values: Any, most: int, noise: float, delta: float, capacity: int) -> Any:
    """The `values` that many clients hold among their `most` commonest, with noisy `counts`.

    `capacity` is at least the number of clients times `most`.
    """

    def released(table: Table) -> dict[str, Value]:
        counts = ops.check(table.counts, table.loss == 0, "there are more clients than planned")
        draws = ops.take(secret_normal([capacity], "common"), ops.arange(ops.size(counts)), 0)
        noisy = ops.cast(counts, np.float64) + noise * math.sqrt(most) * draws
        passed = ops.flatnonzero(noisy > threshold(most, noise, delta))
        return {"values": ops.take(table.keys, passed, 0), "counts": ops.take(noisy, passed, 0)}

    chosen = federated_map(lambda x: _commonest(x, most), present(values))
    return federated_map(released, federated_table(chosen, "frequent", capacity))


def threshold(most: int, noise: float, delta: float) -> float:
    """The noise lifts any of a client's `most` rare values over it with probability `delta`."""
    return FEW_CLIENTS - noise * math.sqrt(most) * NormalDist().inv_cdf(delta / most)


def occupied_buckets(values: Any, most: int, noise: float) -> Any:
    """How many of `CAPACITY` hash buckets the clients' `most` commonest values fall into."""

    def released(table: Table) -> Any:
        occupied = ops.cast(ops.size(table.keys), np.float64)
        return add_gaussian_noise(occupied, np.float64(noise * most), "occupied")

    buckets = federated_map(lambda x: hashed(_commonest(x, most)) % CAPACITY, present(values))
    return federated_map(released, federated_table(buckets, "frequent", CAPACITY))


def _commonest(x: Value, most: int) -> Value:
    keys, places = ops.unique(x, return_inverse=True)
    counts = ops.scatter_add(ops.zeros(ops.shape(keys), np.float64), places, np.float64(1))
    # Ties fall by lot, so that the clients do not all favour the start of the alphabet.
    lots = ops.random_uniform(ops.random_key("ties"), ops.shape(keys), np.float64)
    return ops.take(keys, ops.argsort(-counts - lots / 2)[:most], 0)
