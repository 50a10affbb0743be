"""Batching rules for the ops on images, which only XLA can compute for several clients at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from beamfed.backends.batching_rules import RULES, Lane
from beamfed.graph.core import Operation, Value
from beamfed.graph.definitions import OPS
from beamfed.graph.ops import convolution, pooling
from beamfed.graph.registry import register_op
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array

Attrs = Sequence[tuple[str, Any]]


def _type(*inputs: TensorType, op: str, batched: Sequence[bool], attrs: Attrs) -> TensorType:
    pairs = list(zip(inputs, batched, strict=True))
    (one,) = OPS[op].infer(
        [TensorType(x.dtype, x.dims[1:]) if is_batched else x for x, is_batched in pairs],
        dict(attrs),
    )
    assert isinstance(one, TensorType)
    return TensorType(one.dtype, (inputs[batched.index(True)].dims[0], *one.dims))


def _one_by_one(*inputs: Array, op: str, batched: Sequence[bool], attrs: Attrs) -> Array:
    kernel, pairs = OPS[op].kernel, list(zip(inputs, batched, strict=True))
    assert kernel is not None
    clients = range(len(inputs[batched.index(True)]))
    own = ([x[client] if is_batched else x for x, is_batched in pairs] for client in clients)
    return np.stack([kernel(*each, **dict(attrs)) for each in own])


# Applies the op named `op` for each client. `batched` tells which inputs have the clients as their
# first axis.
FOR_EACH_CLIENT = register_op(
    "ForEachClient", "inputs* -> output", type_rule=_type, kernel=_one_by_one, memory="new"
)


def _for_each_client(clients: Value, op: Operation, lanes: list[Lane]) -> list[Lane]:
    values, batched = zip(*lanes, strict=True)
    attrs = tuple(op.attrs.items())
    return [Lane(FOR_EACH_CLIENT(*values, op=op.type, batched=batched, attrs=attrs), True)]


_POOLS = pooling.MAX_POOL, pooling.MAX_UNPOOL, pooling.AVERAGE_POOL, pooling.AVERAGE_UNPOOL
WITH_IMAGES = RULES | dict.fromkeys(
    (*convolution.CONV, *convolution.DEPTHWISE, *_POOLS), _for_each_client
)
