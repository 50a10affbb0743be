"""Matrix products, convolutions, pooling and resizing. Weights keep the file's layout."""

from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.ops import foreign
from beamfed.graph.ops.linear import MATMUL
from beamfed.interop.tflite.operators.node import Node, operator
from beamfed.records.tensors import Array

PADDINGS = ("SAME", "VALID")
_MOST_OVERHANG = 256  # how far a window may reach beyond both ends of its image, in all


@operator("FULLY_CONNECTED")
def _fully_connected(node: Node, x: Value, weights: Value, bias: Value = None) -> Value:
    if node["WeightsFormat"]:
        raise NotImplementedError("its weights are shuffled")
    _, depth = weights.shape
    if x.ndim != 2 or x.shape[1] != depth:
        x = x if node["KeepNumDims"] else ops.reshape(x, (-1, depth))
    if x.ndim == 1:
        return _biased(ops.matmul(weights, x), bias)
    return _biased(MATMUL(x, weights, transpose_b=True), bias)


@operator("BATCH_MATMUL")
def _batch_matmul(node: Node, a: Value, b: Value) -> Value:
    return MATMUL(a, b, transpose_a=bool(node["AdjX"]), transpose_b=bool(node["AdjY"]))


@operator("CONV_2D")
def _conv(node: Node, x: Value, filters: Value, bias: Value = None) -> Value:
    geometry = _dilated_geometry(node, x, filters)
    groups = max(x.shape[3] // filters.shape[3], 1)
    y = ops.conv2d(x, ops.transpose(filters, (1, 2, 3, 0)), groups=groups, **geometry)
    return _biased(y, bias)


@operator("DEPTHWISE_CONV_2D")
def _depthwise_conv(node: Node, x: Value, filters: Value, bias: Value = None) -> Value:
    geometry = _dilated_geometry(node, x, filters)
    by_channel = ops.reshape(filters, (*filters.shape[1:3], x.shape[3], -1))
    return _biased(ops.depthwise_conv2d(x, by_channel, **geometry), bias)


@operator("TRANSPOSE_CONV")
def _transposed_conv(node: Node, _: Value, filters: Value, x: Value, bias: Value = None) -> Value:
    size = node.integers(0)[1:3]
    y = ops.conv2d_transpose(x, ops.transpose(filters, (1, 2, 0, 3)), size, **_geometry(node))
    return _biased(y, bias)


@operator("AVERAGE_POOL_2D", "MAX_POOL_2D")
def _pool(node: Node, x: Value) -> Value:
    size = node["FilterHeight"], node["FilterWidth"]
    _check_window(x, size, (1, 1))
    pool = ops.max_pool if node.operator.name == "MAX_POOL_2D" else ops.avg_pool
    return pool(ops.cast(x, np.float32), size, **_geometry(node))


@operator("L2_POOL_2D")
def _l2_pool(node: Node, x: Value) -> Value:
    return ops.sqrt(_pool(node, ops.square(x)))


@operator("RESIZE_BILINEAR")
def _resize_bilinear(node: Node, x: Value, _: Value) -> Value:
    for axis, length in _new_lengths(node):
        places = _places(node, x.shape[axis], length) - (0.5 if node["HalfPixelCenters"] else 0)
        x = foreign.interpolate(ops.cast(x, np.float32), axis, places)
    return x


@operator("RESIZE_NEAREST_NEIGHBOR")
def _resize_nearest(node: Node, x: Value, _: Value) -> Value:
    for axis, length in _new_lengths(node):
        places = _places(node, x.shape[axis], length) + (0.5 if node["AlignCorners"] else 0)
        x = foreign.interpolate(x, axis, np.floor(places))
    return x


def _new_lengths(node: Node) -> list[tuple[int, int]]:
    height, width = node.integers(1)
    if min(height, width) < 1:
        raise ValueError(f"it cannot resize to {height} by {width}")
    node.reserve(height * width)
    return [(1, height), (2, width)]


def _places(node: Node, old: int, new: int) -> Array:
    """Returns the position of each new pixel among the old pixels.

    We compute in float32, so that ties are rounded as LiteRT rounds them.
    """
    corner = 1 if node["AlignCorners"] and new > 1 else 0
    pixels = np.arange(new, dtype=np.float32) + (0.5 if node["HalfPixelCenters"] else 0)
    places: Array = pixels * (np.float32(old - corner) / np.float32(new - corner))
    return places


def _biased(y: Value, bias: Value) -> Value:
    return y if bias is None else y + bias


def _geometry(node: Node) -> dict[str, Any]:
    if node["Padding"] not in (0, 1):
        raise ValueError("its padding is of no known kind")
    return {"strides": (node["StrideH"], node["StrideW"]), "padding": PADDINGS[node["Padding"]]}


def _dilated_geometry(node: Node, x: Value, filters: Value) -> dict[str, Any]:
    dilations = node["DilationHFactor"], node["DilationWFactor"]
    _check_window(x, filters.shape[1:3], dilations)
    return {**_geometry(node), "dilations": dilations}


def _check_window(x: Value, size: tuple[int, int], dilations: tuple[int, int]) -> None:
    if x.ndim != 4:
        raise ValueError(f"it takes images [batch, height, width, channels], not {x.type}")
    for length, taps, dilation in zip(x.shape[1:3], size, dilations, strict=True):
        if (span := (taps - 1) * dilation + 1) > 2 * length + _MOST_OVERHANG:
            raise ValueError(f"its window of {span} is far larger than its image of {length}")
