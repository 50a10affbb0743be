"""A function is the part of a graph that computes some results from some parameters."""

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
    """An immutable, flat list of the nodes that lead from `parameters` to `results`.

    It holds no node that the results do not need. Two functions are equal if they match node for
    node. Calling a function runs its kernels one after another, which is the reference that the
    backends are tested against.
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
        """A digest of what the function computes, without node names and source locations."""
        return fingerprint(self)

    def walk(self) -> Iterator[Operation]:
        """Yields every node, including the nodes of loop bodies and other inner functions."""
        for op in self.operations:
            yield op
            for inner in inner_functions(op).values():
                yield from inner.walk()

    def interpret(self, arguments: Sequence[Any], step: Step) -> list[Any]:
        """Visits the nodes in order, with `step(node, inputs)` giving each node's outputs.

        It starts from `arguments`, and returns the values of the function's results.
        """
        values = dict(zip(self.parameters, arguments, strict=True))
        for op in self.operations:
            outputs = step(op, [values[value] for value in op.inputs])
            for handle, value in zip(op.outputs, outputs, strict=True):
                values.setdefault(handle, value)
        return [values[value] for value in self.results]

    def inline(self, *arguments: Value) -> list[Value]:
        """Adds a copy of the nodes to the graph being traced, with types that fit `arguments`."""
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
    """Applies a node's op, with the same attributes and source location, to other inputs."""
    return apply(op.definition, inputs, op.attrs, op.location, like=op)


def ancestors(results: Sequence[Output], given: Iterable[Output] = ()) -> list[Operation]:
    """Returns the nodes that compute `results` from the `given` values, in the graph's order."""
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
    """Returns whether the value is a tensor of text.

    A kernel may return such a value as a bare `str`, and the next kernel expects an array.
    """
    return isinstance(value.type, TensorType) and value.dtype == STRING


def extension_ops(function: Function) -> tuple[OpDef, ...]:
    """Returns the user-defined ops that the function uses."""
    return tuple(filter(is_extension, dict.fromkeys(op.definition for op in function.walk())))


def run_kernel(
    op: Operation, inputs: list[Any], attrs: Mapping[str, Any] | None = None
) -> list[Any]:
    """Runs a node's kernel, and returns the list of its results.

    A backend passes `attrs` to replace the node's attributes, so that a loop gets a compiled body.
    """
    if op.definition.kernel is None:
        raise ValueError(f"{op} has no value here: it must be fed, or run in a federated context.")
    found = op.definition.kernel(*inputs, **(attrs or op.attrs))
    results = zip(op.outputs, found if op.definition.has_many_outputs else [found], strict=True)
    return [np.asarray(r, object) if holds_text(value) else r for value, r in results]
