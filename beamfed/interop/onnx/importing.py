"""Reads ONNX files as models to run or to train."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from beamfed.errors import InputError
from beamfed.graph.core import Value
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import TensorType
from beamfed.interop.batching import with_free_batch
from beamfed.interop.layers import MAX_ELEMENTS
from beamfed.interop.onnx import file as onnx_file
from beamfed.interop.onnx.graph import GraphTracer, all_nodes, elements, operator_name
from beamfed.interop.onnx.operators import IMPORTERS
from beamfed.interop.onnx.operators.registry import OPSETS
from beamfed.interop.saved import SavedModel
from beamfed.records.tensors import Array


def load_onnx(path: str | os.PathLike[str]) -> SavedModel:
    """Reads the file as a model for any batch size, with its float32 initializers as weights."""
    return load_with_statistics(os.fspath(path))[0]


def load_with_statistics(path: str) -> tuple[SavedModel, set[str]]:
    """Reads the file like `load_onnx`, and also returns the names of its statistics.

    These are the running means and variances of batch normalization, which training must not
    change.
    """
    model = onnx_file.read_model(path)
    if unknown := {operator_name(node) for node in all_nodes(model.graph)} - IMPORTERS.keys():
        raise InputError(
            f"{path} uses operators that beamfed cannot import: "
            f"{', '.join(ascii(name)[1:-1] for name in sorted(unknown))}. "
            "Export the model without them; docs/interop.md lists those that it can."
        )
    try:
        saved = with_free_batch(convert(model, path))
        return saved, _statistics(model.graph)
    except (IndexError, OSError, TypeError, ValueError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise InputError(
            f"Cannot load {path}: {reason}. "
            "Either the file is damaged, or it needs more than docs/interop.md lists."
        ) from None


def convert(model: Any, path: str) -> SavedModel:
    """Converts a ModelProto to a saved model. External data is looked for beside `path`.

    This changes the proto, so that each weight has an initializer of its own.
    """
    graph = model.graph
    opset = max((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), default=0)
    if opset not in OPSETS:
        raise ValueError(f"it has opset {opset}, and beamfed reads {OPSETS[0]} to {OPSETS[-1]}")
    if not all(isinstance(v.name, str) for v in (*graph.initializer, *graph.input, *graph.output)):
        raise ValueError("a name in it is not UTF-8")
    _separate_equal_tensors(graph)
    stored = {tensor.name: onnx_file.array_of(tensor, path) for tensor in graph.initializer}
    settings = _inputs_named(graph, lambda importer: importer.fixed + importer.sizes)
    weights = {name: a for name, a in stored.items() if name not in settings and _is_weight(a)}
    inputs = {info.name: onnx_file.type_of(info) for info in graph.input if info.name not in stored}

    _check_size(inputs.values())

    def run(*values: Value) -> list[Value]:
        given = {**stored, **dict(zip([*weights, *inputs], values, strict=True))}
        return GraphTracer(path, opset).run(graph, given)

    types = [*(TensorType(w.dtype, w.shape) for w in weights.values()), *inputs.values()]
    function = trace_flat(run, types)
    _check_size(v for op in function.walk() if op.definition.memory == "new" for v in op.outputs)
    outputs = tuple(info.name for info in graph.output)
    return SavedModel(function, weights, tuple(inputs), outputs, _metadata(model))


def _separate_equal_tensors(graph: Any) -> None:
    """Turns each `Identity` of an initializer into an initializer of its own.

    PyTorch's older exporter stores equal tensors once, such as the scales of two fresh layer
    norms, and gives the others their names through `Identity`. They must train apart. A weight
    that is really shared has one name, which several nodes read.
    """
    tensors = {t.name: t for t in graph.initializer if t.data_type == t.FLOAT and t.dims}
    readers = Counter(name for node in all_nodes(graph) for name in node.input)
    outputs = {info.name for info in graph.output}
    copies: dict[int, tuple[str, Any]] = {}
    for position, node in enumerate(graph.node):
        if operator_name(node) == "Identity" and len(node.input) == len(node.output) == 1:
            (source,), (name,) = node.input, node.output
            if source in tensors and readers[source] > 1 and name not in outputs:
                readers[source] -= 1  # Its last reader keeps the original.
                tensors[name] = tensors[source]
                copies[position] = name, tensors[source]
    if sum(math.prod(map(abs, tensor.dims)) for _, tensor in copies.values()) > MAX_ELEMENTS:
        raise ValueError(f"its copies of weights have over {MAX_ELEMENTS:,} elements")
    for name, tensor in copies.values():
        graph.initializer.append(tensor)
        graph.initializer[-1].name = name
    for position in reversed(copies):
        del graph.node[position]


def _check_size(values: Iterable[Any]) -> None:
    if sum(map(elements, values)) > MAX_ELEMENTS:
        raise ValueError(f"one pass through it would hold over {MAX_ELEMENTS:,} values")


def _is_weight(array: Array) -> bool:
    """Returns whether an initializer should be trained.

    Scalars are left out, because exporters store exponents and epsilons that way. So are arrays
    that are not finite, because masks hold -inf.
    """
    return bool(
        array.dtype == np.float32 and array.ndim and array.size and np.isfinite(array).all()
    )


def _inputs_named(graph: Any, parameters_of: Callable[[Any], list[str]]) -> set[str]:
    """Returns the names of the values that reach the chosen parameters of importers.

    A value counts even if it passes through Identity nodes on the way.
    """
    names: set[str] = set()
    for node in reversed(list(all_nodes(graph))):
        importer = IMPORTERS[operator_name(node)]
        wanted = parameters_of(importer)
        names |= {name for i, name in enumerate(node.input) if importer.parameter(i) in wanted}
        if node.op_type == "Identity" and not names.isdisjoint(node.output):
            names.update(node.input)
    return names


def _statistics(graph: Any) -> set[str]:
    # If the file spells out batch normalization as arithmetic, only PyTorch's names for the
    # statistics identify them.
    named = {t.name for t in graph.initializer if t.name.endswith(("running_mean", "running_var"))}
    return named | _inputs_named(graph, lambda importer: importer.statistics)


def _metadata(model: Any) -> dict[str, Any]:
    texts = {entry.key: entry.value for entry in model.metadata_props}
    try:
        found = json.loads(texts.get(onnx_file.METADATA_KEY, "{}"))
    except (ValueError, RecursionError):
        found = None
    if not isinstance(found, dict):
        raise ValueError("its metadata is not a JSON object")
    return found
