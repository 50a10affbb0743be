"""Traces an ONNX graph, by calling the importer of each node in turn."""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beamfed.graph.core import Output, Value
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import TensorType
from beamfed.interop.layers import MAX_ELEMENTS
from beamfed.interop.onnx.file import array_of, onnx
from beamfed.interop.onnx.operators import IMPORTERS
from beamfed.interop.onnx.operators.registry import Importer, Node
from beamfed.interop.sizes import SizeTracker

_MAX_COMPUTED_AT_LOAD = 2**26  # the most elements that all computed constants may have together


class NodeError(ValueError):
    """A node cannot be imported. The message names it."""


def all_nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from all_nodes(attribute.g)


def operator_name(node: Any) -> str:
    return f"{node.op_type}" if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def elements(value: Value) -> int:
    """Returns the number of elements, counting an unknown dimension as 1."""
    return TensorType(value.dtype, [d or 1 for d in value.shape or ()]).size or 0


class GraphTracer:
    """Turns ONNX nodes into graph ops. Each trace of a model needs a new tracer."""

    def __init__(self, path: str, opset: int) -> None:
        self._path, self._opset = path, opset
        self._sizes = SizeTracker()
        self._computed = 0

    def run(self, graph: Any, given: Mapping[str, Value]) -> list[Value]:
        values = ChainMap({}, dict(given))
        for node in graph.node:
            with _blaming(node):
                results = self._apply(node, values)
                if any(node.output[len(results) :]):
                    raise ValueError(f"its output number {len(results) + 1} is not supported")
                if max(map(elements, results), default=0) > MAX_ELEMENTS:
                    raise ValueError(f"its result has over {MAX_ELEMENTS:,} elements")
                values.update(zip(node.output, map(self._sizes.settled, results), strict=False))
        return [_look_up(values, output.name) for output in graph.output]

    def _apply(self, node: Any, values: Mapping[str, Value]) -> list[Value]:
        importer = IMPORTERS[operator_name(node)]
        inputs = [
            self._prepared(importer, position, _look_up(values, name)) if name else None
            for position, name in enumerate(node.input)
        ]
        attrs = {attribute.name: self._attribute(attribute, values) for attribute in node.attribute}
        if unknown := attrs.keys() - (importer.signature.parameters.keys() - {"node"}):
            raise ValueError(f"the attribute {next(iter(unknown))!r} is not supported")
        if "node" in importer.signature.parameters:
            attrs["node"] = Node(self._opset, len(node.output))
        importer.signature.bind(*inputs, **attrs)
        if "body" in attrs or any(isinstance(x, Output) for x in _flat(inputs)):
            return _as_list(importer.function(*inputs, **attrs))
        return self._fold(functools.partial(importer.function, **attrs), inputs)

    def _prepared(self, importer: Importer, position: int, value: Value) -> Any:
        name = importer.parameter(position)
        if name not in importer.fixed + importer.sizes:
            return value
        numbers = self._sizes.numbers(value)
        if name in importer.fixed and any(isinstance(number, Output) for number in numbers):
            raise ValueError(f"its input {name!r} must be a constant")
        return numbers

    def _fold(self, function: Any, inputs: list[Any]) -> list[Value]:
        """Computes a node of constant inputs, once a trace shows that its result is small."""
        arrays = {i: x for i, x in enumerate(inputs) if isinstance(x, np.ndarray)}

        def call(*stand_ins: Value) -> list[Value]:
            given = dict(zip(arrays, stand_ins, strict=True))
            return _as_list(function(*(given.get(i, x) for i, x in enumerate(inputs))))

        traced = trace_flat(call, [TensorType(x.dtype, x.shape) for x in arrays.values()])
        # With no array among the inputs, the result costs no memory: it is already in the file, or
        # is one value repeated.
        if arrays:
            self._computed += max((elements(op.outputs[0]) for op in traced.walk()), default=0)
        if any(None in (value.shape or ()) for value in traced.results):
            self._computed += _range_length(*inputs)
        if self._computed > _MAX_COMPUTED_AT_LOAD:
            raise ValueError(f"it makes constants of over {_MAX_COMPUTED_AT_LOAD:,} elements")
        with np.errstate(all="ignore"):
            return [np.asarray(result) for result in call(*arrays.values())]

    def _attribute(self, attribute: Any, values: Mapping[str, Value]) -> Any:
        value = onnx().helper.get_attribute_value(attribute)
        if attribute.type == attribute.TENSOR:
            return array_of(value, self._path)
        if attribute.type == attribute.GRAPH:
            return functools.partial(self._run_body, value, values)
        if attribute.type == attribute.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if attribute.type == attribute.STRING else value

    def _run_body(self, body: Any, outer: Mapping[str, Value], *arguments: Value) -> list[Value]:
        constants = {tensor.name: array_of(tensor, self._path) for tensor in body.initializer}
        own = dict(zip((info.name for info in body.input), arguments, strict=True))
        return self.run(body, {**outer, **constants, **own})


def _range_length(*inputs: Any) -> int:
    """Returns the length of a Range of these inputs, or 0 if they cannot be a Range's.

    Range is the only operator whose size depends on nothing but its inputs' values.
    """
    if len(inputs) != 3 or any(np.shape(x) != () for x in inputs):
        return 0
    start, limit, delta = map(float, inputs)
    return max(int((limit - start) / delta), 0)


def _flat(inputs: Sequence[Any]) -> list[Any]:
    return [item for x in inputs for item in _as_list(x)]


def _as_list(results: Any) -> list[Value]:
    return results if isinstance(results, list) else [results]


def _look_up(values: Mapping[str, Value], name: str) -> Value:
    if name not in values:
        raise ValueError(f"no earlier node makes the value {name!r}")
    return values[name]


@contextlib.contextmanager
def _blaming(node: Any) -> Iterator[None]:
    try:
        yield
    except NodeError:
        raise
    except Exception as error:  # The file decides every argument, so we blame any failure on it.
        label = node.name or "".join(map(str, node.output[:1]))
        reason = str(error).partition("\n")[0] or type(error).__name__
        raise NodeError(f"the {node.op_type} node {label!r}: {reason}") from error
