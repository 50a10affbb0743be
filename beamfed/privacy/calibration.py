"""Finds the noise for a new run, or for one answer, from the user's privacy settings."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from beamfed.errors import InputError
from beamfed.privacy import blt
from beamfed.privacy.accounting import least_noise, noise_for
from beamfed.privacy.budget import Budget, Cost, open_budget
from beamfed.privacy.ledger import Ledger
from beamfed.privacy.settings import Privacy

_USUAL_DELTA = 1e-5
# An epsilon counts as used up at this share, since the noise that is found for it may spend
# slightly less than all of it.
_SPENT = 0.995
_DELTA_OF_ESTIMATES = 0.1  # The share of a run's delta for the estimates of its features.
_LEAST_SHARE, _MOST_SHARE = 0.01, 0.3  # The share of a run's privacy for those estimates.


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The planned size of a run, on which its noise depends."""

    cohort: int
    population: int
    rounds: int
    # The noise multiplier at which the estimates of the features would be accurate enough, or None
    # if nothing is estimated.
    estimates_noise: float | None = None


class Noise(NamedTuple):
    """The noise of one answer: one Gaussian mechanism, and perhaps a threshold."""

    multiplier: float
    threshold_delta: float

    @property
    def cost(self) -> Cost:
        return Cost(self.multiplier**-2, self.threshold_delta)


def noise_of_answer(
    epsilon: float, delta: float, has_threshold: bool, budget: Budget | None
) -> Noise:
    """Returns the noise that keeps an answer within `epsilon`, also as the budget counts it."""
    spare = delta / 2 if has_threshold else 0.0
    if budget is None:
        return Noise(noise_for(epsilon, delta - spare), spare)
    spare = min(spare, budget.allowance)
    least = budget.mu_squared_for(epsilon) ** -0.5
    return Noise(max(noise_for(epsilon, delta - spare), least), spare)


def open_ledger(
    privacy: Privacy, schedule: Schedule, caveats: tuple[str, ...], earlier: Ledger | None
) -> Ledger:
    """Returns a new run's ledger. `earlier` is the closed ledger of the run it starts from."""
    budget = None if privacy.budget is None else open_budget(privacy.budget)
    ledger = _ledger_without_noise(privacy, schedule, caveats, earlier, budget)
    if privacy.epsilon is None:
        ledger = replace(ledger, noise_multiplier=float(privacy.noise_multiplier or 0))
        # This also fails early if the accountant is not installed.
        epsilon = ledger.epsilon(schedule.rounds)
        if schedule.estimates_noise is not None:
            whole = noise_for(max(epsilon, 1e-6), ledger.delta) if epsilon < math.inf else 0.0
            ledger = _with_estimates(ledger, whole, schedule.estimates_noise, budget)
    else:
        if schedule.estimates_noise is not None:
            whole = noise_of_answer(privacy.epsilon, ledger.delta, False, budget).multiplier
            ledger = _with_estimates(ledger, whole, schedule.estimates_noise, budget)
        noise = _noise_within(privacy.epsilon, ledger, schedule.rounds, budget)
        ledger = replace(ledger, noise_multiplier=noise, most_rounds=schedule.rounds)
    if budget:
        budget.check(ledger.cost(schedule.rounds), "this run")
    return ledger


def _ledger_without_noise(
    privacy: Privacy,
    schedule: Schedule,
    caveats: tuple[str, ...],
    earlier: Ledger | None,
    budget: Budget | None,
) -> Ledger:
    """Returns the new ledger with its delta and sampling set, but not yet its noise."""
    start = earlier or Ledger(min(_USUAL_DELTA, 0.1 / schedule.population), 0.0, 1.0)
    if (delta := privacy.delta or start.delta) <= start.estimates_delta:
        raise InputError(
            f"The run of `init_from` has used a delta of {start.estimates_delta:g} on its "
            "features. Give a higher `delta`."
        )
    rate, correlation = schedule.cohort / schedule.population, None
    if privacy.mechanism == "blt":
        correlation = blt.tuned(schedule.rounds, round(1 / rate))
        rate = 1 / correlation.separation
    return replace(
        start,
        delta=delta,
        sampling_rate=rate,
        caveats=tuple(dict.fromkeys([*start.caveats, *caveats])),
        blt=correlation,
        budget=budget.path if budget else None,
        tail_delta=budget.allowance / 2 if budget else 0.0,
    )


def _with_estimates(ledger: Ledger, whole: float, wanted: float, budget: Budget | None) -> Ledger:
    """Returns the ledger with a share of the run's privacy set aside for estimating the features.

    `whole` is the noise multiplier of one Gaussian mechanism that would cost as much as the run,
    and `wanted` is the multiplier that the estimates ask for.
    """
    share = min(max((whole / wanted) ** 2, _LEAST_SHARE), _MOST_SHARE)
    spare = min(ledger.delta * _DELTA_OF_ESTIMATES, budget.allowance / 2 if budget else 1)
    noise = float(f"{whole / math.sqrt(share):.4g}")
    return replace(ledger, estimates_noise=noise, estimates_delta=spare)


def _noise_within(epsilon: float, ledger: Ledger, rounds: int, budget: Budget | None) -> float:
    """Returns the least noise multiplier that keeps the run within `epsilon`.

    `epsilon` includes the runs that this one started from. With a budget file, which adds up the
    runs itself, it is for this run alone.
    """
    if budget is None and ledger.earlier and (used := ledger.epsilon(0)) >= epsilon * _SPENT:
        raise InputError(
            f"The run of `init_from` has spent epsilon {used:.4g}, and `epsilon` {epsilon:g} is "
            "the budget of both runs together. Give a higher one, or share a `budget` file."
        )
    if budget and ledger.earlier:
        ledger = replace(ledger, earlier=(), estimates_noise=None, estimates_delta=0.0)
    most = budget.mu_squared_for(epsilon) if budget else math.inf

    def excess(noise: float) -> float:
        noised = replace(ledger, noise_multiplier=noise)
        over = noised.epsilon(rounds) - epsilon
        return max(over, noised.cost(rounds).mu_squared / most - 1) if budget else over

    return least_noise(excess, epsilon)
