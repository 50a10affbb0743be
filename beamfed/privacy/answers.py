"""The privacy settings and the cost of one answer: a statistic, or a model's test metrics."""

import uuid
from dataclasses import dataclass
from typing import Any, NamedTuple

from beamfed.errors import InputError
from beamfed.privacy.budget import USUAL_DELTA, Use, charge, open_budget
from beamfed.privacy.calibration import noise_of_answer
from beamfed.privacy.releases import AddNoise, keyed_noise, safe_noise
from beamfed.privacy.secret import new_key
from beamfed.privacy.settings import check_delta, warn_of_large_delta
from beamfed.privacy.unit import Unit
from beamfed.records import files

_MOST_EPSILON = 1e4


class Allowance(NamedTuple):
    """The privacy that an answer has paid for: one Gaussian mechanism, which it may split up."""

    noise: float  # The noise multiplier: the standard deviation divided by the sensitivity.
    threshold_delta: float  # The part of delta for the threshold that hides rare names.
    add_noise: AddNoise
    summary: dict[str, Any]  # The privacy figures, for the answer's JSON.
    promise: str  # The guarantee, in words.


@dataclass(frozen=True, kw_only=True)
class Spending:
    """The privacy settings of one answer. Without `epsilon`, the answer gets no noise."""

    epsilon: float | None = None
    delta: float | None = None
    budget: files.PathLike | None = None
    reproducible_noise: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        if self.epsilon is None:
            for name in ("delta", "budget"):
                if getattr(self, name) is not None:
                    raise InputError(f"`{name}` goes with `epsilon`. Give both, or leave it out.")
            if self.reproducible_noise:
                raise InputError("`reproducible_noise=True` goes with `epsilon`.")
        elif not 0 < self.epsilon <= _MOST_EPSILON:
            raise InputError(f"`epsilon` must be above 0 and at most 10,000, not {self.epsilon}.")
        if self.delta is not None:
            check_delta(self.delta)
        if self.budget is not None and self.reproducible_noise:
            raise InputError(
                "Reproducible noise gives no privacy, so it cannot be charged to a `budget`. "
                "Leave out `budget` or `reproducible_noise=True`."
            )

    def pay(self, what: str, unit: Unit, clients: int, has_threshold: bool = False) -> Allowance:
        """Charges the budget file, if there is one, and returns the noise that the answer must add.

        Every answer draws new noise, so a repeated answer is charged again.
        """
        assert self.epsilon is not None
        delta, budget = self.delta or USUAL_DELTA, self.budget and open_budget(self.budget)
        if self.delta:
            warn_of_large_delta(delta, clients)
        noise = noise_of_answer(self.epsilon, delta, has_threshold, budget or None)
        summary = {"epsilon": self.epsilon, "delta": delta, "noise_multiplier": noise.multiplier}
        promise = f"Private for each client, with epsilon {self.epsilon:g} and delta {delta:g}. "
        if self.reproducible_noise:
            add_noise = keyed_noise(new_key(f"analyze/{self.seed}"))
            promise = "The noise follows from the seed, so this answer is not private."
            return Allowance(*noise, add_noise, summary | {"reproducible": True}, promise)
        safe_noise([], 1)  # If the sampler is not installed, this fails before anything is charged.
        if not budget:
            promise += "Each further answer spends as much again, and `budget` adds them up."
        else:
            use = Use(id=uuid.uuid4().hex, what=what, unit=unit.describe())
            after = charge(budget.path, use, lambda paid: noise.cost)
            promise += f"The budget has now spent {after.spent:.4g} of {after.epsilon:g}."
        return Allowance(*noise, safe_noise, summary, promise)
