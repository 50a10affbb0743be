"""One client's local training in a round of federated averaging."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import numpy as np

from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.gradients import value_and_grad
from beamfed.graph.net import Role
from beamfed.graph.ops.loops import Rows
from beamfed.learning.optimizers import Optimizer
from beamfed.learning.step_limit import limited
from beamfed.learning.task import Task, Weights

# A term to add to a client's loss, from its current weights and its weights at the round's start.
Penalty: TypeAlias = Callable[[Weights, Weights], Value]
_ALL_ROWS = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Proximal:
    """FedProx's penalty (Li et al., 2020): mu / 2 times the squared distance from the start."""

    mu: float

    def __call__(self, weights: Weights, start: Weights) -> Value:
        return self.mu / 2 * sum(ops.square(weights[name] - start[name]).sum() for name in start)


def drifted(weights: Weights, drift: Weights) -> dict[str, Value]:
    """Returns the statistics that `drift` names, with their changes added.

    A statistic is a weight that the model sets itself, such as a running mean. Its drift is its
    change over a client's training. Integer statistics are rounded.
    """

    def moved(weight: Value, change: Value) -> Value:
        new = ops.cast(weight, np.float64) + change
        return ops.cast(new if weight.dtype.kind == "f" else ops.round(new), weight.dtype)

    return {name: moved(weights[name], change) for name, change in drift.items()}


class ClientStep(Protocol):
    """One step of local training, on one batch.

    The carry is the dict that passes from step to step: see `LocalTraining._trained`.
    """

    def init(self, start: Weights) -> Any:
        """Returns the step's state at the start of a round. It is the carry's `optimizer`."""

    def __call__(
        self, weights: Weights, start: Weights, finished: Value, carry: Any, batch: Any
    ) -> Any:
        """Returns the next carry.

        `weights` are the server's weights, `start` is their trainable part, and `finished` is the
        number of rounds before this one.
        """


@dataclass(frozen=True)
class GradientStep:
    """A step of an optimizer along the gradient of the loss plus any penalty."""

    task: Task
    optimizer: Optimizer
    penalty: Penalty | None

    def init(self, start: Weights) -> Any:
        return self.optimizer.init(start)

    def __call__(
        self, weights: Weights, start: Weights, finished: Value, carry: Any, batch: Any
    ) -> Any:
        def penalized(own: Weights) -> tuple[Value, Any]:
            now = {**weights, **carry["statistics"], **own}
            loss, statistics = self.task.loss(now, batch, carry["key"])
            total = loss if self.penalty is None else loss + self.penalty(own, start)
            return total, (loss, statistics)

        own = carry["weights"]
        (_, (loss, statistics)), gradients = value_and_grad(penalized, has_aux=True)(own)
        state, own = self.optimizer.step(carry["optimizer"], own, gradients, finished)
        size = ops.cast(ops.size(tree.leaves(batch)[0], 0), np.float32)
        return {
            "weights": own,
            "statistics": statistics,
            "optimizer": state,
            "loss": carry["loss"] + loss * size,
            # The backend drops this chain from the loop if the model never asks for a key.
            "key": ops.fold_in(carry["key"], 0),
        }


@dataclass(frozen=True)
class LocalTraining:
    """A client's training in one round: some epochs of steps over its shuffled rows."""

    task: Task
    step: ClientStep
    epochs: int
    batch_size: int
    dropout: float
    private: bool
    most_steps: int | None = None
    is_late: Value | None = None  # If true, the client missed the deadline and is left out.
    # For a client that trains several times in one computation, this numbers the times, so that
    # each gets its own random keys.
    turn: Value | None = None

    def __call__(self, weights: Weights, finished: Value, rows: Rows) -> dict[str, Any]:
        """Trains the client, and returns its `update`, `drift`, `loss`, `examples` and `counts`.

        The first four are zero if the client drops out, is late, or has a result that is not
        finite. `finished` is the number of rounds before this one.
        """
        start, statistics = (
            {name: weights[name] for name in self.task.model.names(role)}
            for role in (Role.TRAINABLE, Role.STATISTIC)
        )
        end = self._trained(self.task.model.whole(weights), start, statistics, finished, rows)
        update = tree.map_structure(ops.subtract, start, end["weights"])
        drift = tree.map_structure(
            lambda new, old: ops.cast(new, np.float64) - ops.cast(old, np.float64),
            end["statistics"],
            statistics,
        )
        # Checking the sum of squares takes one pass over the update, and also catches values that
        # would overflow when they are weighted.
        squares = sum(ops.dot(x, x) for x in map(ops.ravel, tree.leaves((update, drift))))
        counted = finite = ops.isfinite(squares) & ops.isfinite(end["loss"])
        events = {"clients": True, "dropped": ~finite}
        if self.dropout:
            stays = ops.random_uniform(ops.random_key("dropout")) >= self.dropout
            counted = finite & stays
            events |= {"dropped": ~finite & stays, "dropouts": ~stays}
        if self.is_late is not None:
            counted = counted & ~self.is_late
        used, passes = self._work(rows.count())
        examples = ops.where(counted, used, 0)
        found = {
            "update": update,
            "drift": drift,
            "loss": end["loss"] / passes / ops.cast(ops.maximum(examples, 1), np.float32),
        }
        return {
            **tree.map_structure(lambda x: ops.where(counted, x, 0), found),
            "examples": examples,
            "counts": tree.map_structure(
                lambda x: ops.cast(x, np.int64), {**events, "examples": examples}
            ),
        }

    def steps(self, rows: Rows) -> Value:
        """Returns the number of steps that the client takes in a round."""
        size = min(self.batch_size or _ALL_ROWS, _ALL_ROWS)
        batches = ops.cast(ops.maximum(rows.count() - 1, 0) // size + 1, np.int64)
        steps = batches * self.epochs
        return steps if self.most_steps is None else ops.minimum(steps, self.most_steps)

    def rows_trained(self, rows: Rows) -> Value:
        """Returns the number of rows in all of a round's batches, with repeats counted."""
        used, passes = self._work(rows.count())
        return ops.cast(used, np.float32) * passes

    def _key(self, purpose: str) -> Value:
        key = ops.random_key(purpose)
        return key if self.turn is None else ops.fold_in(key, self.turn)

    def _work(self, rows: Value) -> tuple[Value, Value]:
        """Returns how many distinct rows a client trains on, and its mean passes over them."""
        if self.most_steps is None:
            return rows, self.epochs
        whole, rest = (ops.cast(x, np.float32) for x in self._capped(rows))
        passes = ops.maximum(whole + rest / ops.cast(ops.maximum(rows, 1), np.float32), 1)
        return ops.where(whole > 0, rows, self._capped(rows)[1]), passes

    def _capped(self, rows: Value) -> tuple[Value, Value]:
        """Returns how many whole epochs fit in `most_steps`, and the rows of the partial epoch."""
        assert self.most_steps is not None
        size = min(self.batch_size or _ALL_ROWS, _ALL_ROWS)
        batches = ops.maximum(rows - 1, 0) // size + 1
        whole = ops.minimum(self.most_steps // batches, self.epochs)
        return whole, ops.where(whole < self.epochs, self.most_steps % batches, 0) * size

    def _trained(
        self, weights: Weights, start: Weights, statistics: Weights, finished: Value, rows: Rows
    ) -> Any:
        """Runs all epochs, and returns the last carry."""
        rows = self.task.packed(rows)

        step = functools.partial(self.step, weights, start, finished)
        safe_step = limited(step, self.task, self.batch_size, private=self.private)

        def epoch(carry: Any, index: Value) -> Any:
            if not self.batch_size:
                return rows.batch(_ALL_ROWS).reduce(carry, safe_step)
            order = ops.fold_in(self._key("shuffle"), index)
            shuffled = rows.shuffle(order) if self.most_steps is None else within_cap(order, index)
            return shuffled.batch(min(self.batch_size, _ALL_ROWS)).reduce(carry, safe_step)

        def within_cap(order: Value, index: Value) -> Rows:
            whole, rest = self._capped(rows.count())
            places = ops.arange(ops.where(index < whole, rows.count(), rest))
            chosen = ops.take(ops.random_permutation(order, rows.count()), places, 0)
            return Rows.of(tree.map_structure(lambda x: ops.take(x, chosen, 0), rows.stack()))

        carry = {
            "weights": start,
            "statistics": statistics,
            "optimizer": self.step.init(start),
            "loss": np.float32(0),
            "key": self._key("model"),
        }
        if self.epochs == 1:
            return epoch(carry, 0)
        epochs = self.epochs
        if self.most_steps is not None:
            whole, rest = self._capped(rows.count())
            epochs = whole + ops.minimum(rest, 1)
        return Rows.of(ops.arange(epochs)).reduce(carry, epoch)
