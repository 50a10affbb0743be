"""Statistics of the clients' values, as federated computations with bounded accumulators.

Use them inside a computation like the intrinsics, or call them on a list for each client.
`bf.analyze` runs them over data, with privacy if asked.
"""

from beamfed.analytics.statistics import (
    count,
    distinct,
    heavy_hitters,
    histogram,
    mean,
    quantiles,
    sum,
)

__all__ = ["count", "distinct", "heavy_hitters", "histogram", "mean", "quantiles", "sum"]
