"""Optimizers for the clients and the server. Each is two pure functions over explicit state.

A client starts each round with a fresh state. The server's gradient is the mean of the clients'
updates, where an update is the weights that a client received minus its weights after training.
"""

from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from beamfed.errors import InputError, check_not_negative, check_positive, check_share
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.tree import leaves, map_structure
from beamfed.learning.schedules import Schedule


class Optimizer(Protocol):
    """What `fedavg` needs of an optimizer. A user's own class needs only these two methods."""

    def init(self, weights: Any) -> Any:
        """Returns the optimizer's first state."""

    def step(self, state: Any, weights: Any, gradients: Any, finished: Value) -> tuple[Any, Any]:
        """Returns the next state and weights. `finished` is the number of earlier rounds."""


@dataclass(frozen=True, repr=False)
class _Descent:
    """The shared part of the built-in optimizers: the rate, its schedule and weight decay."""

    rate: float | None
    momentum: float
    weight_decay: float
    schedule: Schedule | None

    def __post_init__(self) -> None:
        if self.rate is not None:
            check_not_negative("`rate`", self.rate)
        check_share("`momentum`", self.momentum)
        check_not_negative("`weight_decay`", self.weight_decay)

    def __repr__(self) -> str:
        given = {name: value for name, value in vars(self).items() if value and name != "rate"}
        name = given.pop("rule", "sgd")
        others = "".join(f", {key}={value}" for key, value in given.items())
        return f"{name}({self.rate and float(self.rate)}{others})"

    def rate_at(self, finished: Value) -> Value:
        """Returns the scheduled rate after `finished` rounds."""
        if self.rate is None:
            raise InputError("Only the clients' bf.sgd() may be left without a rate. Give one.")
        rate: Value = float(self.rate)
        if self.schedule is not None:
            rate = ops.cast(rate * self.schedule(ops.cast(finished, np.float64)), np.float32)
        return rate

    def step(self, state: Any, weights: Any, gradients: Any, finished: Value) -> tuple[Any, Any]:
        rate = self.rate_at(finished)
        if self.weight_decay:
            gradients = map_structure(
                lambda g, w: g + float(self.weight_decay) * w, gradients, weights
            )
        state, directions = self._directions(state, gradients)
        # Keep this form: the backend fuses it with the matrix product that gives the gradient.
        return state, map_structure(lambda w, d: w - rate * d, weights, directions)

    def _directions(self, state: Any, gradients: Any) -> tuple[Any, Any]:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class Sgd(_Descent):
    """Stochastic gradient descent, with optional momentum."""

    def init(self, weights: Any) -> Any:
        return map_structure(ops.zeros_like, weights) if self.momentum else ()

    def _directions(self, state: Any, gradients: Any) -> tuple[Any, Any]:
        if not self.momentum:
            return state, gradients
        velocity = map_structure(lambda v, g: self.momentum * v + g, state, gradients)
        return velocity, velocity


@dataclass(frozen=True, repr=False)
class Adaptive(_Descent):
    """Adagrad, Adam or Yogi, without bias correction.

    This is Algorithm 2 of Reddi et al. (2021), "Adaptive Federated Optimization".
    """

    rule: Literal["adagrad", "adam", "yogi"]
    beta2: float
    tau: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_share("`beta2`", self.beta2)
        check_positive("`tau`", self.tau)

    def init(self, weights: Any) -> Any:
        return {
            "first": map_structure(ops.zeros_like, weights),
            "second": map_structure(lambda w: ops.full_like(w, self.tau**2), weights),
        }

    def _directions(self, state: Any, gradients: Any) -> tuple[Any, Any]:
        first = map_structure(
            lambda m, g: self.momentum * m + (1 - self.momentum) * g, state["first"], gradients
        )
        second = map_structure(self._second_moment, state["second"], gradients)
        directions = map_structure(lambda m, v: m / (ops.sqrt(v) + self.tau), first, second)
        return {"first": first, "second": second}, directions

    def _second_moment(self, v: Value, g: Value) -> Value:
        squared = ops.square(g)
        if self.rule == "adagrad":
            return v + squared
        if self.rule == "yogi":
            return v - (1 - self.beta2) * squared * ops.sign(v - squared)
        return self.beta2 * v + (1 - self.beta2) * squared


@dataclass(frozen=True)
class Damped:
    """SGD whose rate falls when a client meets large gradients, so that training cannot diverge.

    As in AdaGrad-Norm (Ward et al., 2019), the rate is at most `reach` divided by the root of the
    sum of this round's squared gradients. So no gradient moves the weights further than `reach`.
    """

    plain: Sgd
    reach: float = 0.3
    # The reach is divided by sqrt(1 + finished rounds / settling_rounds), so that the model's noise
    # shrinks as training goes on.
    settling_rounds: int = 10

    def init(self, weights: Any) -> Any:
        return {"plain": self.plain.init(weights), "squares": np.float32(0)}

    def step(self, state: Any, weights: Any, gradients: Any, finished: Value) -> tuple[Any, Any]:
        assert self.plain.rate is not None
        latest = sum(ops.square(g).sum() for g in leaves(gradients))
        squares = state["squares"] + ops.cast(latest, np.float32)
        age = 1 + ops.cast(finished, np.float32) / self.settling_rounds
        excess = ops.maximum(ops.sqrt(squares * age) * (self.plain.rate / self.reach), 1)
        gradients = map_structure(lambda g: g / ops.cast(excess, g.dtype), gradients)
        plain, weights = self.plain.step(state["plain"], weights, gradients, finished)
        return {"plain": plain, "squares": squares}, weights


def sgd(
    rate: float | None = None,
    *,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    schedule: Schedule | None = None,
) -> Optimizer:
    """Returns the optimizer of stochastic gradient descent.

    For weights `w` with the gradient `g`, a step computes `v = momentum * v + g + weight_decay * w`
    and then `w -= rate * v`.

    Args:
      rate: The learning rate. The clients' optimizer may leave it out, and then gets a rate that
        suits the model and the data.
      momentum: The share of the velocity `v` that carries over to the next step.
      weight_decay: This multiple of the weights is added to the gradient.
      schedule: A function from the number of finished rounds to a factor for the rate, such as one
        from `bf.schedules`.
    """
    return Sgd(rate, momentum, weight_decay, schedule)


def adam(
    rate: float,
    *,
    momentum: float = 0.9,
    beta2: float = 0.99,
    tau: float = 1e-3,
    weight_decay: float = 0.0,
    schedule: Schedule | None = None,
) -> Optimizer:
    """Returns the Adam optimizer, without bias correction (Reddi et al., 2021).

    A step is `w -= rate * m / (sqrt(v) + tau)`, where `m` is a running mean of the gradient and `v`
    is a running mean of its square.

    Args:
      rate: The learning rate.
      momentum: The decay of `m`, often called beta1.
      beta2: The decay of `v`.
      tau: Keeps the divisor above zero. `v` starts at its square.
      weight_decay: As in `bf.sgd`.
      schedule: As in `bf.sgd`.
    """
    return Adaptive(rate, momentum, weight_decay, schedule, "adam", beta2, tau)


def yogi(
    rate: float,
    *,
    momentum: float = 0.9,
    beta2: float = 0.99,
    tau: float = 1e-3,
    weight_decay: float = 0.0,
    schedule: Schedule | None = None,
) -> Optimizer:
    """Returns the Yogi optimizer, which takes the same arguments as `bf.adam`.

    It differs from Adam only in the second moment `v`, which moves towards the squared gradient
    `g**2` in steps of `(1 - beta2) * g**2`, however far away it is.
    """
    return Adaptive(rate, momentum, weight_decay, schedule, "yogi", beta2, tau)


def adagrad(
    rate: float,
    *,
    momentum: float = 0.0,
    tau: float = 1e-3,
    weight_decay: float = 0.0,
    schedule: Schedule | None = None,
) -> Optimizer:
    """Returns the Adagrad optimizer, whose arguments mean the same as those of `bf.adam`.

    It divides the gradient by `sqrt(v) + tau`, where `v` sums all squared gradients so far.
    """
    return Adaptive(rate, momentum, weight_decay, schedule, "adagrad", 0.0, tau)
