"""The geometry of a window that slides over images [batch, height, width, channels]."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from beamfed.graph.ops.joining import pad_array
from beamfed.graph.types import Dims, ShapeError, TensorType
from beamfed.records.tensors import Array

Pair: TypeAlias = tuple[int, int]
Padding: TypeAlias = str | tuple[Pair, Pair]  # "SAME", "VALID", or ((top, bottom), (left, right))


def pair(value: int | Sequence[int]) -> Pair:
    first, second = value if isinstance(value, Sequence) else (value, value)
    return first, second


def as_padding(padding: Any) -> Padding:
    """Normalizes a padding: "same", "valid", one width, or a width or a pair for each axis."""
    if isinstance(padding, str):
        return padding.upper()
    vertical, horizontal = pair(padding)
    return pair(vertical), pair(horizontal)


class Window:
    """A window that slides over an image, whose height and width may be unknown.

    `pads` holds the padding before and after each of those two axes, and `out` holds the result's
    height and width.
    """

    def __init__(
        self, image: Any, size: Any, strides: Pair, padding: Padding, dilations: Pair = (1, 1)
    ) -> None:
        if isinstance(padding, str) and padding not in ("SAME", "VALID"):
            raise ValueError(f"the padding is 'SAME', 'VALID' or widths, not {padding!r}")
        if len(image) != 4 or len(strides) != 2 or len(dilations) != 2:
            raise ShapeError("it takes images [batch, height, width, channels], and two strides")
        if None in size or min(*size, *strides, *dilations) < 1:
            raise ShapeError("the window's size, strides and dilations must be known and positive")
        self.size, self.strides, self.dilations = tuple(size), strides, dilations
        self.pads: list[Pair] = []
        self.out: list[Any] = []
        for axis, length in enumerate(image[1:3]):
            span, stride = (size[axis] - 1) * dilations[axis] + 1, strides[axis]
            pads = (0, 0) if isinstance(padding, str) else padding[axis]
            if padding == "SAME" and length is not None:
                total = max((-(-length // stride) - 1) * stride + span - length, 0)
                pads = total // 2, total - total // 2
            if min(pads) < 0 or (length is not None and length + sum(pads) < span):
                raise ShapeError(f"a window of {span} does not fit a padded length of {length}")
            self.pads.append(pads)
            self.out.append(None if length is None else (length + sum(pads) - span) // stride + 1)

    def result_type(self, x: TensorType, channels: int | None) -> TensorType:
        shape: Dims = (x.dims[0], *self.out, channels)
        return TensorType(x.dtype, shape)

    def pad(self, x: Array, filler: Any = 0) -> Array:
        if self.pads == [(0, 0), (0, 0)]:
            return x
        return pad_array(x, filler, [(0, 0), *self.pads, (0, 0)])

    def padded_zeros(self, shape: Sequence[int], dtype: Any) -> Array:
        height, width = (d + sum(p) for d, p in zip(shape[1:3], self.pads, strict=True))
        return np.zeros((shape[0], height, width, shape[3]), dtype)

    def crop(self, padded: Array) -> Array:
        rows, columns = (slice(low, -high or None) for low, high in self.pads)
        return padded[:, rows, columns]

    def taps(self, padded: Array) -> Iterator[tuple[Pair, Array]]:
        """Yields each position in the window, and a view of its pixel for every output."""
        for i, j in itertools.product(*map(range, self.size)):
            yield (i, j), padded[:, self._along(0, i), self._along(1, j)]

    def patches(self, padded: Array) -> Array:
        """Returns a view [batch, out height, out width, window height, window width, channels]."""
        batch, row, column, channel = padded.strides
        (down, across), (skip_rows, skip_columns) = self.strides, self.dilations
        return np.lib.stride_tricks.as_strided(
            padded,
            (len(padded), *self.out, *self.size, padded.shape[3]),
            (batch, row * down, column * across, row * skip_rows, column * skip_columns, channel),
            writeable=False,
        )

    def _along(self, axis: int, offset: int) -> slice:
        start, stride = offset * self.dilations[axis], self.strides[axis]
        return slice(start, start + (self.out[axis] - 1) * stride + 1, stride)
