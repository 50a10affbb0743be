"""Encodes functions and types as protobuf messages. `serialization.py` decodes them."""

import functools
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from beamfed.graph import types
from beamfed.graph.core import Operation, Output
from beamfed.graph.listing import is_function
from beamfed.protos import graph_pb2 as pb
from beamfed.records import tensors

if TYPE_CHECKING:
    from beamfed.graph.function import Function

CONTAINERS = {"dict": dict, "list": list, "tuple": tuple}


class Unstored:
    """The base of attributes that are stored as None. Code that loads the graph supplies them."""


def encode_function(function: "Function", labelled: bool = True) -> pb.Function:
    """Encodes a function. `labelled` includes the nodes' names and source locations."""
    return encode_nodes(function.parameters, function.operations, function.results, labelled)


def fingerprint(function: "Function") -> str:
    """Returns a SHA-256 digest of the function, without its nodes' names and source locations."""
    content = encode_function(function, labelled=False).SerializeToString(deterministic=True)
    return hashlib.sha256(content).hexdigest()


def encode_type(whole: types.Type) -> pb.Type:
    message = pb.Type()
    match whole:
        case types.TensorType():
            message.tensor.dtype = tensors.dtype_code(whole.dtype)
            message.tensor.shape.unknown_rank = whole.shape is None
            for size in whole.shape or ():
                message.tensor.shape.dim.add(size=-1 if size is None else size)
        case types.StructType():
            plain = whole.container in CONTAINERS.values()
            message.struct.container = whole.container.__name__ if plain else ""
            for name, member in whole.fields:
                message.struct.fields.add(name=name, type=_encode_member(member))
        case types.SequenceType():
            message.sequence.CopyFrom(encode_type(whole.element))
        case types.FederatedType():
            message.federated.member.CopyFrom(encode_type(whole.member))
            message.federated.placement = whole.placement.value
            message.federated.all_equal = whole.all_equal
    return message


# A wide table has thousands of leaves but only a few distinct types, so each type is encoded once.
_encode_leaf = functools.lru_cache(maxsize=256)(encode_type)


def _encode_member(member: types.Type) -> pb.Type:
    return _encode_leaf(member) if isinstance(member, types.TensorType) else encode_type(member)


def encode_nodes(
    parameters: Sequence[Output],
    operations: Sequence[Operation],
    results: Sequence[Output],
    labelled: bool,
) -> pb.Function:
    message = pb.Function(parameters=[_encode_leaf(value.type) for value in parameters])
    numbers = {value: number for number, value in enumerate(parameters)}
    count = len(parameters)
    for op in operations:
        node = message.nodes.add(op=op.type, inputs=[numbers[value] for value in op.inputs])
        if labelled:
            node.name, node.location = op.name, op.location
        for name, value in op.attrs.items():
            node.attrs[name].CopyFrom(_encode_attr(value, labelled))
        for output in op.outputs:
            numbers.setdefault(output, count + output.index)
        count += op.num_outputs
    message.results.extend(numbers[value] for value in results)
    return message


def _encode_attr(value: Any, labelled: bool) -> pb.Attribute:
    match value:
        case None | Unstored():
            return pb.Attribute()
        case bool():
            return pb.Attribute(flag=value)
        case int():
            return pb.Attribute(integer=value)
        case float():
            return pb.Attribute(number=value)
        case str():
            return pb.Attribute(text=value)
        case np.dtype():
            return pb.Attribute(dtype=tensors.dtype_code(value))
        case np.ndarray():
            return pb.Attribute(tensor=tensors.encode_tensor(value))
        case tuple():
            items = [_encode_attr(item, labelled) for item in value]
            return pb.Attribute(list=pb.Attribute.List(items=items))
        case _ if is_function(value):
            return pb.Attribute(function=encode_function(value, labelled))
        case types.Type():
            return pb.Attribute(type=encode_type(value))
    raise TypeError(f"An attribute of type {type(value).__name__} cannot be saved.")
