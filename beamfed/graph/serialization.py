"""Saves graphs as bytes, and decodes the protobuf messages that `encoding.py` writes.

Decoding infers every node's type again, which checks that the graph is valid.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import google_crc32c
from google.protobuf.message import DecodeError

from beamfed.errors import InputError, check_format_version
from beamfed.graph import definitions, tree, types
from beamfed.graph.core import Graph, Output
from beamfed.graph.encoding import CONTAINERS, encode_nodes
from beamfed.graph.function import Function
from beamfed.protos import graph_pb2 as pb
from beamfed.records import tensors

FORMAT_VERSION = 1
_SPARE_VALUES = 2**16


def to_bytes(graph: Graph) -> bytes:
    """Returns the graph as a protobuf message with a checksum, which `from_bytes` can read."""
    function = encode_nodes((), graph.operations, (), labelled=True)
    content = function.SerializeToString(deterministic=True)
    message = pb.Graph(
        format_version=FORMAT_VERSION, function=content, crc32c=google_crc32c.value(content)
    )
    return message.SerializeToString(deterministic=True)


def from_bytes(data: bytes) -> Graph:
    """Returns the graph that `to_bytes` saved, or raises an `InputError` if the data is damaged.

    If the graph uses your own op, first import the module that registers that op.
    """
    with refusing_damage("The graph"):
        message = pb.Graph.FromString(data)
        check_format_version("The graph", message.format_version, FORMAT_VERSION)
        if not message.HasField("crc32c") or message.crc32c != google_crc32c.value(
            message.function
        ):
            raise ValueError("its checksum is wrong")
        return _decode(pb.Function.FromString(message.function))[0]


@contextlib.contextmanager
def refusing_damage(what: str) -> Iterator[None]:
    """Turns the errors of decoding into an `InputError` which says that `what` is damaged.

    It catches many kinds of error, because a type rule can fail in any way on damaged attributes.
    """
    try:
        yield
    except InputError:
        raise
    except (DecodeError, ArithmeticError, AssertionError, AttributeError, LookupError,
            MemoryError, RecursionError, TypeError, ValueError) as error:  # fmt: skip
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(f"{what} is damaged or cannot be read: {cause}.") from None


def decode_function(message: pb.Function) -> Function:
    graph, values = _decode(message)
    graph.close()
    return Function(values[: len(message.parameters)], [values[i] for i in message.results])


def decode_type(message: pb.Type) -> types.Type:
    match message.WhichOneof("kind"):
        case "tensor":
            shape = message.tensor.shape
            dims = None if shape.unknown_rank else [dim.size for dim in shape.dim]
            return types.TensorType(tensors.dtype_from_code(message.tensor.dtype), dims)
        case "struct":
            fields = [
                (f.name if f.HasField("name") else None, _decode_member(f.type))
                for f in message.struct.fields
            ]
            return types.StructType(fields, CONTAINERS.get(message.struct.container, tree.Struct))
        case "sequence":
            return types.SequenceType(decode_type(message.sequence))
        case "federated":
            placed = message.federated
            placement = types.Placement(placed.placement)
            return types.FederatedType(decode_type(placed.member), placement, placed.all_equal)
    raise ValueError("a type is empty")


def _decode_leaf(message: pb.Type) -> types.Type:
    return _parse_type(message.SerializeToString())


@functools.lru_cache(maxsize=256)
def _parse_type(content: bytes) -> types.Type:
    return decode_type(pb.Type.FromString(content))


def _decode_member(message: pb.Type) -> types.Type:
    return _decode_leaf(message) if message.HasField("tensor") else decode_type(message)


def _decode(message: pb.Function) -> tuple[Graph, list[Output]]:
    graph = Graph()
    # Limit the number of values by the message's size. A damaged `Split` node of a few bytes could
    # otherwise declare enough outputs to exhaust the memory.
    most_values = _SPARE_VALUES + message.ByteSize()
    values = [graph._add_parameter(_decode_leaf(leaf), "input") for leaf in message.parameters]
    for node in message.nodes:
        definition = definitions.find_op(node.op)
        if max(node.inputs, default=-1) >= len(values):
            raise ValueError(f"a {node.op} node uses a value that is not defined before it")
        attrs = definition.complete({name: _decode_attr(a) for name, a in node.attrs.items()})
        inputs = [values[number] for number in node.inputs]
        values += graph._add(definition, inputs, attrs, node.name or None, node.location).outputs
        if len(values) > most_values:
            raise ValueError("its nodes have too many outputs")
    return graph, values


def _decode_attr(message: pb.Attribute) -> Any:
    match kind := message.WhichOneof("value"):
        case None:
            return None
        case "dtype":
            return tensors.dtype_from_code(message.dtype)
        case "tensor":
            return tensors.decode_tensor(message.tensor)
        case "list":
            return tuple(map(_decode_attr, message.list.items))
        case "function":
            return decode_function(message.function)
        case "type":
            return decode_type(message.type)
    return getattr(message, kind)
