"""Shape arithmetic on a batch size that is not known yet.

Exporters compute shapes with tensor ops, as in Concat(Gather(Shape(x), 0), -1). One unknown element
would make such a whole tensor unknown. So we track each element separately, and every other
dimension stays a known number, which later layers need.
"""

import math
from collections.abc import Sequence

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Operation, Output, Value, constant_of
from beamfed.graph.function import ancestors, copy_node
from beamfed.graph.ops import elementwise, loops
from beamfed.graph.types import TensorType

_LONGEST = 64  # A tensor with more elements is not taken for a shape.
_MOVES = {"ConcatV2", "GatherV2", "StridedSlice", "ExpandDims", "Squeeze", "Reshape", "Split"}


class SizeTracker:
    """Tracks the elements of the short tensors that are computed from shapes."""

    def __init__(self) -> None:
        self._elements: dict[Output, list[Value] | None] = {}

    def settled(self, value: Value) -> Value:
        """Returns the value as an array if it comes only from known dimensions, else unchanged."""
        found = self._derived(value)
        if found is None or any(isinstance(element, Output) for element in found):
            return value
        return np.array(found, value.dtype).reshape(value.shape)

    def numbers(self, value: Value) -> list[Value]:
        """Returns each element as a Python number if it is known, or else as a traced scalar."""
        count = TensorType(value.dtype, value.shape).size
        if count is None or count > (_LONGEST if isinstance(value, Output) else 2**16):
            raise ValueError(f"{TensorType(value.dtype, value.shape)} is too long for a shape")
        return [e if isinstance(e, Output) else e.item() for e in self._all(value)]

    def _all(self, value: Value) -> list[Value]:
        if (array := constant_of(value)) is not None:
            return list(array.ravel())
        if value.op.type == "BroadcastTo" and value.op.inputs[0].shape == ():
            return self._all(value.op.inputs[0]) * math.prod(value.shape)
        return self._derived(value) or list(ops.ravel(value))

    def _derived(self, value: Value) -> list[Value] | None:
        """Returns the elements of a short tensor that comes from a shape, or None for any other."""
        if not isinstance(value, Output) or not _is_short(value):
            return None
        if value.handle not in self._elements:
            self._elements[value.handle] = self._follow(value.op, value.handle)
        return self._elements[value.handle]

    def _follow(self, op: Operation, result: Output) -> list[Value] | None:
        if op.type == "Size":
            return [result]
        if not all(map(_is_short, op.inputs)) or not any([*map(self._derived, op.inputs)]):
            return None
        if op.definition in elementwise.DEFINITIONS or op.definition is loops.IDENTITY:
            pool, places = self._pooled(op.inputs)
            rows = zip(*(p.ravel() for p in np.broadcast_arrays(*places)), strict=True)
            return [_scalar(op, [pool[i] for i in row]) for row in rows]
        data = op.inputs if op.type == "ConcatV2" else op.inputs[:1]
        settings = [constant_of(value) for value in op.inputs[len(data) :]]
        if op.type not in _MOVES or any(setting is None for setting in settings):
            return None
        pool, places = self._pooled(data)
        return [pool[i] for i in copy_node(op, [*places, *settings])[result.index].ravel()]

    def _pooled(self, values: Sequence[Value]) -> tuple[list[Value], list[Value]]:
        """Returns the values' elements in one list, and each value as indices into that list."""
        pool: list[Value] = []
        places = []
        for value in values:
            own = self._all(value)
            places.append(len(pool) + np.arange(len(own)).reshape(value.shape))
            pool += own
        return pool, places


def _is_short(value: Output) -> bool:
    return isinstance(value.type, TensorType) and 0 < (value.type.size or 0) <= _LONGEST


def _is_size(value: Value) -> bool:
    return isinstance(value, Output) and value.op.type == "Size"


def _scalar(op: Operation, inputs: list[Value]) -> Value:
    first, last = inputs[0], inputs[-1]
    if op.type == "Cast" and _is_size(first) and op.attrs["dtype"] == np.int64:
        return first
    if op.type == "Equal" and _is_size(first) and not isinstance(last, Output) and last < 0:
        return np.False_
    if op.type == "SelectV2" and not isinstance(first, Output):
        return inputs[1] if first else last
    typed = [ops.cast(x, own.dtype) for x, own in zip(inputs, op.inputs, strict=True)]
    return copy_node(op, typed)[0]


def reshape(x: Value, shape: Sequence[Value]) -> Value:
    """Reshapes like `ops.reshape`, and also resolves the -1 in `[another tensor's batch, -1]`."""
    traced = [d for d in shape if isinstance(d, Output)]
    fixed = [d for d in shape if not isinstance(d, Output)]
    own = [d for d in x.shape if d is not None]
    is_batch = len(traced) == 1 == x.ndim - len(own) and _is_size(traced[0])
    if -1 in fixed and is_batch and not any(map(_merges_batch, ancestors([x, *traced]))):
        rest, left_over = divmod(math.prod(own), -math.prod(fixed) or 1)
        if not left_over:
            shape = [d if isinstance(d, Output) or d != -1 else rest for d in shape]
    return ops.reshape(x, list(shape))


def _merges_batch(op: Operation) -> bool:
    """Returns whether an unknown dimension after this node may differ from the batch size."""
    after = op.outputs[0].shape or ()
    if op.type == "Reshape":
        before = op.inputs[0].shape or ()
        return math.prod(filter(None, before)) != math.prod(filter(None, after))
    if op.type == "ConcatV2":
        return after[op.attrs["axis"]] is None
    return after.count(None) > 1
