"""`bf.process`, which turns a user's round function into a process or a training algorithm."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from beamfed.errors import InputError
from beamfed.features import class_weights
from beamfed.features.fitted import Features
from beamfed.features.scoring import Measure, check_measures
from beamfed.federated import rounds
from beamfed.federated.computation import Computation
from beamfed.federated.placed import federated_map
from beamfed.graph import ops, tracing, tree
from beamfed.graph.core import Value
from beamfed.graph.locations import at_user_line, blamed_on
from beamfed.graph.net import Model
from beamfed.graph.types import Type, type_at_server
from beamfed.learning.algorithm import Noising, Program
from beamfed.learning.fedavg import as_patterns, check_model
from beamfed.learning.task import Task, Weights

Batch = Mapping[str, Value]


class BoundModel:
    """A model that is fitted to the data's columns, as a round of `bf.process` receives it.

    Its methods take a dict of weights like `weights`, and supply the frozen weights themselves. A
    batch is a dict of columns, as they are stored.

    Attributes:
      weights: The initial value of each weight that may change, by name.
    """

    def __init__(self, task: Task) -> None:
        self._task, changing = task, task.model.changing
        self._fixed = {name: w for name, w in changing.items() if w.dtype.kind != "f"}
        self.weights = {name: w for name, w in changing.items() if name not in self._fixed}

    def loss(self, weights: Weights, batch: Batch, key: Value | None = None) -> Value:
        """Returns the batch's mean loss, with the model in training mode.

        `key` is the random key for dropout. The default is the client's key for this round.
        """
        return self.loss_and_statistics(weights, batch, key)[0]

    def loss_and_statistics(
        self, weights: Weights, batch: Batch, key: Value | None = None
    ) -> tuple[Value, dict[str, Value]]:
        """Returns what `loss` does, and the new values of the model's statistics.

        Statistics are the weights that the model sets itself, such as running means.
        """
        key = ops.random_key("model") if key is None else key
        loss, statistics = self._task.loss(self._whole(weights), dict(batch), key)
        return loss, {name: value for name, value in statistics.items() if name in self.weights}

    def apply(self, weights: Weights, batch: Batch) -> Value:
        """Returns the model's outputs for the batch, such as logits, in inference mode."""
        return self._task.model.predict(self._whole(weights), self._task.x(dict(batch)))

    def labels(self, batch: Batch) -> Value:
        """Returns the batch's labels as a loss gets them. Unknown classes and padding are -1."""
        objective = self._task.objective
        return objective.targets(objective.cells_of(batch, self._task.x(dict(batch))))

    def _whole(self, weights: Weights) -> dict[str, Value]:
        return self._task.model.whole(dict(weights) | self._fixed)


@dataclass
class OwnProcess:
    """A training algorithm with a user's round. `process` creates it, and documents the fields."""

    round: Callable[..., Any]
    first_state: Callable[[BoundModel], Mapping[str, Any]] | None
    model: Model
    evaluate: Callable[..., Any] | None
    freeze: tuple[str, ...]
    loss: Measure | None
    metrics: tuple[tuple[str, Measure], ...]
    class_weight: class_weights.ClassWeight | None
    train_only: tuple[str, ...] = ()
    client_state: Callable[[BoundModel], Any] | None = None
    labelled: ClassVar[bool] = True

    def bind(self, features: Features, seed: int, noising: Noising | None = None) -> Program:
        scoring = self.loss, dict(self.metrics), self.class_weight
        task = Task.build(self.model, features, seed, self.freeze, *scoring, self.train_only)
        model = BoundModel(task)
        first = self.first_state(model) if self.first_state else {"weights": model.weights}
        if not isinstance(first, Mapping) or set(first.get("weights", ())) != set(model.weights):
            raise InputError(
                "The first state of a process with a model is a dict that has all of its weights, "
                "as in {'weights': model.weights, 'count': 0}."
            )
        seen = tracing.type_of(first)
        every = model._whole(first["weights"])
        state = {**first, "weights": {name: every[name] for name in task.model.changing}}
        kept = None
        if of_client := self.client_state:
            kept = rounds.first_of_each_client(lambda: of_client(model))
        placed = type_at_server(tracing.type_of(state))
        types = rounds.parameter_types(placed, kept, features.data_type)

        def without_fixed(whole: Any) -> Any:
            return {**whole, "weights": {n: whole["weights"][n] for n in first["weights"]}}

        def with_fixed(whole: Any, new: Any) -> Any:
            new = rounds.conformed(new, seen)
            return {**new, "weights": {**whole["weights"], **new["weights"]}}

        def next_round(state: Any, *at_clients: Any) -> Any:
            found = self.round(model, federated_map(without_fixed, state), *at_clients)
            new, *rest = rounds.results(found, kept)
            return federated_map(with_fixed, (state, new)), *rest

        with blamed_on(self.round):
            computations = {"next": rounds.traced(next_round, types)}
        computations |= task.computations(placed)
        if own := self.evaluate:
            with blamed_on(own):
                computations["evaluate"] = _with_own_metrics(
                    computations["evaluate"],
                    lambda state, *rest: own(model, federated_map(without_fixed, state), *rest),
                    types,
                )
        if kept:
            computations[rounds.FIRST_CLIENT_STATE] = kept
        return Program(state, computations, frozen=task.model.frozen)


def _with_own_metrics(usual: Computation, own: Callable[..., Any], types: Sequence[Type]) -> Any:
    """Returns the usual evaluation, with the user's metrics added to its `test` metrics."""

    def joined(test: Any, more: Any) -> Any:
        if not (tree.is_container(more) and all(name for name, _ in tree.fields_of(more))):
            raise TypeError(at_user_line("`evaluate` returns a dict of metrics at the server."))
        return {**test, **dict(tree.fields_of(more))}

    def evaluate(state: Any, *at_clients: Any) -> Any:
        found = dict(usual(state, at_clients[-1]))
        more = rounds.at_server(own(state, *at_clients))
        return found | {"test": federated_map(joined, (found["test"], more))}

    return rounds.traced(evaluate, types)


def process(
    state: Any = None,
    *,
    model: Model | None = None,
    client_state: Any = None,
    evaluate: Callable[..., Any] | None = None,
    freeze: Sequence[str] = (),
    train_only: Sequence[str] = (),
    loss: Measure | None = None,
    metrics: Mapping[str, Measure] | None = None,
    class_weight: str | Mapping[Any, float] | None = None,
) -> Callable[[Callable[..., Any]], Any]:
    """Returns a decorator that makes a round function into a process, for `bf.run`.

    The round is a function `(state, data) -> (state, output)`. Its types are inferred.

    With a `model`, the round takes `(model, state, data)` instead, and its first argument is a
    `BoundModel`. The result is then an algorithm like `bf.fedavg(model)`: it is tested on held-out
    data, and its run can be evaluated and exported.

    Args:
      state: The first state, or a function that computes it at the server. With a `model`, it is a
        function of the `BoundModel` that returns a dict with the key `weights`, and by default the
        state holds only the weights.
      model: A model, as in `bf.fedavg`.
      client_state: Each client's first state, or a function that computes it at the client. With a
        `model`, it is a function of the `BoundModel`. The round then takes and returns the clients'
        states too, right after the server's state.
      evaluate: A function with the round's parameters. It gets the test clients, and returns a dict
        of further metrics at the server.
      freeze: As in `bf.fedavg`, and so are `train_only`, `loss`, `metrics` and `class_weight`.
        These and `evaluate` need a `model`.
    """
    if model is None:
        if state is None or evaluate or freeze or train_only or loss or metrics or class_weight:
            raise InputError("bf.process takes a first state alone, or else a `model`.")
        return rounds.process(state, client_state=client_state)
    check_model(model)
    check_measures(loss, metrics or {})
    if state is not None and not callable(state):
        raise InputError(
            "With a `model`, the first state is a function of it, such as "
            "lambda model: {'weights': model.weights, 'count': 0}."
        )
    if client_state is not None and not callable(client_state):
        raise InputError(
            "With a `model`, `client_state` is a function of it, such as lambda model: "
            "model.weights."
        )
    frozen, trained = as_patterns(freeze), as_patterns(train_only)
    scoring = loss, tuple((metrics or {}).items()), class_weights.checked(class_weight)

    def decorate(one_round: Callable[..., Any]) -> OwnProcess:
        made = OwnProcess(
            one_round, state, model, evaluate, frozen, *scoring, trained, client_state
        )
        # A run's spec stores the algorithm under the round function's name, so it takes that name.
        functools.update_wrapper(made, one_round, updated=())  # type: ignore[arg-type]
        return made

    return decorate
