"""The default context: one node after another, one client after another, with no Beam.

It shares nothing with the split into forms, so tests use it as their reference.
"""

import functools
from collections.abc import Sequence
from typing import Any

from beamfed.backends import Compiled, compile_function
from beamfed.federated import nodes, values
from beamfed.federated.computation import Computation
from beamfed.federated.contexts import FederatedContext
from beamfed.graph.core import Operation
from beamfed.graph.function import Function, copy_node
from beamfed.graph.scope import current_scope, scoped
from beamfed.graph.tracing import trace_flat
from beamfed.graph.tree import Struct
from beamfed.graph.types import SERVER, StructType, Type, leaf_types


class InProcessContext(FederatedContext):
    def invoke(self, comp: Computation, arg: Struct) -> Any:
        leaves = comp.bind(arg, values.to_leaves)
        clients = values.count_clients(comp.function.parameter_types, leaves)
        if clients is None:
            clients = _clients_without_data(comp, arg)
        results = evaluate(comp.function, leaves, clients)
        # A zip of a broadcast value with others promises an entry for each client.
        promised = leaf_types(comp.type_signature.result)
        for i, (leaf, actual) in enumerate(zip(promised, comp.function.result_types, strict=True)):
            if values.holds_each_client(leaf) and not values.holds_each_client(actual):
                results[i] = [results[i]] * (clients or 0)
        return values.from_leaves(comp.type_signature.result, iter(results))


IN_PROCESS = InProcessContext()


def evaluate(function: Function, leaves: Sequence[Any], clients: int | None = None) -> list[Any]:
    if all(op.definition.kernel is not None for op in function.operations):
        return _compiled(function)(*leaves)
    return function.interpret(leaves, functools.partial(_step, clients))


def _clients_without_data(comp: Computation, arg: Struct) -> int | None:
    """The length of an argument like `{<>}@CLIENTS`, which has no leaves to count."""

    def counts(value: Any, whole: Type) -> list[Any]:
        if isinstance(whole, StructType):
            pairs = zip(values.fields_in_order(value, whole), whole, strict=True)
            return [count for item, member in pairs for count in counts(item, member)]
        return [len(value)] if values.holds_each_client(whole) else []

    return next(iter(comp.bind(arg, counts)), None)


@functools.lru_cache(maxsize=256)
def _compiled(function: Function) -> Compiled:
    return compile_function(function)


def _step(clients: int | None, op: Operation, inputs: list[Any]) -> Sequence[Any]:
    if op.definition in (nodes.VALUE, nodes.BROADCAST):
        return inputs
    if op.definition not in (nodes.MAP, nodes.AGGREGATE):
        types = [value.type for value in op.inputs]
        return _compiled(trace_flat(lambda *args: copy_node(op, args), types))(*inputs)
    if op.attrs.get("placement") == SERVER.value:
        return _compiled(op.attrs["function"])(*inputs)
    if clients is None:
        raise ValueError("The number of clients is unknown: no argument is placed at the clients.")
    each = [values.holds_each_client(value.type) for value in op.inputs]
    rows = [
        [x[i] if own else x for x, own in zip(inputs, each, strict=True)] for i in range(clients)
    ]
    if op.definition is nodes.AGGREGATE:
        return _aggregate(op, inputs[: len(op.attrs["report"].parameters)], rows)
    function, results = _compiled(op.attrs["function"]), []
    for client, row in enumerate(rows):
        with scoped(current_scope().at(str(client))):
            results.append(function(*row))
    return [[result[i] for result in results] for i in range(op.num_outputs)]


def _aggregate(op: Operation, zero: list[Any], rows: list[list[Any]]) -> list[Any]:
    accumulate, merge, report = (_compiled(op.attrs[k]) for k in ("accumulate", "merge", "report"))
    # Two halves, so that a wrong `merge` shows here as it would on Beam.
    halves = []
    for part in (rows[: len(rows) // 2], rows[len(rows) // 2 :]):
        total = zero
        for row in part:
            total = accumulate(*total, *row[len(zero) :])
        halves += [total] if part else []
    return report(*(merge(*halves[0], *halves[1]) if len(halves) == 2 else [*halves, zero][0]))
