"""Who takes part: held-out clients and rows, and each round's cohort.

Nothing here costs more than the cohort does, whatever the population.
"""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from beamfed.graph.scope import Scope, hash_text
from beamfed.records.tensors import Array

HELD_OUT_SHARE = 0.2
MOST_HELD_OUT = 10_000
LEAST_TO_HOLD_OUT_CLIENTS = 10
_GOLDEN = (math.sqrt(5) - 1) / 2  # steps of it spread evenly, and follow no period of the data


@dataclass(frozen=True)
class Population:
    """Some of a store's clients: a stretch of a fixed order that is spread evenly over it."""

    total: int
    start: int
    stop: int
    rows: Literal["all", "train", "test"] = "all"

    @classmethod
    def of(cls, total: int) -> "Population":
        return cls(total, 0, total)

    def __len__(self) -> int:
        return self.stop - self.start

    def positions(self, members: Array) -> Array:
        """Where in the store these members, numbered from 0, are."""
        if len(self) == self.total:
            return members
        step = round(self.total * _GOLDEN)
        while math.gcd(step, self.total) != 1:
            step += 1
        return (members.astype(np.int64) + self.start) * step % self.total

    def kept_rows(self, size: int) -> Array | None:
        """Which of a client's rows belong to this population; None if all do."""
        if self.rows == "all":
            return None
        is_test = np.arange(1, size + 1) * _GOLDEN % 1 < HELD_OUT_SHARE
        return np.flatnonzero(is_test == (self.rows == "test"))


def hold_out(total: int) -> tuple[Population, Population]:
    """The training and test populations. They do not depend on the seed, so runs are comparable."""
    if total < LEAST_TO_HOLD_OUT_CLIENTS:
        return Population(total, 0, total, "train"), Population(total, 0, total, "test")
    held = min(round(total * HELD_OUT_SHARE), MOST_HELD_OUT)
    return Population(total, held, total), Population(total, 0, held)


class Sampler(Protocol):
    """A picklable function of the population's size and the round's scope, and of nothing else."""

    def __call__(self, population: int, scope: Scope) -> Array | range:
        """The numbers of the cohort's members, in ascending order."""


@dataclass(frozen=True)
class Uniform:
    """So many clients, without replacement."""

    cohort: int

    def __call__(self, population: int, scope: Scope) -> Array:
        rng = np.random.default_rng(hash_text(f"cohort/{scope.seed}/{scope.round}"))
        return np.sort(rng.choice(population, self.cohort, replace=False, shuffle=False))


@dataclass(frozen=True)
class Everyone:
    def __call__(self, population: int, scope: Scope) -> range:
        return range(population)
