"""A model bound to data: its loss, its metrics and its predictions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.errors import InputError
from beamfed.features import spread
from beamfed.features.class_weights import ClassWeight
from beamfed.features.fitted import Features
from beamfed.features.objective import Objective, Totals
from beamfed.features.scoring import Measure, Scoring, metrics_of
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.computation import Computation, federated_computation, tensor_computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.graph import ops, tracing
from beamfed.graph.core import Value
from beamfed.graph.net import BuiltModel, Model, Role, build_model
from beamfed.graph.ops.loops import Rows, loop
from beamfed.graph.types import SequenceType, Type, format_shape, type_at_clients
from beamfed.learning.feeding import fed

Weights = Mapping[str, Value]
TRAINING_LOSS = "loss"  # The name of the training loss among a plan's computations.


@dataclass(frozen=True)
class Task:
    """A built model, with the features that feed it and the scoring of its output."""

    model: BuiltModel
    features: Features
    scoring: Scoring
    # Changes the model's output before the training loss. The label-flip attack uses it.
    distort: Callable[[Value], Value] | None = None

    @classmethod
    def build(
        cls,
        model: Model,
        features: Features,
        seed: int = 0,
        freeze: Sequence[str] = (),
        loss: Measure | None = None,
        metrics: Mapping[str, Measure] | None = None,
        class_weight: ClassWeight | None = None,
        train_only: Sequence[str] = (),
    ) -> "Task":
        x = tracing.trace(features.x, features.batch_type).result
        assert features.objective, "these features were fitted with no label"
        outputs = features.objective.outputs
        built = build_model(fed(model, features), x, outputs, seed, freeze, train_only)
        objective = (
            features.objective.weighted(class_weight) if class_weight else features.objective
        )
        return cls(built, features, Scoring(objective, loss, metrics or {}, bool(class_weight)))

    @property
    def data_type(self) -> SequenceType:
        return self.features.data_type

    @property
    def objective(self) -> Objective:
        return self.scoring.objective

    def packed(self, rows: Rows) -> Rows:
        """Returns the rows packed for `x` and `loss`, so that many columns are cheap to batch."""
        return self.features.packed_rows(rows)

    def x(self, batch: Mapping[str, Value]) -> Value:
        """Returns the model's input for a batch."""
        return self.features.x(batch)

    def loss(
        self, weights: Weights, batch: Mapping[str, Value], key: Value
    ) -> tuple[Value, dict[str, Value]]:
        """Returns the batch's mean loss in training mode, and the model's new statistics."""
        x = self.x(batch)
        output, statistics = self.model.train(weights, x, key)
        output = self.distort(self._checked(output)) if self.distort else self._checked(output)
        return self.scoring.mean_loss(output, self.objective.cells_of(batch, x)), statistics

    def evaluation(self, weights: Any, data: Any) -> dict[str, Any]:
        """Returns the test metrics at the server, given weights and rows at the clients."""
        totals = federated_map(
            lambda weights, rows: self.totals(self.model.whole(weights), rows, detailed=False),
            (weights, data),
        )
        overall = federated_map(
            functools.partial(metrics_of, self.objective), federated_sum(totals)
        )
        return {"test": overall, spread.PREFIX: spread.gather(self.objective, totals)}

    def computations(self, state: Type) -> dict[str, Computation]:
        """Returns the plan's computations other than the round.

        `state` is the type of the server's state, which has the field `weights`. `score` and
        `predict` take all weights, including the frozen ones.
        """
        weights = tracing.type_of(self.model.weights)
        inputs: Any = self.features.input_type
        if self.objective.makes_input:
            inputs = {self.objective.column: self.objective.input_type}

        @federated_computation(state, type_at_clients(self.data_type))
        def evaluate(state: Any, data: Any) -> Any:
            return self.evaluation(federated_broadcast(state.weights), data)

        @tensor_computation(weights, self.data_type)
        def score(weights: Weights, rows: Rows) -> Totals:
            return self.totals(weights, rows, detailed=True)

        @tensor_computation(weights, inputs)
        def predict(weights: Weights, inputs: Mapping[str, Value]) -> dict[str, Value]:
            output = self.model.predict(weights, self.features.encode(inputs))
            return self.objective.predictions(output)

        trainable = {n: self.model.weights[n] for n in self.model.names(Role.TRAINABLE)}
        others = {name: w for name, w in self.model.weights.items() if name not in trainable}
        parts = [tracing.type_of(trainable), tracing.type_of(others), self.features.batch_type]

        @tensor_computation(*parts, np.uint64)
        def loss(trainable: Weights, others: Weights, batch: Any, key: Value) -> Value:
            return self.loss({**others, **trainable}, batch, key)[0]

        return {"evaluate": evaluate, "score": score, "predict": predict, TRAINING_LOSS: loss}

    def totals(self, weights: Weights, rows: Rows, detailed: bool) -> Totals:
        """Returns the sums over one client's rows from which the metrics are computed."""

        def of_batch(histograms: Totals, batch: Mapping[str, Value]) -> tuple[Totals, Totals]:
            x = self.x(batch)
            output = self._checked(self.model.predict(weights, x))
            found = self.scoring.totals(output, self.objective.cells_of(batch, x), detailed)
            found = {name: ops.cast(x, np.float64) for name, x in found.items()}
            return {name: so_far + found.pop(name) for name, so_far in histograms.items()}, found

        empty = {
            n: ops.zeros(s, np.float64) for n, s in self.objective.histograms(detailed).items()
        }
        histograms, others = loop(
            of_batch, empty, self.packed(rows).batch(self.objective.batch_rows)
        )
        return {**others.sum(), **histograms}

    def _checked(self, output: Value) -> Value:
        """Returns the model's output, or raises an InputError if it has the wrong shape."""
        shape, allowed = list(getattr(output, "shape", None) or ()), self.objective.output_shapes
        wanted = allowed[0]
        if not shape and not self.objective.by_label:
            raise InputError(
                f"The model gives {tracing.type_of(output)}, and must give one tensor with a row "
                "for each example. Join several with bf.ops.concatenate."
            )
        if not any(len(s) == len(shape) and s[-1] in (None, shape[-1] or s[-1]) for s in allowed):
            columns = ", ".join(repr(part.column) for part in self.objective.by_label)
            raise InputError(
                f"The model gives {tracing.type_of(output)}, and {self.objective.kind} of "
                f"{columns} needs float32{format_shape(wanted)}. End the model "
                "with net.dense(x, net.outputs)."
            )
        return output
