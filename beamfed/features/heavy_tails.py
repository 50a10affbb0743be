"""A scale for a column whose deviation is set by a few extreme values.

Standardizing such a column squeezes the ordinary values together, and a classifier then learns
nothing from them.
"""

import math

from beamfed.protos.store_pb2 import ColumnSummary

# the distance from a normal distribution's median to a quartile, in deviations
_NORMAL_QUARTILE = 0.6745
# Tails are heavy if the deviation is over this many times what the quartiles suggest.
_INFLATED = 5


def robust_scale(summary: ColumnSummary) -> tuple[float, float] | None:
    """Returns the median, and a deviation estimated from the quartile that is nearer to it.

    It returns None if the column's tails are not heavy.
    """
    if not summary.quantiles:
        return None
    last = len(summary.quantiles) - 1
    low, median, high = (summary.quantiles[last * quarter // 4] for quarter in (1, 2, 3))
    suggested = (high - low) / 2 / _NORMAL_QUARTILE
    if not 0 < _INFLATED * suggested < math.sqrt(summary.variance):
        return None
    return median, min(gap for gap in (median - low, high - median) if gap) / _NORMAL_QUARTILE
