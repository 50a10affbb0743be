"""Federated k-means: clients sum their rows by nearest centroid, and the server takes the means."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from beamfed.errors import InputError, check_share
from beamfed.features.fitted import Features
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.computation import federated_computation, tensor_computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.graph import ops, tracing, tree
from beamfed.graph.core import Value
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import TensorType, type_at_clients, type_at_server
from beamfed.learning import limits
from beamfed.learning.algorithm import Noising, Program, select

_BATCH = 1024
_SPLIT_STEP = 0.01  # How far apart the parts of a split cluster start, as a share of its radius.


@dataclass(frozen=True)
class KMeans:
    """The federated k-means algorithm. `kmeans` creates it, and documents the fields."""

    clusters: int
    memory: float
    labelled: ClassVar[bool] = False

    def bind(self, features: Features, seed: int, noising: Noising | None = None) -> Program:
        if noising:
            raise InputError("k-means has no private form. Leave out the privacy settings.")

        if features.keeps_apart:
            raise InputError(
                "k-means has no distance between ids, or between lists of unequal length. Leave "
                "such columns out with `exclude`, or read ids as a category with `columns`."
            )

        def points(x: Value) -> Value:
            return ops.reshape(ops.cast(x, np.float32), (None, -1))

        rows, inputs = features.data_type, features.input_type
        x = tracing.trace(lambda batch: points(features.x(batch)), features.batch_type).result
        assert isinstance(x, TensorType)
        if not x.dims[1]:
            raise InputError("k-means needs rows of one size, such as numbers or images.")
        limits.check_weights(self.clusters * x.dims[1], "the centroids", "Lower `clusters`.")
        weights = {"centroids": np.zeros((self.clusters, x.dims[1]), np.float32)}
        state = {"weights": weights, "sizes": np.zeros(self.clusters), "round": np.int32(0)}
        types = type_at_server(tracing.type_of(state)), type_at_clients(rows)

        def at_client(centroids: Value, rows: Rows) -> Any:
            def add(totals: Any, batch: Any) -> Any:
                found = _by_cluster(centroids, points(features.x(batch)))
                return tree.map_structure(ops.add, totals, found)

            nothing = ops.zeros(self.clusters, np.float64)
            zero = {"sums": ops.zeros_like(centroids), "sizes": nothing, "costs": nothing}
            totals = features.packed_rows(rows).batch(_BATCH).reduce(zero, add)
            finite = ops.isfinite(totals["costs"].sum())
            counts = {"clients": 1, "dropped": ops.cast(~finite, np.int32)}
            return {**select(finite, totals, zero), **counts}

        def totals_of(state: Any, data: Any) -> Any:
            centroids = federated_broadcast(state.weights.centroids)
            return federated_sum(federated_map(at_client, (centroids, data)))

        @federated_computation(*types)
        def next_round(state: Any, data: Any) -> Any:
            totals = totals_of(state, data)
            after = federated_map(self._moved, (state, totals))
            return after, federated_map(lambda totals: {"train": _metrics(totals)}, totals)

        @federated_computation(*types)
        def evaluate(state: Any, data: Any) -> Any:
            return {"test": {"loss": federated_map(_metrics, totals_of(state, data)).loss}}

        @tensor_computation(tracing.type_of(weights), inputs)
        def predict(weights: Any, inputs: Any) -> Any:
            squared = _squared_distances(weights["centroids"], points(features.encode(inputs)))
            return {"distances": ops.sqrt(squared), "cluster": squared.argmin(-1)}

        return Program(state, {"next": next_round, "evaluate": evaluate, "predict": predict})

    def _moved(self, state: Any, totals: Any) -> Any:
        """Returns the next state, with each centroid moved to the mean of its rows."""
        old, kept = state["weights"]["centroids"], self.memory * state["sizes"]
        sizes = kept + totals["sizes"]
        means = (kept[:, None] * old + totals["sums"]) / sizes[:, None]
        # An empty cluster's centroid moves next to that of the cluster with the highest cost (the
        # sum of squared distances), and takes some of its rows in the next round. All clusters
        # begin in this way, so a centroid is never initialized from a client's row.
        empty, costliest = (sizes < 1)[:, None], totals["costs"].argmax()
        radius = ops.sqrt(totals["costs"][costliest] / totals["sizes"][costliest] / old.shape[1])
        steps = _SPLIT_STEP * radius * ops.random_normal(ops.random_key("split"), old.shape)
        centroids = ops.cast(ops.where(empty, means[costliest] + steps, means), np.float32)
        # Forget the size of a cluster that is being split: it says nothing about its parts.
        sizes = ops.where(empty.any() & (ops.arange(self.clusters) == costliest), 0, sizes)
        after = {"weights": {"centroids": centroids}, "sizes": sizes, "round": state["round"]}
        return {**select(totals["sizes"].sum() > 0, after, state), "round": state["round"] + 1}


def _squared_distances(centroids: Value, x: Value) -> Value:
    lengths = ops.square(x).sum(1)[:, None] + ops.square(centroids).sum(1)
    return ops.maximum(lengths - 2 * ops.matmul(x, ops.transpose(centroids)), 0)


def _by_cluster(centroids: Value, x: Value) -> dict[str, Value]:
    """Returns each cluster's sum of rows, number of rows and sum of squared distances."""
    squared = _squared_distances(centroids, x)
    members = ops.one_hot(squared.argmin(1), centroids.shape[0])
    return {
        "sums": ops.matmul(ops.transpose(members), x),
        "sizes": ops.cast(members.sum(0), np.float64),
        "costs": ops.cast((members * squared).sum(0), np.float64),
    }


def _metrics(totals: Any) -> dict[str, Value]:
    examples = totals["sizes"].sum()
    return {
        "loss": totals["costs"].sum() / ops.maximum(examples, 1),
        "clients": totals["clients"],
        "dropped": totals["dropped"],
        "examples": ops.cast(examples, np.int64),
        "upload_bytes": np.int64(4 * ops.size(totals["sums"]) + 16 * ops.size(totals["sizes"])),
    }


def kmeans(clusters: int, *, memory: float = 0.5) -> KMeans:
    """Returns the federated k-means algorithm, which clusters the encoded features.

    The loss is a row's squared distance to its centroid. A centroid is the weighted mean of its
    rows in this round and in earlier rounds.

    Args:
      clusters: The number of clusters.
      memory: Each round multiplies the weight of earlier rounds' rows by this factor. With 0, and
        the whole population as the cohort, this is Lloyd's algorithm.
    """
    limits.check_within("`clusters`", clusters, limits.CLUSTERS)
    check_share("The memory of k-means", memory)
    return KMeans(int(clusters), float(memory))
