"""Ops that rearrange a tensor's elements, or that make a tensor of a given shape.

If an op has a `shape` attribute, that attribute has None for each dimension that is known only at
run time. The op takes those dimensions as scalar inputs, called `sizes`.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.graph.core import Output, Value, current_graph
from beamfed.graph.definitions import Constant
from beamfed.graph.locations import at_user_line
from beamfed.graph.operators import ops
from beamfed.graph.ops import rules
from beamfed.graph.ops.rules import as_value
from beamfed.graph.registry import register_op
from beamfed.graph.types import Dims, ShapeError, TensorType, format_shape
from beamfed.records.tensors import Array, canonical_dtype, storage_dtype


def split_shape(shape: Any) -> tuple[Dims, list[Value]]:
    """Splits a shape whose entries may be traced into the `shape` attribute and `sizes` inputs."""
    is_vector = isinstance(shape, Output | np.ndarray) and shape.ndim == 1
    dims = list(shape) if is_vector or isinstance(shape, Sequence) else [shape]
    if any(d is None for d in dims):
        advice = "Use bf.ops.shape(x) in place of x.shape."
        raise ShapeError(at_user_line(f"A dimension is not known yet. {advice}"))
    static = tuple(None if isinstance(d, Output) else operator.index(d) for d in dims)
    return static, [d for d in dims if isinstance(d, Output)]


def join_shape(shape: Dims, sizes: Sequence[Any]) -> tuple[Any, ...]:
    """Undoes `split_shape`."""
    if not sizes:
        return shape
    remaining = iter(sizes)
    return tuple(next(remaining) if d is None else d for d in shape)


def known_shape(shape: Dims, sizes: Sequence[TensorType]) -> Dims:
    """Checks `shape` and `sizes` for a type rule, and returns the shape as far as it is known."""
    if not all(d is None or isinstance(d, int) for d in shape):
        raise TypeError(f"a shape holds integers, but this one is {shape}")
    if shape.count(None) != len(sizes) or any(
        s.shape != () or s.dtype.kind not in "iu" for s in sizes
    ):
        raise ShapeError(f"the shape {format_shape(shape)} needs an integer scalar for each ?")
    return join_shape(shape, [int(s.value) if isinstance(s, Constant) else None for s in sizes])


def _size_type(x: TensorType, *, axis: int | None = None) -> TensorType:
    if axis is not None:
        rules.splice(x, axis)
    return TensorType(np.int32)


SIZE = register_op(
    "Size",
    "input -> output",
    type_rule=_size_type,
    kernel=lambda x, axis: np.int32(x.size if axis is None else x.shape[axis]),
    memory="new",
)


def size(x: Value, axis: int | None = None) -> Value:
    """Returns the length of an axis, or the number of elements by default.

    The result is a Python int if it is known while tracing, and otherwise a traced integer.
    """
    x = as_value(x)
    if x.shape is not None:
        axis = None if axis is None else rules.checked_axis(axis, x.ndim)
        known = rules.product(x.shape) if axis is None else x.shape[axis]
        if known is not None:
            return known
    return SIZE(x, axis=axis)


def shape(x: Value) -> tuple[Value, ...]:
    """Returns the shape as a tuple, with a traced integer wherever `x.shape` has None."""
    x = as_value(x)
    return tuple(size(x, axis) for axis in range(x.ndim))


def _reshape_type(x: TensorType, *sizes: TensorType, shape: Dims) -> TensorType:
    dims = known_shape(shape, sizes)
    rest = rules.product(d for d in dims if d != -1)
    fits = dims.count(-1) <= 1
    if x.size is not None and rest is not None:
        dims = tuple(x.size // max(rest, 1) if d == -1 else d for d in dims)
        fits &= rules.product(dims) == x.size
    if not fits:
        count = "?" if x.size is None else x.size
        raise ShapeError(f"its {count} elements cannot take the shape {format_shape(shape)}")
    return TensorType(x.dtype, dims)


RESHAPE = register_op(
    "Reshape",
    "tensor, @shape, sizes* -> output",
    type_rule=_reshape_type,
    kernel=lambda x, *sizes, shape: x.reshape(join_shape(shape, sizes)),
    gradient=lambda g, y, x, *sizes, shape: reshape(g, ops().shape(x)),
)


def reshape(x: Value, shape: Any) -> Value:
    """Returns the elements of `x` in another shape, in which one entry may be -1 as in NumPy.

    An entry may also be a traced integer, or None to keep the length that `x` has on that axis.
    """
    x = as_value(x)
    if isinstance(shape, Sequence):
        shape = [size(x, axis) if d is None else d for axis, d in enumerate(shape)]
    dims, sizes = split_shape(shape)
    # If the traced sizes are exactly the unknown dimensions of `x`, they cancel out, and the other
    # dimensions can be worked out while tracing.
    if sizes and None in (x.shape or ()) and _are_unknown_dims(sizes, x):
        rest = math.prod(d for d in dims if d is not None and d != -1)
        own = math.prod(d for d in x.shape if d is not None)
        if rest and own % rest == 0:
            dims = tuple(own // rest if d == -1 else d for d in dims)
        if len(sizes) == 1 and own and own == math.prod(d for d in dims if d is not None):
            dims, sizes = tuple(-1 if d is None else d for d in dims), []
    return RESHAPE(x, *sizes, shape=dims)


def _are_unknown_dims(sizes: Sequence[Output], x: Value) -> bool:
    axes = [
        s.op.attrs["axis"]
        for s in sizes
        if s.op.definition is SIZE and s.op.graph._stands_for(s.op.inputs[0], x.handle)
    ]
    return len(axes) == len(sizes) and axes == [i for i, d in enumerate(x.shape) if d is None]


def ravel(x: Value) -> Value:
    """Returns the elements of `x` as a vector, in row-major order."""
    return reshape(x, (-1,))


def _expand_type(x: TensorType, *, dim: int | tuple[int, ...]) -> TensorType:
    if x.shape is None:
        return x
    rank = len(x.shape) + (len(dim) if isinstance(dim, tuple) else 1)
    new, old = rules.checked_axes(dim, rank), iter(x.shape)
    return TensorType(x.dtype, [1 if axis in new else next(old) for axis in range(rank)])


@functools.cache
def _new_axes(rank: int, dim: int | tuple[int, ...]) -> tuple[Any, ...]:
    """Returns an index that inserts the axes. Using it costs a tenth of `np.expand_dims`."""
    rank += len(dim) if isinstance(dim, tuple) else 1
    new = rules.checked_axes(dim, rank)
    return (*(None if axis in new else slice(None) for axis in range(rank)), ...)


def _squeeze_type(x: TensorType, *, squeeze_dims: tuple[int, ...]) -> TensorType:
    axes = rules.checked_axes(squeeze_dims, len(x.dims))
    if any(x.dims[axis] not in (1, None) for axis in axes):
        raise ShapeError(f"the axes {list(axes)} must have length 1")
    return TensorType(x.dtype, [d for axis, d in enumerate(x.dims) if axis not in axes])


EXPAND_DIMS = register_op(
    "ExpandDims",
    "input, @dim -> output",
    type_rule=_expand_type,
    kernel=lambda x, dim: x[_new_axes(x.ndim, dim)],
    gradient=lambda g, y, x, dim: squeeze(g, dim),
)
SQUEEZE = register_op(
    "Squeeze",
    "input -> output",
    type_rule=_squeeze_type,
    kernel=lambda x, squeeze_dims: x.squeeze(squeeze_dims),
    gradient=lambda g, y, x, squeeze_dims: expand_dims(g, squeeze_dims),
)


def expand_dims(x: Value, axis: int | Sequence[int]) -> Value:
    """Inserts an axis of length 1 at each given position of the result."""
    x = as_value(x)
    return x if isinstance(axis, Sequence) and not axis else EXPAND_DIMS(x, dim=axis)


def squeeze(x: Value, axis: int | Sequence[int] | None = None) -> Value:
    """Removes the given axes of length 1, or by default all axes known to have length 1."""
    x = as_value(x)
    if axis is None:
        axis = [i for i in range(x.ndim) if x.shape[i] == 1]
    axes = rules.checked_axes(axis, x.ndim)
    return SQUEEZE(x, squeeze_dims=axes) if axes else x


def _transpose_type(x: TensorType, *, perm: tuple[int, ...]) -> TensorType:
    dims = (None,) * len(perm) if x.shape is None else x.shape
    if sorted(perm) != list(range(len(dims))):
        raise ShapeError(f"{list(perm)} is not an order of {len(dims)} axes")
    return TensorType(x.dtype, [dims[axis] for axis in perm])


TRANSPOSE = register_op(
    "Transpose",
    "x, @perm -> y",
    type_rule=_transpose_type,
    kernel=lambda x, perm: x.transpose(perm),
    gradient=lambda g, y, x, perm: transpose(g, np.argsort(perm).tolist()),
)


def transpose(x: Value, axes: Sequence[int] | None = None) -> Value:
    """Puts the axes in the order `axes`, or reverses their order by default."""
    x = as_value(x)
    if axes is None:
        axes = range(x.ndim)[::-1]
    return TRANSPOSE(x, perm=[axis + len(axes) if axis < 0 else axis for axis in axes])


def moveaxis(x: Value, source: int, destination: int) -> Value:
    """Moves the axis `source` to the position `destination`. The other axes keep their order."""
    x = as_value(x)
    axes = list(range(x.ndim))
    moved = axes.pop(rules.checked_axis(source, x.ndim))
    axes.insert(rules.checked_axis(destination, x.ndim), moved)
    return x if axes == sorted(axes) else transpose(x, axes)


def swapaxes(x: Value, axis1: int, axis2: int) -> Value:
    """Exchanges two axes."""
    x = as_value(x)
    first, second = (rules.checked_axis(axis, x.ndim) for axis in (axis1, axis2))
    return transpose(x, [{first: second, second: first}.get(a, a) for a in range(x.ndim)])


def _broadcast_type(x: TensorType, *sizes: TensorType, shape: Dims) -> TensorType:
    dims = known_shape(shape, sizes)
    pairs = zip(reversed(x.shape or ()), reversed(dims), strict=False)
    if len(x.shape or ()) > len(dims) or any(
        None not in p and p[0] not in (1, p[1]) for p in pairs
    ):
        raise ShapeError(f"it does not broadcast to {format_shape(dims)}")
    return TensorType(x.dtype, dims)


def _broadcast(x: Array, *sizes: Any, shape: Dims) -> Array:
    target = join_shape(shape, sizes)
    if x.ndim or x.dtype.kind == "O" or min(target, default=0) < 0:
        return np.broadcast_to(x, target)
    # The gradient of every sum broadcasts a scalar, and this is four times as quick as NumPy's way.
    return np.ndarray(target, x.dtype, x.tobytes(), 0, (0,) * len(target))


def _sum_to(x: Array, *sizes: Any, shape: Dims) -> Any:
    target = join_shape(shape, sizes)
    if x.shape == target:
        return x
    extra = x.ndim - len(target)
    axes = (*range(extra), *(extra + i for i, d in enumerate(target) if d == 1))
    return np.add.reduce(x, axes, x.dtype).reshape(target)


BROADCAST_TO = register_op(
    "BroadcastTo",
    "input, @shape, sizes* -> output",
    type_rule=_broadcast_type,
    kernel=_broadcast,
    gradient=lambda g, y, x, *sizes, shape: unbroadcast(g, x, [y]),
)
SUM_TO = register_op(
    "SumTo",
    "input, @shape, sizes* -> output",
    type_rule=lambda x, *sizes, shape: TensorType(x.dtype, known_shape(shape, sizes)),
    kernel=_sum_to,
    gradient=lambda g, y, x, *sizes, shape: broadcast_to(g, ops().shape(x)),
)


def broadcast_to(x: Value, shape: Any) -> Value:
    """Broadcasts `x` to a shape, whose entries may be traced."""
    dims, sizes = split_shape(shape)
    return BROADCAST_TO(as_value(x), *sizes, shape=dims)


def unbroadcast(g: Value, x: Value, operands: Sequence[Value]) -> Value:
    """Sums a gradient over the axes along which `x` was broadcast against the other operands."""
    others = [v.shape for v in operands if v is not x]
    if all(other == () for other in others):
        return g
    extra = g.ndim - x.ndim
    theirs = ((1,) * g.ndim + (rules.broadcast_shapes(*others) or ()))[-g.ndim :][extra:]
    pairs = list(zip(x.shape, theirs, strict=False))
    if any(own is None and other != 1 for own, other in pairs):
        dims, sizes = split_shape(shape(x))
        return SUM_TO(g, *sizes, shape=dims)
    stretched = tuple(extra + i for i, (own, other) in enumerate(pairs) if own == 1 != other)
    g = ops().sum(g, stretched, keepdims=True) if stretched else g
    return ops().sum(g, tuple(range(extra))) if extra else g


def full(shape: Any, fill_value: Value, dtype: Any = None) -> Value:
    """Returns a tensor filled with `fill_value`. The entries of `shape` may be traced."""
    filler = fill_value if dtype is None else ops().cast(fill_value, dtype)
    filled = broadcast_to(filler, shape)
    return filled.copy() if isinstance(filled, np.ndarray) and not current_graph() else filled


def zeros(shape: Any, dtype: Any = np.float32) -> Value:
    """Returns a tensor of this shape filled with zeros, or with empty text if the dtype is text."""
    dtype = storage_dtype(canonical_dtype(dtype))
    return full(shape, np.full((), "" if dtype.kind == "O" else 0, dtype))


def ones(shape: Any, dtype: Any = np.float32) -> Value:
    """Returns a tensor of this shape filled with ones."""
    return full(shape, 1, dtype)


def zeros_like(x: Value, dtype: Any = None) -> Value:
    """Returns zeros with the shape of `x`, and by default its dtype."""
    return zeros(shape(x), dtype or as_value(x).dtype)


def ones_like(x: Value, dtype: Any = None) -> Value:
    """Returns ones with the shape of `x`, and by default its dtype."""
    return ones(shape(x), dtype or as_value(x).dtype)


def full_like(x: Value, fill_value: Value, dtype: Any = None) -> Value:
    """Returns a tensor filled with `fill_value`, with the shape of `x` and by default its dtype."""
    return full(shape(x), fill_value, dtype or as_value(x).dtype)


def _range_type(*bounds: TensorType) -> TensorType:
    dtype = rules.common_dtype(bounds, rules.INTEGER)
    if any(bound.shape != () for bound in bounds):
        raise ShapeError("the bounds must be scalars")
    known = [int(bound.value) for bound in bounds if isinstance(bound, Constant)]
    return TensorType(dtype, [len(range(*known)) if len(known) == 3 else None])


RANGE = register_op(
    "Range",
    "start, limit, delta -> output",
    type_rule=_range_type,
    kernel=lambda start, limit, delta: np.arange(start, limit, delta, dtype=start.dtype),
    memory="new",
)


def arange(start: Value, stop: Value | None = None, step: Value = 1, dtype: Any = None) -> Value:
    """Returns the integers from `start` up to but not including `stop`, or from 0 up to `start`.

    The bounds and the step must be integers, and may be traced.
    """
    found = RANGE(*rules.promote(*((0, start) if stop is None else (start, stop)), step))
    return found if dtype is None else ops().cast(found, dtype)
