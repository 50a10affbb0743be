"""The graph: a flat list of typed nodes, each of which reads only the outputs of earlier nodes."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from beamfed.graph import definitions
from beamfed.graph.arrays import as_array
from beamfed.graph.definitions import Argument, Constant, OpDef, define
from beamfed.graph.listing import listing
from beamfed.graph.locations import at_user_line, user_location
from beamfed.graph.operators import ArrayMethods
from beamfed.graph.types import Dims, TensorType, Type, tensor_within
from beamfed.records.tensors import Array, DType, storage_dtype

# A graph value, an array, or anything that NumPy can turn into an array.
Value: TypeAlias = Any

_recording: contextvars.ContextVar["Graph | None"] = contextvars.ContextVar("graph", default=None)


class Output(ArrayMethods):
    """A handle to one result of a node. Two handles to the same result are equal.

    It has Python's arithmetic operators and the usual methods of an array, which add nodes to its
    graph.

    Attributes:
        op: The `Operation` that produces the value.
        index: The value's position among that operation's outputs.
        type: The value's type, such as a `TensorType`.
    """

    __slots__ = ("index", "op", "type")

    def __init__(self, op: "Operation", index: int, value_type: Type) -> None:
        self.op, self.index, self.type = op, index, value_type

    @property
    def dtype(self) -> DType:
        """The dtype of the value's elements."""
        return tensor_within(self.type).dtype

    @property
    def shape(self) -> Dims | None:
        """The shape, with None for each unknown dimension. It is None if the rank is unknown."""
        return tensor_within(self.type).shape

    @property
    def ndim(self) -> int:
        """The number of axes. Reading it raises an error if the rank is unknown."""
        return len(tensor_within(self.type).dims)

    @property
    def handle(self) -> "Output":
        """This value as a plain `Output`, whose `==` compares handles and not elements."""
        return self.op.outputs[self.index]

    def __eq__(self, other: object) -> Any:
        return isinstance(other, Output) and self.op is other.op and self.index == other.index

    def __hash__(self) -> int:
        return id(self.op) + self.index

    def __len__(self) -> int:
        if not self.shape or self.shape[0] is None:
            advice = "Use bf.ops.size(x, 0) for its length, and bf.ops.scan to loop over it."
            raise TypeError(at_user_line(f"The length of {self.type} is not known yet. {advice}"))
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<{self.op.type} '{self.op.name}:{self.index}' {self.type}>"


class Tensor(Output):
    """A value inside traced code, where `==` compares elements as in NumPy."""

    __slots__ = ()
    __hash__ = Output.__hash__

    def __eq__(self, other: object) -> Any:
        return False if other is None else self._compute("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return True if other is None else self._compute("not_equal", self, other)


class Operation:
    """A node of a graph. Each node has exactly one `Operation`, so `==` compares identity.

    Attributes:
        graph: The graph that holds the node.
        name: The node's name, which is unique in its graph.
        inputs: The `Output`s that the node reads.
        outputs: The `Output`s that the node produces.
    """

    __slots__ = ("attrs", "definition", "graph", "inputs", "location", "name", "outputs")

    def __init__(
        self,
        graph: "Graph",
        name: str,
        definition: OpDef,
        inputs: Sequence[Output],
        attrs: Mapping[str, Any],
        location: str,
        types: Sequence[Type],
    ) -> None:
        self.graph, self.name, self.definition = graph, name, definition
        self.inputs, self.attrs, self.location = tuple(inputs), attrs, location
        self.outputs = tuple([Output(self, index, t) for index, t in enumerate(types)])

    @property
    def type(self) -> str:
        """The name of the node's op, such as "Add"."""
        return self.definition.name

    @property
    def num_outputs(self) -> int:
        """The number of outputs that the node has."""
        return len(self.outputs)

    def output(self, index: int) -> Output:
        """Returns the output at this position, or raises `IndexError` if there is none."""
        return self.output_list(index, 1)[0]

    def output_list(self, start: int, length: int) -> list[Output]:
        """Returns `length` consecutive outputs, beginning at the position `start`."""
        if not 0 <= start <= start + length <= len(self.outputs):
            raise IndexError(
                f"{self} has {len(self.outputs)} outputs, so it cannot give {length} of them "
                f"starting at position {start}."
            )
        return list(self.outputs[start : start + length])

    def output_list_length(self, arg: str) -> int:
        """Returns how many outputs the output argument `arg` has: 1 unless it is a list."""
        return self._length(arg, self.definition.outputs, len(self.outputs), "output")

    def input_list_length(self, arg: str) -> int:
        """Returns how many inputs the input argument `arg` has: 1 unless it is a list."""
        return self._length(arg, self.definition.inputs, len(self.inputs), "input")

    def _length(self, name: str, arguments: Sequence[Argument], total: int, side: str) -> int:
        for argument in arguments:
            if argument.name == name:
                plain = sum(not (a.is_list or a.is_static) for a in arguments)
                return total - plain if argument.is_list else 1
        names = ", ".join(a.name for a in arguments) or "none"
        raise ValueError(f"{self} has no {side} argument '{name}'. It has: {names}.")

    def __repr__(self) -> str:
        return f"<{self.type} '{self.name}'>"


class Graph:
    """A list of named, typed nodes. Printing a graph lists its nodes.

    Leaving a `with` block closes the graph, as `close` does.
    """

    def __init__(self) -> None:
        self._operations: dict[str, Operation] = {}
        self.closed = False

    @property
    def operations(self) -> list[Operation]:
        """The graph's nodes, in the order in which they were added."""
        return list(self._operations.values())

    def operation(self, name: str) -> Operation:
        """Returns the node with this name, or raises `KeyError` if there is none."""
        if name not in self._operations:
            raise KeyError(f"The graph has no operation named '{name}'.")
        return self._operations[name]

    def op_builder(self, op_type: str, name: str) -> "OpBuilder":
        """Returns a builder for a new node.

        Args:
            op_type: The name of a registered op, such as "Add".
            name: The node's name, which no other node of this graph may have.
        """
        self._check_open()
        return OpBuilder(self, definitions.find_op(op_type), name)

    def close(self) -> None:
        """Closes the graph. Its handles stay valid, but it can no longer be extended or run."""
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return "\n".join(listing(self.operations)) or "<empty graph>"

    def _add(
        self,
        definition: OpDef,
        inputs: Sequence[Value],
        attrs: Mapping[str, Any],
        name: str | None = None,
        location: str | None = None,
        like: "Operation | None" = None,
    ) -> Operation:
        """Adds a node. It reuses the output types of `like` if the input types are the same."""
        self._check_open()
        handles = [self._admit(value) for value in inputs]
        if name is None:
            name = f"{definition.name}_{len(self._operations)}"
            while name in self._operations:
                name += "_"
        elif name in self._operations:
            raise ValueError(f"The graph already has an operation named '{name}'.")
        location = user_location() if location is None else location
        if (
            like
            and len(handles) == len(like.inputs)
            and all(map(_look_alike, handles, like.inputs))
        ):
            types = [value.type for value in like.outputs]
        else:
            types = definition.infer([_seen_by_rule(value) for value in handles], attrs)
        self._operations[name] = Operation(self, name, definition, handles, attrs, location, types)
        return self._operations[name]

    def _add_parameter(self, leaf: Type, prefix: str = "Parameter") -> Output:
        """Adds a `Parameter` node, without the checks and type inference of `_add`.

        This must be quick, because a wide table needs a parameter for each of its columns.
        """
        name = f"{prefix}_{len(self._operations)}"
        op = self._operations[name] = Operation(
            self, name, PARAMETER, (), {"type": leaf}, "", [leaf]
        )
        return op.outputs[0]

    def _admit(self, value: Value) -> Output:
        """Returns the value as an output of this graph. An array becomes a constant node."""
        if isinstance(value, Output):
            return value.handle if value.op.graph is self else self._capture(value.handle)
        array = as_array(value)
        if array.size > 1 and not any(array.strides):
            # An array that repeats one value, such as a model's zeros, is stored as that value and
            # a broadcast, which keeps the plan small.
            scalar = array.flat[:1].reshape(())
            spread = self._add(definitions.OPS["BroadcastTo"], [scalar], {"shape": array.shape})
            return spread.output(0)
        return self._add(CONST, (), CONST.complete({"value": array})).output(0)

    def _capture(self, foreign: Output) -> Output:
        """Refuses a value of another graph. A graph that is being traced accepts it instead."""
        raise ValueError(at_user_line(f"{foreign} belongs to another graph."))

    def _stands_for(self, own: Output, value: Output) -> bool:
        """Returns whether this graph's output `own` is `value`, or is a capture of `value`."""
        return bool(own == value)

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(at_user_line("The graph is closed, and takes no new work."))


class OpBuilder:
    """Collects the inputs and attributes of a new node. `Graph.op_builder` returns one.

    Add the inputs in the order of the op's signature, and then call `build`.
    """

    def __init__(self, graph: Graph, definition: OpDef, name: str) -> None:
        self._graph, self._definition, self._name = graph, definition, name
        self._pending = list(definition.inputs)
        self._inputs: list[Output] = []
        self._attrs: dict[str, Any] = {}

    def add_input(self, value: Output) -> Self:
        """Adds the next input, and returns the builder. An axis or a shape must be a `Const`."""
        self._check_outputs([value])
        argument = self._next_argument(is_list=False)
        if not argument.is_static:
            self._inputs.append(value)
        elif (known := constant_of(value)) is not None:
            self._attrs[argument.name] = known.tolist()
        else:
            raise ValueError(f"{self._definition.name}'s input '{argument.name}' must be a Const.")
        return self

    def add_input_list(self, values: Sequence[Output]) -> Self:
        """Adds the next input where the op takes a list of values, and returns the builder."""
        self._check_outputs(values)
        self._next_argument(is_list=True)
        self._inputs += values
        return self

    def set_attr(self, name: str, value: Any) -> Self:
        """Sets one of the op's attributes, and returns the builder."""
        self._attrs[name] = value
        return self

    def build(self) -> Operation:
        """Checks the inputs and attributes, adds the node to the graph, and returns the node."""
        attrs = self._definition.complete(self._attrs)
        return self._graph._add(self._definition, self._inputs, attrs, self._name)

    def _check_outputs(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, Operation):
                raise TypeError(at_user_line(f"An input is an Output. Use {value}.output(0)."))
            if isinstance(value, Output) and value.op.graph is not self._graph:
                self._graph._capture(value)

    def _next_argument(self, is_list: bool) -> Argument:
        while self._pending and self._pending[0].name in self._attrs:
            self._pending.pop(0)
        if not self._pending:
            raise ValueError(f"{self._definition.name} takes no more inputs.")
        if self._pending[0].is_list != is_list:
            method = "add_input" if is_list else "add_input_list"
            raise ValueError(
                f"Give {self._definition.name}'s '{self._pending[0].name}' by {method}."
            )
        return self._pending.pop(0)


def current_graph() -> Graph | None:
    """Returns the graph into which Python code is being traced, or None outside a trace."""
    return _recording.get()


@contextlib.contextmanager
def recording(graph: Graph | None) -> Iterator[None]:
    """Makes `graph` the current graph for the length of a `with` block."""
    token = _recording.set(graph)
    try:
        yield
    finally:
        _recording.reset(token)


def apply(
    definition: OpDef,
    inputs: Sequence[Value],
    attrs: Mapping[str, Any],
    location: str | None = None,
    like: Operation | None = None,
) -> list[Value]:
    """Applies an op. It adds a node, or computes the results at once if every input is an array.

    This is where constants are folded. A pass that copies a node gives the original as `like`. The
    copy then reuses the original's output types where it can, which halves the time of every pass.
    """
    values: list[Value] = [v if isinstance(v, Output) else as_array(v) for v in inputs]
    homes = [v.op.graph for v in values if isinstance(v, Output)]
    graph = current_graph() or next(iter(homes), None)
    if not homes and definition.kernel is not None and not (graph and definition.scoped):
        types = definition.infer([Constant(v) for v in values], attrs)
        if all(isinstance(t, TensorType) for t in types):
            with np.errstate(all="ignore"):
                found = definition.kernel(*values, **attrs)
            results = found if definition.has_many_outputs else [found]
            dtypes = (storage_dtype(tensor_within(t).dtype) for t in types)
            return [np.asarray(r, dtype) for r, dtype in zip(results, dtypes, strict=True)]
    if graph is None:
        raise TypeError(at_user_line(f"{definition.name} can be used only inside a computation."))
    outputs = graph._add(definition, values, attrs, location=location, like=like).outputs
    return [Tensor(o.op, o.index, o.type) for o in outputs] if current_graph() else list(outputs)


def check_open(graph: Graph) -> None:
    graph._check_open()


def constant_of(value: Value) -> Array | None:
    """Returns the value as an array if it is known while tracing, and otherwise None."""
    if not isinstance(value, Output):
        return as_array(value)
    return value.op.attrs["value"] if value.op.definition is CONST else None


def _seen_by_rule(value: Output) -> Type:
    known = constant_of(value)
    return value.type if known is None else Constant(known)


def _look_alike(first: Output, second: Output) -> bool:
    """Returns whether a type rule would be given the same type for both values."""
    return first.type is second.type and CONST not in (first.op.definition, second.op.definition)


def _const_type(*, value: Array, dtype: DType | None = None) -> TensorType:
    found = TensorType(value.dtype, value.shape)
    if dtype is not None and dtype != found.dtype:
        raise TypeError(f"the value is {found}, but dtype is {dtype}")
    return found


def _parameter_type(*, type: Type) -> Type:
    if not isinstance(type, Type):
        raise TypeError("the attribute 'type' must be a type")
    return type


CONST = define(
    OpDef, "Const", "-> output", type_rule=_const_type, kernel=lambda value, dtype: value
)
PARAMETER = define(OpDef, "Parameter", "-> output", type_rule=_parameter_type, kernel=None)
PLACEHOLDER = define(
    OpDef,
    "Placeholder",
    "-> output",
    type_rule=lambda *, dtype, shape=None: TensorType(dtype, shape),
    kernel=None,
)
