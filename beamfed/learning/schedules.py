"""Learning-rate schedules. Each maps the number of finished rounds, a float, to a factor."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from beamfed.errors import check_count, check_positive
from beamfed.graph import ops
from beamfed.graph.core import Value

__all__ = ["cosine", "exponential", "warmup"]

Schedule: TypeAlias = Callable[[Value], Value]


@dataclass(frozen=True)
class Exponential:
    factor: float

    def __call__(self, finished: Value) -> Value:
        return ops.power(self.factor, finished)


@dataclass(frozen=True)
class Cosine:
    rounds: int

    def __call__(self, finished: Value) -> Value:
        return (1 + ops.cos(math.pi * ops.minimum(finished / self.rounds, 1))) / 2


@dataclass(frozen=True)
class Warmup:
    rounds: int

    def __call__(self, finished: Value) -> Value:
        return ops.minimum((finished + 1) / self.rounds, 1)


def exponential(factor: float) -> Schedule:
    """Returns a schedule that multiplies the rate by `factor` after each round."""
    check_positive("The factor of `bf.schedules.exponential`", factor)
    return Exponential(float(factor))


def cosine(rounds: int) -> Schedule:
    """Returns a schedule that lowers the rate along half a cosine, to 0 after `rounds` rounds."""
    check_count("The length of `bf.schedules.cosine`", rounds, 1)
    return Cosine(int(rounds))


def warmup(rounds: int) -> Schedule:
    """Returns a schedule that raises the rate in equal steps, reaching it in round `rounds`."""
    check_count("The length of `bf.schedules.warmup`", rounds, 1)
    return Warmup(int(rounds))
