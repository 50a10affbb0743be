"""The rules by which each op computes several clients at once.

If a function applies an op that has no rule here to a client's own values, its clients are computed
one by one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from beamfed.graph import ops, tracing
from beamfed.graph.core import Operation, Output, Value, apply
from beamfed.graph.definitions import OpDef
from beamfed.graph.function import copy_node
from beamfed.graph.ops import (
    elementwise,
    indexing,
    joining,
    linear,
    loops,
    neural,
    random,
    reductions,
    shapes,
    sorting,
    sparse,
    strings,
)
from beamfed.graph.types import Dims, TensorType


class NotBatchableError(Exception):
    """An op has no batching rule, or its result's shape may differ between clients."""


class Lane(NamedTuple):
    """A value, and whether it is batched. A batched value has the clients as its first axis."""

    value: Value
    batched: bool


# A rule takes the number of clients, a node, and the node's inputs, of which at least one is
# batched. It returns the node's results.
Rule = Callable[[Value, Operation, list[Lane]], list[Lane]]
RULES: dict[OpDef, Rule] = {}


def _rule_for(*definitions: OpDef) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(definitions, rule))
        return rule

    return register


def widen(clients: Value, lane: Lane) -> Value:
    """Returns the lane's value with a clients' axis, by broadcasting it if it is not batched."""
    if lane.batched:
        return lane.value
    if not isinstance(tracing.type_of(lane.value), TensorType):
        raise NotBatchableError("a sequence that all clients share")
    return ops.broadcast_to(lane.value, (clients, *ops.shape(lane.value)))


def _batched(values: Sequence[Value]) -> list[Lane]:
    return [Lane(value, True) for value in values]


def apply_with(op: Operation, *inputs: Value, **changed: Any) -> list[Value]:
    """Applies a node's op to other inputs, with some of its attributes changed."""
    return apply(op.definition, inputs, {**op.attrs, **changed}, op.location)


def _aligned(lane: Lane, rank: int) -> Value:
    """Inserts axes after the clients' axis, until each client's value has the rank `rank`."""
    if not lane.batched:
        return lane.value
    return shapes.expand_dims(lane.value, tuple(range(1, rank + 2 - lane.value.ndim)))


def _next_axis(axis: Any) -> Any:
    if isinstance(axis, tuple):
        return tuple(map(_next_axis, axis))
    return axis + 1 if axis >= 0 else axis


def _prefixed(first: Any) -> Callable[[Any], Any]:
    return lambda rest: (first, *rest)


# These ops are batched by batching all of their inputs, and changing the attributes listed here.
_NEW_ATTRS: dict[OpDef, dict[str, Callable[[Any], Any]]] = {
    reductions.ARGMAX: {"dimension": _next_axis},
    reductions.ARGMIN: {"dimension": _next_axis},
    sorting.ARGSORT: {"axis": _next_axis},
    loops.BATCH: {"axis": _next_axis},
    joining.CONCAT: {"axis": _next_axis},
    reductions.CUMSUM: {"axis": _next_axis},
    shapes.EXPAND_DIMS: {"dim": _next_axis},
    neural.LOG_SOFTMAX: {},
    sparse.ONE_HOT: {},
    neural.SOFTMAX: {},
    neural.CROSS_ENTROPY: {},
    joining.SPLIT: {"split_dim": _next_axis},
    shapes.SQUEEZE: {"squeeze_dims": _next_axis},
    indexing.SLICE: {"slices": _prefixed((None, None, None))},
    strings.HASH: {},
    strings.LENGTH: {},
    sorting.TOP_K: {},
    shapes.TRANSPOSE: {"perm": lambda perm: (0, *_next_axis(perm))},
}


@_rule_for(*_NEW_ATTRS)
def _with_new_attrs(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    changed = {name: new(op.attrs[name]) for name, new in _NEW_ATTRS[op.definition].items()}
    return _batched(apply_with(op, *(widen(clients, lane) for lane in lanes), **changed))


@_rule_for(*elementwise.DEFINITIONS, loops.IDENTITY, random.FOLD_IN, linear.MATMUL)
def _broadcasting(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    rank = len(op.outputs[0].shape or ())
    return _batched(copy_node(op, [_aligned(lane, rank) for lane in lanes]))


@_rule_for(elementwise.CHECK)
def _check(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    return [Lane(copy_node(op, [lane.value for lane in lanes])[0], lanes[0].batched)]


@_rule_for(shapes.SIZE)
def _size(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    x, axis = lanes[0].value, op.attrs["axis"]
    size = ops.size(x) // clients if axis is None else ops.size(x, _next_axis(axis))
    return [Lane(np.int32(size) if isinstance(size, int) else size, False)]


@_rule_for(reductions.ALL, reductions.ANY, reductions.MAX, reductions.MIN)
@_rule_for(reductions.PROD, reductions.SUM)
def _reduction(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    x, axes = lanes[0].value, op.attrs["reduction_indices"]
    moved = tuple(range(1, x.ndim)) if axes is None else _next_axis(axes)
    return _batched(apply_with(op, x, reduction_indices=moved))


def _shared(op: Operation, lanes: Sequence[Lane]) -> list[Value]:
    """Returns the values of inputs that must be the same for all clients, such as sizes."""
    if any(lane.batched for lane in lanes):
        raise NotBatchableError(op.type)
    return [lane.value for lane in lanes]


def _shaped(
    clients: Value, op: Operation, x: Value, sizes: list[Value], shape: Dims, **changed: Any
) -> list[Lane]:
    """Batches an op that has a `shape` attribute, by putting the clients' axis in front of it."""
    if not isinstance(clients, Output):
        return _batched(apply_with(op, x, *sizes, shape=(int(clients), *shape), **changed))
    return _batched(apply_with(op, x, clients, *sizes, shape=(None, *shape), **changed))


@_rule_for(random.BITS)
def _random_bits(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    return _batched(copy_node(op, [lanes[0].value, *_shared(op, lanes[1:])]))


@_rule_for(shapes.RESHAPE)
def _reshape(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    # Replace a -1 with its length if the unbatched node knew it, so that the result's type keeps
    # it.
    known = zip(op.attrs["shape"], op.outputs[0].shape or (), strict=True)
    shape = tuple(found if d == -1 and found is not None else d for d, found in known)
    return _shaped(clients, op, lanes[0].value, _shared(op, lanes[1:]), shape)


@_rule_for(shapes.BROADCAST_TO)
def _broadcast_to(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    sizes, shape = _shared(op, lanes[1:]), op.attrs["shape"]
    return _shaped(clients, op, _aligned(lanes[0], len(shape)), sizes, shape)


@_rule_for(shapes.SUM_TO)
def _sum_to(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    x, sizes, shape = lanes[0].value, _shared(op, lanes[1:]), op.attrs["shape"]
    if extra := x.ndim - 1 - len(shape):
        x = ops.sum(x, tuple(range(1, 1 + extra)))
    return _shaped(clients, op, x, sizes, shape)


@_rule_for(indexing.UNSLICE)
def _unslice(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    sizes, slices = _shared(op, lanes[1:]), ((None, None, None), *op.attrs["slices"])
    return _shaped(clients, op, lanes[0].value, sizes, op.attrs["shape"], slices=slices)


@_rule_for(joining.PAD)
def _pad(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    paddings = ((0, 0), *op.attrs["paddings"])
    return _batched(apply_with(op, lanes[0].value, *_shared(op, lanes[1:]), paddings=paddings))


@_rule_for(indexing.GATHER)
def _gather(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    (params, indices), axis = lanes, op.attrs["axis"] % op.inputs[0].ndim
    if not indices.batched:
        return _batched([ops.take(params.value, indices.value, axis + 1)])
    if not params.batched:
        return _batched([ops.moveaxis(ops.take(params.value, indices.value, axis), axis, 0)])
    if axis:
        raise NotBatchableError(f"{op.type} along a later axis")
    return _batched([ops.take(*_flattened(clients, params.value, indices.value), 0)])


@_rule_for(indexing.SCATTER_ADD)
def _scatter_add(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    if op.attrs["axis"]:
        raise NotBatchableError(f"{op.type} along a later axis")
    tensor, indices, updates = lanes
    whole = widen(clients, tensor)
    rows, flat = _flattened(clients, whole, widen(clients, indices))
    aligned = _aligned(updates, flat.ndim + rows.ndim - 2)
    return _batched([ops.reshape(ops.scatter_add(rows, flat, aligned), ops.shape(whole))])


def _flattened(clients: Value, x: Value, indices: Value) -> tuple[Value, Value]:
    """Joins all clients' rows into one array, and offsets each client's indices to match."""
    _, length, *rest = ops.shape(x)
    within = ops.take(ops.arange(length), indices, 0)  # the lookup checks the indices' range
    starts = _aligned(Lane(ops.arange(clients) * length, True), indices.ndim - 1)
    return ops.reshape(x, (clients * length, *rest)), within + starts


@_rule_for(loops.UNSTACK)
def _unstack(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    return _batched([loops.UNSTACK(ops.moveaxis(lanes[0].value, 0, 1))])


@_rule_for(loops.ZIP)
def _zip(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    sequences = (widen(clients, lane) for lane in lanes)
    return _batched(apply_with(op, *sequences, element=lanes[0].value.type.element))


@_rule_for(loops.STACK)
def _stack(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    sequence = lanes[0].value
    moved = ops.moveaxis(loops.STACK(sequence, element=sequence.type.element), 0, 1)
    # Restore the number of clients, which the stack of an empty sequence has lost.
    return _batched([ops.reshape(moved, (clients, *ops.shape(moved)[1:]))])
