"""Buffered linear Toeplitz (BLT) noise (Dvijotham et al., 2024; McMahan et al., 2024).

In effect, the rounds' sums are multiplied by a lower triangular Toeplitz matrix, noised, and
multiplied by the matrix's inverse. Later noise then cancels much of the earlier noise in the model.
"""

import functools
from dataclasses import dataclass

import numpy as np

from beamfed.errors import import_extra
from beamfed.records.tensors import Array

_BUFFERS = 3
_MOST_ROUNDS_TUNED_FOR = 20_000


@dataclass(frozen=True)
class Blt:
    """The parameters of a BLT matrix.

    The diagonal holds ones. An entry d places below it is `sum(scales * decays ** (d - 1))`.
    """

    decays: tuple[float, ...]
    scales: tuple[float, ...]
    separation: int  # The least number of rounds from one turn of a client to its next.

    def __post_init__(self) -> None:
        # The sensitivity is right only for a first column that never rises or turns negative.
        assert all(0 <= x <= 1 for x in (*self.decays, *self.scales, sum(self.scales)))

    def first_column(self, rounds: int) -> Array:
        powers = np.asarray(self.decays) ** np.arange(max(rounds - 1, 0))[:, None]
        return np.concatenate([[1.0], powers @ np.asarray(self.scales)])[:rounds]

    def sensitivity(self, rounds: int) -> float:
        """Returns the L2 sensitivity of `rounds` rounds, as a multiple of the clip.

        The worst case is a client that takes part in the first round, and then as often as it may.
        """
        column = np.pad(self.first_column(rounds), (0, -rounds % min(self.separation, rounds or 1)))
        turns = column.reshape(-1, min(self.separation, rounds or 1)).cumsum(0)
        return float(np.linalg.norm(turns.ravel()[:rounds]))

    def error(self, rounds: int) -> float:
        """Returns the model's mean squared noise over the rounds, at a fixed epsilon."""
        # The matrix's generating function is a ratio of polynomials, so a filter inverts it.
        below = np.poly(self.decays)
        above = below.copy()
        for number, scale in enumerate(self.scales):
            above[1:] += scale * np.poly(np.delete(self.decays, number))
        summed = import_extra("scipy.signal", "privacy").lfilter(below, above, np.ones(rounds))
        return float(np.mean(np.cumsum(summed**2))) * self.sensitivity(rounds) ** 2


@functools.lru_cache(maxsize=16)
def tuned(rounds: int, separation: int) -> Blt:
    """Returns the parameters with the least `error` that a numerical search finds."""
    rounds = min(rounds, _MOST_ROUNDS_TUNED_FOR)

    def candidate(logits: Array) -> Blt:
        decays, weights = 1 / (1 + np.exp(-logits[:_BUFFERS])), np.exp(logits[_BUFFERS:])
        scales = weights / (1 + weights.sum())
        return Blt(tuple(decays.tolist()), tuple(scales.tolist()), separation)

    memories = np.geomspace(2, max(min(separation, rounds), 4), _BUFFERS)
    start = np.concatenate([np.log(memories - 1), -np.log(memories)])
    found = import_extra("scipy.optimize", "privacy").minimize(
        lambda logits: np.log(candidate(logits).error(rounds)),
        start,
        method="L-BFGS-B",
        bounds=[(-12, 12)] * len(start),
    )
    # We round, so that a run's noise does not depend on the last bits of the search's result.
    return candidate(np.round(found.x, 2))
