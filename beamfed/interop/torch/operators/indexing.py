"""Ops that read or write at given positions. PyTorch turns `x[...] = y` into an op that writes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.interop.torch.operators.registry import plain
from beamfed.interop.torch.operators.shapes import sliced


def _index(x: Value, indices: Sequence[Value]) -> Value:
    return ops.index(x, tuple(slice(None) if index is None else index for index in indices))


def _leading_part(x: Value, like: Value, whole: int | None = None) -> Value:
    """Returns `x` cut to the lengths of `like`, on every axis but `whole`."""
    for axis in range(x.ndim):
        if axis != whole and (x.shape[axis] is None or x.shape[axis] != like.shape[axis]):
            x = sliced(x, axis, None, ops.size(like, axis))
    return x


def _gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return ops.take_along_axis(_leading_part(x, index, range(x.ndim)[dim]), index, dim)


def _put(x: Value, read: Callable[[Value], Value], values: Value, accumulate: bool) -> Value:
    """Returns `x` with `values` written at the positions that `read` selects from it."""
    flat = ops.ravel(x if x.dtype.kind == "f" else ops.cast(x, np.int64))
    places = read(ops.reshape(ops.arange(ops.size(flat)), ops.shape(x)))
    values = ops.ravel(ops.full(ops.shape(places), values, flat.dtype))
    places = ops.ravel(places)
    if accumulate:
        return ops.reshape(ops.scatter_add(flat, places, values), ops.shape(x))
    # PyTorch leaves open which of several values for one place is kept. We take their mean.
    counts = ops.scatter_add(ops.zeros_like(flat), places, 1)
    totals = ops.scatter_add(ops.zeros_like(flat), places, values)
    divide = ops.divide if flat.dtype.kind == "f" else ops.floor_divide
    written = ops.where(counts > 0, divide(totals, ops.maximum(counts, 1)), flat)
    return ops.reshape(written, ops.shape(x))


def _index_put(x: Value, indices: Sequence[Value], values: Value, accumulate: bool) -> Value:
    mask = indices[0] if len(indices) == 1 else None
    if mask is not None and mask.dtype == np.bool_ and values.ndim == 0 and not accumulate:
        return ops.where(ops.expand_dims(mask, tuple(range(mask.ndim, x.ndim))), values, x)
    return _put(x, lambda places: _index(places, indices), values, accumulate)


def _scatter(x: Value, dim: int, index: Value, source: Any, accumulate: bool = False) -> Value:
    values = _leading_part(source, index) if getattr(source, "ndim", 0) else source
    return _put(x, lambda places: _gather(places, dim, index), values, accumulate)


def _slice_scatter(x: Value, source: Value, dim: int, *span: Value) -> Value:
    return _put(x, lambda places: sliced(places, dim, *span), source, False)


def _select_scatter(x: Value, source: Value, dim: int, index: Value) -> Value:
    return _put(x, lambda places: ops.take(places, index, dim), source, False)


def _embedding(
    weight: Value, ids: Value, padding_idx: int, scale_grad_by_freq: bool, sparse: bool
) -> Value:
    if scale_grad_by_freq:
        raise ValueError("scale_grad_by_freq is not supported")
    rows = ops.embedding(weight, ids)
    if padding_idx < 0:
        return rows
    is_padding = ops.expand_dims(ops.equal(ids, padding_idx), -1)
    return ops.where(is_padding, ops.stop_gradient(rows), rows)


plain({
    "_unsafe_index index": _index,
    "embedding": _embedding,
    "gather": _gather,
    "index_put": _index_put,
    "index_select": lambda x, dim, index: ops.take(x, ops.ravel(index), dim),
    "scatter.src scatter.value": _scatter,
    "scatter_add": lambda x, dim, index, source: _scatter(x, dim, index, source, True),
    "select_scatter": _select_scatter,
    "slice_scatter": _slice_scatter,
})  # fmt: skip
