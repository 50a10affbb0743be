"""Cuts any computation into a series of rounds, for a runtime that can only run rounds."""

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
    """Returns a series of functions, in each of which no broadcast depends on an aggregate.

    Each takes the arguments of `function`, and then the results of all earlier functions in the
    series. The last one gives the results of `function`.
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
        split(steps[-1])  # This raises if the step cannot run as a round.
        if is_last:
            return steps
        known += wanted


def _aggregates(results: Sequence[Output], known: Sequence[Output]) -> list[Operation]:
    return [op for op in ancestors(results, known) if op.definition is nodes.AGGREGATE]


def gathered(comp: Computation) -> Function:
    """Returns the computation with each result as one tensor at the server.

    A result at the clients is stacked in the clients' order.
    """

    def function(*arguments: Value) -> list[Value]:
        results = comp.function.inline(*arguments)
        return list(map(_brought, results, leaf_types(comp.type_signature.result)))

    return tracing.trace_flat(function, comp.function.parameter_types)


def check_portable(leaf: Type) -> None:
    """Refuses a type that may be ragged, since values pass between pipelines as whole tensors."""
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
