"""Convolution and pooling, written with JAX."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.errors import import_extra
from beamfed.graph.definitions import OpDef
from beamfed.graph.ops import convolution, pooling
from beamfed.graph.ops.shapes import join_shape
from beamfed.graph.ops.windows import Pair, Window
from beamfed.graph.types import Dims

jax = import_extra("jax", "xla")
jnp, lax = jax.numpy, jax.lax


def _convolve(x: Any, w: Any, groups: int = 1, **geometry: Any) -> Any:
    window = Window(x.shape, w.shape[:2], **geometry)
    return lax.conv_general_dilated(
        x,
        w,
        window.strides,
        window.pads,
        rhs_dilation=window.dilations,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups,
    )


def _depthwise(x: Any, w: Any, **geometry: Any) -> Any:
    return _convolve(x, w.reshape(*w.shape[:2], 1, -1), w.shape[2], **geometry)


def _transposed(linear: Callable[[Any], Any], shape: Any, dy: Any) -> Any:
    like = jax.ShapeDtypeStruct(tuple(map(int, shape)), dy.dtype)
    return jax.linear_transpose(linear, like)(jnp.asarray(dy))[0]


def _family(family: convolution.Family, convolve: Callable[..., Any]) -> dict[OpDef, Any]:
    def to_input(w: Any, dy: Any, *sizes: Any, shape: Dims, **geometry: Any) -> Any:
        return _transposed(lambda x: convolve(x, w, **geometry), join_shape(shape, sizes), dy)

    def to_filter(x: Any, dy: Any, shape: Dims, **geometry: Any) -> Any:
        return _transposed(lambda w: convolve(x, w, **geometry), shape, dy)

    return {family.forward: convolve, family.to_input: to_input, family.to_filter: to_filter}


def _taps(x: Any, window: Window, filler: float) -> list[Any]:
    padded = jnp.pad(x, [(0, 0), *window.pads, (0, 0)], constant_values=filler)
    return [seen for _, seen in window.taps(padded)]


def _max_pool(x: Any, ksize: Pair, **geometry: Any) -> Any:
    return functools.reduce(jnp.maximum, _taps(x, Window(x.shape, ksize, **geometry), -np.inf))


def _max_unpool(x: Any, y: Any, dy: Any, ksize: Pair, **geometry: Any) -> Any:
    """Returns max pooling's gradient. XLA's select-and-scatter is 20 times as slow on a CPU."""
    window = Window(x.shape, ksize, **geometry)
    taps = _taps(x, window, -np.inf)
    winner = jnp.int32(-1)
    for number in reversed(range(len(taps))):
        winner = jnp.where(taps[number] == y, number, winner)
    if window.strides != window.size or window.pads != [(0, 0), (0, 0)]:
        shares = jnp.stack([jnp.where(winner == number, dy, 0) for number in range(len(taps))])
        return _transposed(lambda image: jnp.stack(_taps(image, window, 0)), x.shape, shares)
    numbers = np.arange(len(taps), dtype=np.int32).reshape(ksize[0], 1, ksize[1], 1)
    tiles = jnp.where(winner[:, :, None, :, None] == numbers, dy[:, :, None, :, None], 0)
    height, width = (count * size for count, size in zip(window.out, ksize, strict=True))
    covered = tiles.reshape(len(x), height, width, x.shape[3])
    return jnp.pad(covered, [(0, 0), (0, x.shape[1] - height), (0, x.shape[2] - width), (0, 0)])


def _average_pool(x: Any, ksize: Pair, **geometry: Any) -> Any:
    window = Window(x.shape, ksize, **geometry)
    ones = window.pad(np.ones((1, *x.shape[1:3], 1), x.dtype))
    counts = window.patches(ones).sum((3, 4))
    pads = [(0, 0), *window.pads, (0, 0)]
    return (
        lax.reduce_window(x, 0.0, lax.add, (1, *ksize, 1), (1, *window.strides, 1), pads) / counts
    )


RULES: dict[OpDef, Callable[..., Any]] = {
    **_family(convolution.CONV, _convolve),
    **_family(convolution.DEPTHWISE, _depthwise),
    pooling.AVERAGE_POOL: _average_pool,
    pooling.AVERAGE_UNPOOL: lambda x, dy, **attrs: _transposed(
        functools.partial(_average_pool, **attrs), x.shape, dy
    ),
    pooling.MAX_POOL: _max_pool,
    pooling.MAX_UNPOOL: _max_unpool,
}
