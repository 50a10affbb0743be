"""Python values to and from the leaves that a function takes when it runs.

A tensor is an array. A sequence is one array if its elements have one known shape, else a list.
A value at the clients is a list with an entry for each, unless all are equal.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beamfed.graph import tree
from beamfed.graph.arrays import as_array
from beamfed.graph.types import (
    FederatedType,
    SequenceType,
    ShapeError,
    StructType,
    TensorType,
    Type,
    leaf_types,
    shape_fits,
)
from beamfed.records.tensors import storage_dtype


def to_leaves(value: Any, whole: Type) -> list[Any]:
    match whole:
        case TensorType():
            array = as_array(value, whole.dtype)
            if not shape_fits(whole.shape, array.shape):
                raise ShapeError(f"Expected {whole}, got {TensorType(array.dtype, array.shape)}.")
            return [array]
        case StructType():
            items = fields_in_order(value, whole)
            return [
                leaf for item, t in zip(items, whole, strict=True) for leaf in to_leaves(item, t)
            ]
        case SequenceType():
            return _sequence_leaves(value, whole.element)
        case FederatedType(all_equal=True):
            return to_leaves(value, whole.member)
        case FederatedType():
            return _transposed(_listed(value, whole), whole.member)
    raise TypeError(f"A {whole} cannot be passed as a value.")


def from_leaves(whole: Type, leaves: Iterator[Any]) -> Any:
    match whole:
        case TensorType():
            return np.array(next(leaves), storage_dtype(whole.dtype))[()]
        case StructType():
            return tree.build(
                whole.container, [(n, from_leaves(t, leaves)) for n, t in whole.fields]
            )
        case FederatedType(all_equal=True):
            return from_leaves(whole.member, leaves)
    assert isinstance(whole, SequenceType | FederatedType)
    inner = whole.element if isinstance(whole, SequenceType) else whole.member
    columns = [next(leaves) for _ in leaf_types(whole)]
    return [from_leaves(inner, iter(row)) for row in zip(*columns, strict=True)]


def fields_in_order(value: Any, whole: StructType) -> list[Any]:
    items = tree.align(value, whole.names)
    if items is None:
        names = (
            [n or i for i, (n, _) in enumerate(tree.fields_of(value))]
            if tree.is_container(value)
            else None
        )
        found = type(value).__name__ + ("" if names is None else f" with the fields {names}")
        raise TypeError(f"Expected {whole}, got a {found}.")
    return items


def _listed(value: Any, whole: Type) -> Sequence[Any]:
    if isinstance(value, str | bytes | Mapping) or not np.iterable(value):
        raise TypeError(f"Expected a list for {whole}, got a {type(value).__name__}.")
    return list(value)


def _transposed(items: Sequence[Any], inner: Type) -> list[list[Any]]:
    rows = [to_leaves(item, inner) for item in items]
    return [[row[i] for row in rows] for i in range(len(leaf_types(inner)))]


def _sequence_leaves(value: Any, element: Type) -> list[Any]:
    if isinstance(element, StructType) and isinstance(value, Mapping):  # a column for each field
        pairs = zip(fields_in_order(value, element), element, strict=True)
        columns = [leaf for column, t in pairs for leaf in _sequence_leaves(column, t)]
        if len({len(column) for column in columns}) > 1:
            raise ShapeError(f"The columns of a {SequenceType(element)} differ in length.")
        return columns
    if (
        isinstance(value, np.ndarray)
        and isinstance(element, TensorType)
        and element.size is not None
    ):
        return to_leaves(value, TensorType(element.dtype, (None, *element.dims)))
    columns = _transposed(_listed(value, SequenceType(element)), element)
    return [_dense(column, leaf) for column, leaf in zip(columns, leaf_types(element), strict=True)]


def _dense(column: list[Any], leaf: Type) -> Any:
    if not isinstance(leaf, TensorType) or leaf.size is None:
        return column
    empty = np.zeros((0, *(d or 0 for d in leaf.dims)), storage_dtype(leaf.dtype))
    return np.stack(column) if column else empty


def holds_each_client(leaf: Type) -> bool:
    return isinstance(leaf, FederatedType) and not leaf.all_equal


def count_clients(types: Sequence[Type], leaves: Sequence[Any]) -> int | None:
    counts = {len(leaf) for t, leaf in zip(types, leaves, strict=True) if holds_each_client(t)}
    if len(counts) > 1:
        raise ValueError(f"The arguments disagree on the number of clients: {sorted(counts)}.")
    return counts.pop() if counts else None
