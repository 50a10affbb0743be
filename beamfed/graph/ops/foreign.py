"""Operators that several kinds of model file have and NumPy lacks. They are no part of `bf.ops`."""

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.records.tensors import Array


def elu(x: Value, alpha: float = 1.0) -> Value:
    # The inner choice keeps an overflow in the unused branch out of the gradient.
    return ops.where(x > 0, x, alpha * ops.expm1(ops.where(x > 0, 0, x)))


def truncated_remainder(a: Value, b: Value) -> Value:
    """The remainder with the sign of `a`, as in C."""
    remainder = ops.mod(abs(a), abs(b))
    return remainder if a.dtype.kind == "u" else ops.where(a < 0, -remainder, remainder)


def divide(a: Value, b: Value) -> Value:
    """Integers are rounded toward zero, as in C."""
    return a / b if a.dtype.kind == "f" else ops.floor_divide(a - truncated_remainder(a, b), b)


def cumsum(x: Value, axis: int, exclusive: bool, reverse: bool) -> Value:
    """An exclusive sum leaves out each element itself."""
    axis = range(x.ndim)[axis]
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        shifted = ops.pad(x, [(int(own == axis), 0) for own in range(x.ndim)])
        x = ops.index(shifted, (*[slice(None)] * axis, slice(-1)))
    return ops.flip(ops.cumsum(x, axis), axis) if reverse else ops.cumsum(x, axis)


def interpolate(x: Value, axis: int, positions: Array) -> Value:
    """`x` at these positions along an axis: linear between its elements, and flat beyond them."""
    positions = np.clip(positions, 0, x.shape[axis] - 1)
    below = np.floor(positions).astype(np.int32)
    result = ops.take(x, below, axis)
    if (positions == below).all():
        return result
    share = (positions - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return result + (ops.take(x, np.ceil(positions).astype(np.int32), axis) - result) * share
