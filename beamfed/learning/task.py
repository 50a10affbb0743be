"""A model bound to data: its loss, its metrics and its predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.federated.aggregations import federated_sum
from beamfed.federated.computation import Computation, federated_computation, tensor_computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.graph import ops, tracing, tree
from beamfed.graph.core import Value
from beamfed.graph.net import BuiltModel, Model, build_model
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import SequenceType, TensorType, Type, type_at_clients
from beamfed.learning.features import Features

Weights = Mapping[str, Value]
_EVALUATION_BATCH = 256


@dataclass(frozen=True)
class Task:
    model: BuiltModel
    features: Features
    data_type: SequenceType  # of one client's rows

    @classmethod
    def build(
        cls,
        model: Model,
        features: Features,
        data_type: SequenceType,
        seed: int,
        freeze: Sequence[str] = (),
    ) -> "Task":
        x = tracing.trace(
            lambda rows: features.encode(features.inputs(rows.stack())), data_type
        ).result
        assert isinstance(x, TensorType)
        return cls(build_model(model, x, features.outputs, seed, freeze), features, data_type)

    def x(self, batch: Mapping[str, Value]) -> Value:
        return self.features.encode(self.features.inputs(batch))

    def loss(
        self, weights: Weights, batch: Mapping[str, Value], key: Value
    ) -> tuple[Value, dict[str, Value]]:
        """In training: the batch's mean loss, and the model's new statistics."""
        output, statistics = self.model.train(weights, self.x(batch), key)
        return ops.softmax_cross_entropy(output, self.features.target(batch)).mean(), statistics

    def computations(self, state: Type) -> dict[str, Computation]:
        """What a run's plan holds besides the round. The state has the field `weights`."""
        weights = tracing.type_of(self.model.weights)
        inputs = tracing.trace(
            lambda rows: self.features.inputs(rows.stack()), self.data_type
        ).result

        @federated_computation(state, type_at_clients(self.data_type))
        def evaluate(state: Any, data: Any) -> Any:
            totals = federated_sum(
                federated_map(self._score, (federated_broadcast(state.weights), data))
            )
            return {
                "test": {name: totals[name] / totals["examples"] for name in ("loss", "accuracy")}
            }

        @tensor_computation(weights, inputs)
        def predict(weights: Weights, inputs: Mapping[str, Value]) -> dict[str, Value]:
            return {
                "probabilities": ops.softmax(
                    self.model.predict(weights, self.features.encode(inputs))
                )
            }

        return {"evaluate": evaluate, "predict": predict}

    def _score(self, weights: Weights, rows: Rows) -> Any:
        def add(totals: Any, batch: Mapping[str, Value]) -> Any:
            logits, labels = self.model.predict(weights, self.x(batch)), self.features.target(batch)
            found = {
                "loss": ops.softmax_cross_entropy(logits, labels).sum(),
                "accuracy": (logits.argmax(-1) == labels).sum(),
                "examples": ops.size(labels),
            }
            return tree.map_structure(
                lambda total, x: total + ops.cast(x, np.float64), totals, found
            )

        zeros = dict.fromkeys(("loss", "accuracy", "examples"), np.float64(0))
        return rows.batch(_EVALUATION_BATCH).reduce(zeros, add)
