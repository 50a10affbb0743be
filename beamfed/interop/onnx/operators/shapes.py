"""Operators that make, rearrange and index tensors."""

import itertools
import math
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Output, Value
from beamfed.interop import layers, sizes
from beamfed.interop.onnx.operators.registry import Node, importer, require


def _is(size: Value, number: int | None) -> bool:
    return not isinstance(size, Output) and size == number


@importer("Constant", limits="not sparse")
def _constant(
    *, value: Any = None, value_float: Any = None, value_floats: Any = None,
    value_int: Any = None, value_ints: Any = None,
) -> Value:  # fmt: skip
    found = [np.array(v, np.float32) for v in (value_float, value_floats) if v is not None]
    found += [np.array(v, np.int64) for v in (value_int, value_ints) if v is not None]
    (constant,) = found if value is None else [value, *found]
    return constant


@importer("ConstantOfShape", sizes="shape")
def _constant_of_shape(shape: list[Value], *, value: Any = None) -> Value:
    return ops.broadcast_to(np.float32(0) if value is None else value.reshape(()), shape)


@importer("Shape")
def _shape(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    dims = [ops.cast(d, np.int64) for d in ops.shape(x)[start:end]]
    return ops.stack(dims) if dims else np.zeros(0, np.int64)


importer("Size")(lambda x: ops.cast(ops.size(x), np.int64))
importer("Concat")(lambda *values, axis: ops.concatenate(values, axis))
importer("Gather")(lambda x, indices, *, axis=0: ops.take(x, indices, axis))
importer("Squeeze", fixed="axes")(lambda x, axes=None: ops.squeeze(x, axes))
importer("Transpose")(lambda x, *, perm=None: ops.transpose(x, perm))
importer("Unsqueeze", fixed="axes")(lambda x, axes: ops.expand_dims(x, axes))


@importer("Reshape", sizes="shape")
def _reshape(x: Value, shape: list[Value], *, allowzero: int = 0) -> Value:
    if not allowzero:
        shape = [ops.size(x, axis) if _is(d, 0) else d for axis, d in enumerate(shape)]
    return sizes.reshape(x, shape)


@importer("Flatten")
def _flatten(x: Value, *, axis: int = 1) -> Value:
    require(abs(axis) <= x.ndim, f"the axis {axis}")
    dims = ops.shape(x)
    parts = [
        (part[0] if len(part) == 1 else math.prod(part)) for part in (dims[:axis], dims[axis:])
    ]
    return ops.reshape(x, parts)


@importer("Expand", sizes="shape")
def _expand(x: Value, shape: list[Value]) -> Value:
    pairs = itertools.zip_longest(reversed(ops.shape(x)), reversed(shape), fillvalue=1)
    dims = []
    for own, wanted in pairs:
        if _is(own, 1) or _is(wanted, 1):
            dims.append(wanted if _is(own, 1) else own)
        elif isinstance(own, Output) and isinstance(wanted, Output):
            dims.append(ops.where(ops.equal(own, 1), wanted, own))
        else:
            dims.append(own if isinstance(wanted, Output) else wanted)
    return ops.broadcast_to(x, dims[::-1])


@importer("Tile", sizes="repeats")
def _tile(x: Value, repeats: list[Value]) -> Value:
    require(len(repeats) == x.ndim, f"{len(repeats)} repeats for {x.ndim} axes")
    return ops.tile(x, repeats)


def _bounded(index: Value) -> Value:
    """Clips an index to fit int32, the type of traced sizes.

    Exporters write "to the end" as the largest int64.
    """
    return index if isinstance(index, Output) else max(-(2**30), min(index, 2**30))


@importer("Slice", fixed="axes steps", sizes="starts ends")
def _slice(x: Value, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    key = [slice(None)] * x.ndim
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        if step < 0 and x.shape[axis] is not None:
            start = max(start, -x.shape[axis])  # ONNX stops at the first element, NumPy before it
        key[axis] = slice(_bounded(start), _bounded(end), step)
    return ops.index(x, tuple(key))


@importer("Split", fixed="split")
def _split(
    x: Value, split: Any = None, *, node: Node, axis: int = 0, num_outputs: int | None = None
) -> list[Value]:
    length = x.shape[axis]
    if split is None and (length is None or length % node.outputs == 0):
        return ops.split(x, node.outputs, axis)
    if split is None:
        split = [-(-length // node.outputs)] * node.outputs
    else:
        require(min(split) >= 0 and length in (None, sum(split)), f"splitting {length} as {split}")
    return ops.split(x, list(itertools.accumulate(split[:-1])), axis)


@importer("Pad", fixed="pads axes")
def _pad(
    x: Value, pads: list[int], value: Value = None, axes: Any = None, *, mode: str = "constant"
) -> Value:
    widths, half = [(0, 0)] * x.ndim, len(pads) // 2
    for axis, low, high in zip(axes or range(x.ndim), pads[:half], pads[half:], strict=True):
        widths[axis] = low, high
    return layers.pad(x, widths, mode, None if value is None else ops.reshape(value, ()))


@importer("Range")
def _range(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if start.dtype.kind == "i":
        return ops.arange(start, limit, delta)
    wide = [ops.cast(v, np.float64) for v in (start, limit, delta)]
    count = ops.cast(ops.ceil((wide[1] - wide[0]) / wide[2]), np.int32)
    return ops.cast(wide[0] + ops.arange(count) * wide[2], start.dtype)


@importer("GatherElements")
def _gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    along = range(x.ndim)[axis]
    corner = tuple(slice(None if a == along else n) for a, n in enumerate(indices.shape))
    return ops.take_along_axis(ops.index(x, corner), indices, along)


@importer("GatherND")
def _gather_points(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    count = indices.shape[-1]
    require(count and 0 <= batch_dims < indices.ndim, "this shape of indices")
    require(batch_dims + count <= x.ndim, f"taking {count} coordinates of {x.ndim} axes")
    others = range(indices.ndim - 1)
    batches = [
        ops.expand_dims(ops.arange(ops.size(indices, axis)), [a for a in others if a != axis])
        for axis in range(batch_dims)
    ]
    return ops.index(x, (*batches, *(indices[..., axis] for axis in range(count))))


@importer("OneHot", fixed="depth")
def _one_hot(indices: Value, depth: list[float], values: Value, *, axis: int = -1) -> Value:
    classes = int(depth[0])
    require(0 < classes <= 2**24, f"a depth of {classes}")
    ids = ops.expand_dims(ops.cast(indices, np.int64), -1)
    hits = ops.equal(ops.where(ids < 0, ids + classes, ids), np.arange(classes))
    return ops.moveaxis(ops.where(hits, values[1], values[0]), -1, axis)


@importer("Trilu", fixed="k")
def _trilu(x: Value, k: Any = (0,), *, upper: int = 1) -> Value:
    return (ops.triu if upper else ops.tril)(x, k[0])


@importer("Scan", limits="opset 9 and later; all sequences in one direction")
def _scan(
    *operands: Value, node: Node, body: Any, num_scan_inputs: int,
    scan_input_axes: Any = None, scan_input_directions: Any = None,
    scan_output_axes: Any = None, scan_output_directions: Any = None,
) -> list[Value]:  # fmt: skip
    require(node.opset >= 9, "its form in opset 8")
    require(0 < num_scan_inputs <= len(operands), f"num_scan_inputs={num_scan_inputs}")
    carried = len(operands) - num_scan_inputs
    (reverse,) = set(scan_input_directions or [0])
    axes = scan_input_axes or [0] * num_scan_inputs
    xs = [ops.moveaxis(x, axis, 0) for x, axis in zip(operands[carried:], axes, strict=True)]

    def step(carry: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        results = body(*carry, *row)
        return results[:carried], results[carried:]

    last, ys = ops.scan(step, list(operands[:carried]), xs, bool(reverse))
    layouts = (setting or [0] * len(ys) for setting in (scan_output_axes, scan_output_directions))
    for y, axis, backwards in zip(ys, *layouts, strict=True):
        y = ops.reshape(y, (ops.size(xs[0], 0), *ops.shape(y)[1:]))
        last.append(ops.moveaxis(y if backwards == reverse else ops.flip(y, 0), 0, axis))
    return list(last)
