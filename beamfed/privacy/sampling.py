"""Draws the cohorts of a private run."""

import math
from dataclasses import dataclass

import numpy as np

from beamfed.graph.scope import Scope
from beamfed.privacy.secret import secret_uniforms
from beamfed.records.tensors import Array


@dataclass(frozen=True)
class Poisson:
    """Poisson sampling: each client takes part independently, with probability `rate`.

    The draws follow from the run's secret key.
    """

    rate: float

    def __call__(self, population: int, scope: Scope) -> Array | range:
        if self.rate >= 1:
            return range(population)
        # We draw the geometric gaps between members, so that the cost grows with the cohort and not
        # with the population.
        count = math.ceil(population * self.rate) + 1
        while True:
            gaps = np.log(secret_uniforms(scope, "cohort", count)) // math.log1p(-self.rate)
            members = np.cumsum(gaps + 1) - 1
            if members[-1] >= population:
                return members[members < population].astype(np.int64)
            count *= 2
