"""Ops that join, split and pad tensors."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.graph.arrays import as_array
from beamfed.graph.core import Value, constant_of
from beamfed.graph.locations import at_user_line
from beamfed.graph.operators import ops
from beamfed.graph.ops import rules
from beamfed.graph.ops.rules import as_value
from beamfed.graph.ops.shapes import expand_dims, size, zeros, zeros_like
from beamfed.graph.registry import register_op
from beamfed.graph.types import ShapeError, TensorType
from beamfed.records.tensors import Array


def _concat_type(*values: TensorType, axis: int) -> TensorType:
    dtype = rules.common_dtype(values)
    if any(value.shape is None for value in values):
        return TensorType(dtype, None)
    rank = rules.same_dim((len(value.dims) for value in values), "the ranks") or 0
    joined = rules.checked_axis(axis, rank)
    dims = [
        (None if None in along else sum(along))
        if i == joined
        else rules.same_dim(along, f"the lengths of axis {i}")
        for i, along in enumerate(zip(*(value.dims for value in values), strict=True))
    ]
    return TensorType(dtype, dims)


def _concat_gradient(g: Value, y: Value, *values: Value, axis: int) -> list[Value]:
    before = (slice(None),) * (axis % y.ndim)
    bounds = itertools.accumulate((size(value, axis) for value in values), initial=0)
    return [ops().index(g, (*before, slice(*span))) for span in itertools.pairwise(bounds)]


def _split_type(value: TensorType, *, split_dim: int, num_split: int) -> list[TensorType]:
    length = value.shape and value.shape[rules.checked_axis(split_dim, len(value.shape))]
    if not 0 < num_split <= 2**16 or (length or 0) % num_split:
        raise ShapeError(f"axis {split_dim} does not split into {num_split} equal parts")
    part = length // num_split if isinstance(length, int) else None
    return [TensorType(value.dtype, rules.splice(value, split_dim, part))] * num_split


def _split_gradient(gs: list[Value], ys: list[Value], x: Value, split_dim: int, **_: int) -> Value:
    parts = [zeros_like(y) if g is None else g for g, y in zip(gs, ys, strict=True)]
    return concatenate(parts, split_dim)


CONCAT = register_op(
    "ConcatV2",
    "values*, @axis -> output",
    type_rule=_concat_type,
    kernel=lambda *values, axis: np.concatenate(values, axis),
    gradient=_concat_gradient,
    memory="new",
)
SPLIT = register_op(
    "Split",
    "@split_dim, value -> output*",
    type_rule=_split_type,
    kernel=lambda value, split_dim, num_split: np.split(value, num_split, split_dim),
    gradient=_split_gradient,
)


def concatenate(values: Sequence[Value], axis: int = 0) -> Value:
    """Joins tensors along an axis that they already have."""
    return CONCAT(*_alike(values), axis=axis)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    """Joins tensors of the same shape along a new axis."""
    return concatenate([expand_dims(value, axis) for value in _alike(values)], axis)


def _alike(values: Sequence[Value]) -> list[Value]:
    if not len(values):
        raise ShapeError(at_user_line("There are no tensors to join."))
    return rules.promote(*values)


def split(x: Value, sections: Any, axis: int = 0) -> list[Value]:
    """Splits a tensor along an axis, and returns the list of parts.

    As in NumPy, `sections` is a number of equal parts, or a list of the positions to split at.
    """
    x = as_value(x)
    if not isinstance(sections, Sequence) and not np.ndim(sections):
        return list(SPLIT(x, split_dim=axis, num_split=sections))
    before = (slice(None),) * rules.checked_axis(axis, x.ndim)
    spans = itertools.pairwise([None, *sections, None])
    return [ops().index(x, (*before, slice(*span))) for span in spans]


def _pad_type(
    x: TensorType, constant_values: TensorType, *, paddings: tuple[tuple[int, int], ...]
) -> TensorType:
    if len(paddings) != len(x.dims) or any(len(pair) != 2 or min(pair) < 0 for pair in paddings):
        raise ShapeError(f"it needs a pair of widths, not below 0, for each axis, not {paddings}")
    if constant_values.shape != ():
        raise ShapeError("the padding's value must be a scalar")
    dims = [None if d is None else d + sum(pair) for d, pair in zip(x.dims, paddings, strict=True)]
    return TensorType(rules.common_dtype([x, constant_values]), dims)


def pad_array(x: Array, filler: Any, paddings: Sequence[Sequence[int]]) -> Array:
    """Pads with a constant as `np.pad` does, with a tenth of its overhead per call."""
    pairs = list(zip(x.shape, paddings, strict=True))
    padded = np.full([low + d + high for d, (low, high) in pairs], filler, x.dtype)
    padded[tuple(slice(low, low + d) for d, (low, _) in pairs)] = x
    return padded


def _pad_gradient(g: Value, y: Value, x: Value, filler: Value, paddings: Any) -> list[Value]:
    inner = ops().index(g, tuple(slice(low, -high or None) for low, high in paddings))
    return [inner, ops().sum(g) - ops().sum(inner) if constant_of(filler) is None else None]


PAD = register_op(
    "PadV2",
    "input, @paddings, constant_values -> output",
    type_rule=_pad_type,
    kernel=pad_array,
    gradient=_pad_gradient,
    memory="new",
)


def pad(x: Value, pad_width: Any, constant_values: Value | None = None) -> Value:
    """Pads a tensor with `constant_values`, which is zero or empty text by default.

    As in NumPy, `pad_width` is one width, one `(before, after)` pair, or a pair for each axis.
    """
    x = as_value(x)
    paddings = np.broadcast_to(as_array(pad_width), (x.ndim, 2)).tolist()
    filler = zeros((), x.dtype) if constant_values is None else constant_values
    return PAD(x, ops().cast(filler, x.dtype), paddings=paddings)
