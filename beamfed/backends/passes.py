"""Rewrites that make a function cheaper without changing what it computes."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from beamfed.graph.core import Operation, Output, Value
from beamfed.graph.function import Function, copy_node
from beamfed.graph.ops import elementwise, loops
from beamfed.graph.ops.loops import SCAN
from beamfed.graph.tracing import trace_flat

# The functions that are already as simple as `simplify` can make them. They are keyed by id,
# because hashing a function is slow.
_SIMPLE: weakref.WeakValueDictionary[int, Function] = weakref.WeakValueDictionary()


def simplify(function: Function) -> Function:
    """Merges equal nodes, and drops the nodes that the results do not need, inside loops too."""
    while _SIMPLE.get(id(function)) is not function:
        simpler = _simplify_once(function)
        # Another pass can drop more only if this pass removed an input or an output of a loop.
        if _loop_widths(simpler) >= _loop_widths(function):
            _SIMPLE[id(simpler)] = simpler
        function = simpler
    return function


def _loop_widths(function: Function) -> int:
    return sum(len(op.inputs) + op.num_outputs for op in function.walk() if op.definition is SCAN)


def count_uses(function: Function) -> Counter[Output]:
    return Counter([*function.results, *(v for op in function.operations for v in op.inputs)])


def last_uses(function: Function) -> dict[Output, float]:
    """Returns, for each value, the position of the last node that produces or reads it.

    A result of the function gets infinity, because it outlives all of the nodes.
    """
    found: dict[Output, float] = {}
    for step, op in enumerate(function.operations):
        found.update(dict.fromkeys([*op.outputs, *op.inputs], step))
    return found | dict.fromkeys(function.results, math.inf)


def _simplify_once(function: Function) -> Function:
    uses = count_uses(function)
    seen: dict[Hashable, tuple[Sequence[Value], list[Value]]] = {}

    def step(op: Operation, inputs: list[Value]) -> Sequence[Value]:
        if op.definition in (loops.IDENTITY, elementwise.STOP_GRADIENT):
            return inputs
        if op.definition is SCAN:
            return _pruned_scan(op, inputs, [value in uses for value in op.outputs])
        key = (op.type, *map(_merge_key, inputs), *map(_merge_key, op.attrs.values()))
        if key not in seen:
            # Keep the inputs alive, so that no other array can reuse an id that is in a key.
            seen[key] = copy_node(op, inputs), inputs
        return seen[key][0]

    return trace_flat(lambda *args: function.interpret(args, step), function.parameter_types)


def _merge_key(value: Any) -> Hashable:
    """Returns a key that is equal for two inputs or attributes only if they are the same."""
    if isinstance(value, Output):
        return value.handle
    if isinstance(value, np.ndarray):
        small = value.size <= 16 and value.dtype != object
        return (value.dtype.str, value.shape, value.tobytes()) if small else id(value)
    return value if isinstance(value, Function) else repr(value)


def _pruned_scan(op: Operation, inputs: list[Value], used: list[bool]) -> list[Value]:
    """Copies a loop without its unused outputs, and without the operands that only they need."""
    body: Function = op.attrs["body"]
    num_carry, num_xs = op.attrs["num_carry"], op.attrs["num_xs"]
    kept = {i for i, is_used in enumerate(used) if is_used}
    while True:
        pruned = _simplify_once(Function(body.parameters, [body.results[i] for i in sorted(kept)]))
        uses = count_uses(pruned)
        read = {i for i, parameter in enumerate(pruned.parameters) if parameter in uses}
        carried = {i for i in read | kept if i < num_carry}
        if carried <= kept:
            break
        kept |= carried
    # Keep one sequence even if the body reads none, because it sets the number of steps.
    columns = {i for i in read if num_carry <= i < num_carry + num_xs} or {num_carry}
    operands = sorted(carried | columns | read)
    attrs = {
        "body": Function([pruned.parameters[i] for i in operands], pruned.results),
        "num_carry": len(carried),
        "num_xs": len(columns),
    }
    results = iter(SCAN(*(inputs[i] for i in operands), **{**op.attrs, **attrs}))
    return [next(results) if i in kept else None for i in range(len(used))]
