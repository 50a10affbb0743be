"""Rewrites a client's function, so that each array operation computes several clients at once.

The clients must have the same number of rows. A batched tensor has a new first axis, with one entry
for each client. A batched sequence is a sequence of batched tensors. A value that is the same for
all clients stays unbatched, and is computed once.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from beamfed.backends.batching_rules import RULES, Lane, NotBatchableError, Rule, apply_with, widen
from beamfed.graph import ops, tracing
from beamfed.graph.core import Operation, Value
from beamfed.graph.definitions import OpDef
from beamfed.graph.frozen import FROZEN
from beamfed.graph.function import Function, copy_node
from beamfed.graph.ops.loops import SCAN
from beamfed.graph.ops.random import SCOPE_KEY
from beamfed.graph.types import SequenceType, TensorType, Type

__all__ = ["NotBatchableError", "batch_function"]


def batch_function(
    function: Function,
    batched: Sequence[bool],
    rules: Mapping[OpDef, Rule] = RULES,
    fixed: int | None = None,
) -> Function:
    """Returns the batched version of a function, or raises `NotBatchableError`.

    The new function takes the number of clients as an extra first argument, and all of its results
    are batched.

    Args:
        function: The function of one client.
        batched: For each parameter, whether its value differs between clients.
        rules: The batching rule of each op.
        fixed: If given, the new function is for exactly this many clients, and ignores its first
            argument.
    """

    def run(clients: Value, *arguments: Value) -> list[Value]:
        batcher = _Batcher(clients, rules, fixed)
        results = batcher.run(function, list(map(Lane, arguments, batched)))
        return [widen(batcher.clients, lane) for lane in results]

    types = (
        _lane_type(*pair, fixed) for pair in zip(function.parameter_types, batched, strict=True)
    )
    return tracing.trace_flat(run, [TensorType(np.int32), *types])


@functools.lru_cache(maxsize=256)
def _lane_type(leaf: Type, batched: bool, clients: int | None) -> Type:
    if not batched:
        return leaf
    if isinstance(leaf, SequenceType):
        return SequenceType(_lane_type(leaf.element, batched, clients))
    if not isinstance(leaf, TensorType) or leaf.shape is None:
        raise NotBatchableError(str(leaf))
    return TensorType(leaf.dtype, (clients, *leaf.shape))


class _Batcher:
    def __init__(self, clients: Value, rules: Mapping[OpDef, Rule], fixed: int | None) -> None:
        self.clients = clients if fixed is None else np.array(fixed, np.int32)
        self._rules, self._fixed = rules, fixed

    def run(self, function: Function, arguments: Sequence[Lane]) -> list[Lane]:
        return function.interpret(arguments, self._step)

    def _step(self, op: Operation, lanes: list[Lane]) -> list[Lane]:
        if op.definition is SCAN:
            return self._scan(op, lanes)
        # This op has no inputs, but its result differs between clients.
        if op.definition is SCOPE_KEY:
            (keys,) = apply_with(op, batched=True)
            return [Lane(keys if self._fixed is None else ops.reshape(keys, [self._fixed]), True)]
        if op.definition is FROZEN:
            return [Lane(apply_with(op)[0], False)]
        if op.definition.scoped or any(value.shape is None for value in (*op.inputs, *op.outputs)):
            raise NotBatchableError(op.type)
        if not any(lane.batched for lane in lanes):
            return [Lane(value, False) for value in copy_node(op, [lane.value for lane in lanes])]
        if op.definition not in self._rules:
            raise NotBatchableError(op.type)
        return self._rules[op.definition](self.clients, op, lanes)

    def _scan(self, op: Operation, lanes: list[Lane]) -> list[Lane]:
        """Batches a loop. It traces the body again until no more of the carry becomes batched."""
        body: Function = op.attrs["body"]
        num_carry = op.attrs["num_carry"]
        flags = [lane.batched for lane in lanes]
        while True:
            found: list[bool] = []

            def step(*arguments: Value, found: list[bool] = found) -> list[Value]:
                inner = _Batcher(arguments[-1], self._rules, self._fixed)
                results = inner.run(body, list(map(Lane, arguments[:-1], flags)))
                found += [
                    lane.batched or (i < num_carry and flags[i]) for i, lane in enumerate(results)
                ]
                return [
                    widen(inner.clients, r) if wide else r.value
                    for r, wide in zip(results, found, strict=True)
                ]

            pairs = zip(body.parameter_types, flags, strict=True)
            types = [_lane_type(*pair, self._fixed) for pair in pairs]
            batched_body = tracing.trace_flat(step, [*types, TensorType(np.int32)])
            if found[:num_carry] == flags[:num_carry]:
                break
            flags[:num_carry] = found[:num_carry]
        operands = [
            widen(self.clients, x) if wide else x.value
            for x, wide in zip(lanes, flags, strict=True)
        ]
        return list(map(Lane, apply_with(op, *operands, self.clients, body=batched_body), found))
