"""Parses a `.tflite` file into plain values, and serializes them back.

Nothing here knows what an operator means.
"""

import functools
import math
import struct
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tflite

from beamfed.errors import InputError
from beamfed.graph.serialization import refusing_damage
from beamfed.records.tensors import Array, DType

IDENTIFIER = b"TFL3"
_DESCRIPTION = "beamfed"
_DEFAULT_SIGNATURE = "serving_default"
_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # The runtime's vector instructions need constants aligned to this many bytes.
_LAST_SHORT_CODE = 127
_BUILTIN_CODE_SLOT = 10
_MOST_AXES = 16
_MOST_BYTES = 2**31 - 1


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_TYPES = _names(tflite.TensorType)
_NUMERIC = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"
_DTYPES = {getattr(tflite.TensorType, name.upper()): np.dtype(name) for name in _NUMERIC.split()}


class Grid(NamedTuple):
    """A tensor's quantization: an integer q stands for (q - zero_point) * scale.

    Both arrays broadcast against the tensor.
    """

    scale: Array
    zero_point: Array


@dataclass(frozen=True)
class FileTensor:
    """A tensor as the file declares it.

    `shape` is its shape before any resize. In `signature`, None marks a dimension that may change.
    """

    name: str
    dtype: DType
    shape: tuple[int, ...]
    signature: tuple[int | None, ...]
    value: Array | None = None
    grid: Grid | None = None
    exotic: str = ""  # its kind, such as "SPARSE", if it is not a plain numeric tensor


@dataclass(frozen=True)
class FileOperator:
    """An operator as the file declares it.

    Its inputs and outputs are indices of tensors. The index -1 marks an optional input that is left
    out.
    """

    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    table: str = ""  # the schema's name for the table of its options
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelFile:
    tensors: Sequence[FileTensor]
    operators: Sequence[FileOperator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


def parse(content: bytes, path: str) -> ModelFile:
    """Returns the file's main graph. The file's size bounds the time and memory that this takes."""
    if content[4:8] != IDENTIFIER:
        raise InputError(f"{path} is not a model: it is neither a .tflite file nor a saved .npz.")
    with refusing_damage(path), np.errstate(all="ignore"):
        try:
            return _Parser(content).model_file()
        except struct.error:
            raise ValueError("it is cut short, or points outside itself") from None


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._model = tflite.Model.GetRootAs(content)
        # Tables may share their parts, so a small file could expand without limit. We therefore
        # count the bytes that we read against an allowance.
        self._allowance = 16 * len(content) + 2**24

    def model_file(self) -> ModelFile:
        if (version := self._model.Version()) != _SCHEMA_VERSION:
            raise ValueError(f"its schema version is {version}, not {_SCHEMA_VERSION}")
        graph = self._item(self._model, "Subgraphs", self._main_subgraph())
        tensors = [self._tensor(t) for t in self._items(graph, "Tensors")]
        codes = [self._operator_name(c) for c in self._items(self._model, "OperatorCodes")]
        operators = [self._operator(op, codes) for op in self._items(graph, "Operators")]
        inputs, outputs = self._numbers(graph, "Inputs"), self._numbers(graph, "Outputs")
        used = [*inputs, *outputs]
        for op in operators:
            used += [*op.outputs, *(i for i in op.inputs if i != -1)]
        if not outputs or not all(0 <= i < len(tensors) for i in used):
            raise ValueError("it has no output, or uses a tensor that it does not have")
        return ModelFile(tensors, operators, inputs, outputs)

    def _main_subgraph(self) -> int:
        """Returns the subgraph index of the default or the only signature, and otherwise 0."""
        signatures = list(self._items(self._model, "SignatureDefs"))
        for signature in signatures:
            if self._text(signature.SignatureKey()) == _DEFAULT_SIGNATURE or len(signatures) == 1:
                return int(signature.SubgraphIndex())
        return 0

    def _tensor(self, tensor: Any) -> FileTensor:
        name = self._text(tensor.Name())
        if tensor.Sparsity() or tensor.Type() not in _DTYPES:
            kind = "SPARSE" if tensor.Sparsity() else _TYPES.get(tensor.Type(), "UNKNOWN")
            return FileTensor(name, np.dtype(object), (), (), exotic=kind)
        dtype, shape = _DTYPES[tensor.Type()], self._numbers(tensor, "Shape")
        if len(shape) > _MOST_AXES or min(shape, default=0) < 0:
            raise ValueError(f"the tensor {name!r} has an impossible shape")
        size = math.prod(shape) * dtype.itemsize
        if size > _MOST_BYTES:
            raise ValueError(f"the tensor {name!r} would take {size:,} bytes")
        marks = self._numbers(tensor, "ShapeSignature")
        marks = marks if len(marks) == len(shape) else shape
        signature = tuple(None if mark < 0 else d for mark, d in zip(marks, shape, strict=True))
        data, value = self._data(tensor.Buffer()), None
        if data or not size:
            if len(data) < size:
                raise ValueError(f"the tensor {name!r} has {len(data)} of its {size} bytes")
            value = np.frombuffer(data, dtype, math.prod(shape)).reshape(shape).copy()
            value = value.view(np.uint8).astype(bool) if dtype == np.bool_ else value
            value.flags.writeable = False
        grid = self._grid(tensor.Quantization(), shape) if dtype.kind in "iu" else None
        return FileTensor(name, dtype, shape, signature, value, grid)

    def _data(self, number: int) -> memoryview:
        if number == 0:
            return memoryview(b"")
        buffer = self._item(self._model, "Buffers", number)
        if buffer.Offset() > 1:  # A large model keeps its constants after the tables.
            data = memoryview(self._content)[buffer.Offset() : buffer.Offset() + buffer.Size()]
            if len(data) < buffer.Size():
                raise struct.error
            self._spend(len(data))
            return data
        return self._vector(buffer, "Data").data

    def _grid(self, quantization: Any, shape: tuple[int, ...]) -> Grid | None:
        scale = self._vector(quantization, "Scale") if quantization else np.zeros(0)
        if not scale.any():
            return None
        zero_point = self._vector(quantization, "ZeroPoint")
        if not (np.isfinite(scale) & (scale >= 0)).all() or zero_point.size not in (1, scale.size):
            raise ValueError("a tensor's quantization is impossible")
        dims: tuple[int, ...] = ()
        if scale.size > 1:
            # Old converters record the filter's axis for a bias, which has only axis 0.
            axis = quantization.QuantizedDimension() if len(shape) > 1 else 0
            if not 0 <= axis < len(shape) or shape[axis] != scale.size:
                raise ValueError("a tensor's scales do not fit its shape")
            dims = (-1, *[1] * (len(shape) - axis - 1))
        parts = np.broadcast_arrays(scale, zero_point)
        return Grid(*(part.astype(np.float32).reshape(dims) for part in parts))

    def _operator_name(self, code: Any) -> str:
        # The package's own accessor ignores the new field for small codes.
        new = code._tab.GetSlot(_BUILTIN_CODE_SLOT, 0, flatbuffers.number_types.Int32Flags)
        number = max(new, code.DeprecatedBuiltinCode())
        if number == tflite.BuiltinOperator.CUSTOM:
            return f"custom operator {self._text(code.CustomCode())!r}"
        return _OPERATORS.get(number, f"operator number {number}")

    def _operator(self, op: Any, codes: list[str]) -> FileOperator:
        if op.OpcodeIndex() >= len(codes):
            raise ValueError("an operator has no code")
        table, options = _OPTIONS.get(op.BuiltinOptionsType(), "NONE"), {}
        if table != "NONE" and (place := op.BuiltinOptions()):
            reader = getattr(tflite, table)()
            reader.Init(place.Bytes, place.Pos)
            for name in _fields(table):
                is_vector = hasattr(reader, f"{name}AsNumpy")
                value = self._numbers(reader, name) if is_vector else getattr(reader, name)()
                options[name] = self._text(value) if isinstance(value, bytes) else value
        inputs, outputs = self._numbers(op, "Inputs"), self._numbers(op, "Outputs")
        return FileOperator(codes[op.OpcodeIndex()], inputs, outputs, table, options)

    def _items(self, table: Any, name: str) -> Iterable[Any]:
        count = getattr(table, f"{name}Length")()
        if 4 * count > len(self._content):
            raise struct.error
        self._spend(64 * count)
        return map(getattr(table, name), range(count))

    def _item(self, table: Any, name: str, number: int) -> Any:
        if number >= getattr(table, f"{name}Length")():
            raise ValueError(f"it lacks one of its {name.lower()}")
        return getattr(table, name)(number)

    def _vector(self, table: Any, name: str) -> Array:
        if not getattr(table, f"{name}Length")():
            return np.zeros(0, np.uint8)
        try:
            vector: Array = getattr(table, f"{name}AsNumpy")()
        except ValueError:
            raise struct.error from None
        self._spend(vector.nbytes)
        return vector

    def _numbers(self, table: Any, name: str) -> tuple[int, ...]:
        return tuple(self._vector(table, name).tolist())

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"")[:1000].decode(errors="replace")

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError("its tables claim far more data than it holds")


@functools.cache
def _fields(table: str) -> list[str]:
    prefix = f"{table}Add"
    names = vars(sys.modules[f"tflite.{table}"])
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def serialize(model: ModelFile) -> bytes:
    if sum(t.value.nbytes for t in model.tensors if t.value is not None) > _MOST_BYTES - 2**24:
        raise InputError("The model is too large for a .tflite file's 2 GB. Export it as .npz.")
    out = _Builder()
    buffers, tensors = [out.table("Buffer")], []
    for tensor in model.tensors:
        if tensor.value is not None:
            buffers.append(out.table("Buffer", Data=out.aligned(tensor.value.tobytes())))
        tensors.append(out.tensor(tensor, 0 if tensor.value is None else len(buffers) - 1))
    names = list(dict.fromkeys(op.name for op in model.operators))
    graph = out.table(
        "SubGraph",
        Name="main",
        Tensors=tensors,
        Inputs=model.inputs,
        Outputs=model.outputs,
        Operators=[out.operator(op, names.index(op.name)) for op in model.operators],
    )

    def by_name(numbers: Sequence[int]) -> list[int]:
        return [out.table("TensorMap", Name=model.tensors[i].name, TensorIndex=i) for i in numbers]

    signature = out.table(
        "SignatureDef",
        SignatureKey=_DEFAULT_SIGNATURE,
        Inputs=by_name(model.inputs),
        Outputs=by_name(model.outputs),
    )
    root = out.table(
        "Model",
        Version=_SCHEMA_VERSION,
        Description=_DESCRIPTION,
        OperatorCodes=[out.operator_code(name) for name in names],
        Subgraphs=[graph],
        Buffers=buffers,
        SignatureDefs=[signature],
    )
    out.Finish(root, IDENTIFIER)
    return bytes(out.Output())


def is_ours(content: bytes) -> bool:
    if content[4:8] != IDENTIFIER:
        return False
    try:
        return bool(tflite.Model.GetRootAs(content).Description() == _DESCRIPTION.encode())
    except (TypeError, struct.error):
        return False


class _Builder(flatbuffers.Builder):
    def table(self, kind: str, **fields: Any) -> int:
        """Writes a table. A tuple becomes a vector of int32, and a list a vector of tables."""
        ready = {name: self._stored(value) for name, value in fields.items()}
        getattr(tflite, f"{kind}Start")(self)
        for name, value in ready.items():
            getattr(tflite, f"{kind}Add{name}")(self, value)
        return int(getattr(tflite, f"{kind}End")(self))

    def aligned(self, data: bytes) -> int:
        self.Prep(_ALIGNMENT, len(data))
        return int(self.CreateByteVector(data))

    def tensor(self, tensor: FileTensor, buffer: int) -> int:
        fields: dict[str, Any] = {"Name": tensor.name, "Shape": tensor.shape, "Buffer": buffer}
        if None in tensor.signature:
            fields["ShapeSignature"] = tuple(-1 if d is None else d for d in tensor.signature)
        if tensor.grid:
            axes = tensor.grid.scale.ndim
            fields["Quantization"] = self.table(
                "QuantizationParameters",
                Scale=np.ravel(tensor.grid.scale).astype(np.float32),
                ZeroPoint=np.ravel(tensor.grid.zero_point).astype(np.int64),
                QuantizedDimension=len(tensor.shape) - axes if axes else 0,
            )
        return self.table("Tensor", Type=type_code(tensor.dtype), HasRank=True, **fields)

    def operator(self, op: FileOperator, code: int) -> int:
        fields: dict[str, Any] = {"OpcodeIndex": code, "Inputs": op.inputs, "Outputs": op.outputs}
        if op.table not in ("", "NONE"):
            fields["BuiltinOptionsType"] = getattr(tflite.BuiltinOptions, op.table)
            fields["BuiltinOptions"] = self.table(op.table, **op.options)
        return self.table("Operator", **fields)

    def operator_code(self, name: str) -> int:
        code = getattr(tflite.BuiltinOperator, name)
        return self.table(
            "OperatorCode",
            BuiltinCode=code,
            DeprecatedBuiltinCode=min(code, _LAST_SHORT_CODE),
            # The runtime has no version 1 of BROADCAST_TO.
            Version=2 if name == "BROADCAST_TO" else 1,
        )

    def _stored(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.CreateString(value, errors="replace")
        if isinstance(value, tuple | np.ndarray):
            return self.CreateNumpyVector(np.asarray(value, getattr(value, "dtype", np.int32)))
        if isinstance(value, list):
            self.StartVector(4, len(value), 4)
            for offset in reversed(value):
                self.PrependUOffsetTRelative(offset)
            return self.EndVector()
        return value


def type_code(dtype: DType) -> int:
    return int(getattr(tflite.TensorType, dtype.name.upper()))
