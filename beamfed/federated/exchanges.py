"""Any computation as a series of rounds, for a runtime that can only run those."""

from collections.abc import Sequence

import numpy as np

from beamfed.federated import nodes, values
from beamfed.federated.aggregations import federated_aggregate
from beamfed.federated.computation import Computation, tensor_computation
from beamfed.federated.placed import Placed
from beamfed.graph import ops, tracing
from beamfed.graph.core import Operation, Output, Value
from beamfed.graph.function import Function, ancestors
from beamfed.graph.types import CLIENTS, TensorType, Type, leaf_types, type_at_clients
from beamfed.records.tensors import storage_dtype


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
        if is_last:
            return steps
        known += wanted


def _aggregates(results: Sequence[Output], known: Sequence[Output]) -> list[Operation]:
    return [op for op in ancestors(results, known) if op.definition is nodes.AGGREGATE]


def gathered(comp: Computation) -> Function:
    """The computation with its results at the clients brought to the server, in their order."""

    def function(*arguments: Value) -> list[Value]:
        results = comp.function.inline(*arguments)
        return list(map(_brought, results, leaf_types(comp.type_signature.result)))

    return tracing.trace_flat(function, comp.function.parameter_types)


def _brought(result: Value, promised: Type) -> Value:
    if nodes.placement_of(promised) is not CLIENTS:
        return result
    if not values.holds_each_client(promised):
        return result.op.inputs[0] if result.op.inputs else _refuse(promised)
    member = nodes.member_of(promised)
    if not isinstance(member, TensorType) or member.size is None:
        return _refuse(promised)
    empty = np.zeros([0, *(d or 0 for d in member.dims)], storage_dtype(member.dtype))
    stack = TensorType(member.dtype, [None, *member.dims])
    stacked = federated_aggregate(
        Placed(type_at_clients(member), [result]),
        empty,
        tensor_computation(lambda rows, x: ops.concatenate([rows, x[None]]), stack, member),
        lambda left, right: ops.concatenate([left, right]),
        lambda rows: rows,
    )
    return tracing.flatten(stacked)[0]


def _refuse(promised: Type) -> Value:
    raise ValueError(f"A result of {promised} cannot come back from Beam. Aggregate it.")
