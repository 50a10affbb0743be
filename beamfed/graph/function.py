"""A function: the part of a graph that leads from some values to others."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beamfed.graph.core import Operation, Output, Value, apply
from beamfed.graph.definitions import OpDef, is_extension
from beamfed.graph.encoding import fingerprint
from beamfed.graph.listing import function_lines, inner_functions
from beamfed.graph.types import TensorType, Type
from beamfed.records.tensors import STRING

Step = Callable[[Operation, list[Any]], Sequence[Any]]


class Function:
    """Flat and immutable, with no dead nodes. Functions that compute alike node for node are equal.

    Calling it evaluates one kernel after another: the reference for the backends.
    """

    def __init__(self, parameters: Iterable[Output], results: Iterable[Output]) -> None:
        self.parameters = tuple(value.handle for value in parameters)
        self.results = tuple(value.handle for value in results)
        self.operations = tuple(ancestors(self.results, self.parameters))

    @property
    def parameter_types(self) -> list[Type]:
        return [value.type for value in self.parameters]

    @property
    def result_types(self) -> list[Type]:
        return [value.type for value in self.results]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of what it computes, without node names and source locations."""
        return fingerprint(self)

    def walk(self) -> Iterator[Operation]:
        """Every node, with those of loop bodies and other inner functions."""
        for op in self.operations:
            yield op
            for inner in inner_functions(op).values():
                yield from inner.walk()

    def interpret(self, arguments: Sequence[Any], step: Step) -> list[Any]:
        """Pushes the arguments through the nodes; `step(node, inputs)` gives a node's outputs."""
        values = dict(zip(self.parameters, arguments, strict=True))
        for op in self.operations:
            outputs = step(op, [values[value] for value in op.inputs])
            for handle, value in zip(op.outputs, outputs, strict=True):
                values.setdefault(handle, value)
        return [values[value] for value in self.results]

    def inline(self, *arguments: Value) -> list[Value]:
        """Adds the nodes to the graph being traced, inferring their types anew."""
        return self.interpret(arguments, copy_node)

    def __call__(self, *arguments: Any) -> list[Any]:
        with np.errstate(all="ignore"):
            return self.interpret(arguments, run_kernel)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __repr__(self) -> str:
        return "\n".join(function_lines(self))


def copy_node(op: Operation, inputs: Sequence[Value]) -> list[Value]:
    return apply(op.definition, inputs, op.attrs, op.location, like=op)


def ancestors(results: Sequence[Output], given: Iterable[Output] = ()) -> list[Operation]:
    """The nodes needed for the results once `given` is known, in the graph's order."""
    known = set(given)
    needed: set[Operation] = set()
    pending = list(results)
    while pending:
        value = pending.pop()
        if value not in known and value.op not in needed:
            needed.add(value.op)
            pending += value.op.inputs
    return [op for op in results[0].op.graph.operations if op in needed] if results else []


def holds_text(value: Output) -> bool:
    """A kernel may give such a value as a bare `str`, which the next one expects as an array."""
    return isinstance(value.type, TensorType) and value.dtype == STRING


def extension_ops(function: Function) -> tuple[OpDef, ...]:
    """The user's own ops among its nodes."""
    return tuple(filter(is_extension, dict.fromkeys(op.definition for op in function.walk())))


def run_kernel(
    op: Operation, inputs: list[Any], attrs: Mapping[str, Any] | None = None
) -> list[Any]:
    """The node's results. A backend gives `attrs` of its own to put a compiled loop body there."""
    if op.definition.kernel is None:
        raise ValueError(f"{op} has no value here: it must be fed, or run in a federated context.")
    found = op.definition.kernel(*inputs, **(attrs or op.attrs))
    results = zip(op.outputs, found if op.definition.has_many_outputs else [found], strict=True)
    return [np.asarray(r, object) if holds_text(value) else r for value, r in results]
