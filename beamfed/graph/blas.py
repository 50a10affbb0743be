"""`c += alpha * a @ b` in one pass, through the BLAS that NumPy has already loaded.

NumPy has no call for it, and the product's temporary doubles the memory traffic of an SGD step.
"""

import ctypes
import functools
import importlib
from typing import Any

import numpy as np

from beamfed.records.tensors import Array

_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112


@functools.cache
def _sgemm() -> Any:
    """The function in NumPy's wheels, whose name tells its integer width. None in other builds."""
    try:
        library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
        function = library.scipy_cblas_sgemm64_
    except (AttributeError, ImportError, OSError):
        return None
    size, scale = ctypes.c_int64, ctypes.c_float
    matrix: list[Any] = [ctypes.c_void_p, size]
    function.argtypes = [*[ctypes.c_int] * 3, *[size] * 3, scale, *matrix * 2, scale, *matrix]
    function.restype = None
    return function


def add_product(c: Array, a: Array, b: Array, alpha: Any = 1.0) -> None:
    """Changes `c`, which shares no memory with `a` or `b`."""
    sgemm = _sgemm()
    if (
        sgemm
        and a.ndim == b.ndim == 2
        and a.dtype == b.dtype == c.dtype == np.float32
        and (c.shape, a.shape[1]) == ((len(a), b.shape[1]), len(b))
        and c.flags.carray
        and c.size * len(b)
    ):
        (a, order_a, step_a), (b, order_b, step_b) = _layout(a), _layout(b)
        rows, columns = c.shape
        sgemm(
            _ROW_MAJOR, order_a, order_b, rows, columns, len(b), float(alpha),
            a.ctypes.data, step_a, b.ctypes.data, step_b, 1.0, c.ctypes.data, columns,
        )  # fmt: skip
    elif a.size < b.size:
        c += (a * alpha) @ b
    else:
        c += a @ (b * alpha)


def _layout(matrix: Array) -> tuple[Array, int, int]:
    flags = matrix.flags
    if flags.f_contiguous and not flags.c_contiguous:
        return matrix, _TRANSPOSED, len(matrix)
    return np.ascontiguousarray(matrix), _PLAIN, matrix.shape[1]
