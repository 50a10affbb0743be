"""The private count, sum, mean, variance and deviation. Each is computed from noised sums."""

from dataclasses import dataclass

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.privacy import intervals
from beamfed.privacy.intervals import Figure
from beamfed.records.tensors import Array

_WIDTHS = {"count": 1, "sum": 1, "mean": 2, "variance": 3, "deviation": 3}


@dataclass(frozen=True)
class Moment:
    """One of these statistics, for values that are clipped to [low, high]."""

    statistic: str
    low: float = 0.0
    high: float = 1.0

    @property
    def width(self) -> int:
        """The number of sums that the statistic needs."""
        return _WIDTHS[self.statistic]

    def terms(self, x: Value) -> Value:
        """Returns the terms to sum: for each value, a row of `width` numbers in [-1, 1]."""
        ones = ops.ones(ops.shape(x), np.float64)
        if self.statistic == "count":
            return ones[:, None]
        x = ops.clip(ops.cast(x, np.float64), self.low, self.high)
        if self.statistic == "sum":
            return (x / self._unit)[:, None]
        centred = (x - self.low) / self._half - 1
        squares = [] if self.statistic == "mean" else [2 * centred * centred - 1]
        return ops.stack([centred, *squares, ones], 1)

    def figure(self, sums: Array, deviation: float) -> Figure:
        """Returns the statistic and its interval, from the noised sums of the terms."""
        first, *rest = sums.tolist()
        if self.statistic == "count":
            found = intervals.total(first, deviation).within(0)
            return found._replace(value=round(found.value))
        if self.statistic == "sum":
            return intervals.total(first, deviation).scaled(self._unit)
        if self.statistic == "mean":
            mean = intervals.mean(first, rest[0], deviation)
            return mean.scaled(self._half, self.low + self._half)
        variance = intervals.variance(first, rest[0], rest[1], deviation)
        if self.statistic == "variance":
            return variance.scaled(self._half * self._half)
        return variance.root().scaled(self._half)

    @property
    def _unit(self) -> float:
        return max(-self.low, self.high)

    @property
    def _half(self) -> float:
        return (self.high - self.low) / 2
