"""The cohorts of a private run."""

import math
from dataclasses import dataclass

import numpy as np

from beamfed.graph.scope import Scope
from beamfed.privacy.secret import secret_uniforms
from beamfed.records.tensors import Array


@dataclass(frozen=True)
class Poisson:
    """Each client takes part independently with probability `rate`, by the secret key."""

    rate: float

    def __call__(self, population: int, scope: Scope) -> Array | range:
        if self.rate >= 1:
            return range(population)
        # The gaps between members are geometric, so the cost is the cohort's, not the population's.
        count = math.ceil(population * self.rate) + 1
        while True:
            gaps = np.log(secret_uniforms(scope, "cohort", count)) // math.log1p(-self.rate)
            members = np.cumsum(gaps + 1) - 1
            if members[-1] >= population:
                return members[members < population].astype(np.int64)
            count *= 2
