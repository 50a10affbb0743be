"""Converts arrays to and from the `Tensor` message. Text is held in object arrays of `str`."""

import hashlib
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from beamfed.errors import InputError
from beamfed.protos import tensor_pb2 as pb

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]

STRING: DType = np.dtype(np.str_)
_CODES: dict[DType, "pb.DataType.ValueType"] = {
    np.dtype(np.bool_): pb.DT_BOOL,
    np.dtype(np.int8): pb.DT_INT8,
    np.dtype(np.int16): pb.DT_INT16,
    np.dtype(np.int32): pb.DT_INT32,
    np.dtype(np.int64): pb.DT_INT64,
    np.dtype(np.uint8): pb.DT_UINT8,
    np.dtype(np.uint16): pb.DT_UINT16,
    np.dtype(np.uint32): pb.DT_UINT32,
    np.dtype(np.uint64): pb.DT_UINT64,
    np.dtype(np.float16): pb.DT_HALF,
    np.dtype(np.float32): pb.DT_FLOAT,
    np.dtype(np.float64): pb.DT_DOUBLE,
    STRING: pb.DT_STRING,
}
_CONTENT_TAG = bytes([pb.Tensor.TENSOR_CONTENT_FIELD_NUMBER << 3 | 2])
_DTYPES = {code: dtype for dtype, code in _CODES.items()}


def canonical_dtype(dtype: Any) -> DType:
    """Returns the standard dtype: `STRING` for any text, and 32 bits for int and float."""
    if dtype is int or dtype is float:
        return np.dtype(np.int32 if dtype is int else np.float32)
    found: DType = np.dtype(dtype)
    if found.kind in "OUST":
        return STRING
    if found not in _CODES:
        raise TypeError(f"Tensors hold booleans, integers, floats or text, not {found}.")
    return found


def storage_dtype(dtype: DType) -> DType:
    """Returns the dtype that arrays of this type have in memory.

    Text is held as objects, since NumPy's fixed-width text would drop trailing zero bytes.
    """
    return np.dtype(object) if dtype == STRING else dtype


def dtype_code(dtype: Any) -> "pb.DataType.ValueType":
    return _CODES[canonical_dtype(dtype)]


def dtype_from_code(code: "pb.DataType.ValueType") -> DType:
    if code not in _DTYPES:
        raise InputError(f"A tensor has the unknown data type {code}.")
    return _DTYPES[code]


def encode_tensor(array: Array) -> pb.Tensor:
    message = _head(array)
    if message.dtype == pb.DT_STRING:
        message.string_val.extend(text.encode(errors="surrogatepass") for text in array.flat)
    else:
        message.tensor_content = array.tobytes()
    return message


def serialize_tensor(array: Array) -> bytes:
    """Returns the bytes of `encode_tensor(array)`, copying the content once and not three times."""
    if array.dtype == object or not array.size:
        return encode_tensor(array).SerializeToString()
    length = pb.TensorShape.Dim(size=array.nbytes).SerializeToString()[1:]  # as a varint
    return b"".join([_head(array).SerializeToString(), _CONTENT_TAG, length, _content(array)])


def _head(array: Array) -> pb.Tensor:
    message = pb.Tensor(dtype=dtype_code(array.dtype))
    message.tensor_shape.dim.extend(pb.TensorShape.Dim(size=size) for size in array.shape)
    return message


def _content(array: Array) -> memoryview:
    """Returns the array's bytes in C order, copying them only if the array is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def decode_tensor(message: pb.Tensor) -> Array:
    """Returns the message's array, which may be read-only."""
    dtype = dtype_from_code(message.dtype)
    shape = [dim.size for dim in message.tensor_shape.dim]
    try:
        flat = _values(message, dtype)
        if min(shape, default=0) >= 0 and flat.size == math.prod(shape):
            return flat.reshape(shape)
    except (OverflowError, ValueError):
        # The cause is left out, since it may quote a client's data.
        raise InputError(f"A tensor of shape {shape} is damaged.") from None
    raise InputError(f"A tensor of shape {shape} holds {flat.size} values.")


def _values(message: pb.Tensor, dtype: DType) -> Array:
    if dtype == STRING:
        return np.array(
            [text.decode(errors="surrogatepass") for text in message.string_val], object
        )
    if content := message.tensor_content:
        return np.frombuffer(content, dtype)
    numbers = message.float_val or message.double_val or message.int_val or message.int64_val
    return np.array(list(numbers or message.bool_val), dtype)


def sha256_of(arrays: Iterable[Array]) -> str:
    """Returns a digest of the arrays' dtypes, shapes and contents, in order."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{dtype_code(array.dtype)}{list(array.shape)}".encode())
        if array.dtype == object:
            digest.update(encode_tensor(array).SerializeToString())
        else:
            digest.update(_content(array))
    return digest.hexdigest()
