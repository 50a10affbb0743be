"""What a private run has spent: its manifest holds the ledger, and its commits count the rounds."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from beamfed.privacy.accounting import Phase, epsilon_of


@dataclass(frozen=True)
class Ledger:
    delta: float
    noise_multiplier: float
    sampling_rate: float
    budget: float | None = None  # the epsilon that the run may not pass
    earlier: tuple[Phase, ...] = ()  # of the runs that this one started from
    reproducible: bool = False

    def phases(self, rounds: int) -> tuple[Phase, ...]:
        return (*self.earlier, Phase(self.noise_multiplier, self.sampling_rate, rounds))

    def epsilon(self, rounds: int) -> float:
        return epsilon_of(self.phases(rounds), self.delta)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Ledger":
        return cls(**{**saved, "earlier": tuple(Phase(**phase) for phase in saved["earlier"])})


def spent(saved: Mapping[str, Any], rounds: int) -> dict[str, Any]:
    """A run's privacy after so many of its rounds. Epsilon and `rounds` include earlier runs'."""
    ledger = Ledger.from_json(saved)
    return {
        "epsilon": ledger.epsilon(rounds),
        "delta": ledger.delta,
        "noise_multiplier": ledger.noise_multiplier,
        "sampling_rate": ledger.sampling_rate,
        "rounds": sum(phase.rounds for phase in ledger.phases(rounds)),
        **({"reproducible": True} if ledger.reproducible else {}),
    }
