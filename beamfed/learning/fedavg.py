"""Federated averaging, written with the public intrinsics."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.federated.aggregations import federated_mean, federated_sum
from beamfed.federated.computation import federated_computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.gradients import value_and_grad
from beamfed.graph.net import Model, Role
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import type_at_clients, type_at_server
from beamfed.learning.optimizers import Optimizer, Sgd
from beamfed.learning.task import Task, Weights


@dataclass(frozen=True)
class FedAvg:
    model: Model
    client: Optimizer = Sgd(0.1)
    server: Optimizer = Sgd(1.0)
    epochs: int = 1
    batch_size: int = 10
    freeze: tuple[str, ...] = ()

    def initial_state(self, task: Task) -> dict[str, Any]:
        """As arrays, so that the weights never enter the plan."""
        weights = task.model.weights
        trainable = {name: weights[name] for name in task.model.names(Role.TRAINABLE)}
        return {"weights": weights, "optimizer": self.server.init(trainable), "round": np.int32(0)}

    def round(self, task: Task, state_type: Any) -> Any:
        def client_update(weights: Weights, number: Value, rows: Rows) -> Any:
            start = {name: weights[name] for name in task.model.names(Role.TRAINABLE)}

            def step(carry: Any, batch: Any) -> Any:
                own, state, total, key = carry
                loss_of = value_and_grad(
                    lambda w: task.loss({**weights, **w}, batch, key), has_aux=True
                )
                (loss, _), gradients = loss_of(own)
                state, own = self.client.step(state, own, gradients, number)
                return (
                    own,
                    state,
                    total + loss * ops.size(tree.leaves(batch)[0], 0),
                    ops.fold_in(key, 0),
                )

            def epoch(carry: Any, index: Value) -> Any:
                order = ops.fold_in(ops.random_key("shuffle"), index)
                return rows.shuffle(order).batch(self.batch_size).reduce(carry, step)

            carry = start, self.client.init(start), np.float32(0), ops.random_key("model")
            own, _, total, _ = Rows.of(ops.arange(self.epochs)).reduce(carry, epoch)
            gradient = tree.map_structure(ops.subtract, start, own)
            finite = ops.isfinite(total)
            for leaf in gradient.values():
                finite &= ops.isfinite(leaf).all()
            examples = ops.where(finite, rows.count(), 0)
            return {
                "gradient": tree.map_structure(lambda x: ops.where(finite, x, 0), gradient),
                "examples": examples,
                "loss": ops.where(finite, total, 0) / ops.maximum(examples * self.epochs, 1),
                "counts": {"clients": 1, "dropped": ops.cast(~finite, np.int32)},
            }

        def server_update(state: Any, gradient: Weights) -> Any:
            trainable = {name: state["weights"][name] for name in gradient}
            optimizer, stepped = self.server.step(
                state["optimizer"], trainable, gradient, state["round"]
            )
            return {
                "weights": {**state["weights"], **stepped},
                "optimizer": optimizer,
                "round": state["round"] + 1,
            }

        @federated_computation(type_at_server(state_type), type_at_clients(task.data_type))
        def next_round(state: Any, data: Any) -> Any:
            weights, number = federated_broadcast((state.weights, state.round))
            updates = federated_map(client_update, (weights, number, data))
            gradient, loss = federated_mean((updates.gradient, updates.loss), updates.examples)
            counts = federated_sum(updates.counts)
            metrics = {"loss": loss, "clients": counts.clients, "dropped": counts.dropped}
            return federated_map(server_update, (state, gradient)), {"train": metrics}

        return next_round


def fedavg(model: Model, **settings: Any) -> FedAvg:
    return FedAvg(model, **settings)
