"""Evaluates a computation in process, node by node and client by client, without Beam.

It shares no code with `split.py`, so tests use it as their reference.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from beamfed.backends import Compiled, compile_function
from beamfed.backends.failures import KernelError
from beamfed.federated import nodes, values
from beamfed.graph.core import Operation
from beamfed.graph.function import Function, copy_node
from beamfed.graph.scope import current_scope, scoped
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import SERVER


def evaluate(function: Function, leaves: Sequence[Any], clients: int | None = None) -> list[Any]:
    if all(op.definition.kernel is not None for op in function.operations):
        return _compiled(function)(*leaves)
    return function.interpret(leaves, functools.partial(_step, clients))


def _compiled(function: Function) -> Compiled:
    # The locations are part of the key, since equal functions may come from different source lines,
    # and errors name those lines.
    return _compiled_once(function, tuple(op.location for op in function.walk()))


@functools.lru_cache(maxsize=256)
def _compiled_once(function: Function, _locations: tuple[str, ...]) -> Compiled:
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
        with _at_client(client):
            results.append(function(*row))
    return [[result[i] for result in results] for i in range(op.num_outputs)]


def _aggregate(op: Operation, zero: list[Any], rows: list[list[Any]]) -> list[Any]:
    accumulate, merge, report = (_compiled(op.attrs[k]) for k in ("accumulate", "merge", "report"))

    def fold(clients: range) -> list[Any]:
        total = zero
        for client in clients:
            with _at_client(client):
                total = accumulate(*total, *rows[client][len(zero) :])
        return total

    if len(rows) < 2:
        return report(*fold(range(len(rows))))
    # The clients are folded in two halves, so that a wrong `merge` shows here as it would on Beam.
    half = len(rows) // 2
    return report(*merge(*fold(range(half)), *fold(range(half, len(rows)))))


@contextlib.contextmanager
def _at_client(number: int) -> Iterator[None]:
    try:
        with scoped(current_scope().at(str(number))):
            yield
    except KernelError as error:
        raise type(error)(f"client '{number}', {error}") from None
