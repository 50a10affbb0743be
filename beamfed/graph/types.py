"""The types of values and computations, which print in the notation of TensorFlow Federated.

A graph holds only leaves. A leaf is a tensor, a sequence of leaves, or a leaf placed at the server
or the clients. Structures are flattened at function boundaries, so `<a=int32,b=float32>*` becomes
the two leaves `int32*` and `float32*`.
"""

import enum
import functools
import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from beamfed.graph import tree
from beamfed.records.tensors import STRING, DType, canonical_dtype

Dims: TypeAlias = tuple[int | None, ...]


class ShapeError(TypeError, ValueError):
    """Shapes do not fit together.

    It is a `TypeError` because a shape is part of a type here, and a `ValueError` because NumPy
    raises that.
    """


class Placement(enum.Enum):
    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __repr__(self) -> str:
        return self.value

    __str__ = __repr__


SERVER, CLIENTS = Placement.SERVER, Placement.CLIENTS


class Type:
    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, init=False, repr=False)
class TensorType(Type):
    """The type of an array: a dtype and a shape. It prints as `float32[?,3]`, for example.

    A dimension of `None` is unknown. If the shape itself is `None`, the rank is unknown too.
    """

    dtype: DType
    shape: Dims | None

    def __init__(self, dtype: Any, shape: Iterable[int | None] | None = ()) -> None:
        if shape is not None:
            shape = tuple(None if d is None or d == -1 else operator.index(d) for d in shape)
            if any(d is not None and d < 0 for d in shape):
                raise ShapeError(f"A dimension cannot be negative, as in {list(shape)}.")
        object.__setattr__(self, "dtype", canonical_dtype(dtype))
        object.__setattr__(self, "shape", shape)

    @property
    def dims(self) -> Dims:
        """The shape, for code that needs a known rank. An unknown rank raises an error."""
        if self.shape is None:
            raise ShapeError(f"the rank of {self} must be known")
        return self.shape

    @property
    def size(self) -> int | None:
        """The number of elements, or None if any dimension is unknown."""
        if self.shape is None or None in self.shape:
            return None
        return math.prod(d for d in self.shape if d is not None)

    def __str__(self) -> str:
        name = "str" if self.dtype == STRING else self.dtype.name
        return name if self.shape == () else name + format_shape(self.shape)


@dataclass(frozen=True, init=False, repr=False)
class StructType(Type):
    """The type of a structure, whose fields may have names. It prints as `<a=int32,b=float32>`.

    Args:
        fields: A dict of types, or a list whose items are types or `(name, type)` pairs.
        container: The Python class in which values of this type are returned. Equality ignores it.
    """

    fields: tuple[tuple[str | None, Type], ...]
    container: type = field(compare=False)

    def __init__(self, fields: Any, container: type = tree.Struct) -> None:
        named = isinstance(fields, dict | tree.Struct)
        items = tree.fields_of(fields) if named else fields
        pairs = (item if _is_field(item) else (None, item) for item in items)
        object.__setattr__(self, "fields", tuple((name, to_type(t)) for name, t in pairs))
        object.__setattr__(self, "container", container)

    @property
    def names(self) -> list[str | None]:
        """The names of the fields in order, with None for a field that has no name."""
        return [name for name, _ in self.fields]

    def __len__(self) -> int:
        return len(self.fields)

    def __iter__(self) -> Iterator[Type]:
        return (member for _, member in self.fields)

    def __getitem__(self, key: int | str) -> Type:
        member: Type = tree.Struct(self.fields)[key]
        return member

    def __str__(self) -> str:
        return "<" + ",".join(f"{n}={t}" if n is not None else str(t) for n, t in self.fields) + ">"


@dataclass(frozen=True, init=False, repr=False)
class SequenceType(Type):
    """The type of a sequence of any length, such as a client's rows. It prints as `int32*`.

    `element` is the type of each element.
    """

    element: Type

    def __init__(self, element: Any) -> None:
        object.__setattr__(self, "element", _unplaced(to_type(element)))

    def __str__(self) -> str:
        return f"{self.element}*"


@dataclass(frozen=True, init=False, repr=False)
class FederatedType(Type):
    """The type of a value that is placed at the server or at the clients.

    It prints as `float32@SERVER`, or as `{float32}@CLIENTS` if the clients' values may differ.

    Args:
        member: The type of the value that the server, or each client, holds.
        placement: `bf.SERVER` or `bf.CLIENTS`.
        all_equal: Whether all clients hold the same value, as they do after a broadcast. It is
            always true at the server.
    """

    member: Type
    placement: Placement
    all_equal: bool

    def __init__(self, member: Any, placement: Placement, all_equal: bool = False) -> None:
        if not isinstance(placement, Placement):
            raise TypeError(f"A placement is bf.SERVER or bf.CLIENTS, not {placement!r}.")
        object.__setattr__(self, "member", _unplaced(to_type(member)))
        object.__setattr__(self, "placement", placement)
        object.__setattr__(self, "all_equal", all_equal or placement is SERVER)

    def __str__(self) -> str:
        member = self.member if self.all_equal else f"{{{self.member}}}"
        return f"{member}@{self.placement}"


@dataclass(frozen=True, init=False, repr=False)
class FunctionType(Type):
    """The type of a computation. It prints as `(parameter -> result)`.

    `parameter` is None for a computation that takes no argument.
    """

    parameter: Type | None
    result: Type

    def __init__(self, parameter: Any, result: Any) -> None:
        object.__setattr__(self, "parameter", None if parameter is None else to_type(parameter))
        object.__setattr__(self, "result", to_type(result))

    def __str__(self) -> str:
        return f"({'' if self.parameter is None else self.parameter} -> {self.result})"


def type_at_server(member: Any) -> FederatedType:
    """Returns the type of a value of type `member` that is placed at the server."""
    return FederatedType(member, SERVER)


def type_at_clients(member: Any) -> FederatedType:
    """Returns the type of a value placed at the clients, each of which holds its own `member`."""
    return FederatedType(member, CLIENTS)


def to_type(spec: Any) -> Type:
    """Returns the type that `spec` describes.

    `spec` is a type, a dtype, a `(dtype, shape)` pair, or a dict, tuple or list of such specs.
    """
    if isinstance(spec, Type):
        return spec
    if isinstance(spec, type | np.dtype | str):
        return TensorType(spec)
    if not tree.is_container(spec):
        raise TypeError(f"{spec!r} is not a type. Give a dtype, a bf.TensorType or a structure.")
    if type(spec) not in (tuple, list):
        return StructType(tree.fields_of(spec), tree.container_of(spec))
    if len(spec) == 2 and isinstance(spec[0], type | np.dtype) and _is_shape(spec[1]):
        return TensorType(*spec)
    return StructType(spec, tree.Struct if any(map(_is_field, spec)) else type(spec))


def leaf_types(whole: Type | None) -> list[Type]:
    """Returns the types of the graph values that a value of the type `whole` is flattened into."""
    match whole:
        case None:
            return []
        case StructType():
            return [leaf for member in whole for leaf in leaf_types(member)]
        case SequenceType():
            return list(map(sequence_of, leaf_types(whole.element)))
        case FederatedType():
            members = leaf_types(whole.member)
            return [_placed(leaf, whole.placement, whole.all_equal) for leaf in members]
    return [whole]


# The leaves of a wide table have few distinct types, so equal types share one object.
sequence_of = functools.lru_cache(maxsize=256)(SequenceType)
_placed = functools.lru_cache(maxsize=256)(FederatedType)


def tensor_within(leaf: Type) -> TensorType:
    """Returns the tensor type inside a leaf's sequences and placement."""
    while not isinstance(leaf, TensorType):
        assert isinstance(leaf, SequenceType | FederatedType)
        leaf = leaf.element if isinstance(leaf, SequenceType) else leaf.member
    return leaf


def is_assignable(target: Type, source: Type) -> bool:
    """Returns whether every value of type `source` is also a value of type `target`."""
    match target, source:
        case TensorType(dtype, shape), TensorType():
            return dtype == source.dtype and shape_fits(shape, source.shape)
        case StructType(), StructType():
            return len(target) == len(source) and all(
                (None in (name, other_name) or name == other_name) and is_assignable(member, other)
                for (name, member), (other_name, other) in zip(
                    target.fields, source.fields, strict=True
                )
            )
        case SequenceType(), SequenceType():
            return is_assignable(target.element, source.element)
        case FederatedType(), FederatedType():
            return (
                target.placement is source.placement
                and target.all_equal <= source.all_equal
                and is_assignable(target.member, source.member)
            )
    return False


def shape_fits(target: Dims | None, source: Dims | None) -> bool:
    """Returns whether every tensor of the shape `source` also has the shape `target`."""
    if target is None or source is None:
        return target is None
    return len(target) == len(source) and all(
        want in (None, got) for want, got in zip(target, source, strict=True)
    )


def format_shape(shape: Iterable[int | None] | None) -> str:
    if shape is None:
        return "[*]"
    return "[" + ",".join("?" if d is None else str(d) for d in shape) + "]"


def _is_field(item: Any) -> bool:
    return type(item) is tuple and len(item) == 2 and isinstance(item[0], str | None)


def _is_shape(spec: Any) -> bool:
    return isinstance(spec, list | tuple) and all(isinstance(d, int | None) for d in spec)


def _unplaced(member: Type) -> Type:
    if isinstance(member, StructType):
        for inner in member:
            _unplaced(inner)
    elif isinstance(member, FederatedType | FunctionType):
        raise TypeError(f"{member} cannot stand inside a sequence or a placed value.")
    return member
