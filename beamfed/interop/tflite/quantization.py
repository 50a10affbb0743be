"""Converts between quantized integers and floats.

We hold a quantized tensor as the floats that it stands for, so that float kernels can run it.
"""

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.interop.tflite.flatbuffer import FileTensor, Grid

# An average of integers often lies exactly half way between two steps, but float32 may round it to
# just below. A value within this many steps of the half counts as a tie.
_TIE = 1e-3


def grid_of(tensor: FileTensor) -> Grid | None:
    """Returns the tensor's quantization, if it applies.

    Integers wider than 16 bits count as quantized only if they are constants, such as a bias.
    """
    return tensor.grid if tensor.dtype.itemsize <= 2 or tensor.value is not None else None


def dequantize(q: Value, tensor: FileTensor) -> Value:
    grid = grid_of(tensor)
    return q if grid is None else (ops.cast(q, np.float32) - grid.zero_point) * grid.scale


def quantize(x: Value, tensor: FileTensor) -> Value:
    grid = grid_of(tensor)
    return ops.cast(x if grid is None else _steps(x, tensor, grid), tensor.dtype)


def rounded(x: Value, tensor: FileTensor, is_average: bool = False) -> Value:
    """Rounds `x` to the nearest value that the tensor can hold."""
    grid = grid_of(tensor)
    if grid is None:
        return ops.cast(x, np.float32 if tensor.dtype == np.float16 else tensor.dtype)
    return dequantize(_steps(x, tensor, grid, is_average), tensor)


def _steps(x: Value, tensor: FileTensor, grid: Grid, is_average: bool = False) -> Value:
    steps = ops.cast(x, np.float32) / grid.scale
    # TFLite's integer kernels round halves away from zero. Average pooling adds the zero point
    # before it rounds, and the other kernels add it afterwards.
    if is_average:
        q = _away_from_zero(steps + grid.zero_point, _TIE)
    else:
        q = _away_from_zero(steps) + grid.zero_point
    limits = np.iinfo(tensor.dtype)
    return ops.clip(q, limits.min, limits.max)


def _away_from_zero(x: Value, slack: float = 0.0) -> Value:
    return ops.sign(x) * ops.floor(ops.abs(x) + (0.5 + slack))
