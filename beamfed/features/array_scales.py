"""Chooses how an array is scaled, from its summary."""

import math
from dataclasses import replace

import numpy as np

from beamfed.data.store import Column
from beamfed.features.encodings import Tensor
from beamfed.records.tensors import Array

_SMALLEST, _LARGEST = 0.05, 3.0  # Numbers of a size between these count as scaled already.
_LEAST_SIDE = 8  # An image is at least this high and wide.
# In an array of this many values or more, small values are usual: the features may be sparse, or
# the row may be normalized to length 1.
_WIDE = 64
# The squared norm that a spectrogram is scaled down to. It suits the default learning rate, which
# works for MNIST's digits, whose squared norm is about 90.
_SQUARED_NORM = 200


def declared(tensor: Tensor, mean: float, deviation: float) -> Tensor:
    return replace(tensor, means=(float(mean),), deviations=(float(deviation),))


def measured(tensor: Tensor, column: Column) -> Tensor:
    """Returns the encoding with a scale taken from the column's summary.

    Bytes, and arrays that are scaled already, get no further scale.
    """
    summary = column.summary
    mean_square = summary.variance + summary.mean**2
    if tensor.uint8:
        return replace(tensor, mean_square=mean_square / 255**2)
    if is_scaled(column):
        return replace(tensor, mean_square=mean_square)
    if _is_image(column):
        peak = summary.max
        return replace(declared(tensor, 0, peak), mean_square=mean_square / peak**2)
    means, deviations = _along_last_axis(column)
    return replace(tensor, means=tuple(means.tolist()), deviations=tuple(deviations.tolist()))


def of_spectrogram(tensor: Tensor, column: Column) -> Tensor:
    """Returns the encoding with each frequency band centred, and all bands divided alike.

    The divisor grows with the clip's length, because a long clip would otherwise make SGD diverge.
    If the summary has no statistics, as in a private run, the shape alone gives the scale.
    """
    size = math.prod(column.shape)
    if not column.summary.last_axis.means:
        return declared(tensor, 0, max(1, math.sqrt(size / 10 / _SQUARED_NORM)))
    means, deviations = _along_last_axis(column)
    mean_square = min(1, _SQUARED_NORM / size)
    deviation = math.sqrt(np.mean(deviations**2) / mean_square)
    centred = replace(tensor, means=tuple(means.tolist()), mean_square=mean_square)
    return replace(centred, deviations=(deviation,) * len(means))


def is_scaled(column: Column) -> bool:
    """Returns whether the array's values are of a size that a model can take unscaled."""
    summary = column.summary
    if summary.min == summary.max:
        return True
    if max(-summary.min, summary.max) < _SMALLEST:
        return False
    means, deviations = _along_last_axis(column)
    if np.hypot(means, deviations).max() > _LARGEST:
        return False
    is_wide = math.prod(column.shape) >= _WIDE
    return is_wide or not ((deviations > 0) & (deviations < _SMALLEST)).any()


def _is_image(column: Column) -> bool:
    """Returns whether the array looks like an image.

    All pixels share one scale, because standardizing each would magnify those that are seldom lit.
    """
    if len(column.shape) == 1:
        side = math.isqrt(column.shape[0])
        if side * side != column.shape[0]:
            return False
    else:
        side = sorted(column.shape)[-2]  # The channels may come first or last.
    return side >= _LEAST_SIDE and column.summary.min >= 0 and column.summary.max <= 255


def _along_last_axis(column: Column) -> tuple[Array, Array]:
    """Returns the mean and the deviation at each position of the last axis.

    If the summary lacks them, it returns one mean and one deviation for the whole array.
    """
    summary = column.summary
    means = np.array(summary.last_axis.means or [summary.mean])
    deviations = np.sqrt(np.array(summary.last_axis.variances or [summary.variance]))
    # A smaller deviation counts as 0: it is only rounding error, or float32 would lose it.
    return means, np.where(deviations > 1e-7 * np.abs(means), deviations, 0)
