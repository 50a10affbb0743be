"""Optimizers: a pair of pure functions over explicit state. Each serves clients and the server."""

from dataclasses import dataclass
from typing import Any, Protocol

from beamfed.graph import tree
from beamfed.graph.core import Value


class Optimizer(Protocol):
    def init(self, weights: Any) -> Any:
        """The first state."""

    def step(self, state: Any, weights: Any, gradients: Any, round: Value) -> tuple[Any, Any]:
        """The next state and weights. `round` counts the rounds finished, for schedules."""


@dataclass(frozen=True)
class Sgd:
    rate: float

    def init(self, weights: Any) -> Any:
        return ()

    def step(self, state: Any, weights: Any, gradients: Any, round: Value) -> tuple[Any, Any]:
        # In this form the backend folds the step into the product that gives the gradient.
        return state, tree.map_structure(lambda w, g: w - self.rate * g, weights, gradients)


def sgd(rate: float) -> Optimizer:
    return Sgd(rate)
