"""Computes `c += alpha * a @ b` in one pass, through the BLAS that NumPy has already loaded.

NumPy has no function for this, and a temporary array for the product would double the memory
traffic of an SGD step.
"""

import ctypes
import functools
import importlib
from typing import Any

import numpy as np

from beamfed.records.tensors import Array

_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112
# A matrix in a stack gets its own BLAS call only if its product takes this many multiplications.
# For smaller products, one NumPy call for the whole stack is quicker.
_LEAST_FOR_A_CALL = 1 << 18


@functools.cache
def _sgemm() -> Any:
    """Returns the `sgemm` that NumPy itself calls, or None if it has a name that we do not know."""
    try:
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        has_wide_sizes = importlib.import_module("numpy.linalg._umath_linalg")._ilp64
        # NumPy's wheels use the first name. The builds of conda and of Linux distributions use the
        # second.
        function = library.scipy_cblas_sgemm64_ if has_wide_sizes else library.cblas_sgemm
    except (AttributeError, ImportError, OSError):
        return None
    size, scale = ctypes.c_int64 if has_wide_sizes else ctypes.c_int32, ctypes.c_float
    matrix: list[Any] = [ctypes.c_void_p, size]
    function.argtypes = [*[ctypes.c_int] * 3, *[size] * 3, scale, *matrix * 2, scale, *matrix]
    function.restype = None
    return function


def add_product(c: Array, a: Array, b: Array, alpha: Any = 1.0) -> None:
    """Adds `alpha * a @ b` to `c` in place. Each array may be a stack of matrices.

    `c` must share no memory with `a` or `b`.
    """
    sgemm, stack = _sgemm(), c.shape[:-2]
    rows, inner, columns = a.shape[-2], a.shape[-1], b.shape[-1]
    if not (
        sgemm
        and a.dtype == b.dtype == c.dtype == np.float32
        and (a.shape[:-2], b.shape[:-1], c.shape[-2:]) == (stack, (*stack, inner), (rows, columns))
        and c.flags.carray
        and c.size * inner
        and (not stack or (len(stack) == 1 and rows * inner * columns >= _LEAST_FOR_A_CALL))
    ):
        c += (a * alpha) @ b if a.size < b.size else a @ (b * alpha)
        return
    (a, order_a, step_a), (b, order_b, step_b) = _layout(a), _layout(b)
    sizes = _ROW_MAJOR, order_a, order_b, rows, columns, inner, float(alpha)
    starts = [(x.ctypes.data, x.strides[0]) for x in (a, b, c)]
    for i in range(len(c) if stack else 1):
        at_a, at_b, at_c = (start + i * stride for start, stride in starts)
        sgemm(*sizes, at_a, step_a, at_b, step_b, 1.0, at_c, columns)


def _layout(x: Array) -> tuple[Array, int, int]:
    """Returns `x` in a layout that BLAS can read, its transpose flag and its leading dimension."""
    rows, columns = x.shape[-2:]
    if x.strides[-2:] == (x.itemsize, rows * x.itemsize):
        return x, _TRANSPOSED, rows
    is_plain = x.strides[-2:] == (columns * x.itemsize, x.itemsize)
    return x if is_plain else np.ascontiguousarray(x), _PLAIN, columns
