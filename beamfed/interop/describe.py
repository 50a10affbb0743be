"""Describes a model's inputs, outputs, weights and operators as JSON."""

from collections import Counter
from typing import Any

from beamfed.interop.saved import SavedModel
from beamfed.interop.tflite import reader
from beamfed.interop.tflite.flatbuffer import FileTensor, parse
from beamfed.interop.tflite.program import quantization_of


def saved_model(saved: SavedModel) -> dict[str, Any]:
    def described(name: str, value: Any) -> dict[str, Any]:
        shape = None if value.shape is None else list(value.shape)
        return {"name": name, "dtype": value.dtype.name, "shape": shape}

    used = (op.type for op in saved.function.walk() if op.type != "Const")
    return {
        "inputs": list(map(described, saved.inputs, saved.input_types)),
        "outputs": list(map(described, saved.outputs, saved.function.results)),
        "weights": [described(*item) for item in saved.weights.items()],
        "operators": dict(Counter(used)),
        "unsupported": [],
    }


def tflite_model(content: bytes, path: str) -> dict[str, Any]:
    """Describes a `.tflite` file, even one that beamfed cannot run."""
    file = parse(content, path)
    if not (lacking := reader.unsupported(file)):
        reader.check_nodes(file, path)
    names = reader.weight_names(file)
    return {
        "inputs": [_tensor(file.tensors[number]) for number in file.inputs],
        "outputs": [_tensor(file.tensors[number]) for number in file.outputs],
        "weights": [{**_tensor(file.tensors[n]), "name": name} for n, name in names.items()],
        "operators": dict(Counter(op.name for op in file.operators)),
        "unsupported": lacking,
    }


def _tensor(tensor: FileTensor) -> dict[str, Any]:
    dtype = tensor.exotic.lower() or tensor.dtype.name
    shape = tensor.signature if tensor.value is None else tensor.shape
    found: dict[str, Any] = {"name": tensor.name, "dtype": dtype, "shape": list(shape)}
    if quantization := quantization_of(tensor):
        found["quantization"] = quantization._asdict()
    return found
