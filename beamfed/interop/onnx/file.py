"""Reading an ONNX file and its tensors, which may be damaged."""

import math
import os
from pathlib import PurePosixPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from beamfed.errors import InputError, import_extra
from beamfed.graph.types import TensorType
from beamfed.records import files
from beamfed.records.tensors import Array, DType

# The supported dtypes, by their numbers in ONNX's TensorProto.DataType.
DTYPES: dict[int, DType] = {
    code: np.dtype(name)
    for code, name in {
        9: "bool", 3: "int8", 5: "int16", 6: "int32", 7: "int64",
        2: "uint8", 4: "uint16", 12: "uint32", 13: "uint64",
        10: "float16", 1: "float32", 11: "float64",
    }.items()
}  # fmt: skip
METADATA_KEY = PRODUCER = "beamfed"
MAX_FILE_BYTES = 2**31 - 1  # protobuf's limit


def onnx() -> Any:
    return import_extra("onnx", "onnx")


def read_model(path: str) -> Any:
    """Returns the file's ModelProto. External tensors are read only later, by `array_of`."""
    model = onnx().ModelProto()
    try:
        if files.size(path) > MAX_FILE_BYTES:
            raise InputError(f"{path} is not an ONNX model: those are under 2 GB.")
        with files.open_read(path) as stream:
            model.ParseFromString(stream.read())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (DecodeError, UnicodeDecodeError):
        model.Clear()
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is not an ONNX model, or is damaged. Copy or export it again.")
    return model


def is_ours(path: str) -> bool:
    try:
        return bool(read_model(path).producer_name == PRODUCER)
    except InputError:
        return False


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        names = {number: name for name, number in onnx().TensorProto.DataType.items()}
        raise ValueError(f"the dtype {names.get(code, code)} is not supported")
    return DTYPES[code]


def type_of(info: Any) -> TensorType:
    """Returns the tensor type that a ValueInfoProto declares."""
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        raise ValueError(f"{info.name!r} is not a tensor of a known rank")
    dims = [d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim]
    return TensorType(dtype_of(tensor.elem_type), dims)


def array_of(tensor: Any, model_path: str) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has a negative dimension")
    if tensor.data_location == tensor.EXTERNAL:
        content = _external_bytes(tensor, math.prod(shape) * dtype.itemsize, model_path)
        return np.frombuffer(content, dtype).reshape(shape)
    try:
        return np.asarray(onnx().numpy_helper.to_array(tensor), dtype)
    except ValueError:
        raise ValueError(f"the tensor {tensor.name!r} does not fill {list(shape)}") from None


def _external_bytes(tensor: Any, length: int, model_path: str) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, folder = entries.get("location", ""), os.path.dirname(files.absolute(model_path))
    path = files.join(folder, location)
    inside = not PurePosixPath(location).is_absolute() and ".." not in PurePosixPath(location).parts
    if not files.is_remote(folder):
        real = os.path.realpath(folder)
        inside = inside and os.path.commonpath([real, os.path.realpath(path)]) == real
    if not inside:
        raise ValueError(f"the data of {tensor.name!r} is outside its folder, at {location!r}")
    if not (files.exists(path) if files.is_remote(folder) else os.path.isfile(path)):
        raise ValueError(f"its weights are in the file {location!r}, which is not beside it")
    offset = int(entries.get("offset", 0))
    if int(entries.get("length", length)) != length or not 0 <= offset <= files.size(path) - length:
        raise ValueError(f"the file {location!r} does not hold all of {tensor.name!r}")
    with files.open_ranges(path) as read:
        return read(length, offset)
