"""Turns Python code into a `Function` by running it on graph values."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from beamfed.graph import tree
from beamfed.graph.arrays import as_array
from beamfed.graph.core import Graph, Output, Tensor, Value, current_graph, recording
from beamfed.graph.function import Function
from beamfed.graph.locations import at_user_line
from beamfed.graph.types import StructType, TensorType, Type, is_assignable, leaf_types


class Composite:
    """A traced sequence or placed value, which is one Python object over several graph values."""

    by_type: ClassVar[dict[type, type["Composite"]]] = {}

    def __init__(self, value_type: Any, outputs: Iterable[Value]) -> None:
        self.type_signature = value_type
        self._outputs = tuple(outputs)

    def __init_subclass__(cls, wraps: type) -> None:
        cls.by_type[wraps] = cls

    def __repr__(self) -> str:
        return f"<traced {self.type_signature}>"


@dataclass(frozen=True)
class Traced:
    """The result of tracing a Python function.

    `function` takes the leaves of the arguments, followed by `captures`, which are the values of
    outer graphs that the code used. `result` is the type of what the code returned.
    """

    function: Function
    result: Type
    captures: tuple[Output, ...]


class _Trace(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.captured: dict[Output, Output] = {}

    def _stands_for(self, own: Output, value: Output) -> bool:
        return own in (value, self.captured.get(value))

    def _capture(self, foreign: Output) -> Output:
        if foreign.op.graph.closed:
            raise TypeError(at_user_line(f"{foreign} is used outside the function that traced it."))
        if foreign not in self.captured:
            self.captured[foreign] = self._add_parameter(foreign.type)
        return self.captured[foreign]


def trace(function: Callable[..., Any], *types: Type) -> Traced:
    """Traces a function that takes one argument of each type, and returns any structure."""
    result_types = []

    def flat(*leaves: Value) -> list[Value]:
        remaining = iter(leaves)
        result = function(*(wrap(t, remaining) for t in types))
        if result is None:
            name = getattr(function, "__name__", "The traced function")
            raise TypeError(at_user_line(f"{name} returned nothing. Return a value, or ()."))
        result_types.append(type_of(result))
        return flatten(result)

    traced, captures = _trace_leaves(flat, [leaf for t in types for leaf in leaf_types(t)])
    return Traced(traced, result_types[0], captures)


def trace_flat(function: Callable[..., Sequence[Value]], types: Sequence[Type]) -> Function:
    """Traces a function that takes and returns flat leaves, and uses no value of an outer graph."""
    traced, captures = _trace_leaves(function, types)
    assert not captures
    return traced


def _trace_leaves(
    function: Callable[..., Sequence[Value]], types: Sequence[Type]
) -> tuple[Function, tuple[Output, ...]]:
    with _Trace() as graph, recording(graph):
        parameters = [graph._add_parameter(leaf) for leaf in types]
        found = function(*(Tensor(p.op, 0, p.type) for p in parameters))
        results = [graph._admit(value) for value in found]
        return Function([*parameters, *graph.captured.values()], results), tuple(graph.captured)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces a function and applies it. It computes on arrays, and adds nodes on graph values."""
    traced = trace(function, *map(type_of, arguments))
    leaves = [*flatten(arguments), *traced.captures]
    homes = (value.op.graph for value in leaves if isinstance(value, Output))
    graph = current_graph() or next(homes, None)
    if graph is None:
        return wrap(traced.result, map(as_array, traced.function(*leaves)))
    with recording(graph):
        results = traced.function.inline(*leaves)
    if current_graph() is None:  # a hand-built graph, whose values are plain handles
        results = [graph._admit(value) for value in results]
    return wrap(traced.result, iter(results))


def type_of(value: Any) -> Type:
    if isinstance(value, Output):
        return value.type
    if isinstance(value, Composite):
        signature: Type = value.type_signature
        return signature
    if tree.is_container(value):
        fields = [(name, type_of(item)) for name, item in tree.fields_of(value)]
        return StructType(fields, tree.container_of(value))
    try:
        array = as_array(value)
    except TypeError as error:
        raise TypeError(at_user_line(str(error))) from None
    return TensorType(array.dtype, array.shape)


def flatten(value: Any) -> list[Value]:
    """Returns the graph values and arrays inside a structure, in order."""
    flat: list[Value] = []
    for leaf in tree.leaves(value):
        if isinstance(leaf, Composite):
            flat += leaf._outputs
        else:
            flat.append(leaf if isinstance(leaf, Output) else as_array(leaf))
    return flat


def wrap(whole: Type, leaves: Iterator[Value]) -> Any:
    """Builds the Python value of the type `whole`, taking as many of the leaves as it needs."""
    if isinstance(whole, TensorType):
        return next(leaves)
    if isinstance(whole, StructType):
        return tree.build(whole.container, [(n, wrap(t, leaves)) for n, t in whole.fields])
    return Composite.by_type[type(whole)](whole, [next(leaves) for _ in leaf_types(whole)])


def flatten_as(value: Any, expected: Type, what: str) -> list[Value]:
    """Returns a value's leaves in the order of `expected`, with constants cast to its dtypes.

    If the value does not fit that type, it raises a `TypeError` that calls the value `what`.
    """
    leaves = _conform(value, expected)
    if leaves is None:
        raise TypeError(at_user_line(f"{what} must be {expected}, but is {type_of(value)}."))
    return leaves


def _conform(value: Any, expected: Type) -> list[Value] | None:
    if isinstance(value, Output | Composite):
        return flatten(value) if is_assignable(expected, type_of(value)) else None
    if isinstance(expected, StructType):
        if (items := tree.align(value, expected.names)) is None:
            return None
        leaves = []
        for item, member in zip(items, expected, strict=True):
            if (part := _conform(item, member)) is None:
                return None
            leaves += part
        return leaves
    try:
        array = as_array(value, getattr(expected, "dtype", None))
    except (TypeError, ValueError):
        return None
    return [array] if is_assignable(expected, type_of(array)) else None
