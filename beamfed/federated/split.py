"""Splits a computation at its broadcasts and aggregations into plain functions of tensors.

    broadcast = prepare(server arguments)
    uploads   = work(client arguments, broadcast)      at each client, and then its record
    reports   = each aggregation over its share of the uploads
    results   = update(server arguments, reports)

Both forms are views of this split, and the Beam pipeline runs it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from beamfed.federated import nodes
from beamfed.graph.core import CONST, Operation, Output, Value
from beamfed.graph.function import Function, ancestors, copy_node
from beamfed.graph.tracing import trace_flat
from beamfed.graph.types import CLIENTS


@dataclass(frozen=True)
class Aggregation:
    name: str
    secure: bool
    reducer: str
    zero: Function
    accumulate: Function
    merge: Function
    report: Function

    @property
    def width(self) -> int:
        """The number of leaves in the accumulator."""
        return len(self.zero.results)

    @property
    def uploads(self) -> int:
        return len(self.accumulate.parameters) - self.width


@dataclass(frozen=True)
class Split:
    prepare: Function
    work: Function
    aggregations: tuple[Aggregation, ...]
    update: Function
    record_width: int = 0  # how many of the last results of `work` are the client's record

    def shares(self, uploads: Sequence[Any]) -> list[list[Any]]:
        """Returns the uploads that belong to each aggregation."""
        return chunks(uploads, (aggregation.uploads for aggregation in self.aggregations))


def chunks(items: Iterable[Any], lengths: Iterable[int]) -> list[list[Any]]:
    remaining = iter(items)
    return [[next(remaining) for _ in range(length)] for length in lengths]


def split(function: Function, *, keyed: bool = False) -> Split:
    """Splits a computation. Raises `ValueError` if a broadcast depends on an aggregate.

    Results at the clients are refused too, unless `keyed` is set. They then make up each client's
    record.
    """
    at_clients = [value for value in function.parameters if _is_at_clients(value)]
    at_server = [value for value in function.parameters if not _is_at_clients(value)]
    aggregates = [op for op in function.operations if op.definition is nodes.AGGREGATE]
    reports = [value for op in aggregates for value in op.outputs]
    record = [value for value in function.results if _is_at_clients(value)]
    results = [value for value in function.results if not _is_at_clients(value)]
    if record and not keyed:
        raise ValueError(f"A result of {record[0].type} stays at the clients. Aggregate it.")

    uploads = [value for op in aggregates for value in op.inputs if _is_at_clients(value)]
    uploads += record
    client_side = [
        op for op in ancestors(uploads, function.parameters) if any(map(_is_at_clients, op.outputs))
    ]
    crossing = [value for op in client_side for value in op.inputs if not _is_at_clients(value)]
    # Constants need not travel: they are part of the clients' function.
    broadcast = list(dict.fromkeys(v for v in crossing if v.op.definition is not CONST))
    for op in ancestors(broadcast, function.parameters):
        if op.definition is nodes.AGGREGATE:
            where = f" at {op.location}" if op.location else ""
            raise ValueError(
                f"A broadcast depends on the aggregate of {op.attrs['name']}{where}. A round has "
                "one exchange: keep the aggregate in the state, and broadcast it in the next."
            )
    return Split(
        prepare=_extract(at_server, broadcast),
        work=_extract([*at_clients, *broadcast], uploads),
        aggregations=tuple(map(_aggregation, aggregates)),
        update=_extract([*at_server, *reports], results),
        record_width=len(record),
    )


def _is_at_clients(value: Output) -> bool:
    return nodes.placement_of(value.type) is CLIENTS


def _aggregation(op: Operation) -> Aggregation:
    zero = [value for value in op.inputs if not _is_at_clients(value)]
    if any(node.type == "Parameter" for node in ancestors(zero)):
        raise ValueError(f"The zero of {op.attrs['name']} must be a constant to run on Beam.")
    return Aggregation(zero=_extract([], zero), **op.attrs)


def _extract(given: Sequence[Output], wanted: Sequence[Output]) -> Function:
    """Returns the function from the `given` values to the `wanted` ones, without placements."""

    def step(op: Operation, inputs: list[Value]) -> Sequence[Value]:
        if op.definition is nodes.MAP:
            mapped: Function = op.attrs["function"]
            return mapped.inline(*inputs)
        return inputs if op.definition in (nodes.VALUE, nodes.BROADCAST) else copy_node(op, inputs)

    part = Function(given, wanted)
    return trace_flat(
        lambda *args: part.interpret(args, step), [nodes.member_of(v.type) for v in given]
    )
