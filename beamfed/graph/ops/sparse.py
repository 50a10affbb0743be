"""Ops that build dense tensors from indices: `SparseToDense` and `OneHot`."""

import math
from typing import Any

import numpy as np

from beamfed.graph.arrays import as_array
from beamfed.graph.core import Output, Value
from beamfed.graph.definitions import Constant
from beamfed.graph.ops import indexing, reductions, rules, shapes
from beamfed.graph.ops.rules import as_value
from beamfed.graph.registry import register_op
from beamfed.graph.types import Dims, ShapeError, TensorType, format_shape
from beamfed.records.tensors import Array, DType

_HIGHEST_RANK = 64  # NumPy's limit


def _check_shapes(
    indices: Dims | None, output_shape: Dims | None, values: Dims | None, default: Dims | None
) -> None:
    """Checks the inputs' shapes, which are exact in the kernel and partial in the type rule."""
    if indices is not None and len(indices) > 2:
        raise ShapeError(
            f"sparse_indices should be a scalar, a vector or a matrix, not {format_shape(indices)}"
        )
    if output_shape is not None and len(output_shape) != 1:
        raise ShapeError(f"output_shape must be rank 1, but has shape {format_shape(output_shape)}")
    if output_shape is not None and (output_shape[0] or 0) > _HIGHEST_RANK:
        raise ShapeError(f"output_shape has more than {_HIGHEST_RANK} elements")
    count, rank = (None, None) if indices is None else (*indices, 1, 1)[:2]
    if output_shape is not None and len({rank, output_shape[0]} - {None}) > 1:
        raise ShapeError(f"output_shape has {output_shape[0]} elements, and each index has {rank}")
    if values and (len(values) > 1 or len({count, values[0]} - {None}) > 1):
        raise ShapeError(
            f"sparse_values has incorrect shape {format_shape(values)}, "
            f"should be [] or {format_shape([count])}"
        )
    if default:
        raise ShapeError(f"default_value should be a scalar, but has shape {format_shape(default)}")


def _sparse_type(
    indices: TensorType,
    output_shape: TensorType,
    values: TensorType,
    default: TensorType,
    *,
    validate_indices: bool = True,
) -> TensorType:
    _check_shapes(indices.shape, output_shape.shape, values.shape, default.shape)
    rules.common_dtype([indices], rules.INTEGER)
    rules.common_dtype([output_shape], rules.INTEGER)
    dtype = rules.common_dtype([values, default])
    if isinstance(output_shape, Constant):
        return TensorType(dtype, _checked_dims(output_shape.value))
    rank = None if output_shape.shape is None else output_shape.shape[0]
    return TensorType(dtype, None if rank is None else [None] * rank)


def _checked_dims(output_shape: Array) -> list[int]:
    dims: list[int] = output_shape.tolist()
    if min(dims, default=0) < 0:
        raise ValueError(f"output_shape {format_shape(dims)} has a negative dimension")
    return dims


def _sparse_to_dense(
    indices: Array, output_shape: Array, values: Array, default: Array, validate_indices: bool
) -> Array:
    _check_shapes(indices.shape, output_shape.shape, values.shape, default.shape)
    dims = _checked_dims(output_shape)
    points = indices.reshape((*indices.shape, 1, 1)[:2])

    def refuse(wrong: Any, rule: str, offset: int = 0) -> None:
        if wrong.any():
            at = int(wrong.argmax()) + offset
            raise ValueError(f"indices[{at}] = {format_shape(points[at].tolist())} is {rule}")

    outside = ((points < 0) | (points >= output_shape)).any(axis=1)
    refuse(outside, f"out of bounds: need 0 <= index < {format_shape(dims)}")
    strides = np.array([math.prod(dims[axis + 1 :]) for axis in range(len(dims))], np.int64)
    flat = points.astype(np.int64) @ strides
    if validate_indices and (steps := np.diff(flat)).min(initial=1) <= 0:
        repeated = steps[(steps <= 0).argmax()] == 0
        rule = (
            "repeated: indices must be distinct"
            if repeated
            else "out of order: indices must ascend"
        )
        refuse(steps <= 0, f"{rule} unless validate_indices is off", offset=1)
    dense = np.full(math.prod(dims), default, values.dtype)
    dense[flat] = values
    return dense.reshape(dims)


def _sparse_gradient(
    g: Value, y: Value, indices: Value, dims: Value, values: Value, _: Value, validate_indices: bool
) -> list[Value]:
    points = indices if indices.ndim == 2 else shapes.reshape(indices, (-1, 1))
    count = shapes.size(points, 0)
    # Where an index repeats, the last value wins, and only that one has a gradient.
    winners = SPARSE_TO_DENSE(points, dims, shapes.arange(count), -1, validate_indices=False)
    flat = shapes.ravel(g)
    by_point = indexing.scatter_add(shapes.zeros(count + 1, y.dtype), shapes.ravel(winners), flat)
    for_values = by_point[:-1] if values.ndim else reductions.sum(by_point[:-1])
    return [None, None, for_values, by_point[-1]]


SPARSE_TO_DENSE = register_op(
    "SparseToDense",
    "sparse_indices, output_shape, sparse_values, default_value -> dense",
    type_rule=_sparse_type,
    kernel=_sparse_to_dense,
    gradient=_sparse_gradient,
    memory="new",
)


def sparse_to_dense(
    indices: Value,
    output_shape: Value,
    values: Value,
    default_value: Value = 0,
    validate_indices: bool = True,
) -> Value:
    """Returns a tensor of `output_shape` with `values` at `indices`, and the default elsewhere.

    Args:
        indices: A scalar, a vector or an [n, rank] matrix. An index out of bounds is always an
            error.
        output_shape: The result's shape, as a vector of integers.
        values: One scalar for all indices, or a vector of n values.
        default_value: The value of every other element.
        validate_indices: If true, an index that is repeated or out of order is an error. If false,
            the last value for an index wins.
    """
    values = as_value(values)
    dtype = TensorType(values.dtype).dtype
    if type(default_value) is int and default_value == 0:
        default_value = shapes.zeros((), dtype)
    elif not isinstance(default_value, Output):
        default_value = as_array(default_value, dtype)
    dense = SPARSE_TO_DENSE(
        rules.as_indices(indices),
        rules.as_indices(output_shape),
        values,
        default_value,
        validate_indices=validate_indices,
    )
    partly_known = isinstance(output_shape, list | tuple) and None in (dense.shape or ())
    return shapes.reshape(dense, output_shape) if partly_known else dense


def _one_hot_type(indices: TensorType, *, depth: int, dtype: DType) -> TensorType:
    rules.common_dtype([indices], rules.INTEGER)
    rules.common_dtype([TensorType(dtype)], rules.BOOL + rules.NUMBER)
    if depth < 0:
        raise ShapeError(f"the depth {depth} is negative")
    return TensorType(dtype, None if indices.shape is None else (*indices.shape, depth))


def check_classes(indices: Array, depth: int) -> None:
    if indices.size and (indices.min() < 0 or indices.max() >= depth):
        wrong = indices.max() if indices.max() >= depth else indices.min()
        raise ValueError(f"the index {wrong} is out of bounds: need 0 <= index < {depth}")


def _one_hot(indices: Array, depth: int, dtype: DType) -> Array:
    check_classes(indices, depth)
    dense = np.zeros((indices.size, depth), dtype)
    dense[np.arange(indices.size), indices.ravel()] = 1
    return dense.reshape(*indices.shape, depth)


ONE_HOT = register_op(
    "OneHot", "indices, @depth -> output", type_rule=_one_hot_type, kernel=_one_hot, memory="new"
)


def one_hot(indices: Value, depth: int, dtype: Any = np.float32) -> Value:
    """Adds a last axis of length `depth`, which is 1 at each index and 0 elsewhere.

    An index outside [0, depth) is an error.
    """
    return ONE_HOT(as_value(indices), depth=depth, dtype=dtype)
