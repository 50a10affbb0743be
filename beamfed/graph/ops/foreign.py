"""Operators that several model formats have and NumPy lacks. They are not part of `bf.ops`."""

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.records.tensors import Array


def elu(x: Value, alpha: float = 1.0) -> Value:
    # The inner `where` keeps an overflow in the unused branch from reaching the gradient.
    return ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x)))


def truncated_remainder(a: Value, b: Value) -> Value:
    """Returns the remainder of `a / b` with the sign of `a`, as in C."""
    remainder = ops.mod(abs(a), abs(b))
    return remainder if a.dtype.kind == "u" else ops.where(a < 0, -remainder, remainder)


def divide(a: Value, b: Value) -> Value:
    """Returns `a / b`. A quotient of integers is rounded toward zero, as in C."""
    return a / b if a.dtype.kind == "f" else ops.floor_divide(a - truncated_remainder(a, b), b)


def cumsum(x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """Returns the cumulative sum. If it is `exclusive`, each sum leaves out its own element."""
    axis = range(x.ndim)[axis]
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        shifted = ops.pad(x, [(int(own == axis), 0) for own in range(x.ndim)])
        x = ops.index(shifted, (*[slice(None)] * axis, slice(-1)))
    return ops.flip(ops.cumsum(x, axis), axis) if reverse else ops.cumsum(x, axis)


def interpolate(x: Value, axis: int, positions: Array) -> Value:
    """Samples `x` at fractional positions along an axis, by linear interpolation.

    A position beyond either end gets the value at that end.
    """
    positions = np.clip(positions, 0, x.shape[axis] - 1)
    below = np.floor(positions).astype(np.int32)
    result = ops.take(x, below, axis)
    if (positions == below).all():
        return result
    share = (positions - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return result + (ops.take(x, np.ceil(positions).astype(np.int32), axis) - result) * share
