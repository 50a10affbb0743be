"""Cuts a function into segments, each of which runs on XLA or on NumPy.

XLA gets a node if the node's shapes are fixed, and `xla_ops.py` has a rule for its op.
"""

import enum
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from beamfed.backends.vectorized import FOR_EACH_CLIENT
from beamfed.backends.xla_ops import RULES, jax
from beamfed.graph.core import CONST, Operation, Output, Value, apply
from beamfed.graph.function import Function, copy_node
from beamfed.graph.ops import convolution, linear, loops, shapes
from beamfed.graph.ops.loops import BATCH, SCAN, STACK, UNSTACK
from beamfed.graph.tracing import trace_flat, type_of
from beamfed.graph.types import SequenceType, TensorType, Type, is_assignable
from beamfed.records.tensors import STRING

# ForEachClient stands for a convolution or a pooling.
_CONVOLUTIONS = {*convolution.CONV, *convolution.DEPTHWISE, FOR_EACH_CLIENT}
# In a function with products, a segment that has none is left to NumPy if each of its inputs and
# results has fewer elements than this.
_LIGHT_ON_CPU, _LIGHT_BESIDE_DEVICE = 1 << 18, 1 << 12
# Maps each sequence of batches to the type of a full batch in it.
FullBatches: TypeAlias = Mapping[Output, TensorType]


class Place(enum.IntEnum):
    """Where a segment runs: on NumPy (the host), on XLA (the device), or as a stepped loop."""

    HOST = 0
    DEVICE = 1
    LOOP = 2  # one `Scan`, stepped from Python


@dataclass(frozen=True)
class Segment:
    place: Place
    function: Function


def specialize(
    function: Function, types: Sequence[Type], known: Mapping[int, Value] | None = None
) -> Function:
    """Traces a function again for more exact types, and folds the sizes that become known.

    `known` maps the positions of any constant arguments to their values.
    """
    # The known lengths of sequences, which their types do not record.
    lengths: dict[Output, int | None] = {}

    def step(op: Operation, inputs: list[Value]) -> Sequence[Value]:
        if op.definition is shapes.SIZE and isinstance(
            size := shapes.size(*inputs, **op.attrs), int
        ):
            return [np.array(size, np.int32)]
        if op.definition is STACK:
            stacked = STACK(inputs[0], element=inputs[0].type.element)
            length = lengths.get(inputs[0].handle)
            dims = [length, *[None] * (stacked.ndim - 1)]
            return [stacked if length is None else shapes.reshape(stacked, dims)]
        if op.definition is SCAN:
            attrs = {**op.attrs, "body": _specialized_body(op, inputs)}
            outputs = apply(SCAN, inputs, attrs, op.location)
            carried = op.attrs["num_carry"]
            lengths.update(
                (y.handle, lengths.get(inputs[carried].handle)) for y in outputs[carried:]
            )
            return outputs
        outputs = copy_node(op, inputs)
        if op.definition is UNSTACK:
            lengths[outputs[0].handle] = (inputs[0].shape or [None])[0]
        return outputs

    def run(*arguments: Value) -> list[Value]:
        return function.interpret([(known or {}).get(i, x) for i, x in enumerate(arguments)], step)

    return trace_flat(run, types)


def _specialized_body(op: Operation, inputs: list[Value]) -> Function:
    body: Function = op.attrs["body"]
    carried = op.attrs["num_carry"]
    end = carried + op.attrs["num_xs"]
    start = [type_of(x) for x in inputs[:carried]]
    rest = [*(x.type.element for x in inputs[carried:end]), *map(type_of, inputs[end:])]
    known = {i: x for i, x in enumerate(inputs) if i >= end and isinstance(x, np.ndarray)}
    for carry in (start, body.parameter_types[:carried]):
        try:
            narrow = specialize(body, [*carry, *rest], known)
        except (TypeError, ValueError, IndexError):
            # Leave a step that cannot be traced to fail at run time, since it may never run.
            continue
        if all(map(is_assignable, carry, narrow.result_types)):
            return narrow
    return body


def full_batches(function: Function) -> FullBatches:
    found = {}
    for op in function.operations:
        if op.definition is BATCH and op.inputs[0].shape is not None:
            dims = list(op.inputs[0].shape)
            dims[op.attrs["axis"]] = op.attrs["size"]
            if None not in dims:
                found[op.outputs[0]] = TensorType(op.inputs[0].dtype, dims)
    return found


def cut(function: Function, batches: Collection[Output] = ()) -> list[Segment]:
    """Returns the function as a short list of segments, in the order in which they must run.

    Each segment makes its own copy of the constants that it needs.
    """
    places = _places(function)
    for op, place in places.items():
        if op.definition is SCAN and place is Place.HOST and _gains_from_stepping(op, batches):
            places[op] = Place.LOOP
    has_products = bool(_products(function))
    constants: set[Output] = set()
    # The places take turns in a fixed cycle, and each node runs in its place's first turn at which
    # its inputs exist. `ready` has the turn in which each value is computed.
    ready: dict[Output, int] = {}
    turns: dict[tuple[int, int], list[Operation]] = defaultdict(list)
    for number, op in enumerate(function.operations):
        if op.definition in (CONST, shapes.BROADCAST_TO, loops.UNSTACK) and constants.issuperset(
            op.inputs
        ):
            constants.update(op.outputs)
            continue
        earliest = max((ready.get(value, 0) for value in op.inputs), default=0)
        turn = earliest + (places[op] - earliest) % len(Place)
        ready.update(dict.fromkeys(op.outputs, turn))
        turns[turn, number if places[op] is Place.LOOP else 0].append(op)

    groups = [turns[key] for key in sorted(turns)]
    looped = [v for op, place in places.items() if place is Place.LOOP for v in op.inputs]
    passed = dict.fromkeys(v for v in (*looped, *function.results) if v in constants)
    segments = [Segment(Place.HOST, Function((), passed))] if passed else []
    for at, group in enumerate(groups):
        place, made = places[group[0]], [v for op in group for v in op.outputs]
        own = {*made, *(() if place is Place.LOOP else constants)}
        parameters = dict.fromkeys(v for op in group for v in op.inputs if v not in own)
        later = (v for rest in groups[at + 1 :] for op in rest for v in op.inputs)
        needed = {*later, *function.results}
        part = Function(parameters, [value for value in made if value in needed])
        # NumPy would give a loop's outputs as a list, where a later segment may expect one array.
        is_stacked = any(v.op.definition is SCAN and not _is_fixed(v.type) for v in part.results)
        if place is Place.DEVICE and has_products and _is_light(part) and not is_stacked:
            # The small amount of work between the products is not worth compiling.
            place = Place.HOST
        segments.append(Segment(place, part))
    return segments


def _places(function: Function, fixed_sequences: Sequence[Output] = ()) -> dict[Operation, Place]:
    # The device holds a sequence as one array, which is possible only if it was made there.
    stacked = set(fixed_sequences)
    places = {}
    for op in function.operations:
        fits = all(value in stacked or _is_fixed(value.type) for value in op.inputs)
        if op.definition is SCAN:
            fits = fits and _loops_on_device(op)
        elif op.definition not in (STACK, UNSTACK):
            has_rule = op.definition in RULES or op.definition is CONST
            fits = fits and has_rule and all(_is_fixed(value.type) for value in op.outputs)
        if fits:
            stacked.update(op.outputs)
        places[op] = Place.DEVICE if fits else Place.HOST
    return places


def _loops_on_device(op: Operation) -> bool:
    body: Function = op.attrs["body"]
    sequences = [value for value in body.parameters if isinstance(value.type, SequenceType)]
    return (
        all(map(_is_fixed, body.parameter_types[: op.attrs["num_carry"]]))
        and not any(inner.definition in _CONVOLUTIONS for inner in body.walk())
        and all(place is Place.DEVICE for place in _places(body, sequences).values())
    )


def _gains_from_stepping(op: Operation, batches: Collection[Output]) -> bool:
    """Returns whether the loop has products whose shapes are fixed, at least for a full batch."""
    body: Function = op.attrs["body"]
    has_batches = any(value in batches for value in op.inputs) or any(
        inner.definition is BATCH for inner in body.walk()
    )
    return any(
        has_batches or all(_is_fixed(value.type) for value in product.inputs)
        for product in _products(body)
    )


def has_own_memory() -> bool:
    """Returns whether an array must be copied to reach the device, as it must for a GPU."""
    return bool(jax.default_backend() != "cpu")


def _is_light(part: Function) -> bool:
    most = _LIGHT_BESIDE_DEVICE if has_own_memory() else _LIGHT_ON_CPU
    sizes = (getattr(v.type, "size", 0) or 0 for v in (*part.parameters, *part.results))
    return not _products(part) and max(sizes, default=0) < most


def _is_fixed(kind: Type) -> bool:
    return isinstance(kind, TensorType) and kind.size is not None and kind.dtype != STRING


def _products(function: Function) -> list[Operation]:
    """Returns the costly nodes: convolutions, and matrix products other than dot products."""
    return [
        op
        for op in function.walk()
        if op.definition in _CONVOLUTIONS
        or (op.definition is linear.MATMUL and op.outputs[0].shape != (1, 1))
    ]
