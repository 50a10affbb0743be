"""Collects the tensors and operators of a `.tflite` file."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from beamfed.graph.core import Output, Value, constant_of
from beamfed.graph.types import TensorType
from beamfed.interop.tflite.flatbuffer import FileOperator, FileTensor
from beamfed.interop.tflite.program import concrete
from beamfed.records.tensors import Array


class Slot(int):
    """The index of a tensor in the file. The type tells it apart from an integer constant."""


class Emitter:
    def __init__(self) -> None:
        self.tensors: list[FileTensor] = []
        self.operators: list[FileOperator] = []
        self.slots: dict[Output, Slot] = {}
        self._constants: dict[Hashable, Slot] = {}

    def tensor(self, like: Any, name: str = "", value: Array | None = None) -> Slot:
        """Adds a tensor with the dtype and shape of `like`, and returns its slot."""
        signature = TensorType(like.dtype, like.shape).dims
        name = name or f"{'tensor' if value is None else 'constant'}_{len(self.tensors)}"
        self.tensors.append(FileTensor(name, like.dtype, concrete(signature), signature, value))
        return Slot(len(self.tensors) - 1)

    def slot(self, value: Value) -> Slot:
        """Returns the slot of a graph value, an array, or Python ints (stored as int32)."""
        if isinstance(value, Slot):
            return value
        if isinstance(value, Output) and value in self.slots:
            return self.slots[value]
        array = constant_of(value)
        assert array is not None
        # Equal constants are stored once, because an unrolled loop uses its weights at every step.
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.tensor(array, value=array)
        return self._constants[key]

    def emit(
        self, name: str, inputs: Sequence[Value], like: Any, table: str = "", **options: Any
    ) -> Slot:
        """Adds an operator whose one output has the dtype and shape of `like`."""
        return self.emit_many(name, inputs, [like], table, **options)[0]

    def emit_many(
        self, name: str, inputs: Sequence[Value], like: Sequence[Any], table: str, **options: Any
    ) -> list[Slot]:
        numbers = tuple(int(self.slot(value)) for value in inputs)
        outputs = [self.tensor(value) for value in like]
        table = table and f"{table}Options"
        self.operators.append(FileOperator(name, numbers, tuple(map(int, outputs)), table, options))
        return outputs

    def shape(self, dims: Sequence[Value]) -> Slot:
        """Returns the slot of a shape, whose dimensions may be known only at run time."""
        if not any(isinstance(d, Output | Slot) for d in dims):
            return self.slot(np.array(dims, np.int32))
        scalar, vector = TensorType(np.int32), TensorType(np.int32, [len(dims)])
        parts = [
            self.emit("CAST", [d], scalar) if isinstance(d, Output) and d.dtype != np.int32 else d
            for d in dims
        ]
        return self.emit("PACK", parts, vector, "Pack", ValuesCount=len(dims))
