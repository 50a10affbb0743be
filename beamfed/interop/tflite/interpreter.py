"""Runs a `.tflite` file or a saved model, with the calls that TFLite's own interpreters have."""

import contextlib
import dataclasses
import enum
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import threadpoolctl

from beamfed.backends import Compiled, compile_function
from beamfed.errors import InputError
from beamfed.graph.arrays import as_array
from beamfed.graph.types import format_shape
from beamfed.interop.tflite.program import Program, TensorInfo, concrete, load_program
from beamfed.records.files import PathLike
from beamfed.records.tensors import Array


class ErrorCode(enum.Enum):
    """The kind of failure that an `InterpreterError` reports."""

    FAILED_TO_LOAD_MODEL = enum.auto()
    INVALID_TENSOR_INDEX = enum.auto()
    INVALID_SHAPE = enum.auto()
    INVALID_INPUT_BYTE_SIZE = enum.auto()
    FAILED_TO_INVOKE = enum.auto()


class InterpreterError(InputError):
    """A failure of an `Interpreter`. Its attribute `code` is an `ErrorCode`."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[1])


@dataclass(frozen=True)
class InterpreterOptions:
    """Settings for an `Interpreter`.

    Args:
      num_threads: The most threads that a matrix product may use. By default it uses every core.
    """

    num_threads: int | None = None

    def __post_init__(self) -> None:
        if self.num_threads is not None and self.num_threads < 1:
            raise InputError(f"num_threads is {self.num_threads}. Give at least 1, or None.")


class Interpreter:
    """Runs a model on NumPy arrays, without TensorFlow. Use it from one thread at a time.

    The constructor does not raise. If the model cannot be loaded, `input_tensor_count` and
    `output_tensor_count` are 0, and every method raises an `InterpreterError` with the code
    `FAILED_TO_LOAD_MODEL` and the cause.

    Args:
      model_path: A `.tflite` file, an exported `.npz` file, or a run's folder.
      options: Settings, such as the number of threads.
    """

    def __init__(self, model_path: PathLike, options: InterpreterOptions | None = None) -> None:
        self.options = options or InterpreterOptions()
        self._failure = ""
        self._inputs: list[TensorInfo] = []
        self._outputs: list[TensorInfo] = []
        self._data: dict[int, Array] = {}
        self._results: list[Array] | None = None
        self._compiled: Compiled | None = None
        try:
            self._program: Program = load_program(os.fspath(model_path))
        except (OSError, ValueError) as error:
            self._failure = str(error)
            return
        self._inputs, self._outputs = list(self._program.inputs), list(self._program.outputs)
        # We cache a few compiled shapes, because a loop over data alternates between batch sizes.
        self._prepared = functools.lru_cache(4)(functools.partial(_prepare, self._program))

    @property
    def input_tensor_count(self) -> int:
        """The number of the model's inputs, or 0 if it could not be loaded."""
        return len(self._inputs)

    @property
    def output_tensor_count(self) -> int:
        """The number of the model's outputs, or 0 if it could not be loaded."""
        return len(self._outputs)

    def input_tensor(self, index: int) -> TensorInfo:
        """Returns an input's `name`, `dtype`, `shape`, `byte_size` and `quantization`."""
        return self._find(self._inputs, index, "input")

    def output_tensor(self, index: int) -> TensorInfo:
        """Returns an output's `name`, `dtype`, `shape`, `byte_size` and `quantization`.

        After an input is resized, the next `allocate_tensors` updates the shape.
        """
        return self._find(self._outputs, index, "output")

    def resize_input_tensor(self, index: int, shape: Sequence[int]) -> None:
        """Sets an input's shape. Call `allocate_tensors` again before the next `invoke`.

        If the shape changes, any data that was copied to the input is dropped.
        """
        tensor, dims = self.input_tensor(index), tuple(shape)
        if not dims or not all(isinstance(d, int | np.integer) and d >= 1 for d in dims):
            raise InterpreterError(
                ErrorCode.INVALID_SHAPE,
                f"The input {tensor.name!r} cannot take the shape {format_shape(dims)}. "
                "A shape has one or more dimensions, each a whole number of at least 1.",
            )
        if dims != tensor.shape:
            self._inputs[index] = dataclasses.replace(tensor, shape=tuple(map(int, dims)))
            self._data.pop(index, None)
        self._compiled = self._results = None

    def allocate_tensors(self) -> None:
        """Compiles the model for the inputs' present shapes."""
        self._check_loaded()
        shapes = tuple(tensor.shape for tensor in self._inputs)
        try:
            self._compiled, found = self._prepared(shapes)
        except (IndexError, TypeError, ValueError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise InterpreterError(
                ErrorCode.INVALID_SHAPE,
                f"The model cannot take the shape {', '.join(map(format_shape, shapes))}: {cause}.",
            ) from None
        self._set_output_shapes(found)

    def copy_data(self, data: Any, index: int) -> None:
        """Sets an input from its bytes, or from an array or list of its dtype and size."""
        tensor = self.input_tensor(index)
        is_raw = isinstance(data, bytes | bytearray | memoryview)
        content = bytes(data) if is_raw else _as_input(data, tensor).tobytes()
        if len(content) != tensor.byte_size:
            raise InterpreterError(
                ErrorCode.INVALID_INPUT_BYTE_SIZE,
                f"The input {tensor.name!r} is {tensor.dtype}{format_shape(tensor.shape)}, which "
                f"is {tensor.byte_size} bytes, and the data has {len(content)}. Resize it first.",
            )
        self._data[index] = np.frombuffer(content, tensor.dtype).reshape(tensor.shape)

    def invoke(self) -> None:
        """Runs the model. An input that was never set is zero."""
        self._check_loaded()
        if self._compiled is None:
            raise InterpreterError(
                ErrorCode.FAILED_TO_INVOKE,
                "Call allocate_tensors() before invoke(), and again after each resize.",
            )
        self._results = None
        try:
            arrays = [
                self._data[i] if i in self._data else np.zeros(t.shape, t.dtype)
                for i, t in enumerate(self._inputs)
            ]
            with _limit_threads(self.options.num_threads):
                self._results = [np.asarray(result) for result in self._compiled(*arrays)]
        except (MemoryError, ValueError) as error:
            raise InterpreterError(
                ErrorCode.FAILED_TO_INVOKE, f"The model failed in {error}"
            ) from None
        self._set_output_shapes([result.shape for result in self._results])

    def output_data(self, index: int) -> bytes:
        """Returns the bytes of an output of the last `invoke`."""
        self.output_tensor(index)
        if self._results is None:
            raise InterpreterError(ErrorCode.FAILED_TO_INVOKE, "Call invoke() to get an output.")
        return self._results[index].tobytes()

    def run(self, *arrays: Any) -> list[Array]:
        """Runs the model on one array for each input, and returns every output as a new array.

        It does all the separate steps: it resizes the inputs, copies the data, allocates and
        invokes.
        """
        self._check_loaded()
        if len(arrays) != len(self._inputs):
            names = ", ".join(repr(tensor.name) for tensor in self._inputs)
            raise InterpreterError(
                ErrorCode.INVALID_TENSOR_INDEX,
                f"The model takes {len(self._inputs)} inputs ({names}), and got {len(arrays)}.",
            )
        for index, array in enumerate(list(map(_as_input, arrays, self._inputs))):
            if array.shape != self._inputs[index].shape:
                self.resize_input_tensor(index, array.shape)
            self.copy_data(array, index)
        self.allocate_tensors()
        self.invoke()
        return [np.array(result, order="C") for result in self._results or ()]

    def _set_output_shapes(self, shapes: Sequence[tuple[int, ...]]) -> None:
        pairs = zip(self._outputs, shapes, strict=True)
        self._outputs = [dataclasses.replace(tensor, shape=shape) for tensor, shape in pairs]

    def _find(self, tensors: list[TensorInfo], index: int, side: str) -> TensorInfo:
        self._check_loaded()
        if not 0 <= index < len(tensors):
            raise InterpreterError(
                ErrorCode.INVALID_TENSOR_INDEX,
                f"There is no {side} {index}: the model has {len(tensors)}, counted from 0.",
            )
        return tensors[index]

    def _check_loaded(self) -> None:
        if self._failure:
            raise InterpreterError(ErrorCode.FAILED_TO_LOAD_MODEL, self._failure)


def _prepare(
    program: Program, shapes: tuple[tuple[int, ...], ...]
) -> tuple[Compiled, list[tuple[int, ...]]]:
    function = program.trace(shapes)
    return compile_function(function), [concrete(value.shape) for value in function.results]


def _as_input(data: Any, tensor: TensorInfo) -> Array:
    """Returns the data as an array of the input's dtype.

    An array of another dtype is refused, because converting it silently could hide that the caller
    forgot to quantize it.
    """
    if not hasattr(data, "dtype"):
        with contextlib.suppress(TypeError, ValueError):
            return as_array(data, tensor.dtype)
    elif data.dtype == tensor.dtype:
        return np.asarray(data)
    found = getattr(data, "dtype", f"a {type(data).__name__} of other values")
    raise InterpreterError(
        ErrorCode.INVALID_INPUT_BYTE_SIZE,
        f"The input {tensor.name!r} takes {tensor.dtype}, and got {found}. "
        f"Give it an array of {tensor.dtype}.",
    )


@functools.cache
def _thread_pools() -> Any:
    return threadpoolctl.ThreadpoolController()


def _limit_threads(count: int | None) -> Any:
    return contextlib.nullcontext() if count is None else _thread_pools().limit(limits=count)
