"""Computes epsilon for Poisson-sampled Gaussian rounds, with the dp-accounting library.

Neighbouring data sets differ by adding or removing one client. Every figure is an upper bound.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.errors import InputError, import_extra

# We refine the grid until two successive epsilons agree to this share. The error falls with the
# square of the grid's step, so the finer grid's error is about a fifteenth of their difference.
_AGREEMENT = 5e-3
_MOST_GRIDS = 7
# Below this multiplier the privacy losses overflow, so we use the bound that ignores sampling.
_LEAST_NOISE = 0.1
# Near this delta, the tails that a privacy loss distribution truncates begin to matter.
_TINY_DELTA = 1e-9
_RENYI_ORDERS = (*range(2, 64), 96, 128, 192, 256, 384, 512, 1024)
_STEPS_OF_A_CURVE = 4000
# The largest noise multiplier. A multiplier below 1 / MOST_NOISE gives practically no privacy.
MOST_NOISE = 1e6


@dataclass(frozen=True)
class Phase:
    """Consecutive rounds with the same noise and the same sampling rate.

    The noise's standard deviation is `noise_multiplier` times the most that one client can add.
    """

    noise_multiplier: float
    sampling_rate: float = 1.0
    rounds: int = 1

    def event(self) -> Any:
        """Returns the phase as a `DpEvent`, which any accountant of dp-accounting takes."""
        library = import_extra("dp_accounting", "privacy")
        gaussian = library.GaussianDpEvent(self.noise_multiplier)
        sampled = library.PoissonSampledDpEvent(self.sampling_rate, gaussian)
        return library.SelfComposedDpEvent(sampled, self.rounds)


def epsilon_of(phases: Sequence[Phase], delta: float) -> float:
    """Returns the epsilon of all phases together. It is infinite without noise, never negative."""
    return _epsilon(tuple(phase for phase in phases if phase.rounds), delta)


def noise_for(
    epsilon: float,
    delta: float,
    sampling_rate: float = 1.0,
    rounds: int = 1,
    earlier: Sequence[Phase] = (),
) -> float:
    """Returns the least noise multiplier, to within 0.1%, that keeps all rounds within `epsilon`.

    The phases in `earlier` count towards `epsilon` too.
    """

    def excess(noise: float) -> float:
        return epsilon_of([*earlier, Phase(noise, sampling_rate, rounds)], delta) - epsilon

    return least_noise(excess, epsilon)


@functools.lru_cache(maxsize=64)
def gaussian_noise_for(epsilon: float, delta: float) -> float:
    """Returns the exact noise multiplier of one Gaussian mechanism with this epsilon and delta."""
    with np.errstate(divide="ignore"):
        return float(import_extra("dp_accounting", "privacy").get_sigma_gaussian(epsilon, delta))


def least_noise(excess: Callable[[float], float], epsilon: float) -> float:
    """Returns the least noise multiplier, to four digits, at which `excess` is not above zero.

    `excess` must fall as the noise grows. `epsilon` is used only in the error message.
    """
    low = high = 1.0
    while excess(high) > 0:
        low, high = high, 2 * high
        if high > MOST_NOISE:
            raise InputError(f"No amount of noise gives epsilon {epsilon:g}. Raise `epsilon`.")
    while excess(low) <= 0:
        if low < 1 / MOST_NOISE:
            return low
        low, high = low / 2, low
    root = import_extra("scipy.optimize", "privacy").brentq(excess, low, high, rtol=2e-4)
    # We round, so that a run's noise does not depend on the last bits of the accountant's result.
    noise = float(f"{root:.4g}")
    while excess(noise) > 0:
        noise = float(f"{noise + 10 ** (math.floor(math.log10(noise)) - 3):.4g}")
    return noise


@functools.lru_cache(maxsize=256)
def _epsilon(phases: tuple[Phase, ...], delta: float) -> float:
    if not phases:
        return 0.0
    least = min(phase.noise_multiplier for phase in phases)
    if least < 0.5 / MOST_NOISE:
        return math.inf
    library = import_extra("dp_accounting", "privacy")
    # Without sampling, Gaussian rounds compose to one Gaussian, whose epsilon is exact.
    combined = sum(phase.rounds / phase.noise_multiplier**2 for phase in phases) ** -0.5
    with np.errstate(divide="ignore"):
        unsampled = max(0.0, float(library.get_epsilon_gaussian(combined, delta)))
    if least < _LEAST_NOISE or all(phase.sampling_rate == 1 for phase in phases):
        return unsampled
    # A fixed grid is too coarse for a small epsilon, and fills the memory for a large one.
    grid, found = (least**-2 + 10 / least) / 500, math.inf
    for _ in range(_MOST_GRIDS):
        coarser, found = found, _on_grid(library, phases, delta, grid)
        if not coarser - found > _AGREEMENT * found:
            break
        grid /= 4
    if delta < _TINY_DELTA or found >= unsampled:
        found = min(found, _by_renyi(library, phases, delta))
    return min(found, unsampled)


@functools.lru_cache(maxsize=256)
def gaussian_bound(phase: Phase, delta: float) -> float:
    """Returns the least mu squared for which the phase is mu-GDP, except with probability `delta`.

    GDP is Gaussian differential privacy. The condition holds if, at every epsilon, the phase's
    delta is at most `delta` above that of a Gaussian mechanism with the noise multiplier 1 / mu.
    """
    least, unsampled = phase.noise_multiplier, phase.rounds / phase.noise_multiplier**2
    if least < _LEAST_NOISE:
        return unsampled
    library = import_extra("dp_accounting.pld.privacy_loss_distribution", "privacy")
    log_normal = import_extra("scipy.special", "privacy").log_ndtr
    last = epsilon_of([phase], delta)
    grid = max(last / math.sqrt(phase.rounds) / 400, (least**-2 + 10 / least) / 2e5)
    losses = library.from_gaussian_mechanism(
        least, sampling_prob=phase.sampling_rate, value_discretization_interval=grid
    ).self_compose(phase.rounds)
    if not math.isfinite(last := losses.get_epsilon_for_delta(delta)):
        return unsampled
    steps = np.linspace(0, last, _STEPS_OF_A_CURVE)
    # Both curves of delta fall as epsilon grows. So it is enough to compare the phase's delta at
    # the start of each step with the Gaussian's delta at its end.
    needed, ends = (losses.get_delta_for_epsilon(steps[:-1]) - delta) / (1 - delta), steps[1:]
    low, high = 0.0, math.sqrt(unsampled)
    while high - low > 1e-6 * high and high > 1 / MOST_NOISE:
        mu = (low + high) / 2
        upper, lower = log_normal(mu / 2 - ends / mu), ends + log_normal(-mu / 2 - ends / mu)
        low, high = (low, mu) if (np.exp(upper) - np.exp(lower) >= needed).all() else (mu, high)
    return high**2


def _by_renyi(library: Any, phases: Sequence[Phase], delta: float) -> float:
    accountant = library.rdp.RdpAccountant(_RENYI_ORDERS)
    for phase in phases:
        accountant.compose(phase.event())
    return float(accountant.get_epsilon(delta))


def _on_grid(library: Any, phases: Sequence[Phase], delta: float, grid: float) -> float:
    accountant = library.pld.PLDAccountant(value_discretization_interval=grid)
    for phase in phases:
        accountant.compose(phase.event())
    return max(0.0, float(accountant.get_epsilon(delta)))
