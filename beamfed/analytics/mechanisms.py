"""The federated computations of private analytics. Each bounds what one client can add.

Their results have no noise yet. `private.py` and `bounds.py` add it afterwards, with a sampler that
is safe in floating point.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.analytics import groups
from beamfed.analytics.columns import hashed, present
from beamfed.analytics.tables import Table, federated_table
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.placed import federated_map
from beamfed.graph import ops
from beamfed.graph.core import Value

# The tables here must never overflow: one that dropped entries would have unbounded sensitivity.
CAPACITY = 1 << 20


def bounded_sum(values: Any, summarize: Callable[[Value], Value], bound: float) -> Any:
    """Returns the sum over clients of `summarize(values)`, each clipped to a norm of `bound`."""

    def contribution(x: Value) -> Value:
        vector = ops.cast(summarize(x), np.float64)
        return vector * (bound / ops.maximum(ops.sqrt((vector * vector).sum()), bound))

    return federated_sum(federated_map(contribution, present(values)))


def bounded_groups(
    pairs: Any, terms: Callable[[Value], Value], width: int, most: int, most_groups: int
) -> Any:
    """Returns, for each group, its number of clients and then the sums of its values' `terms`.

    A client contributes to at most `most_groups` groups, chosen at random. If it has more than
    `most` values in a group, they are scaled down to count as `most`.
    """

    def own(keys: Value, x: Value) -> groups.Totals:
        ones = ops.ones([ops.size(x), 1], np.float64)
        keys, rows = groups.by_key(keys, ops.concatenate([ones, terms(x)], 1))
        lots = ops.random_uniform(ops.random_key("groups"), ops.shape(keys), np.float64)
        chosen = ops.argsort(lots)[:most_groups]
        keys, rows = ops.take(keys, chosen, 0), ops.take(rows, chosen, 0)
        sizes = rows[:, :1]
        weighed = rows[:, 1:] * (most / ops.maximum(sizes, most))
        return groups.Totals(keys, ops.concatenate([sizes / sizes, weighed], 1))

    return groups.federated_totals(pairs, own, 1 + width)


def holders(values: Any, most: int, capacity: int, rate: float) -> Any:
    """Returns, for each value, how many clients have it among their `most` commonest values.

    Each client answers with probability `rate`, decided by a keyed hash of its id.
    """

    def named(x: Value) -> Value:
        chosen = _commonest(x, most)
        answers = ops.random_uniform(ops.random_key("sample"), [], np.float64) < rate
        return ops.take(chosen, ops.flatnonzero(ops.broadcast_to(answers, ops.shape(chosen))), 0)

    def whole(table: Table) -> dict[str, Value]:
        counts = ops.check(table.counts, table.loss == 0, "there are more clients than planned")
        return {"values": table.keys, "counts": counts}

    chosen = federated_map(named, present(values))
    return federated_map(whole, federated_table(chosen, "frequent", capacity))


def occupied_buckets(values: Any, most: int) -> Any:
    """Returns how many of `CAPACITY` hash buckets the clients' `most` commonest values fill."""
    buckets = federated_map(lambda x: hashed(_commonest(x, most)) % CAPACITY, present(values))
    return federated_map(lambda t: ops.size(t.keys), federated_table(buckets, "frequent", CAPACITY))


def _commonest(x: Value, most: int) -> Value:
    keys, places = ops.unique(x, return_inverse=True)
    counts = ops.scatter_add(ops.zeros(ops.shape(keys), np.float64), places, np.float64(1))
    # Ties are broken at random, so that the clients do not all favour the start of the alphabet.
    lots = ops.random_uniform(ops.random_key("ties"), ops.shape(keys), np.float64)
    return ops.take(keys, ops.argsort(-counts - lots / 2)[:most], 0)
