"""AUC and average precision, from histograms of the scores, which add up over clients.

A histogram has the shape [classes, 2, bins]. For each class it counts the rows that lack the class
and the rows that have it, binned by their log-odds. Rows in one bin count as tied. Only their order
within the bin is lost, so the histogram also gives a bound on each metric's error.
"""

import math

import numpy as np

from beamfed.features.objective import Totals
from beamfed.graph import ops
from beamfed.graph.core import Value

HISTOGRAM = "scores"  # its name among the totals
MOST_CLASSES = 1000
_ALL_BINS, _MOST_BINS, _FEWEST_BINS = 2**14, 4096, 64
# Bins are of equal width in log(1 + |score| / _KNEE), so they are finest around a score of 0.
_KNEE, _REACH = 0.25, 128.0


def shapes(classes: int) -> dict[str, tuple[int, ...]]:
    """Returns the histogram's shape for `Objective.histograms`, or {} for too many classes."""
    bins = int(np.clip(_ALL_BINS // classes, _FEWEST_BINS, _MOST_BINS))
    return {HISTOGRAM: (classes, 2, bins)} if classes <= MOST_CLASSES else {}


def histogram(log_odds: Value, actual: Value, counted: Value = True) -> Value:
    """Returns the histogram of two arrays of [rows, classes], over the rows that are `counted`."""
    shape = classes, _, bins = shapes(log_odds.shape[1])[HISTOGRAM]
    scores = ops.clip(ops.where(ops.isnan(log_odds), 0, log_odds), -_REACH, _REACH)
    place = ops.sign(scores) * ops.log1p(ops.abs(scores) / _KNEE) / math.log1p(_REACH / _KNEE)
    own = ops.minimum(ops.cast((place + 1) * (bins / 2), np.int32), bins - 1)
    cell = (np.arange(classes, dtype=np.int32) * 2 + ops.cast(actual, np.int32)) * bins + own
    ones = ops.cast(ops.logical_and(cell >= 0, counted), np.float64)
    empty = ops.zeros(math.prod(shape), np.float64)
    return ops.reshape(ops.scatter_add(empty, ops.ravel(cell), ops.ravel(ones)), shape)


def against_the_rest(logits: Value) -> Value:
    """Returns the log-odds of each class of a softmax, against all the other classes."""
    logs = ops.log_softmax(ops.cast(logits, np.float64))
    return logs - ops.log(-ops.expm1(logs))


def by_class(counts: Value) -> Totals:
    """Returns each metric and its error bound, with one value for each class.

    A class's value is NaN unless some rows have the class and some lack it.
    """
    negative, positive = (ops.flip(counts[:, side], 1) for side in (0, 1))  # highest score first
    false, true = ops.cumsum(negative, 1), ops.cumsum(positive, 1)
    false_before, true_before = false - negative, true - positive
    positives = ops.where(false[:, -1] * true[:, -1] > 0, true[:, -1], np.nan)
    pairs = false[:, -1] * positives
    precision = true / ops.maximum(true + false, 1)
    # Wherever a positive row truly lies within its bin, the precision at it is between these two.
    highest = true / ops.maximum(true + false_before, 1)
    lowest = (true_before + 1) / (true_before + 1 + false)
    doubt = ops.maximum(highest - precision, precision - lowest)
    return {
        "auc": (negative * (true_before + positive / 2)).sum(1) / pairs,
        "average_precision": (positive * precision).sum(1) / positives,
        "auc_error": (negative * positive).sum(1) / 2 / pairs,
        "average_precision_error": (positive * doubt).sum(1) / positives,
    }


def means(totals: Totals, *names: str) -> Totals:
    """Returns the named metrics of `by_class`, or all, averaged over the classes that have them."""
    if HISTOGRAM not in totals:  # as in a plan that release 1 saved
        return {}
    found = by_class(totals[HISTOGRAM])
    known = ops.isfinite(found["auc"])
    count = ops.where(known.any(), ops.cast(known.sum(), np.float64), np.nan)
    return {name: ops.where(known, found[name], 0).sum() / count for name in names or found}
