"""NumPy's functions that are made of other ops, and so have their gradients for free."""

import math
from collections.abc import Sequence

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.ops import elementwise as ew
from beamfed.graph.ops import indexing, joining, reductions, rules, shapes, sorting
from beamfed.graph.ops.reductions import Axes
from beamfed.graph.ops.rules import as_value


def log2(x: Value) -> Value:
    return ew.log(x) / math.log(2)


def log10(x: Value) -> Value:
    return ew.log(x) / math.log(10)


def isinf(x: Value) -> Value:
    return ew.logical_not(ew.logical_or(ew.isfinite(x), ew.isnan(x)))


def logical_xor(x: Value, y: Value) -> Value:
    return ew.not_equal(ew.cast(x, bool), ew.cast(y, bool))


def nan_to_num(
    x: Value, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    x = as_value(x)
    if x.dtype.kind != "f":
        return x
    limits = np.finfo(x.dtype)
    x = ew.where(ew.equal(x, math.inf), limits.max if posinf is None else posinf, x)
    x = ew.where(ew.equal(x, -math.inf), limits.min if neginf is None else neginf, x)
    return ew.where(ew.isnan(x), nan, x)


def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """`log(sum(exp(x)))` without overflow."""
    (x,) = rules.promote(x, at_least_float=True)
    top = ew.stop_gradient(reductions.max(x, axis, keepdims=True))
    top = ew.where(ew.isfinite(top), top, 0)
    total = ew.log(reductions.sum(ew.exp(x - top), axis, keepdims=True)) + top
    return total if keepdims else shapes.squeeze(total, rules.checked_axes(axis, x.ndim))


def logaddexp(x: Value, y: Value) -> Value:
    x, y = rules.promote(x, y, at_least_float=True)
    top = ew.stop_gradient(ew.maximum(x, y))
    top = ew.where(ew.isfinite(top), top, 0)
    return ew.log(ew.exp(x - top) + ew.exp(y - top)) + top


def count_nonzero(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    return reductions.sum(ew.cast(x, bool), axis, keepdims)


def bincount(x: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    """As in NumPy, so the length is known only when it runs. `scatter_add` gives a fixed one."""
    x = rules.as_indices(x)
    x = ew.cast(ew.check(x, x >= 0, "bincount takes no negative number"), np.int64)
    weights = as_value(1 if weights is None else weights)
    length = ew.maximum(ew.maximum(reductions.max(x), -1) + 1, minlength)
    return indexing.scatter_add(shapes.zeros(length, weights.dtype), x, weights)


def quantile(x: Value, q: Value, axis: int | None = None) -> Value:
    """With NumPy's linear interpolation. The axes of `q` come first."""
    (x,) = rules.promote(shapes.ravel(x) if axis is None else x, at_least_float=True)
    ordered = sorting.sort(shapes.moveaxis(x, axis or 0, 0), 0)
    q = ew.cast(q, np.float64)
    q = ew.check(q, (q >= 0) & (q <= 1), "a quantile is between 0 and 1")
    position = ew.multiply(q, shapes.size(ordered, 0) - 1)
    low, high = (
        indexing.take(ordered, ew.cast(f(position), np.int32), 0) for f in (ew.floor, ew.ceil)
    )
    share = ew.cast(position - ew.floor(position), x.dtype)
    share = shapes.expand_dims(share, range(q.ndim, low.ndim))
    between = ew.where(share > 0, low * (1 - share) + high * share, low)
    last = indexing.take(ordered, -1, 0)  # NaN sorts to the end
    return ew.where(ew.isnan(last), last, between)


def median(x: Value, axis: int | None = None) -> Value:
    return quantile(x, 0.5, axis)


def diff(x: Value, n: int = 1, axis: int = -1) -> Value:
    x = as_value(x)
    before = (slice(None),) * rules.checked_axis(axis, x.ndim)
    for _ in range(n):
        x = ew.subtract(x[(*before, slice(1, None))], x[(*before, slice(None, -1))])
    return x


def roll(x: Value, shift: Value, axis: int | None = None) -> Value:
    x = as_value(x)
    if axis is None:
        return shapes.reshape(roll(shapes.ravel(x), shift, 0), shapes.shape(x))
    length = shapes.size(x, axis)
    return indexing.take(x, ew.mod(ew.subtract(shapes.arange(length), shift), length), axis)


def repeat(x: Value, repeats: int, axis: int | None = None) -> Value:
    """Each element so many times, which is one number for all."""
    x = shapes.ravel(x) if axis is None else as_value(x)
    axis = rules.checked_axis(axis or 0, x.ndim)
    dims = shapes.shape(x)
    before, length, after = dims[:axis], dims[axis], dims[axis + 1 :]
    spread = shapes.broadcast_to(
        shapes.expand_dims(x, axis + 1), (*before, length, repeats, *after)
    )
    return shapes.reshape(spread, (*before, length * repeats, *after))


def tile(x: Value, reps: int | Sequence[int]) -> Value:
    x = as_value(x)
    counts = list(reps) if isinstance(reps, Sequence) else [reps]
    x = shapes.expand_dims(x, range(len(counts) - x.ndim))
    pairs = list(zip([1] * (x.ndim - len(counts)) + counts, shapes.shape(x), strict=True))
    spaced = shapes.expand_dims(x, range(0, 2 * x.ndim, 2))
    spread = shapes.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return shapes.reshape(spread, [count * size for count, size in pairs])


def hstack(values: Sequence[Value]) -> Value:
    parts = [_at_least(1, x) for x in rules.promote(*values)]
    return joining.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


def vstack(values: Sequence[Value]) -> Value:
    return joining.concatenate([_at_least(2, x) for x in rules.promote(*values)])


def _at_least(rank: int, x: Value) -> Value:
    return shapes.expand_dims(x, range(rank - x.ndim))


def tril(x: Value, k: int = 0) -> Value:
    return ew.where(_diagonals(x) <= k, x, shapes.zeros((), as_value(x).dtype))


def triu(x: Value, k: int = 0) -> Value:
    return ew.where(_diagonals(x) >= k, x, shapes.zeros((), as_value(x).dtype))


def _diagonals(x: Value) -> Value:
    rows, columns = (shapes.arange(shapes.size(x, axis)) for axis in (-2, -1))
    return columns - shapes.expand_dims(rows, 1)
