"""The account of the privacy that a run has spent.

The run's manifest holds the ledger, and the run's commits give the number of rounds.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from beamfed.privacy.accounting import Phase, epsilon_of, gaussian_bound
from beamfed.privacy.blt import Blt
from beamfed.privacy.budget import Cost


@dataclass(frozen=True)
class Ledger:
    """All that is needed to compute a run's epsilon after any number of rounds."""

    delta: float
    noise_multiplier: float
    sampling_rate: float
    # The rounds for which the noise was planned, if `epsilon` was given.
    most_rounds: int | None = None
    earlier: tuple[Phase, ...] = ()  # The rounds of the runs that this one started from.
    caveats: tuple[str, ...] = ()  # What this run or an earlier one took as public.
    blt: Blt | None = None
    # The noise multiplier of all estimates of the features together, and the part of delta that
    # their thresholds take. A run that starts from another inherits both with its features.
    estimates_noise: float | None = None
    estimates_delta: float = 0.0
    budget: str | None = None  # The budget file that the run is charged to.
    # The delta that the budget file allows for bounding sampled rounds by a Gaussian mechanism.
    tail_delta: float = 0.0

    def phase(self, rounds: int) -> Phase:
        """Returns the first `rounds` rounds of this run, without those of earlier runs."""
        if self.blt and rounds:
            # All BLT rounds together are one Gaussian mechanism. We describe it as independent
            # rounds that have the same total cost.
            each = self.noise_multiplier * math.sqrt(rounds) / self.blt.sensitivity(rounds)
            return Phase(each, 1.0, rounds)
        return Phase(self.noise_multiplier, self.sampling_rate, rounds)

    def phases(self, rounds: int) -> tuple[Phase, ...]:
        return (*self.earlier, self.phase(rounds))

    def epsilon(self, rounds: int) -> float:
        """Returns the epsilon after `rounds` rounds, with the estimates and earlier runs."""
        estimates = [] if self.estimates_noise is None else [Phase(self.estimates_noise)]
        return epsilon_of([*estimates, *self.phases(rounds)], self.delta - self.estimates_delta)

    def cost(self, rounds: int, paid: int = 0) -> Cost:
        """Returns a budget file's charge for reaching `rounds`, if `paid` rounds are paid for."""
        if self.blt:
            squares = self.blt.sensitivity(rounds) ** 2 - self.blt.sensitivity(paid) ** 2
            cost = Cost(squares / self.noise_multiplier**2)
        elif self.sampling_rate == 1:
            cost = Cost((rounds - paid) / self.noise_multiplier**2)
        else:
            cost = Cost(gaussian_bound(self.phase(rounds - paid), self.tail_delta), self.tail_delta)
        if paid or self.earlier or self.estimates_noise is None:
            return cost
        return Cost(cost.mu_squared + self.estimates_noise**-2, cost.delta + self.estimates_delta)

    def closed(self, rounds: int) -> "Ledger":
        """Returns the ledger that a later run starts from, if this run ends after `rounds`."""
        kept = {"earlier": self.phases(rounds), "blt": None, "most_rounds": None}
        return replace(self, **kept)  # type: ignore[arg-type]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Ledger":
        blt, caveats = saved.get("blt"), tuple(saved["caveats"])
        if "estimates_noise" not in saved and "public_statistics" not in caveats:
            caveats += ("inferred_types",)  # This is a ledger of release 1, which inferred types.
        parts = {
            "earlier": tuple(Phase(**phase) for phase in saved["earlier"]),
            "caveats": caveats,
            "blt": blt and Blt(tuple(blt["decays"]), tuple(blt["scales"]), blt["separation"]),
        }
        return cls(**{**saved, **parts})


def spent(ledger: Ledger, rounds: int) -> dict[str, Any]:
    """Returns a run's privacy figures after `rounds` of its own rounds.

    The result's `epsilon` and `rounds` include the runs that this one started from.
    """
    return {
        "epsilon": ledger.epsilon(rounds),
        "delta": ledger.delta,
        "noise_multiplier": ledger.noise_multiplier,
        "sampling_rate": ledger.sampling_rate,
        "rounds": sum(phase.rounds for phase in ledger.phases(rounds)),
        **({"mechanism": "blt", "separation": ledger.blt.separation} if ledger.blt else {}),
        **({"reproducible": True} if "reproducible" in ledger.caveats else {}),
    }
