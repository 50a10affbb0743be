"""Ops that reduce or accumulate along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.ops import elementwise, rules, shapes
from beamfed.graph.ops.elementwise import cast, where
from beamfed.graph.ops.indexing import flip
from beamfed.graph.ops.rules import BOOL, NUMBER, as_value
from beamfed.graph.registry import Op, register_op
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array, DType

Axes: TypeAlias = int | Sequence[int] | None


def extreme(dtype: DType, highest: bool) -> Array:
    """Returns the dtype's highest or lowest value, which is the identity of `min` or of `max`."""
    if dtype.kind == "f":
        return np.array(np.inf if highest else -np.inf, dtype)
    if dtype.kind == "b":
        return np.array(highest)
    return np.array(np.iinfo(dtype).max if highest else np.iinfo(dtype).min, dtype)


def _define(name: str, ufunc: np.ufunc, kinds: str, slope: Callable[..., Value] | None) -> Op:
    """Registers an op that reduces with `ufunc`, and takes the given kinds of dtype.

    `slope(g, y, x, axes)` returns the input's gradient. Its `g` and `y` broadcast against `x`.
    """
    reduce: Callable[..., Any] = ufunc.reduce

    def type_rule(
        x: TensorType, *, reduction_indices: Axes = None, keep_dims: bool = False
    ) -> TensorType:
        dtype = rules.common_dtype([x], kinds)
        if x.shape is None:
            return TensorType(dtype, () if reduction_indices is None and not keep_dims else None)
        axes = rules.checked_axes(reduction_indices, len(x.shape))
        kept = (1 if i in axes else d for i, d in enumerate(x.shape) if keep_dims or i not in axes)
        return TensorType(dtype, kept)

    def kernel(x: Array, reduction_indices: Any, keep_dims: bool) -> Any:
        if ufunc.identity is not None or x.size:
            return reduce(x, reduction_indices, x.dtype, None, keep_dims)
        empty = extreme(x.dtype, highest=ufunc is np.minimum)
        return reduce(x, reduction_indices, x.dtype, None, keep_dims, empty)

    def gradient(g: Value, y: Value, x: Value, reduction_indices: Axes, keep_dims: bool) -> Value:
        assert slope is not None
        axes = rules.checked_axes(reduction_indices, x.ndim)
        if not keep_dims and y.ndim:
            g, y = shapes.expand_dims(g, axes), shapes.expand_dims(y, axes)
        return slope(g, y, x, axes)

    return register_op(
        name,
        "input, @reduction_indices -> output",
        type_rule=type_rule,
        kernel=kernel,
        gradient=gradient if slope else None,
        memory="new",
    )


def _extremum_slope(g: Value, y: Value, x: Value, axes: Axes) -> Value:
    ties = cast(elementwise.equal(x, y), x.dtype)
    return ties * (g / sum(ties, axes, keepdims=True))


def _product_slope(g: Value, y: Value, x: Value, axes: Axes) -> Value:
    is_zero = elementwise.equal(x, 0)
    safe = where(is_zero, 1, x)
    other_zeros = sum(is_zero, axes, keepdims=True) - cast(is_zero, np.int32)
    return where(other_zeros > 0, 0, g * prod(safe, axes, keepdims=True) / safe)


SUM = _define("Sum", np.add, NUMBER, lambda g, y, x, _: shapes.broadcast_to(g, shapes.shape(x)))
PROD = _define("Prod", np.multiply, NUMBER, _product_slope)
MAX = _define("Max", np.maximum, BOOL + NUMBER, _extremum_slope)
MIN = _define("Min", np.minimum, BOOL + NUMBER, _extremum_slope)
ANY = _define("Any", np.logical_or, BOOL, None)
ALL = _define("All", np.logical_and, BOOL, None)


def _widened(x: Value) -> Value:
    x = as_value(x)
    return cast(x, np.int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x


def sum(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns the sum over the given axes, or over all elements by default.

    Booleans, and integers narrower than 32 bits, are summed as int32.
    """
    return SUM(_widened(x), reduction_indices=axis, keep_dims=keepdims)


def prod(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns the product over the given axes, or over all elements. Its dtype is as in `sum`."""
    return PROD(_widened(x), reduction_indices=axis, keep_dims=keepdims)


def max(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns the maximum over the given axes, or over all elements by default.

    The maximum of no elements is the dtype's lowest value.
    """
    return MAX(as_value(x), reduction_indices=axis, keep_dims=keepdims)


def min(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns the minimum over the given axes, or over all elements by default.

    The minimum of no elements is the dtype's highest value.
    """
    return MIN(as_value(x), reduction_indices=axis, keep_dims=keepdims)


def any(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns whether any element is true, over the given axes or over all elements."""
    return ANY(cast(x, bool), reduction_indices=axis, keep_dims=keepdims)


def all(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns whether every element is true, over the given axes or over all elements."""
    return ALL(cast(x, bool), reduction_indices=axis, keep_dims=keepdims)


def mean(x: Value, axis: Axes = None, keepdims: bool = False) -> Value:
    """Returns the mean over the given axes, or over all elements. Integers give a float32."""
    (x,) = rules.promote(x, at_least_float=True)
    # A float16 cannot hold a count above 65,504.
    if x.dtype == np.float16:
        return cast(mean(cast(x, np.float32), axis, keepdims), np.float16)
    return sum(x, axis, keepdims) / cast(_count(x, axis), x.dtype)


def _count(x: Value, axis: Axes) -> Value:
    if axis is None:
        return shapes.size(x)
    sizes = [shapes.size(x, along) for along in rules.checked_axes(axis, x.ndim)]
    return math.prod(sizes[1:], start=sizes[0]) if sizes else 1


def var(x: Value, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Value:
    """Returns the variance over the given axes. Its divisor is the count minus `ddof`."""
    (x,) = rules.promote(x, at_least_float=True)
    spread = mean(elementwise.square(x - mean(x, axis, keepdims=True)), axis, keepdims)
    if not ddof:
        return spread
    count = cast(_count(x, axis), x.dtype)
    return spread * elementwise.divide(count, elementwise.maximum(count - ddof, 0))


def std(x: Value, axis: Axes = None, keepdims: bool = False, ddof: int = 0) -> Value:
    """Returns the standard deviation, which is the square root of `var`."""
    return elementwise.sqrt(var(x, axis, keepdims, ddof))


def _position_of(name: str, kernel: Callable[..., Any]) -> Op:
    def type_rule(x: TensorType, *, dimension: int) -> TensorType:
        rules.common_dtype([x], BOOL + NUMBER)
        return TensorType(np.int32, rules.splice(x, dimension))

    return register_op(
        name,
        "input, @dimension -> output",
        type_rule=type_rule,
        kernel=lambda x, dimension: kernel(np.asarray(x), dimension).astype(np.int32),
        memory="new",
    )


ARGMAX = _position_of("ArgMax", np.ndarray.argmax)
ARGMIN = _position_of("ArgMin", np.ndarray.argmin)


def argmax(x: Value, axis: int | None = None) -> Value:
    """Returns the int32 index of the first maximum along an axis, or in the flattened tensor."""
    return ARGMAX(shapes.ravel(x) if axis is None else as_value(x), dimension=axis or 0)


def argmin(x: Value, axis: int | None = None) -> Value:
    """Returns the int32 index of the first minimum along an axis, or in the flattened tensor."""
    return ARGMIN(shapes.ravel(x) if axis is None else as_value(x), dimension=axis or 0)


def _cumsum_type(x: TensorType, *, axis: int) -> TensorType:
    rules.splice(x, axis)
    return TensorType(rules.common_dtype([x], NUMBER), x.shape)


CUMSUM = register_op(
    "Cumsum",
    "x, @axis -> out",
    type_rule=_cumsum_type,
    kernel=lambda x, axis: np.cumsum(x, axis, x.dtype),
    gradient=lambda g, y, x, axis: flip(cumsum(flip(g, axis), axis), axis),
    memory="new",
)


def cumsum(x: Value, axis: int | None = None) -> Value:
    """Returns the cumulative sum along an axis, or of the flattened tensor by default."""
    return CUMSUM(_widened(shapes.ravel(x) if axis is None else x), axis=axis or 0)
