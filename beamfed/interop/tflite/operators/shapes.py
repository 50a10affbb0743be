"""Operators that rearrange, join, cut, pad and make tensors."""

import itertools
import math
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.types import format_shape
from beamfed.interop.tflite.operators.node import OPERATORS, Node, operator

_BRIEF: dict[str, Any] = {
    "BROADCAST_ARGS": lambda node, *_: np.array(np.broadcast_shapes(*map(node.integers, (0, 1)))),
    "BROADCAST_TO": lambda node, x, _: ops.broadcast_to(x, node.integers(1)),
    "CONCATENATION": lambda node, *parts: ops.concatenate(parts, node["Axis"]),
    "EMBEDDING_LOOKUP": lambda node, ids, table: ops.embedding(table, ids),
    "EXPAND_DIMS": lambda node, x, _: ops.expand_dims(x, node.integer(1)),
    "FILL": lambda node, _, value: ops.broadcast_to(value, node.integers(0)),
    "PACK": lambda node, *parts: ops.stack(parts, node["Axis"]),
    "RANK": lambda node, x: np.int32(x.ndim),
    "REVERSE_V2": lambda node, x, _: ops.flip(x, node.integers(1)),
    "SHAPE": lambda node, x: np.array(x.shape, np.int32),
    "SPLIT": lambda node, _, x: ops.split(x, node.num_outputs, node.integer(0)),
    "SQUEEZE": lambda node, x: ops.squeeze(x, node["SqueezeDims"] or None),
    "TRANSPOSE": lambda node, x, _: ops.transpose(x, node.integers(1)),
}
OPERATORS.update(_BRIEF)


@operator("RESHAPE")
def _reshape(node: Node, x: Value, shape: Value = None) -> Value:
    is_input = shape is not None and shape.ndim == 1
    dims = node.integers(1) if is_input else list(node["NewShape"] or ())
    dims = [] if not is_input and dims == [0] else dims  # an old way to ask for a scalar
    size, wanted = math.prod(x.shape), abs(math.prod(dims))
    fits = size % wanted == 0 if -1 in dims and wanted else size == wanted
    if not fits:
        multiple = "a multiple of " if -1 in dims else ""
        raise ValueError(
            f"its input {format_shape(x.shape)} has {size} elements, and its new shape "
            f"{format_shape(tuple(dims))} takes {multiple}{wanted}"
        )
    return ops.reshape(x, dims)


@operator("UNPACK")
def _unpack(node: Node, x: Value) -> list[Value]:
    return [ops.squeeze(p, node["Axis"]) for p in ops.split(x, node.num_outputs, node["Axis"])]


@operator("SPLIT_V")
def _split_unevenly(node: Node, x: Value, *_: Value) -> list[Value]:
    sizes, axis = node.integers(1), node.integer(2)
    sizes = [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if len(sizes) != node.num_outputs or sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"its parts do not add up to a length of {x.shape[axis]}")
    return ops.split(x, list(itertools.accumulate(sizes[:-1])), axis)


@operator("SLICE")
def _slice(node: Node, x: Value, *_: Value) -> Value:
    key = []
    for start, size, length in zip(node.integers(1), node.integers(2), x.shape, strict=True):
        if start < 0 or size < -1 or start + size > length:
            raise ValueError(f"{size} values from {start} do not lie in a length of {length}")
        key.append(slice(start or None, None if size == -1 else start + size))
    return x[tuple(key)]


@operator("STRIDED_SLICE")
def _strided_slice(node: Node, x: Value, *_: Value) -> Value:
    key: list[Any] = []
    bounds = zip(*map(node.integers, (1, 2, 3)), strict=True)
    for place, (start, stop, step) in enumerate(bounds):
        masks = ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
        from_start, to_end, ellipsis, new, shrink = (node[f"{m}Mask"] >> place & 1 for m in masks)
        if ellipsis or new:
            key.append(... if ellipsis else None)
        elif shrink:
            key.append(0 if from_start else start)
        else:
            stop += start if node["Offset"] else 0
            key.append(slice(None if from_start else start, None if to_end else stop, step))
    return x[tuple(key)]


@operator("GATHER")
def _gather(node: Node, x: Value, indices: Value) -> Value:
    if node["BatchDims"]:
        raise NotImplementedError("it has batch dimensions")
    return ops.take(x, indices, node["Axis"])


@operator("GATHER_ND")
def _gather_points(node: Node, x: Value, indices: Value) -> Value:
    if indices.shape[-1] > x.ndim:
        raise ValueError(f"it has {indices.shape[-1]} coordinates for {x.ndim} axes")
    return x[tuple(indices[..., axis] for axis in range(indices.shape[-1]))]


@operator("PAD", "PADV2")
def _pad(node: Node, x: Value, _: Value, filler: Value = None) -> Value:
    return ops.pad(x, node.constant(1), None if filler is None else ops.reshape(filler, ()))


@operator("MIRROR_PAD")
def _mirror_pad(node: Node, x: Value, _: Value) -> Value:
    for axis, widths in enumerate(node.constant(1)):
        if max(widths) > x.shape[axis]:
            raise ValueError(f"it cannot mirror {max(widths)} of {x.shape[axis]} values")
        if any(widths):
            places = np.arange(x.shape[axis], dtype=np.int32)
            places = np.pad(places, widths, "symmetric" if node["Mode"] else "reflect")
            x = ops.take(x, places, axis)
    return x


@operator("TILE")
def _tile(node: Node, x: Value, _: Value) -> Value:
    for axis, copies in enumerate(node.integers(1)):
        if copies != 1:
            node.reserve(copies * x.shape[axis])
            x = ops.take(x, np.tile(np.arange(x.shape[axis], dtype=np.int32), copies), axis)
    return x


@operator("RANGE")
def _range(node: Node, start: Value, *_: Value) -> Value:
    first, limit, step = map(node.constant, range(3))
    node.reserve(math.ceil((limit - first) / step))
    return np.arange(first, limit, step).astype(start.dtype)


@operator("ONE_HOT")
def _one_hot(node: Node, indices: Value, _: Value, on: Value, off: Value) -> Value:
    """Returns one-hot rows. An index out of range gives a row that is all `off`."""
    node.reserve(depth := node.integer(1))
    hot = ops.equal(ops.expand_dims(indices, -1), np.arange(depth, dtype=indices.dtype))
    return ops.moveaxis(ops.where(hot, on, off), -1, node["Axis"])


@operator("SPARSE_TO_DENSE")
def _sparse_to_dense(node: Node, indices: Value, _: Value, values: Value, default: Value) -> Value:
    shape, validate = node.integers(1), bool(node["ValidateIndices"])
    return ops.sparse_to_dense(indices, shape, values, ops.reshape(default, ()), validate)


@operator("SPACE_TO_DEPTH")
def _space_to_depth(node: Node, x: Value) -> Value:
    (batch, height, width, _), block = x.shape, node["BlockSize"]
    rows, columns = height // block, width // block
    x = ops.reshape(x, (batch, rows, block, columns, block, x.shape[3]))
    return ops.reshape(ops.transpose(x, (0, 1, 3, 2, 4, 5)), (batch, rows, columns, -1))


@operator("DEPTH_TO_SPACE")
def _depth_to_space(node: Node, x: Value) -> Value:
    (batch, height, width, _), block = x.shape, node["BlockSize"]
    x = ops.transpose(ops.reshape(x, (batch, height, width, block, block, -1)), (0, 1, 3, 2, 4, 5))
    return ops.reshape(x, (batch, height * block, width * block, -1))


@operator("SPACE_TO_BATCH_ND")
def _space_to_batch(node: Node, x: Value, *_: Value) -> Value:
    blocks = node.integers(1)
    count = len(blocks)
    x = ops.pad(x, [[0, 0], *node.constant(2), *[[0, 0]] * (x.ndim - count - 1)])
    lengths = [length // block for length, block in zip(x.shape[1:], blocks, strict=False)]
    rest = x.shape[count + 1 :]
    x = ops.reshape(x, (x.shape[0], *itertools.chain(*zip(lengths, blocks, strict=True)), *rest))
    end = 2 * count + 1
    order = [*range(2, end, 2), 0, *range(1, end, 2), *range(end, x.ndim)]
    return ops.reshape(ops.transpose(x, order), (-1, *lengths, *rest))


@operator("BATCH_TO_SPACE_ND")
def _batch_to_space(node: Node, x: Value, *_: Value) -> Value:
    blocks = node.integers(1)
    count = len(blocks)
    lengths = [length * block for length, block in zip(x.shape[1:], blocks, strict=False)]
    rest = x.shape[count + 1 :]
    x = ops.reshape(x, (*blocks, -1, *x.shape[1:]))
    pairs = ((count + 1 + axis, axis) for axis in range(count))
    order = [count, *itertools.chain(*pairs), *range(2 * count + 1, x.ndim)]
    x = ops.reshape(ops.transpose(x, order), (-1, *lengths, *rest))
    return x[(slice(None), *(slice(low, -high or None) for low, high in node.constant(2)))]
