"""Converts Python values to arrays. By default, ints become int32 and floats become float32."""

from typing import Any

import numpy as np

from beamfed.graph.types import TensorType
from beamfed.records.tensors import STRING, Array, DType, canonical_dtype, storage_dtype

_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2}


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """Converts a value to an array, and refuses a conversion that would change its meaning.

    It never turns a float into an integer or a number into text, and never lets an integer wrap
    around.
    """
    array = np.asarray(value)
    if array.dtype.kind in "OUST" and (array.size or dtype in (None, STRING)):
        if dtype is not None and dtype != STRING:
            raise TypeError(f"Expected {TensorType(dtype)} values, got {_describe(value)}.")
        return _as_text(value)
    if dtype is None:
        dtype = canonical_dtype(array.dtype) if _has_dtype(value) else _default_dtype(array)
    if array.dtype == dtype or not array.size:
        return array.astype(storage_dtype(dtype), copy=False)
    if _KIND_ORDER.get(array.dtype.kind, 3) > _KIND_ORDER.get(dtype.kind, -1):
        raise TypeError(f"Expected {TensorType(dtype)} values, got {_describe(value)}.")
    converted = array.astype(dtype)
    if dtype.kind in "iu" and (converted != array).any():
        raise ValueError(f"{array[converted != array].flat[0]} does not fit in {dtype}.")
    return converted


def empty_stack(element: TensorType) -> Array:
    """Returns a stack of zero elements of this type. Any unknown dimension gets the length 0."""
    return np.zeros([0, *(d or 0 for d in element.dims)], storage_dtype(element.dtype))


def may_change(array: Array) -> bool:
    """Returns whether the array can be written to, directly or through the array that it views."""
    base = array.base
    return array.flags.writeable or (isinstance(base, np.ndarray) and base.flags.writeable)


def _has_dtype(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _has_dtype(value[0])
    return hasattr(value, "dtype")


def _default_dtype(array: Array) -> DType:
    if array.dtype.kind == "f":
        return np.dtype(np.float32)
    if array.dtype.kind == "i" and (array.astype(np.int32) == array).all():
        return np.dtype(np.int32)
    return canonical_dtype(array.dtype)


def _as_text(value: Any) -> Array:
    array = np.asarray(value, object)
    if set(map(type, array.flat)) <= {str}:
        return array
    if not all(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError(f"A tensor holds numbers or text, and cannot hold {_describe(value)}.")
    texts = [item.decode() if isinstance(item, bytes) else item[:] for item in array.flat]
    return np.array(texts, object).reshape(array.shape)


def _describe(value: Any) -> str:
    """Names a value's type for a message. It never shows the content, which may be a client's."""
    if isinstance(value, list | tuple) and value:
        return f"a {type(value).__name__} of {_describe(value[0])}"
    return str(getattr(value, "dtype", type(value).__name__))
