"""Writes a saved model as an ONNX file."""

import importlib.metadata
import json
from collections.abc import Sequence
from typing import Any

from beamfed.backends.passes import simplify
from beamfed.errors import InputError
from beamfed.graph.core import Operation, Output
from beamfed.graph.function import Function
from beamfed.graph.types import tensor_within
from beamfed.interop.onnx.file import MAX_FILE_BYTES, METADATA_KEY, PRODUCER, onnx
from beamfed.interop.onnx.writers import WRITERS, Builder
from beamfed.interop.saved import SavedModel
from beamfed.records.tensors import STRING

OPSET, IR_VERSION = 18, 8  # ONNX Runtime reads these from version 1.14 on.


def to_onnx(saved: SavedModel) -> bytes:
    """Returns the content of an ONNX file for the model, with a free batch size.

    The weights become initializers under their own names.
    """
    if sum(weight.nbytes for weight in saved.weights.values()) > MAX_FILE_BYTES:
        raise InputError("An ONNX file holds under 2 GB of weights. Export the model as .npz.")
    helper = onnx().helper
    function = simplify(saved.function)
    builder = _Graph(set())
    # Inputs and outputs get their names first, because callers feed and fetch them by name.
    inputs, outputs, weights = (
        [builder.name(name) for name in names]
        for names in (saved.inputs, saved.outputs, saved.weights)
    )
    builder.write(function, [*weights, *inputs], outputs)
    graph = helper.make_graph(
        builder.nodes,
        "beamfed",
        list(map(_declared, inputs, function.parameters[len(weights) :])),
        list(map(_declared, outputs, function.results)),
        [
            onnx().numpy_helper.from_array(array, name)
            for name, array in zip(weights, saved.weights.values(), strict=True)
            if name in builder.read
        ],
    )
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name=PRODUCER,
        producer_version=importlib.metadata.version("beamfed"),
    )
    helper.set_model_props(model, {METADATA_KEY: json.dumps(saved.metadata)})
    content: bytes = model.SerializeToString(deterministic=True)
    return content


def _declared(name: str, value: Output, first: str | None = "batch") -> Any:
    helper, tensor = onnx().helper, tensor_within(value.type)
    dims = [first if d is None and axis == 0 else d for axis, d in enumerate(tensor.dims)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(tensor.dtype), dims)


class _Graph(Builder):
    """The nodes of the model's graph, or of a loop's body. A sequence is written as a tensor."""

    def __init__(self, taken: set[str]) -> None:
        self.nodes: list[Any] = []
        self.read: set[str] = set()
        self._taken = taken
        self._transposed: dict[str, tuple[str, Sequence[int]]] = {}

    def name(self, wanted: str) -> str:
        while not wanted or wanted in self._taken:
            wanted += "_"
        self._taken.add(wanted)
        return wanted

    def many(self, count: int, operator: str, *inputs: Any, **attrs: Any) -> list[str]:
        outputs = [self.name(f"{operator}_{len(self._taken)}") for _ in range(count)]
        self._add(operator, inputs, outputs, **attrs)
        return outputs

    def transpose(self, x: str, perm: Sequence[int]) -> str:
        """Transposes `x`, and merges this with any transpose that made `x`.

        Each layer converts to ONNX's layout and back, so most transposes cancel out.
        """
        x, earlier = self._transposed.get(x, (x, range(len(perm))))
        perm = [earlier[axis] for axis in perm]
        if perm == sorted(perm):
            return x
        y = self("Transpose", x, perm=perm)
        self._transposed[y] = x, perm
        return y

    def body(self, function: Function, own: int, shared: Sequence[str]) -> Any:
        inner = _Graph(self._taken)
        inputs = [self.name(f"step_input_{len(self._taken)}") for _ in range(own)]
        outputs = [self.name(f"step_output_{len(self._taken)}") for _ in function.results]
        inner.write(function, [*inputs, *shared], outputs)
        return onnx().helper.make_graph(
            inner.nodes,
            "step",
            [_declared(*pair, None) for pair in zip(inputs, function.parameters, strict=False)],
            [_declared(*pair, None) for pair in zip(outputs, function.results, strict=True)],
        )

    def write(self, function: Function, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        for result, name in zip(function.interpret(inputs, self._write_node), outputs, strict=True):
            self._add("Identity", [result], [name])
        self.read, needed = set(outputs), []
        for node in reversed(self.nodes):
            if not self.read.isdisjoint(node.output):
                self.read.update(_names_read(node))
                needed.append(node)
        self.nodes = needed[::-1]

    def _write_node(self, op: Operation, inputs: list[str]) -> list[str]:
        try:
            if any(value.dtype == STRING for value in (*op.inputs, *op.outputs)):
                raise NotImplementedError("it works on text")
            if op.type not in WRITERS:
                raise NotImplementedError("beamfed has no ONNX form of it")
            found = WRITERS[op.type](self, op, *inputs)
        except NotImplementedError as error:
            where = f" at {op.location}" if op.location else ""
            raise InputError(
                f"The model cannot be written as ONNX because of its op {op.type}{where}: {error}. "
                "Export it as .npz, or build the model without that op."
            ) from None
        return [found] if isinstance(found, str) else found

    def _add(self, operator: str, inputs: Sequence[Any], outputs: list[str], **attrs: Any) -> None:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(onnx().helper.make_node(operator, names, outputs, **attrs))


def _names_read(node: Any) -> list[str]:
    inner = (n for attribute in node.attribute for n in attribute.g.node)
    return [*node.input, *(name for n in inner for name in _names_read(n))]
