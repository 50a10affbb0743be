"""Statistics of the clients' values, as federated computations with accumulators of bounded size.

Use them inside a computation, like the intrinsics, or call them directly with a list of values for
each client. They skip missing values: empty text, NaN and infinities. `bf.analyze` runs them over a
data set, with privacy if asked.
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
