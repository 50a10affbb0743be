"""Any computation as a series of rounds, for a runtime that can only run those."""

from collections.abc import Sequence
from typing import Any

from beamfed.federated import nodes, values
from beamfed.federated.aggregations import federated_aggregate
from beamfed.federated.computation import Computation
from beamfed.federated.placed import Placed
from beamfed.federated.split import split
from beamfed.graph import ops, tracing
from beamfed.graph.arrays import empty_stack
from beamfed.graph.core import Operation, Output, Value
from beamfed.graph.function import Function, ancestors
from beamfed.graph.types import CLIENTS, SequenceType, TensorType, Type, leaf_types, tensor_within


def exchanges(function: Function) -> list[Function]:
    """Functions in which no broadcast depends on an aggregate. The last gives the results.

    Each takes the function's arguments, then the results of all those before it.
    """
    steps: list[Function] = []
    known = list(function.parameters)
    while True:
        waiting = _aggregates(function.results, known)
        ready = [op for op in waiting if not _aggregates(op.inputs, known)]
        is_last = len(ready) == len(waiting)
        wanted = function.results if is_last else [value for op in ready for value in op.outputs]
        part = Function(known, wanted)
        steps.append(tracing.trace_flat(part.inline, part.parameter_types))
        split(steps[-1])  # which refuses what no round can do
        if is_last:
            return steps
        known += wanted


def _aggregates(results: Sequence[Output], known: Sequence[Output]) -> list[Operation]:
    return [op for op in ancestors(results, known) if op.definition is nodes.AGGREGATE]


def gathered(comp: Computation) -> Function:
    """The computation with each result as one tensor at the server. Clients keep their order."""

    def function(*arguments: Value) -> list[Value]:
        results = comp.function.inline(*arguments)
        return list(map(_brought, results, leaf_types(comp.type_signature.result)))

    return tracing.trace_flat(function, comp.function.parameter_types)


def check_portable(leaf: Type) -> None:
    """What passes between pipelines is written as tensors, so its parts must be of one shape."""
    part = nodes.member_of(leaf)
    if not values.holds_each_client(leaf):
        if not isinstance(part, SequenceType):
            return
        part = part.element
    if not isinstance(part, TensorType) or part.size is None:
        raise ValueError(
            f"{leaf} may be ragged, and cannot pass to or from Beam. Aggregate it, or pad it."
        )


def _brought(result: Value, promised: Type) -> Value:
    check_portable(promised)
    if values.holds_each_client(promised):
        found = _stack_of_clients(Placed(promised, [result]))
    else:
        if nodes.placement_of(promised) is CLIENTS:
            result = result.op.inputs[0]  # what was broadcast or placed
        found = tracing.wrap(tracing.type_of(result), iter([result]))
        found = found.stack() if isinstance(nodes.member_of(promised), SequenceType) else found
    return tracing.flatten(found)[0]


def _stack_of_clients(placed: Placed) -> Any:
    return federated_aggregate(
        placed,
        empty_stack(tensor_within(placed.type_signature)),
        lambda rows, x: ops.concatenate([rows, x[None]]),
        lambda left, right: ops.concatenate([left, right]),
        lambda rows: rows,
    )
