"""Figures computed from noised totals, each with a 95% confidence interval.

The interval holds the figure without noise 95% of the time. All totals of one figure must have
independent Gaussian noise with the same standard deviation.
"""

import math
from typing import NamedTuple

import numpy as np

from beamfed.privacy.releases import WIDTH_95


class Figure(NamedTuple):
    """A noised value, with its standard deviation and the ends of its 95% interval."""

    value: float
    deviation: float
    low: float
    high: float

    def scaled(self, factor: float, offset: float = 0.0) -> "Figure":
        value, low, high = (offset + factor * x for x in (self.value, self.low, self.high))
        return Figure(value, factor * self.deviation, low, high)

    def within(self, least: float, most: float = math.inf) -> "Figure":
        """Returns the figure with its value and interval clipped to [least, most]."""
        value, low, high = np.clip([self.value, self.low, self.high], least, most).tolist()
        return Figure(value, self.deviation, low, high)

    def root(self) -> "Figure":
        value, low, high = map(math.sqrt, (self.value, self.low, self.high))
        return Figure(value, (high - low) / 2 / WIDTH_95, low, high)


def total(value: float, deviation: float) -> Figure:
    """Returns the figure for a noised total."""
    reach = WIDTH_95 * deviation
    return Figure(*map(float, (value, deviation, value - reach, value + reach)))


def mean(summed: float, count: float, deviation: float) -> Figure:
    """Returns the figure for a mean of values in [-1, 1], from their noised sum and count.

    The interval is Fieller's, which is exact even though the count is noisy.
    """
    divisor = max(count, deviation)
    ratio = float(np.clip(summed / divisor, -1, 1))
    low, high, reach = -1.0, 1.0, WIDTH_95 * deviation
    if count > reach:
        half = reach * math.sqrt(summed**2 + count**2 - reach**2)
        low, high = ((summed * count + x) / (count**2 - reach**2) for x in (-half, half))
    return Figure(ratio, float(deviation * math.hypot(1, ratio) / divisor), low, high).within(-1, 1)


def variance(summed: float, squares: float, count: float, deviation: float) -> Figure:
    """Returns the figure for the variance of values x in [-1, 1], by the delta method.

    `squares` is the noised sum of 2x² - 1.
    """
    divisor = max(count, deviation)
    first, second = np.clip([summed / divisor, squares / divisor], -1, 1)
    spread = deviation / divisor * math.hypot(2 * first, 1 / 2, 2 * first**2 - second / 2)
    found = total((second + 1) / 2 - first**2, spread)
    # If the count is small beside its noise, the ratio is far from linear and the delta method
    # fails. The interval is then the whole range.
    is_sound = count > 2 * WIDTH_95 * deviation
    return (found if is_sound else found._replace(low=0.0, high=1.0)).within(0, 1)
