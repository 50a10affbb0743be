"""Populations of a store's clients, and the samplers that draw each round's cohort from one.

The cost of everything here grows with the cohort, and not with the population.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np

from beamfed.data.keys import HELD_OUT_SHARE
from beamfed.graph.scope import Scope, hash_text
from beamfed.records.tensors import Array

# Its multiples spread evenly modulo 1, and line up with no period in the data.
GOLDEN = (math.sqrt(5) - 1) / 2
# A row's place within its client gives it a fraction from 0 to 1. Rows with the lowest fractions
# are for testing. Of the remaining range, the first fifth is for validation.
_VALIDATION_END = HELD_OUT_SHARE * (2 - HELD_OUT_SHARE)


@dataclass(frozen=True)
class Population:
    """Some of a store's clients, numbered from 0, with all or some of their rows."""

    size: int
    rows: Literal["all", "train", "validation", "test"] = "all"
    # Maps members to positions in the store; None if they are equal.
    locate: Callable[[Array], Array] | None = None
    spares_validation: bool = False  # whether the validation rows are left out too

    @classmethod
    def of(cls, total: int) -> "Population":
        return cls(total)

    def __len__(self) -> int:
        return self.size

    def positions(self, members: Array) -> Array:
        """Returns the positions of these members in the store."""
        return members if self.locate is None else self.locate(members.astype(np.int64))

    def kept_rows(self, size: int) -> Array | None:
        """Returns the indices of a client's rows that belong to this population, or None for all.

        The answer for a row depends only on its place, so appending rows moves none to another
        side.
        """
        if self.rows == "all" and not self.spares_validation:
            return None
        return np.flatnonzero(self.has_rows(np.arange(1, size + 1)))

    def has_rows(self, places: Any) -> Any:
        """Whether the rows at these places, counted from 1, belong to this population.

        The places may be floats in a traced graph.
        """
        fractions = places * GOLDEN % 1
        if self.rows == "test":
            return fractions < HELD_OUT_SHARE
        validates = (fractions >= HELD_OUT_SHARE) & (fractions < _VALIDATION_END)
        if self.rows == "validation":
            return validates
        kept = fractions >= (HELD_OUT_SHARE if self.rows == "train" else 0)
        return kept & ~validates if self.spares_validation else kept

    def at_most(self, size: int) -> "Population":
        """Returns this population, or `size` evenly spaced members of it if it has more."""
        if self.size <= size:
            return self
        return replace(self, size=size, locate=functools.partial(self._spaced, size))

    def _spaced(self, count: int, members: Array) -> Array:
        return self.positions(members * self.size // count)


class Sampler(Protocol):
    """Draws a cohort. It must be picklable, and give the same result for the same arguments."""

    def __call__(self, population: int, scope: Scope) -> Array | range:
        """Returns the numbers of the cohort's members, in ascending order."""


@dataclass(frozen=True)
class Uniform:
    """Draws `cohort` clients uniformly, without replacement."""

    cohort: int

    def __call__(self, population: int, scope: Scope) -> Array:
        rng = np.random.default_rng(hash_text(f"cohort/{scope.seed}/{scope.round}"))
        return np.sort(rng.choice(population, self.cohort, replace=False, shuffle=False))


@dataclass(frozen=True)
class Everyone:
    """Takes the whole population in every round."""

    def __call__(self, population: int, scope: Scope) -> range:
        return range(population)
