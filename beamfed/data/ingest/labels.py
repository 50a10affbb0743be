"""Converts a label of lists to a class, a number or a multi-hot array."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import arrays, cells
from beamfed.data.rows import from_numpy

_INFINITY = r"(?i)inf|e\+?\d{3}"  # a quick test, which every infinite number passes


class SeveralLabelsError(Exception):
    """A row holds several labels, or several numbers that are not one-hot."""

    def __init__(self, row: int) -> None:
        self.row = row


def check_single(lists: pa.Array) -> None:
    """Raises SeveralLabelsError for the first list that has more than one item."""
    owners = np.arange(len(lists))
    while arrays.is_list(lists.type):
        owners = np.repeat(owners, pc.list_value_length(lists).fill_null(0).to_numpy())
        lists = lists.flatten()
    if (repeats := np.flatnonzero(np.diff(owners) == 0)).size:
        raise SeveralLabelsError(int(owners[repeats[0]]))


def single_numbers(lists: pa.Array) -> tuple[pa.Array, int]:
    """Returns each list's only number, or the place of the 1 if the lists are one-hot.

    The second result is the lists' length. A list with a missing number gives a missing label.
    """
    rows = np.flatnonzero(~arrays.is_missing(lists).to_numpy(zero_copy_only=False))
    if not rows.size:
        return pa.nulls(len(lists)), 0
    try:
        items, shape = arrays.unnest(lists.take(rows))
    except arrays.RaggedError as error:
        check_single(lists)
        raise SeveralLabelsError(int(rows[error.row])) from None
    width = math.prod(shape)
    if width > 1:
        numbers = arrays.as_numbers(items).cast(pa.float64(), safe=False)
        matrix = numbers.to_numpy(zero_copy_only=False).reshape(len(rows), width)
        has_gap = np.isnan(matrix).any(1)
        is_one_hot = ((matrix == 1).sum(1) == 1) & ((matrix == 0).sum(1) == width - 1)
        if (odd := np.flatnonzero(~(is_one_hot & (width in shape)) & ~has_gap)).size:
            raise SeveralLabelsError(int(rows[odd[0]]))
        items = pa.array(matrix.argmax(1), mask=has_gap)
    places = np.full(len(lists), -1)
    places[rows] = np.arange(len(rows))
    return items.take(pa.array(places, mask=places < 0)), width


def multi_hot(lists: pa.Array) -> pa.Array:
    """Converts equally long lists of zeros and ones to booleans.

    A list with a missing number gives a missing label.
    """
    rows = np.flatnonzero(~arrays.is_missing(lists).to_numpy(zero_copy_only=False))
    if not rows.size:
        return pa.nulls(len(lists))
    try:
        items, shape = arrays.unnest(lists.take(rows))
    except arrays.RaggedError as error:
        raise SeveralLabelsError(int(rows[error.row])) from None
    numbers = arrays.as_numbers(items).cast(pa.float64(), safe=False)
    matrix = numbers.to_numpy(zero_copy_only=False).reshape(len(rows), -1)
    has_gap = np.isnan(matrix).any(1)
    is_binary = np.isin(matrix, (0, 1)).all(1) & (matrix.shape[1] in shape) & (matrix.shape[1] > 1)
    if (odd := np.flatnonzero(~is_binary & ~has_gap)).size:
        raise SeveralLabelsError(int(rows[odd[0]]))
    places = np.full(len(lists), -1)
    places[rows[~has_gap]] = np.flatnonzero(~has_gap)
    return from_numpy(matrix == 1).take(pa.array(places, mask=places < 0))


def finite(labels: pa.Array, kind: str | None) -> pa.Array:
    """Replaces infinite labels with null. Among words, `inf` stays, as a class like any other."""
    if pa.types.is_floating(labels.type):
        return cells.only(labels, pc.invert(pc.is_inf(labels.cast(pa.float64()))))
    if labels.type != pa.string() or kind not in (None, "number"):
        return labels
    if not pc.match_substring_regex(labels, _INFINITY).true_count:
        return labels
    numbers = cells.READINGS["."].parse(labels).cast(pa.float64(), safe=False)
    is_infinite = pc.is_inf(numbers).fill_null(False)
    others = pc.unique(labels.filter(pc.invert(is_infinite))).drop_null().to_pylist()
    if kind is None and not (others and all(map(cells.looks_typed, others))):
        return labels
    return cells.only(labels, pc.invert(is_infinite))
