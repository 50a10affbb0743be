"""The NumPy kernels of the convolutions, most of which are computed as matrix products.

A patch is the part of an image that the window covers at one output position.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from beamfed.graph import blas
from beamfed.graph.ops import convolution_spectral as spectral
from beamfed.graph.ops.windows import Window
from beamfed.records.tensors import Array

# Patches are copied in blocks of this size, so that the product reads them from the cache.
_BLOCK_BYTES = 1 << 20
_THIN_CHANNELS, _THIN_BYTES = 4, 1 << 25


def _patch_blocks(x: Array, window: Window) -> Iterator[tuple[slice, Array]]:
    """Yields blocks of images, each as a slice of the batch and a matrix with a row per patch."""
    patches = window.patches(window.pad(x))
    step = max(1, _BLOCK_BYTES // max(patches[:1].nbytes, 1))
    width = math.prod(patches.shape[3:])
    for start in range(0, len(x), step):
        images = slice(start, start + step)
        yield images, patches[images].reshape(-1, width)


def _thin_patches(x: Array, window: Window) -> Array | None:
    """Returns a matrix with a column per patch, or None unless the images have few channels.

    With few channels, this layout is quicker to fill, because it copies long contiguous runs. It is
    also None if the matrix would be empty or too large.
    """
    if x.shape[3] > _THIN_CHANNELS or x.nbytes * math.prod(window.size) > _THIN_BYTES or not x.size:
        return None
    channels_first = np.ascontiguousarray(window.pad(x).transpose(3, 1, 2, 0))
    patches = window.patches(channels_first.transpose(3, 1, 2, 0))
    return patches.transpose(3, 4, 5, 1, 2, 0).reshape(math.prod(patches.shape[3:]), -1)


def _by_frequency(
    method: Callable[..., Array], a: Array, b: Array, window: Window, image: Any, filters: Any
) -> Array | None:
    """Computes in the frequency domain, or returns None if the direct method should be used.

    The direct method is used if the saving is too small, or if the result is not finite, because
    the transform would spread a NaN beyond its window.
    """
    bases = spectral.bases_if_cheaper(window, image, filters, a.dtype)
    if bases is None:
        return None
    result = method(a, b, bases)
    return result if np.isfinite(result).all() else None


def _blank_windows(x: Array, window: Window) -> Array:
    """Returns a mask [batch, height, width] of the outputs whose windows hold only zeros."""
    marked = window.pad(np.asarray(x.any(3, keepdims=True)), False)
    blank: Array = ~functools.reduce(np.logical_or, (seen for _, seen in window.taps(marked)))
    return blank[..., 0]


def convolve(x: Array, w: Array, window: Window) -> Array:
    if (y := _by_frequency(spectral.convolve, x, w, window, x.shape, w.shape)) is not None:
        # Rounding would leave these outputs slightly off zero, which could activate a following
        # ReLU.
        y[_blank_windows(x, window)] = 0
        return y
    matrix = w.reshape(-1, w.shape[3])
    if (thin := _thin_patches(x, window)) is not None:
        return spectral.batch_first((thin.T @ matrix).reshape(*window.out, len(x), -1))
    y = np.empty((len(x), *window.out, w.shape[3]), x.dtype)
    for images, patches in _patch_blocks(x, window):
        np.matmul(patches, matrix, out=y[images].reshape(-1, w.shape[3]))
    return y


def to_filter(x: Array, dy: Array, window: Window, shape: Any) -> Array:
    if (dw := _by_frequency(spectral.to_filter, x, dy, window, x.shape, shape)) is not None:
        return dw
    if (thin := _thin_patches(x, window)) is not None:
        return (thin @ spectral.pixels_first(dy).reshape(-1, shape[3])).reshape(shape)
    dw = np.zeros(shape, x.dtype)
    for images, patches in _patch_blocks(x, window):
        blas.add_product(dw.reshape(-1, shape[3]), patches.T, dy[images].reshape(-1, shape[3]))
    return dw


def to_input(w: Array, dy: Array, window: Window, shape: Any) -> Array:
    if (dx := _by_frequency(spectral.to_input, w, dy, window, shape, w.shape)) is not None:
        return dx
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
