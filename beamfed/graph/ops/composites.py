"""NumPy's functions that are built from other ops, and so need no gradient rules of their own."""

import math
from collections.abc import Sequence

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.ops import elementwise as ew
from beamfed.graph.ops import indexing, joining, reductions, rules, shapes, sorting
from beamfed.graph.ops.reductions import Axes
from beamfed.graph.ops.rules import as_value


def log2(x: Value) -> Value:
    """Returns the base-2 logarithm of each element."""
    return ew.log(x) / math.log(2)


def log10(x: Value) -> Value:
    """Returns the base-10 logarithm of each element."""
    return ew.log(x) / math.log(10)


def isinf(x: Value) -> Value:
    """Returns whether each element is positive or negative infinity."""
    return ew.logical_not(ew.logical_or(ew.isfinite(x), ew.isnan(x)))


def logical_xor(x: Value, y: Value) -> Value:
    """Returns whether exactly one of `x` and `y` is true, element by element."""
    return ew.not_equal(ew.cast(x, bool), ew.cast(y, bool))


def nan_to_num(
    x: Value, *, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Value:
    """Replaces each NaN with `nan`, and each infinity with `posinf` or `neginf`.

    By default, the infinities become the dtype's highest and lowest finite values.
    """
    x = as_value(x)
    if x.dtype.kind != "f":
        return x
    limits = np.finfo(x.dtype)
    x = ew.where(ew.equal(x, math.inf), limits.max if posinf is None else posinf, x)
    x = ew.where(ew.equal(x, -math.inf), limits.min if neginf is None else neginf, x)
    return ew.where(ew.isnan(x), nan, x)


def logsumexp(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns `log(sum(exp(x)))` over the given axes, computed without overflow."""
    (x,) = rules.promote(x, at_least_float=True)
    top = ew.stop_gradient(reductions.max(x, axis, keepdims=True))
    top = ew.where(ew.isfinite(top), top, 0)
    total = ew.log(reductions.sum(ew.exp(x - top), axis, keepdims=True)) + top
    return total if keepdims else shapes.squeeze(total, rules.checked_axes(axis, x.ndim))


def logaddexp(x: Value, y: Value) -> Value:
    """Returns `log(exp(x) + exp(y))` for each element, computed without overflow."""
    x, y = rules.promote(x, y, at_least_float=True)
    top = ew.stop_gradient(ew.maximum(x, y))
    top = ew.where(ew.isfinite(top), top, 0)
    return ew.log(ew.exp(x - top) + ew.exp(y - top)) + top


def count_nonzero(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns the number of elements that are not zero over the given axes, as an int32."""
    return reductions.sum(ew.cast(x, bool), axis, keepdims)


def bincount(x: Value, weights: Value | None = None, minlength: int = 0) -> Value:
    """Counts how often each integer from 0 upward occurs in `x`, or sums its `weights`.

    As in NumPy, the result's length depends on the largest integer, so it is known only when the
    graph runs. Use `scatter_add` for a result of a fixed length.
    """
    x = rules.as_indices(x)
    x = ew.cast(ew.check(x, x >= 0, "bincount takes no negative number"), np.int64)
    weights = as_value(1 if weights is None else weights)
    length = ew.maximum(ew.maximum(reductions.max(x), -1) + 1, minlength)
    return indexing.scatter_add(shapes.zeros(length, weights.dtype), x, weights)


def quantile(x: Value, q: Value, axis: int | None = None) -> Value:
    """Returns the quantiles `q`, from 0 to 1, along an axis or over all elements.

    It interpolates linearly, as NumPy does by default. The axes of `q` come first in the result.
    """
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
    """Returns the median along an axis, or over all elements."""
    return quantile(x, 0.5, axis)


def diff(x: Value, n: int = 1, axis: int = -1) -> Value:
    """Returns the differences between neighbouring elements along an axis, taken `n` times."""
    x = as_value(x)
    before = (slice(None),) * rules.checked_axis(axis, x.ndim)
    for _ in range(n):
        x = ew.subtract(x[(*before, slice(1, None))], x[(*before, slice(None, -1))])
    return x


def roll(x: Value, shift: Value, axis: int | None = None) -> Value:
    """Shifts the elements by `shift` places along an axis, wrapping around at the end.

    With no axis, it shifts the flattened tensor and then restores the shape.
    """
    x = as_value(x)
    if axis is None:
        return shapes.reshape(roll(shapes.ravel(x), shift, 0), shapes.shape(x))
    length = shapes.size(x, axis)
    return indexing.take(x, ew.mod(ew.subtract(shapes.arange(length), shift), length), axis)


def repeat(x: Value, repeats: int, axis: int | None = None) -> Value:
    """Repeats each element `repeats` times along an axis, or in the flattened tensor.

    Unlike in NumPy, `repeats` must be one number for all elements.
    """
    x = shapes.ravel(x) if axis is None else as_value(x)
    axis = rules.checked_axis(axis or 0, x.ndim)
    dims = shapes.shape(x)
    before, length, after = dims[:axis], dims[axis], dims[axis + 1 :]
    spread = shapes.broadcast_to(
        shapes.expand_dims(x, axis + 1), (*before, length, repeats, *after)
    )
    return shapes.reshape(spread, (*before, length * repeats, *after))


def tile(x: Value, reps: int | Sequence[int]) -> Value:
    """Repeats the whole tensor, as many times along each axis as `reps` says."""
    x = as_value(x)
    counts = list(reps) if isinstance(reps, Sequence) else [reps]
    x = shapes.expand_dims(x, range(len(counts) - x.ndim))
    pairs = list(zip([1] * (x.ndim - len(counts)) + counts, shapes.shape(x), strict=True))
    spaced = shapes.expand_dims(x, range(0, 2 * x.ndim, 2))
    spread = shapes.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return shapes.reshape(spread, [count * size for count, size in pairs])


def hstack(values: Sequence[Value]) -> Value:
    """Joins tensors along their second axis, or vectors along their only axis."""
    parts = [_at_least(1, x) for x in rules.promote(*values)]
    return joining.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


def vstack(values: Sequence[Value]) -> Value:
    """Joins tensors along their first axis. Each vector becomes one row."""
    return joining.concatenate([_at_least(2, x) for x in rules.promote(*values)])


def _at_least(rank: int, x: Value) -> Value:
    return shapes.expand_dims(x, range(rank - x.ndim))


def tril(x: Value, k: int = 0) -> Value:
    """Returns each matrix with zeros above its `k`-th diagonal."""
    return ew.where(_diagonals(x) <= k, x, shapes.zeros((), as_value(x).dtype))


def triu(x: Value, k: int = 0) -> Value:
    """Returns each matrix with zeros below its `k`-th diagonal."""
    return ew.where(_diagonals(x) >= k, x, shapes.zeros((), as_value(x).dtype))


def _diagonals(x: Value) -> Value:
    rows, columns = (shapes.arange(shapes.size(x, axis)) for axis in (-2, -1))
    return columns - shapes.expand_dims(rows, 1)
