"""Pooling over images [batch, height, width, channels]."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.ops import rules
from beamfed.graph.ops.rules import as_value
from beamfed.graph.ops.windows import Padding, Pair, Window, as_padding, pair
from beamfed.graph.registry import Op, register_op
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array


def _pool_type(
    x: TensorType, *, ksize: Pair, strides: Pair, padding: Padding = "VALID"
) -> TensorType:
    rules.common_dtype([x], rules.FLOAT)
    return Window(x.dims, ksize, strides, padding).result_type(x, x.dims[3])


def _unpool_type(
    x: TensorType, *pooled: TensorType, ksize: Pair, strides: Pair, padding: Padding = "VALID"
) -> TensorType:
    _pool_type(x, ksize=ksize, strides=strides, padding=padding)
    return TensorType(rules.common_dtype([x, *pooled]), x.shape)


def _pooled(ufunc: np.ufunc, padded: Array, window: Window) -> Array:
    first, *others = (seen for _, seen in window.taps(padded))
    result: Array = ufunc(first, others.pop(0)) if others else first.copy()
    for seen in others:
        ufunc(result, seen, out=result)
    return result


def _max_pool(x: Array, ksize: Pair, **geometry: Any) -> Array:
    window = Window(x.shape, ksize, **geometry)
    return _pooled(np.maximum, window.pad(x, -np.inf), window)


def _max_unpool(x: Array, y: Array, dy: Array, ksize: Pair, **geometry: Any) -> Array:
    """Returns the gradient of max pooling. If a window has equal maxima, the first gets it all."""
    window = Window(x.shape, ksize, **geometry)
    overlapping = any(size > stride for size, stride in zip(ksize, window.strides, strict=True))
    padded = window.pad(x, -np.inf)
    is_tiled = not overlapping and y.size * ksize[0] * ksize[1] == padded.size
    # Give every array the memory layout of `x`, so that each pass reads memory in order.
    dx = np.empty_like(padded) if is_tiled else np.zeros_like(padded)
    unclaimed = np.ones_like(y, bool)
    if dy.strides != y.strides:
        dy, given = np.empty_like(y), dy
        dy[...] = given
    for (_, seen), (_, target) in zip(window.taps(padded), window.taps(dx), strict=True):
        wins = seen == y
        wins &= unclaimed
        unclaimed ^= wins
        if overlapping:
            target += dy * wins
        else:
            np.multiply(dy, wins, out=target)
    return window.crop(dx)


def _counts(x: Array, window: Window) -> Array:
    """Returns how many pixels each window covers, not counting padding."""
    return _pooled(np.add, window.pad(np.ones((1, *x.shape[1:3], 1), x.dtype)), window)


def _average_pool(x: Array, ksize: Pair, **geometry: Any) -> Array:
    window = Window(x.shape, ksize, **geometry)
    return _pooled(np.add, window.pad(x), window) / _counts(x, window)


def _average_unpool(x: Array, dy: Array, ksize: Pair, **geometry: Any) -> Array:
    window = Window(x.shape, ksize, **geometry)
    dx, share = window.padded_zeros(x.shape, x.dtype), dy / _counts(x, window)
    for _, target in window.taps(dx):
        target += share
    return window.crop(dx)


MAX_POOL = register_op(
    "MaxPool",
    "input -> output",
    type_rule=_pool_type,
    kernel=_max_pool,
    gradient=lambda g, y, x, **geometry: MAX_UNPOOL(x, y, g, **geometry),
    memory="new",
)
MAX_UNPOOL: Op = register_op(
    "MaxPoolGrad",
    "orig_input, orig_output, grad -> output",
    type_rule=_unpool_type,
    kernel=_max_unpool,
    memory="new",
)
AVERAGE_POOL = register_op(
    "AvgPool",
    "value -> output",
    type_rule=_pool_type,
    kernel=_average_pool,
    gradient=lambda g, y, x, **geometry: AVERAGE_UNPOOL(x, g, **geometry),
    memory="new",
)
AVERAGE_UNPOOL: Op = register_op(
    "AvgPoolGrad",
    "orig_input, grad -> output",
    type_rule=_unpool_type,
    kernel=_average_unpool,
    gradient=lambda g, *_, **geometry: [None, AVERAGE_POOL(g, **geometry)],
    memory="new",
)


def _geometry(size: Any, strides: Any, padding: Any) -> dict[str, Any]:
    return {"ksize": pair(size), "strides": pair(strides or size), "padding": as_padding(padding)}


def max_pool(
    x: Value,
    size: int | Sequence[int] = 2,
    strides: int | Sequence[int] | None = None,
    padding: Any = "VALID",
) -> Value:
    """Returns the maximum of each window of the images [batch, height, width, channels].

    `size` and `strides` are each one number or a (vertical, horizontal) pair. The strides default
    to the window's size. `padding` is as in `conv2d`.
    """
    return MAX_POOL(as_value(x), **_geometry(size, strides, padding))


def avg_pool(
    x: Value,
    size: int | Sequence[int] = 2,
    strides: int | Sequence[int] | None = None,
    padding: Any = "VALID",
) -> Value:
    """Returns the mean of each window of the images [batch, height, width, channels].

    The arguments are those of `max_pool`. Padding does not count in the mean.
    """
    return AVERAGE_POOL(as_value(x), **_geometry(size, strides, padding))
