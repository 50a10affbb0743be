"""Slices, gathers and scatters, and NumPy's indexing `x[...]`, which is built from them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from beamfed.graph.core import Output, Value
from beamfed.graph.locations import at_user_line
from beamfed.graph.ops import elementwise, rules, shapes
from beamfed.graph.ops.rules import as_value
from beamfed.graph.registry import register_op
from beamfed.graph.types import Dims, ShapeError, TensorType, format_shape, shape_fits
from beamfed.records.tensors import Array

Slices: TypeAlias = tuple[tuple[int | None, int | None, int | None], ...]  # one for each axis
_WHOLE = slice(None)


def _slice_type(x: TensorType, *, slices: Slices) -> TensorType:
    if len(slices) != len(x.dims):
        raise ShapeError(f"it needs a slice for each axis, not {len(slices)}")
    pairs = zip(x.dims, slices, strict=True)
    return TensorType(x.dtype, [d if d is None else len(range(d)[slice(*s)]) for d, s in pairs])


def _unslice(dy: Array, *sizes: Any, shape: Dims, slices: Slices) -> Array:
    dx = np.zeros(shapes.join_shape(shape, sizes), dy.dtype)
    dx[tuple(slice(*s) for s in slices)] = dy
    return dx


def _slice_gradient(g: Value, y: Value, x: Value, slices: Slices) -> Value:
    dims, sizes = shapes.split_shape(shapes.shape(x))
    return UNSLICE(g, *sizes, shape=dims, slices=slices)


SLICE = register_op(
    "StridedSlice",
    "input -> output",
    type_rule=_slice_type,
    kernel=lambda x, slices: x[tuple(slice(*s) for s in slices)],
    gradient=_slice_gradient,
)
UNSLICE = register_op(
    "StridedSliceGrad",
    "dy, sizes* -> output",
    type_rule=lambda dy, *sizes, shape, slices: TensorType(
        dy.dtype, shapes.known_shape(shape, sizes)
    ),
    kernel=_unslice,
    gradient=lambda g, *_, shape, slices: SLICE(g, slices=slices),
    memory="new",
)


def _gather_type(params: TensorType, indices: TensorType, *, axis: int = 0) -> TensorType:
    rules.common_dtype([indices], rules.INTEGER)
    shape = None if indices.shape is None else rules.splice(params, axis, *indices.shape)
    return TensorType(rules.common_dtype([params]), shape)


def _scatter_type(
    tensor: TensorType, indices: TensorType, updates: TensorType, *, axis: int = 0
) -> TensorType:
    places = _gather_type(tensor, indices, axis=axis).shape
    both = rules.broadcast_shapes(places, updates.shape)
    if places is not None and both is not None and not shape_fits(places, both):
        raise ShapeError(f"the updates do not broadcast to {format_shape(places)}")
    return TensorType(rules.common_dtype([tensor, updates], rules.NUMBER), tensor.shape)


def _scatter_add(tensor: Array, indices: Array, updates: Array, axis: int) -> Array:
    result = np.array(tensor, order="C")
    indices = indices.astype(np.intp, copy=False)
    axis %= result.ndim
    width = math.prod(result.shape[1:])
    if axis == 0 and result.ndim > 1 and updates.shape == (*indices.shape, *result.shape[1:]):
        # `ufunc.at` is fast only for one index into a vector.
        rows = np.arange(len(result)).take(indices)
        flat = (rows[..., None] * width + np.arange(width)).ravel()
        np.add.at(result.reshape(-1), flat, updates.ravel())
    else:
        np.add.at(result, (*[_WHOLE] * axis, indices), updates)  # type: ignore[arg-type]
    return result


def _scatter_gradient(g: Value, y: Value, _: Value, i: Value, u: Value, axis: int) -> list[Value]:
    taken = take(g, i, axis)
    return [g, None, shapes.unbroadcast(taken, u, [taken])]


GATHER = register_op(
    "GatherV2",
    "params, indices, @axis -> output",
    type_rule=_gather_type,
    kernel=lambda params, indices, axis: params.take(indices.astype(np.intp, copy=False), axis),
    gradient=lambda g, y, x, i, axis: scatter_add(shapes.zeros_like(x), i, g, axis),
    memory="new",
)
SCATTER_ADD = register_op(
    "ScatterAdd",
    "tensor, indices, updates -> output",
    type_rule=_scatter_type,
    kernel=_scatter_add,
    gradient=_scatter_gradient,
    memory="new",
)


def take(x: Value, indices: Value, axis: int | None = None) -> Value:
    """Returns the elements at `indices` along an axis, or of the flattened tensor by default.

    As in NumPy, a negative index counts from the end, and an index out of range is an error.
    """
    x = shapes.ravel(x) if axis is None else as_value(x)
    return GATHER(x, rules.as_indices(indices), axis=axis or 0)


def gather(x: Value, indices: Value, axis: int = 0) -> Value:
    """Returns the slices of `x` at `indices`. It is `take`, with the first axis as the default."""
    return take(x, indices, axis)


def scatter_add(x: Value, indices: Value, updates: Value, axis: int = 0) -> Value:
    """Returns a copy of `x` with `updates` added at `indices` along an axis.

    If an index occurs several times, all of its updates are added.
    """
    x, updates = rules.promote(x, updates)
    return SCATTER_ADD(x, rules.as_indices(indices), updates, axis=axis)


def take_along_axis(x: Value, indices: Value, axis: int = -1) -> Value:
    """Picks elements along an axis, with separate indices for each position on the other axes.

    `indices` has the same rank as `x`, like the result of `argsort`.
    """
    x, indices = as_value(x), as_value(indices)
    axis = rules.checked_axis(axis, x.ndim)
    if indices.ndim != x.ndim:
        message = f"The indices have rank {indices.ndim}, but need the array's rank, {x.ndim}."
        raise ShapeError(at_user_line(message))
    lines = [
        shapes.expand_dims(shapes.arange(length), [a for a in range(x.ndim) if a != along])
        for along, length in enumerate(shapes.shape(x))
    ]
    return _take_points(x, [*lines[:axis], indices, *lines[axis + 1 :]])


def _take_points(x: Value, coordinates: Sequence[Value]) -> Value:
    """Returns `x[i, j, ...]`, where each coordinate is an array of indices into a leading axis."""
    dims = shapes.shape(x)
    flat: Value = 0
    for length, coordinate in zip(dims, coordinates, strict=False):
        # Looking the coordinate up in a range checks its bounds, and resolves negative indices.
        flat = elementwise.multiply(flat, length) + take(shapes.arange(length), coordinate, 0)
    rank = len(coordinates)
    return take(shapes.reshape(x, (math.prod(dims[:rank]), *dims[rank:])), flat, 0)


def _flatnonzero_type(condition: TensorType) -> TensorType:
    rules.common_dtype([condition], rules.BOOL)
    return TensorType(np.int32, [None])


FLATNONZERO = register_op(
    "FlatNonZero",
    "input -> index",
    type_rule=_flatnonzero_type,
    kernel=lambda x: np.flatnonzero(x).astype(np.int32),
    memory="new",
)


def flatnonzero(x: Value) -> Value:
    """Returns the positions in the flattened tensor of the elements that are not zero."""
    return FLATNONZERO(elementwise.cast(x, bool))


def flip(x: Value, axis: int | Sequence[int] | None = None) -> Value:
    """Reverses the order of the elements along the given axes, or along all axes by default."""
    x = as_value(x)
    axes = rules.checked_axes(axis, x.ndim)
    return index(x, tuple(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)))


def index(x: Value, key: Any) -> Value:
    """Returns `x[key]`, by NumPy's rules.

    The key may hold integers, slices, `None`, `...`, boolean masks and arrays of indices.
    """
    x = as_value(x)
    items = _spelt_out(x, key)
    new_axes = [i for i, item in enumerate(items) if item is None]
    x = shapes.expand_dims(x, new_axes)
    items = [_WHOLE if item is None else item for item in items]
    for axis, item in enumerate(items):
        bounds = (item.start, item.stop, item.step) if isinstance(item, slice) else ()
        if any(isinstance(bound, Output) for bound in bounds):
            x, items[axis] = take(x, _traced_range(item, shapes.size(x, axis)), axis), _WHOLE
    slices = [(s.start, s.stop, s.step) if isinstance(s, slice) else (None,) * 3 for s in items]
    if any(s not in ((None, None, None), (None, None, 1)) for s in slices):
        x = SLICE(x, slices=slices)
    picks = {axis: item for axis, item in enumerate(items) if not isinstance(item, slice)}
    if len(picks) == 1 or all(pick.ndim == 0 for pick in picks.values()):
        for axis in reversed(picks):
            x = take(x, picks[axis], axis)
        return x
    first = min(picks)
    order = [*picks, *(axis for axis in range(x.ndim) if axis not in picks)]
    found = _take_points(shapes.transpose(x, order), list(picks.values()))
    arrays = (
        [not (i is None or i is ... or isinstance(i, slice)) for i in key]
        if isinstance(key, tuple)
        else []
    )
    if sum(is_array for is_array, _ in itertools.groupby(arrays)) > 1:
        return found  # NumPy leaves the axes of separated indices in front
    rank = found.ndim - (x.ndim - len(picks))
    order = [*range(rank, rank + first), *range(rank), *range(rank + first, found.ndim)]
    return shapes.transpose(found, order)


def _spelt_out(x: Value, key: Any) -> list[Any]:
    """Expands a key to one item for each axis of `x` and each new axis. Masks become indices."""
    given = key if isinstance(key, tuple) else (key,)
    items: list[Any] = [
        i if i is None or i is ... or isinstance(i, slice) else rules.as_indices(i) for i in given
    ]
    spare = x.ndim - sum(map(_axes_taken, items))
    gaps = [at for at, item in enumerate(items) if item is ...]
    if spare < 0 or len(gaps) > 1:
        raise IndexError(at_user_line(f"Too many indices for the shape {format_shape(x.shape)}."))
    gap = gaps[0] if gaps else len(items)
    items[gap : gap + 1] = [_WHOLE] * spare
    spelt, axis = [], 0
    for item in items:
        if isinstance(item, np.ndarray) and item.dtype.kind in "iu" and x.shape[axis] is not None:
            length = x.shape[axis]
            outside = item[(item < -length) | (item >= length)]
            if outside.size:
                message = f"Index {outside[0]} is outside an axis of {length} elements."
                raise IndexError(at_user_line(message))
        spelt += _coordinates(item, x, axis) if _is_mask(item) else [item]
        axis += _axes_taken(item)
    return spelt


def _is_mask(item: Any) -> bool:
    return isinstance(item, Output | np.ndarray) and item.dtype == np.bool_


def _axes_taken(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _coordinates(mask: Value, x: Value, axis: int) -> list[Value]:
    """Returns the indices where a mask is true. It covers the axes of `x` from `axis` on."""
    dims = shapes.shape(mask)
    fits = [elementwise.equal(d, shapes.size(x, axis + i)) for i, d in enumerate(dims)]
    if not dims or any(isinstance(fit, np.ndarray) and not fit for fit in fits):
        own, other = format_shape(mask.shape), format_shape(x.shape)
        raise IndexError(at_user_line(f"A mask of shape {own} does not fit the shape {other}."))
    for fit in fits:
        if isinstance(fit, Output):
            mask = elementwise.check(mask, fit, "a mask has the wrong length")
    coordinates = [flatnonzero(mask)]
    for length in dims[:0:-1]:
        rest = coordinates[0]
        coordinates[:1] = elementwise.floor_divide(rest, length), elementwise.mod(rest, length)
    return coordinates


def _traced_range(span: slice, length: Value) -> Value:
    if span.step is not None and (isinstance(span.step, Output) or span.step < 1):
        raise IndexError(at_user_line("A slice with traced bounds needs a fixed, positive step."))

    def resolve(bound: Value, default: Value) -> Value:
        if bound is None:
            return default
        from_end = elementwise.add(bound, length)
        return elementwise.clip(elementwise.where(bound < 0, from_end, bound), 0, length)

    return shapes.arange(resolve(span.start, 0), resolve(span.stop, length), span.step or 1)
