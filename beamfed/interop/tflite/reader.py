"""Reads a `.tflite` model into the op graph.

The graph is traced for given input shapes, so the file's computations on shapes fold into
constants. When an input is resized, the graph is traced again.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from beamfed.errors import InputError
from beamfed.graph.core import Value
from beamfed.graph.serialization import refusing_damage
from beamfed.graph.tracing import trace_flat, type_of
from beamfed.graph.types import TensorType, tensor_within
from beamfed.interop.saved import SavedModel
from beamfed.interop.tflite import quantization
from beamfed.interop.tflite.flatbuffer import FileOperator, ModelFile, parse
from beamfed.interop.tflite.operators import OPERATORS, Node
from beamfed.interop.tflite.operators.arithmetic import ACTIVATIONS
from beamfed.records.tensors import Array

# A file's declared sizes can be stale, so a result may exceed its declared size by this much.
_SPARE_FACTOR, _SPARE_ELEMENTS = 16, 2**22

# For each kind of layer, the names for the layer and its inputs, from which weights are named.
_LAYERS = {
    "CONV_2D": ("conv", ("input", "kernel", "bias")),
    "DEPTHWISE_CONV_2D": ("depthwise", ("input", "kernel", "bias")),
    "TRANSPOSE_CONV": ("transpose_conv", ("shape", "kernel", "input", "bias")),
    "FULLY_CONNECTED": ("dense", ("input", "kernel", "bias")),
    "EMBEDDING_LOOKUP": ("embedding", ("ids", "table")),
    "GATHER": ("embedding", ("table", "ids")),
}


class NodeError(ValueError):
    """A node cannot take its inputs."""


def unsupported(file: ModelFile) -> list[str]:
    """Returns the operators and kinds of tensor in the file that beamfed cannot run."""
    kinds = {f"{tensor.exotic} tensors" for tensor in file.tensors if tensor.exotic}
    return sorted({op.name for op in file.operators} - OPERATORS.keys()) + sorted(kinds)


def parse_supported(content: bytes, path: str) -> ModelFile:
    file = parse(content, path)
    if lacking := unsupported(file):
        raise InputError(
            f"{path} needs what beamfed does not support: {', '.join(lacking)}. "
            "docs/models.md lists the operators that it does."
        )
    return file


def check_nodes(file: ModelFile, path: str) -> None:
    """Raises an error if a node of the model cannot take its inputs."""
    with refusing_damage(path):
        try:
            translate(file, path)
        except NodeError:
            # A free height or width is stored as 1, which may be too small until it is resized.
            if not any(None in file.tensors[number].signature[1:] for number in file.inputs):
                raise


def real_model(content: bytes, path: str) -> SavedModel:
    """Returns the model at its file's shapes, with floats for quantized inputs and outputs."""
    file = parse_supported(content, path)
    with refusing_damage(path):
        return translate(file, path, real=True)


def float_model(content: bytes, path: str) -> SavedModel:
    """Returns the model at its file's shapes, for training.

    A quantized model is refused, because rounding has no gradient.
    """
    file = parse_supported(content, path)
    if any(map(quantization.grid_of, file.tensors)):
        raise InputError(f"{path} is quantized, and cannot be trained. Give its float version.")
    with refusing_damage(path):
        return translate(file, path)


def translate(
    file: ModelFile, path: str, shapes: Sequence[Sequence[int]] | None = None, real: bool = False
) -> SavedModel:
    """Traces the file's graph.

    Args:
      shapes: The shapes of the inputs. If None, the file's own shapes are used, and each result is
        checked against the size that the file declares for it.
      real: Whether the model takes and gives floats in place of quantized integers.
    """
    names = weight_names(file)
    constants = _constants(file)
    weights = {name: constants[number] for number, name in names.items()}
    inputs, outputs = ([file.tensors[i] for i in side] for side in (file.inputs, file.outputs))

    def run(*leaves: Value) -> list[Value]:
        values = {**constants, **dict(zip(names, leaves, strict=False))}
        for number, tensor, x in zip(file.inputs, inputs, leaves[len(names) :], strict=True):
            x = x if real else quantization.dequantize(x, tensor)
            values[number] = quantization.rounded(x, tensor) if real or not tensor.grid else x
        for position, op in enumerate(file.operators):
            try:
                results = _apply(file, op, values, bounded=shapes is None)
            except NotImplementedError as error:
                where = _describe_node(file, position)
                raise InputError(f"{path}: beamfed does not support {where}: {error}.") from None
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                cause = str(error).partition("\n")[0]
                raise NodeError(f"{_describe_node(file, position)}: {cause}") from None
            values.update(zip(op.outputs, results, strict=True))
        if not values.keys() >= set(file.outputs):
            raise ValueError("nothing computes one of its outputs")
        found = [values[number] for number in file.outputs]
        return found if real else list(map(quantization.quantize, found, outputs))

    types = [TensorType(w.dtype, w.shape) for w in weights.values()]
    for tensor, shape in zip(inputs, shapes or [t.shape for t in inputs], strict=True):
        is_real = real and quantization.grid_of(tensor)
        types.append(TensorType(np.float32 if is_real else tensor.dtype, shape))
    labels = (tuple(t.name for t in side) for side in (inputs, outputs))
    return SavedModel(trace_flat(run, types), weights, next(labels), next(labels), {})


def weight_names(file: ModelFile) -> dict[int, str]:
    """Returns a name such as `conv1/kernel` for each weight, by the index of its tensor.

    We do not use the file's own names, which come from a converter and are often like
    `arith.constant3` or a whole line long. The weights are the float or quantized constants, except
    for scalars such as an epsilon or an exponent.
    """
    origins = {op.outputs[0]: op.inputs[0] for op in file.operators if _only_widens(op)}
    names: dict[int, str] = {}
    layers: Counter[str] = Counter()
    for op in file.operators:
        kind, roles = _LAYERS.get(op.name, (op.name.lower(), ()))
        numbers = () if _only_widens(op) else [origins.get(i, i) for i in op.inputs]
        new = {n: at for at, n in enumerate(numbers) if n not in names and _is_weight(file, n)}
        layers[kind] += bool(new)
        for number, at in new.items():
            role = roles[at] if at < len(roles) else f"input{at}"
            names[number] = f"{kind}{layers[kind]}/{role}"
    return {number: name for number, name in names.items() if number not in file.inputs}


def _only_widens(op: FileOperator) -> bool:
    return op.name == "DEQUANTIZE" and len(op.inputs) == len(op.outputs) == 1


def _is_weight(file: ModelFile, number: int) -> bool:
    tensor = file.tensors[number]
    is_real = tensor.dtype.kind == "f" or tensor.grid is not None
    return number >= 0 and tensor.value is not None and is_real and tensor.shape != ()


@np.errstate(all="ignore")
def _constants(file: ModelFile) -> dict[int, Array]:
    return {
        number: quantization.dequantize(t.value, t) if t.grid else quantization.rounded(t.value, t)
        for number, t in enumerate(file.tensors)
        if t.value is not None
    }


def _apply(
    file: ModelFile, op: FileOperator, values: dict[int, Value], bounded: bool
) -> list[Value]:
    if not all(number in values for number in op.inputs if number != -1):
        raise ValueError("it uses a tensor that nothing has computed")
    given = [values.get(number) for number in op.inputs]
    if op.name == "CAST":  # CAST converts the stored integers, and ignores their quantization.
        given = [quantization.quantize(given[0], file.tensors[op.inputs[0]])]
    present = [value for value in given if value is not None]
    node = Node(op, given, _most_elements(file, *op.inputs, *op.outputs) if bounded else math.inf)

    def compute(*leaves: Value) -> list[Value]:
        remaining = iter(leaves)
        found = OPERATORS[op.name](node, *(None if v is None else next(remaining) for v in given))
        results = found if isinstance(found, list) else [found]
        if len(results) != len(op.outputs):
            raise ValueError(f"it gives {len(results)} results, not {len(op.outputs)}")
        if (activation := ACTIVATIONS.get(node["FusedActivationFunction"])) is None:
            raise NotImplementedError("its fused activation is of an unknown kind")
        return [
            quantization.rounded(activation(y), file.tensors[number], op.name == "AVERAGE_POOL_2D")
            for y, number in zip(results, op.outputs, strict=True)
        ]

    # We trace the node alone first, to check the sizes before any constant is folded.
    function = trace_flat(compute, [type_of(value) for value in present])
    for inner in function.operations:
        for output in inner.outputs:
            node.reserve(tensor_within(output.type).size or 0)
    for number, result in zip(op.outputs, function.results, strict=True):
        declared = file.tensors[number].signature
        if bounded and declared and None not in declared[1:]:
            own = dataclasses.replace(node, most_elements=_most_elements(file, number))
            own.reserve(tensor_within(result.type).size or 0)
    return function.inline(*present)


def _most_elements(file: ModelFile, *numbers: int) -> int:
    declared = max(math.prod(file.tensors[number].shape) for number in numbers if number != -1)
    return _SPARE_FACTOR * declared + _SPARE_ELEMENTS


def _describe_node(file: ModelFile, position: int) -> str:
    op = file.operators[position]
    name = f" {file.tensors[op.outputs[0]].name[-80:]!r}" if op.outputs else ""
    return f"node {position} ({op.name}{name})"
