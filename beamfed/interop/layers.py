"""Layers in the layout that ONNX and PyTorch share: [batch, channels, one or two spatial axes]."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.ops import foreign

Pads: TypeAlias = Sequence[tuple[int, int]]  # the padding before and after each axis

# Sizes are limited, because a damaged file may ask for any size and we compute constants at load.
MAX_ELEMENTS = 2**28
MAX_LENGTH = 2**16


def spatial_rank(x: Value) -> int:
    if x.ndim not in (3, 4):
        raise ValueError(
            f"it takes [batch, channels] and one or two more axes, not {x.ndim} axes in all"
        )
    return int(x.ndim - 2)


def known(length: int | None, what: str) -> int:
    if length is None:
        raise ValueError(f"{what} must have a fixed length")
    return length


def _as_images(x: Value) -> Value:
    """Moves the channels last. A signal with one spatial axis becomes an image of one row."""
    return ops.transpose(ops.expand_dims(x, 2) if spatial_rank(x) == 1 else x, (0, 2, 3, 1))


def _as_filters(w: Value) -> Value:
    return ops.transpose(ops.expand_dims(w, 2) if w.ndim == 3 else w, (2, 3, 1, 0))


def _from_images(y: Value, like: Value) -> Value:
    y = ops.transpose(y, (0, 3, 1, 2))
    return ops.squeeze(y, 2) if like.ndim == 3 else y


def _as_2d(x: Value, sizes: Sequence[Value], filler: Value = 1) -> list[Value]:
    """Turns a setting for each spatial axis of `x` into a pair, for rows and for columns.

    If `x` has one spatial axis, the setting for rows is `filler`.
    """
    if len(sizes) != spatial_rank(x):
        raise ValueError(f"{list(sizes)} does not have one entry for each spatial axis")
    if np.max(sizes) > MAX_LENGTH:
        raise ValueError(f"{list(sizes)} is too large")
    return [filler, *sizes][-2:]


def per_channel(values: Value, like: Value) -> Value:
    return ops.expand_dims(values, tuple(range(1, like.ndim - 1)))


def affine(x: Value, scale: Value | None, bias: Value | None) -> Value:
    x = x if scale is None else x * per_channel(scale, x)
    return x if bias is None else x + per_channel(bias, x)


def convolve(
    x: Value,
    w: Value,
    bias: Value | None,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
) -> Value:
    """Convolves `x` with `w`, whose shape is [outputs, inputs / groups, *window]."""
    geometry = _as_2d(x, strides), _as_2d(x, pads, (0, 0)), _as_2d(x, dilations)
    y = ops.conv2d(_as_images(x), _as_filters(w), *geometry, groups)
    return _from_images(y if bias is None else y + bias, x)


def convolve_transposed(
    x: Value,
    w: Value,
    bias: Value | None,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int,
    output_padding: Sequence[int],
) -> Value:
    """Applies a transposed convolution, and crops `pads` from the result.

    The shape of `w` is [inputs, outputs / groups, *window].
    """
    strides, dilations = _as_2d(x, strides), _as_2d(x, dilations)
    images, filters = _as_images(x), _as_filters(w)
    axes = zip(images.shape[1:3], filters.shape[:2], strides, dilations, strict=True)
    whole = [(known(n, "an image") - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes]
    parts = [
        ops.conv2d_transpose(part, own, whole, strides, "VALID", dilations)
        for part, own in zip(*(ops.split(v, groups, 3) for v in (images, filters)), strict=True)
    ]
    cuts = zip(_as_2d(x, pads, (0, 0)), _as_2d(x, output_padding, 0), strict=True)
    margins = [(-low, extra - high) for (low, high), extra in cuts]
    y = pad(ops.concatenate(parts, 3), [(0, 0), *margins, (0, 0)])
    return _from_images(y if bias is None else y + bias, x)


def pool(
    function: Callable[..., Value],
    x: Value,
    window: Sequence[int],
    strides: Sequence[int],
    pads: Pads,
    ceil_mode: bool,
    count_padding: bool = False,
) -> Value:
    """Pools `x` with `function`, which is `ops.max_pool` or `ops.avg_pool`."""
    if math.prod(_as_2d(x, window)) > MAX_LENGTH:
        raise ValueError(f"a window of {list(window)} is too large")
    axes = zip(x.shape[2:], window, strides, pads, strict=True)
    extra = [_overhang(*axis) if ceil_mode else 0 for axis in axes]
    if count_padding:
        x, pads = pad(x, [(0, 0), (0, 0), *pads]), [(0, 0)] * len(pads)
    pads = [(low, high + more) for (low, high), more in zip(pads, extra, strict=True)]
    y = function(_as_images(x), _as_2d(x, window), _as_2d(x, strides), _as_2d(x, pads, (0, 0)))
    return _from_images(y, x)


def _overhang(length: int | None, window: int, stride: int, pads: tuple[int, int]) -> int:
    """Returns the extra padding that a last, partial window needs.

    It is 0 if that window would start beyond the image.
    """
    length = known(length, "an image pooled with ceil_mode")
    start = -((window - length - sum(pads)) // stride) * stride
    return max(start + window - length - sum(pads), 0) if start < length + pads[0] else 0


def batch_norm(x: Value, mean: Value, variance: Value, epsilon: float) -> Value:
    return affine(x - per_channel(mean, x), 1 / ops.sqrt(variance + epsilon), None)


def batch_moments(x: Value) -> tuple[Value, Value]:
    """Returns the mean and the biased variance of each channel."""
    axes = (0, *range(2, x.ndim))
    mean = ops.mean(x, axes)
    return mean, ops.mean(ops.square(x - per_channel(mean, x)), axes)


def group_norm(x: Value, groups: int, epsilon: float) -> Value:
    grouped = ops.reshape(x, (ops.size(x, 0), groups, -1))
    return ops.reshape(ops.normalize(grouped, 2, epsilon), ops.shape(x))


def pad(x: Value, pads: Pads, mode: str = "constant", value: Value | None = None) -> Value:
    """Pads `x` in one of NumPy's modes. A negative width crops."""
    if len(pads) != x.ndim or np.max(pads, initial=0) > MAX_LENGTH:
        raise ValueError(f"the widths {list(pads)} do not fit the input")
    cuts = tuple(slice(max(-low, 0) or None, min(high, 0) or None) for low, high in pads)
    widths = [(max(low, 0), max(high, 0)) for low, high in pads]
    if mode == "constant":
        return ops.index(ops.pad(x, widths, value) if np.any(widths) else x, cuts)
    x = ops.index(x, cuts)
    if mode not in ("edge", "reflect", "wrap"):
        raise ValueError(f"there is no padding mode {mode!r}")
    for axis, width in enumerate(widths):
        if any(width):
            positions = np.arange(known(x.shape[axis], "a padded axis"))
            x = ops.take(x, np.pad(positions, width, mode), axis)  # type: ignore[call-overload]
    return x


def selu(x: Value, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Value:
    return gamma * foreign.elu(x, alpha)


def hard_sigmoid(x: Value, alpha: float = 1 / 6, beta: float = 0.5) -> Value:
    return ops.clip(alpha * x + beta, 0, 1)


def mish(x: Value) -> Value:
    return x * ops.tanh(ops.softplus(x))
