"""Statistics for each position on an array's last axis, since each may have its own unit."""

from collections.abc import Iterable

import numpy as np

from beamfed.protos.store_pb2 import AxisSummary
from beamfed.records.tensors import Array

_LONGEST_AXIS = 10_000
_STEP = 1 << 20  # numbers widened to float64 at a time


def summarize(values: Array) -> AxisSummary | None:
    """Returns the statistics, or None for scalars, for uint8 and for a very long axis.

    uint8 needs none, since it has one known scale.
    """
    length = values.shape[-1]
    if values.ndim < 2 or values.dtype == np.uint8 or not 0 < length <= _LONGEST_AXIS:
        return None
    rows, step = values.reshape(-1, length), _STEP // length
    return merge(_of_rows(rows[start : start + step]) for start in range(0, len(rows), step))


def merge(parts: Iterable[AxisSummary]) -> AxisSummary | None:
    filled = [(part.counts, part.means, part.variances) for part in parts if part.counts]
    return _pooled(*np.array(filled).swapaxes(0, 1)) if filled else None


def _of_rows(rows: Array) -> AxisSummary:
    finite = np.isfinite(rows)
    return _pooled(finite, np.where(finite, rows, 0).astype(np.float64), 0.0)


def _pooled(counts: Array, means: Array, variances: Array | float) -> AxisSummary:
    """Pools groups of values. Each row of the arguments describes one group."""
    total = counts.sum(0)
    shares = counts / np.maximum(total, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = (shares * means).sum(0)
        variance = (shares * (variances + np.square(means - mean))).sum(0)
    return AxisSummary(counts=total.astype(np.int64), means=mean, variances=variance)
