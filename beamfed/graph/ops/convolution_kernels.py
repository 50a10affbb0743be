"""Convolutions as matrix products."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from beamfed.graph.ops.windows import Window
from beamfed.records.tensors import Array

_BLOCK_BYTES = 1 << 20  # of patches at a time, so that the product reads them from the cache


def _patch_blocks(x: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """Some images at a time, with a row of pixels for each place of the window."""
    patches = window.patches(window.pad(x))
    step = max(1, _BLOCK_BYTES // max(patches[:1].nbytes, 1))
    width = int(np.prod(patches.shape[3:]))
    for start in range(0, len(x), step):
        images = slice(start, start + step)
        yield images, patches[images].reshape(-1, width)


def convolve(x: Array, w: Array, window: Window) -> Array:
    y = np.empty((len(x), *window.out, w.shape[3]), x.dtype)
    matrix = w.reshape(-1, w.shape[3])
    for images, patches in _patch_blocks(x, window):
        np.matmul(patches, matrix, out=y[images].reshape(-1, w.shape[3]))
    return y


def to_filter(x: Array, dy: Array, window: Window, shape: Any) -> Array:
    dw = np.zeros(shape, x.dtype)
    matrix = dw.reshape(-1, shape[3])
    for images, patches in _patch_blocks(x, window):
        matrix += patches.T @ dy[images].reshape(-1, shape[3])
    return dw


def to_input(w: Array, dy: Array, window: Window, shape: Any) -> Array:
    dx = window.padded_zeros(shape, dy.dtype)
    rows = dy.reshape(-1, w.shape[3])
    for place, seen in window.taps(dx):
        seen += (rows @ w[place].T).reshape(seen.shape)
    return window.crop(dx)


def depthwise(x: Array, w: Array, window: Window) -> Array:
    y = np.zeros((len(x), *window.out, *w.shape[2:]), x.dtype)
    for place, seen in window.taps(window.pad(x)):
        y += seen[..., None] * w[place]
    return y.reshape(*y.shape[:3], w.shape[2] * w.shape[3])


def depthwise_to_filter(x: Array, dy: Array, window: Window, shape: Any) -> Array:
    dw = np.empty(shape, x.dtype)
    by_channel = dy.reshape(*dy.shape[:3], *shape[2:])
    for place, seen in window.taps(window.pad(x)):
        dw[place] = np.einsum("nhwc,nhwcm->cm", seen, by_channel)
    return dw


def depthwise_to_input(w: Array, dy: Array, window: Window, shape: Any) -> Array:
    dx = window.padded_zeros(shape, dy.dtype)
    by_channel = dy.reshape(*dy.shape[:3], *w.shape[2:])
    for place, seen in window.taps(dx):
        seen += np.einsum("nhwcm,cm->nhwc", by_channel, w[place])
    return window.crop(dx)
