"""Convolution in the frequency domain, with the transforms computed as matrix products.

With a large window, a small image and many channels, this takes a fraction of the direct method's
arithmetic. Along one axis, the condition "pixel i is multiplied by filter element k in output o"
can be written as a sum over frequencies of cos(a + b + c), with one angle for each of i, k and o.
That cosine separates:

    cos(a + b + c) = 4/3 * the sum of cos(a + t) cos(b + t) cos(c + t) over t = 0, 120, 240 degrees.

Call a pair of a frequency and a phase t a "point". The image, the filter and the output each have a
real matrix that maps them to the same points, where the convolution is one product for each point.
The formula is symmetric in the three, so the gradients are computed in the same way.

Rounding errors are relative to an image's largest values, and not to the values near each pixel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beamfed.graph.ops.windows import Window
from beamfed.records.tensors import Array

# This method must save this factor in arithmetic, because its many small products run less
# efficiently than the direct method's large products.
_LEAST_GAIN = 3
_BLOCK_BYTES = 1 << 20


class Bases(NamedTuple):
    """For each tensor, two transform matrices [points, length]: for its height and its width."""

    image: tuple[Array, Array]
    filter: tuple[Array, Array]
    output: tuple[Array, Array]


def bases_if_cheaper(
    window: Window, image: Sequence[int], filter_shape: Sequence[int], dtype: Any
) -> Bases | None:
    """Returns the transforms for a convolution, or None if the direct method is better."""
    batch, (channels, outputs) = image[0], filter_shape[2:]
    rows, columns = (3 * (image[1 + a] + max(window.pads[a])) // 2 for a in (0, 1))

    def transform(height: int, width: int, depth: int) -> int:
        return rows * width * (height + columns) * depth

    cost = (
        transform(image[1], image[2], batch * channels)
        + transform(window.size[0], window.size[1], channels * outputs)
        + transform(window.out[0], window.out[1], batch * outputs)
        + rows * columns * batch * channels * outputs
    )
    direct = batch * window.out[0] * window.out[1] * int(np.prod(filter_shape))
    if not 0 < cost * _LEAST_GAIN <= direct or dtype == np.float16:
        return None
    along = zip(
        image[1:3],
        window.size,
        window.out,
        window.pads,
        window.strides,
        window.dilations,
        strict=True,
    )
    return Bases(*zip(*(_axis_bases(*axis, dtype) for axis in along), strict=True))


@functools.lru_cache(maxsize=64)
def _axis_bases(
    length: int, taps: int, out: int, pads: tuple[int, int], stride: int, dilation: int, dtype: Any
) -> tuple[Array, Array, Array]:
    # The period is long enough that a window which wraps around covers only padding.
    period = length + max(pads)
    points = []  # a frequency, a phase and a weight
    for frequency in range(period // 2 + 1):
        if 2 * frequency % period:
            points += [(frequency, third / 3, 8 / 3) for third in range(3)]
        else:
            points.append((frequency, 0, 1))
    frequencies, phases, weights = np.array(points).T[..., None]

    def basis(positions: Array) -> Array:
        return np.cos(2 * np.pi * (frequencies * positions / period + phases))  # type: ignore[no-any-return]

    return (
        basis(np.arange(length)).astype(dtype),
        (basis(-dilation * np.arange(taps)) * weights / period).astype(dtype),
        basis(pads[0] - stride * np.arange(out)).astype(dtype),
    )


def convolve(x: Array, w: Array, bases: Bases) -> Array:
    y = _contract(pixels_first(x), bases.image, w, bases.filter, np.matmul, bases.output)
    return batch_first(y)


def to_input(w: Array, dy: Array, bases: Bases) -> Array:
    flipped = w.swapaxes(2, 3)
    return batch_first(
        _contract(pixels_first(dy), bases.output, flipped, bases.filter, np.matmul, bases.image)
    )


def to_filter(x: Array, dy: Array, bases: Bases) -> Array:
    return _contract(
        pixels_first(x),
        bases.image,
        pixels_first(dy),
        bases.output,
        lambda a, b: a.mT @ b,
        bases.filter,
    )


def pixels_first(images: Array) -> Array:
    """Returns a view of the images as [height, width, batch, channels].

    Results have this layout in memory, which gives later ops on windows long contiguous runs.
    """
    return images.transpose(1, 2, 0, 3)


def batch_first(images: Array) -> Array:
    return images.transpose(2, 0, 1, 3)


def _contract(
    a: Array,
    a_bases: tuple[Array, Array],
    b: Array,
    b_bases: tuple[Array, Array],
    product: Callable[[Array, Array], Array],
    result_bases: tuple[Array, Array],
) -> Array:
    """Transforms `a` and `b`, multiplies them at each point, and transforms the result back.

    Each operand is [height, width, rows, columns], which is a matrix at each pixel.
    """
    down, across = result_bases
    a_rows, b_rows = _along_height(a_bases[0], a), _along_height(b_bases[0], b)
    shape = product(a[0, 0], b[0, 0]).shape
    rows = np.empty((len(down), across.shape[1], shape[0] * shape[1]), a.dtype)
    # Take a few rows at a time through the transform along the width, the product and the inverse
    # transform, so that they stay in the cache.
    row_bytes = len(across) * sum(x[0, 0].nbytes for x in (a_rows, b_rows, rows))
    step = max(1, _BLOCK_BYTES // row_bytes)
    for start in range(0, len(down), step):
        block = slice(start, start + step)
        left = (a_bases[1] @ a_rows[block]).reshape(-1, *a.shape[2:])
        right = (b_bases[1] @ b_rows[block]).reshape(-1, *b.shape[2:])
        found = product(left, right).reshape(-1, len(across), rows.shape[2])
        np.matmul(across.T, found, out=rows[block])
    return _along_height(down.T, rows).reshape(down.shape[1], across.shape[1], *shape)


def _along_height(matrix: Array, x: Array) -> Array:
    """Applies `matrix` along the height of `x`, one column of pixels at a time.

    That keeps each product small enough for BLAS to skip repacking its operands.
    """
    columns = x.reshape(*x.shape[:2], -1).swapaxes(0, 1)
    result = np.empty((len(matrix), *columns.shape[::2]), x.dtype)
    np.matmul(matrix, columns, out=result.swapaxes(0, 1))
    return result
