"""Restricts the aggregations in a piece of a computation to some of the clients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.federated import nodes
from beamfed.federated.aggregations import federated_sum
from beamfed.federated.placed import Placed, federated_map
from beamfed.graph import ops, tracing
from beamfed.graph.core import Operation, Value, apply
from beamfed.graph.function import Function, copy_node
from beamfed.graph.ops.loops import SCAN, UNSTACK
from beamfed.graph.ops.reductions import extreme
from beamfed.graph.types import CLIENTS, SERVER, SequenceType, TensorType, Type, tensor_within


def among(present: Placed, piece: Callable[[], Any]) -> tuple[Any, Placed]:
    """Traces `piece()` so that its aggregations include only the clients that are `present`.

    Returns the result, and whether any client is present. If none is, whatever the server would
    compute from an aggregation is skipped and gives zero, because a median, for example, has no
    value then.
    """
    traced = tracing.trace(piece)
    anyone = federated_sum(federated_map(lambda x: ops.cast(x, np.int64), present)) > 0
    is_present, has_anyone = tracing.flatten((present, anyone))
    aggregated: set[Operation] = set()

    def step(op: Operation, inputs: list[Value]) -> Sequence[Value]:
        if op.definition is nodes.AGGREGATE:
            aggregated.add(op)
            totals = (_reduce if op.attrs["reducer"] else _fold)(op, inputs, is_present)
            return _server_map_if(has_anyone, op.attrs["report"], totals)
        if op.attrs.get("placement") == SERVER.value and any(x.op in aggregated for x in op.inputs):
            aggregated.add(op)
            return _server_map_if(has_anyone, op.attrs["function"], inputs)
        return copy_node(op, inputs)

    results = traced.function.interpret(traced.captures, step)
    return tracing.wrap(traced.result, iter(results)), anyone


def _reduce(op: Operation, inputs: list[Value], is_present: Value) -> Sequence[Value]:
    """Returns the totals of a sum, minimum or maximum. An absent client sends the identity."""
    reducer, width = op.attrs["reducer"], len(op.attrs["report"].parameters)

    def sent(here: Value, *values: Value) -> list[Value]:
        return [
            ops.where(here, x, 0 if reducer == "sum" else extreme(x.dtype, reducer == "min"))
            for x in values
        ]

    return _totals(op, [*inputs[:width], *_map(sent, [is_present, *inputs[width:]], CLIENTS.value)])


def _fold(op: Operation, inputs: list[Value], is_present: Value) -> Sequence[Value]:
    """Returns the totals of any aggregation. An absent client leaves the accumulator unchanged."""
    accumulate: Function = op.attrs["accumulate"]
    width = len(accumulate.results)

    def accumulate_if(*arguments: Value) -> Sequence[Value]:
        *operands, here = arguments
        return _apply_if(here, accumulate, operands, otherwise=operands[:width])

    types = [*accumulate.parameter_types, TensorType(bool)]
    return _totals(op, [*inputs, is_present], accumulate=tracing.trace_flat(accumulate_if, types))


def _totals(op: Operation, inputs: list[Value], **changes: Any) -> Sequence[Value]:
    """Applies the aggregation without its `report`, and so returns its accumulator."""
    unchanged = tracing.trace_flat(lambda *totals: totals, op.attrs["report"].parameter_types)
    return apply(nodes.AGGREGATE, inputs, {**op.attrs, **changes, "report": unchanged}, op.location)


def _server_map_if(
    condition: Value, function: Function, inputs: Sequence[Value]
) -> Sequence[Value]:
    def guarded(holds: Value, *arguments: Value) -> Sequence[Value]:
        return _apply_if(holds, function, arguments, list(map(_zeros, function.result_types)))

    return _map(guarded, [condition, *inputs], SERVER.value)


def _map(
    function: Callable[..., Sequence[Value]], inputs: Sequence[Value], placement: str
) -> Sequence[Value]:
    traced = tracing.trace_flat(function, [nodes.member_of(tracing.type_of(x)) for x in inputs])
    results: Sequence[Value] = nodes.MAP(*inputs, function=traced, placement=placement)
    return results


def _apply_if(
    condition: Value, function: Function, arguments: Sequence[Value], otherwise: Sequence[Value]
) -> Sequence[Value]:
    """Applies `function` if the condition holds, and otherwise returns `otherwise`.

    It uses a loop of one step or none, since `where` computes both sides and needs equal shapes.
    """
    carried = len(otherwise)
    body = tracing.trace_flat(
        lambda *seen: function.inline(*seen[carried + 1 :]),
        [*function.result_types, TensorType(np.int32), *function.parameter_types],
    )
    steps = UNSTACK(ops.arange(ops.cast(condition, np.int32)))
    results: Sequence[Value] = SCAN(
        *otherwise, steps, *arguments, body=body, num_carry=carried, num_xs=1
    )
    return results


def _zeros(leaf: Type) -> Value:
    """Returns zeros of this type, with a length of zero for each unknown dimension."""
    if isinstance(leaf, SequenceType):
        return UNSTACK(ops.expand_dims(_zeros(leaf.element), 0)[:0])
    tensor = tensor_within(leaf)
    return ops.zeros([size or 0 for size in tensor.shape or ()], tensor.dtype)
