"""The statistics of a column. They are computed for each shard, and merged in the shards' order."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data import limits
from beamfed.data.ingest import axis_summary, name_lists
from beamfed.data.store import Column
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING, Array

_STEP = 1 << 20  # numbers widened to float64 at a time
_QUANTILES = np.linspace(0, 1, 21)
_SKETCH_SIZE = 100
_SHRINK = 2.0**64


def summarize(column: Column, values: Array | pa.Array) -> ColumnSummary:
    if column.summary.name_lists:
        return _of_name_lists(values)
    if column.dtype == STRING:
        return _of_text(values)
    flat = values.reshape(-1)
    pieces = [flat[start : start + _STEP] for start in range(0, len(flat), _STEP)]
    summary = merge(column, [(len(piece), _of_numbers(piece, column)) for piece in pieces])
    summary.MergeFrom(ColumnSummary(last_axis=axis_summary.summarize(values)))
    return summary


def merge(column: Column, parts: Sequence[tuple[int, ColumnSummary]]) -> ColumnSummary:
    """Merges summaries.

    Each part is a count of values, including missing ones, and their summary.
    """
    total = ColumnSummary(last_axis=axis_summary.merge(part.last_axis for _, part in parts))
    total.as_written, total.many_values = column.summary.as_written, bool(column.shape)
    total.padded, total.name_lists = column.summary.padded, column.summary.name_lists
    total.missing = sum(part.missing for _, part in parts)
    filled = [(size - part.missing, part) for size, part in parts if size > part.missing]
    if not filled:
        return total
    count = sum(size for size, _ in filled)
    shares = [(size / count, part) for size, part in filled]
    total.min = min(part.min for _, part in shares)
    total.max = max(part.max for _, part in shares)
    total.integral = all(part.integral for _, part in shares)
    total.mean_words = sum(share * part.mean_words for share, part in shares)
    total.mean = total.min  # exactly, so that a constant column has no variance
    if total.min < total.max:
        total.mean = sum(share * part.mean for share, part in shares)
        gaps = [(share, part.variance, part.mean - total.mean) for share, part in shares]
        total.variance = sum(share * (variance + gap * gap) for share, variance, gap in gaps)
    total.quantiles.extend(_merged_quantiles(shares))
    counts: Counter[str] = Counter()
    for _, part in shares:
        counts.update(dict(zip(part.values, part.counts, strict=True)))
        total.many_values |= part.many_values or len(counts) > limits.DISTINCT_VALUES
        if total.many_values:
            return total
    number = float if column.dtype.kind == "f" else int
    total.values.extend(sorted(counts) if column.dtype == STRING else sorted(counts, key=number))
    total.counts.extend(counts[value] for value in total.values)
    return total


def grown(
    column: Column, old: tuple[int, ColumnSummary], new: tuple[int, ColumnSummary]
) -> ColumnSummary:
    """Merges a store's summary with that of an append.

    A store may get hundreds of small appends, so this keeps a finer sketch of the distribution than
    the quantiles that `merge` uses.
    """
    filled = [(size - part.missing, part) for size, part in (old, new) if size > part.missing]
    total = merge(column, [old, new])
    del total.quantiles[:]
    # A store of release 1 has no `last_axis` or `quantiles`, and those of the new rows alone would
    # mislead.
    if not all(part.last_axis.counts for _, part in filled):
        total.ClearField("last_axis")
    if not filled or not all(part.quantiles for _, part in filled):
        return total
    sketches = [_sketch_of(part) for _, part in filled]
    values = np.concatenate([values for values, _ in sketches])
    weights = np.concatenate([s * n for (_, s), (n, _) in zip(sketches, filled, strict=True)])
    total.quantiles.extend(np.quantile(values, _QUANTILES, method="inverted_cdf", weights=weights))
    total.quantiles[0], total.quantiles[-1] = total.min, total.max
    if total.many_values:
        values, shares = _thinned(values, weights / weights.sum())
        total.sketch_values.extend(values)
        total.sketch_shares.extend(shares)
    return total


def _sketch_of(summary: ColumnSummary) -> tuple[Array, Array]:
    """Returns values that represent the column's distribution, and the share of each."""
    if summary.values:
        counts = np.array(summary.counts)
        return np.array(list(map(float, summary.values))), counts / counts.sum()
    if summary.sketch_values:
        return np.array(summary.sketch_values), np.array(summary.sketch_shares)
    # Each quantile stands for the values that are nearest to it in rank.
    edges = np.concatenate([[0], (_QUANTILES[1:] + _QUANTILES[:-1]) / 2, [1]])
    return np.array(summary.quantiles), np.diff(edges)


def _thinned(values: Array, shares: Array) -> tuple[Array, Array]:
    """Reduces a sketch to groups of equal share.

    Each is a mean, so a small append still moves it.
    """
    order = np.argsort(values)
    values, shares = values[order], shares[order]
    ranks = np.cumsum(shares) - shares / 2
    groups = np.unique((ranks * _SKETCH_SIZE).astype(int), return_inverse=True)[1]
    totals = np.bincount(groups, shares)
    return np.bincount(groups, values * (shares / totals[groups])), totals


def _merged_quantiles(shares: Sequence[tuple[float, ColumnSummary]]) -> Sequence[float]:
    """Approximates the merged quantiles, by treating each part's quantiles as its values."""
    if len(shares) == 1 or not all(part.quantiles for _, part in shares):
        return shares[0][1].quantiles
    points = np.concatenate([part.quantiles for _, part in shares])
    weights = np.repeat([share for share, _ in shares], len(_QUANTILES))
    return list(np.quantile(points, _QUANTILES, method="inverted_cdf", weights=weights))


def _of_numbers(values: Array, column: Column) -> ColumnSummary:
    finite = values[np.isfinite(values)] if values.dtype.kind == "f" else values
    summary = ColumnSummary(missing=len(values) - len(finite), many_values=True)
    if not len(finite):
        return summary
    wide = finite.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        summary.mean, summary.variance = wide.mean(), wide.var()
        if not math.isfinite(summary.mean):  # the sum overflowed, which the mean cannot
            scaled = wide / _SHRINK
            summary.mean, summary.variance = scaled.mean() * _SHRINK, scaled.var() * _SHRINK**2
    summary.min, summary.max = wide.min(), wide.max()
    summary.integral = values.dtype.kind != "f" or bool((wide == np.trunc(wide)).all())
    if not column.shape:
        distinct, counts = np.unique(finite, return_counts=True)
        places = np.searchsorted(np.cumsum(counts), _QUANTILES * len(finite))
        summary.quantiles.extend(distinct[places].astype(np.float64))
        if len(distinct) <= limits.DISTINCT_VALUES:
            summary.many_values = False
            summary.values.extend(map(_spell, distinct.tolist()))
            summary.counts.extend(counts.tolist())
    return summary


def _spell(number: float) -> str:
    is_whole = isinstance(number, int) or (number.is_integer() and math.fabs(number) < 2**63)
    return str(int(number)) if is_whole else repr(number)


def _of_name_lists(values: pa.Array) -> ColumnSummary:
    """Counts each name. `mean_words` is the mean number of names in a row."""
    names = name_lists.unpacked(values).flatten()
    summary = _of_text(names)
    summary.missing = pc.equal(values, "").true_count
    summary.mean_words = len(names) / max(len(values) - summary.missing, 1)
    return summary


def _of_text(values: pa.Array) -> ColumnSummary:
    tally = pc.value_counts(values.filter(pc.not_equal(values, "")))
    distinct, counts = tally.field("values"), tally.field("counts").to_numpy()
    summary = ColumnSummary(missing=len(values) - int(counts.sum()))
    if len(distinct):
        words = pc.list_value_length(pc.utf8_split_whitespace(pc.utf8_trim_whitespace(distinct)))
        summary.mean_words = int(words.to_numpy() @ counts) / int(counts.sum())
    summary.many_values = len(distinct) > limits.DISTINCT_VALUES
    if not summary.many_values:
        summary.values.extend(distinct.to_pylist())
        summary.counts.extend(counts.tolist())
    return summary
