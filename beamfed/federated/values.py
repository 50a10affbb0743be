"""Converts Python values to and from the leaves that a function takes when it runs.

A tensor is an array. A sequence is one array if its elements have one known shape, and otherwise a
list. A value at the clients is a list with an entry for each client, unless its type says that all
are equal.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from beamfed.graph import tree
from beamfed.graph.arrays import as_array, empty_stack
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
            leaves = []
            for label, item, member in _fields(value, whole):
                with _inside(label):
                    leaves += to_leaves(item, member)
            return leaves
        case SequenceType():
            return _sequence_leaves(value, whole.element)
        case FederatedType(all_equal=True):
            return to_leaves(value, whole.member)
        case FederatedType():
            return _transposed(_listed(value, whole), whole.member, "client")
    raise TypeError(f"A {whole} cannot be passed as a value.")


def from_leaves(whole: Type, leaves: Iterator[Any], clients: int = 0) -> Any:
    """Builds a Python value of the type `whole` from the next leaves.

    `clients` is needed only for a type such as `{<>}@CLIENTS`, which has no leaves to count.
    """
    match whole:
        case TensorType():
            return np.array(next(leaves), storage_dtype(whole.dtype))[()]
        case StructType():
            fields = [(name, from_leaves(t, leaves, clients)) for name, t in whole.fields]
            return tree.build(whole.container, fields)
        case FederatedType(all_equal=True):
            return from_leaves(whole.member, leaves)
    assert isinstance(whole, SequenceType | FederatedType)
    inner = whole.element if isinstance(whole, SequenceType) else whole.member
    columns = [next(leaves) for _ in leaf_types(whole)]
    if not columns:
        return [
            from_leaves(inner, iter(())) for _ in range(clients if holds_each_client(whole) else 0)
        ]
    rows = zip(*columns, strict=True)
    return [from_leaves(inner, iter(row)) for row in rows]


def holds_each_client(whole: Type) -> bool:
    return isinstance(whole, FederatedType) and not whole.all_equal


def pieces(value: Any, whole: Type | None, label: str = "") -> list[tuple[str, Any, Type]]:
    """Cuts an argument into placed values, sequences and tensors, each as (label, value, type)."""
    if not isinstance(whole, StructType):
        return [] if whole is None else [(label, value, whole)]
    with _inside(label):
        fields = _fields(value, whole)
    return [
        piece
        for name, item, member in fields
        for piece in pieces(item, member, f"{label}, {name}".removeprefix(", "))
    ]


def argument_leaves(parts: Iterable[tuple[str, Any, Type]]) -> tuple[list[Any], int | None]:
    """Returns the leaves of an argument's pieces, and the number of clients if a piece shows it."""
    leaves, counts = [], set()
    for label, value, whole in parts:
        with _inside(label):
            if holds_each_client(whole):
                value = _listed(value, whole)
                counts.add(len(value))
            leaves += to_leaves(value, whole)
    if len(counts) > 1:
        raise ValueError(f"The arguments disagree on the number of clients: {sorted(counts)}.")
    return leaves, counts.pop() if counts else None


def _fields(value: Any, whole: StructType) -> list[tuple[str, Any, Type]]:
    items = tree.align(value, whole.names)
    if items is None:
        found = type(value).__name__
        if tree.is_container(value):
            names = [name for name, _ in tree.fields_of(value)]
            found += f" with the fields {names}" if any(names) else f" of length {len(names)}"
        raise TypeError(f"Expected {whole}, got {found}.")
    labels = (f"'{name}'" if name else f"field {i}" for i, name in enumerate(whole.names))
    return list(zip(labels, items, whole, strict=True))


@contextlib.contextmanager
def _inside(place: str) -> Iterator[None]:
    """Adds to a conversion's error where in the whole it arose: `In 'data', client 2: ...`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if place and error.args:
            text = str(error.args[0])
            rest = f", {text[3:]}" if text.startswith("In ") else f": {text}"
            error.args = (f"In {place}{rest}",)
        raise


def _listed(value: Any, whole: Type) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not np.iterable(value):
        advice = " A store needs bf.BeamContext." if holds_each_client(whole) else ""
        raise TypeError(f"Expected a list for {whole}, got {type(value).__name__}.{advice}")
    return list(value)


def _transposed(items: list[Any], inner: Type, noun: str) -> list[list[Any]]:
    rows: list[list[Any]] = []
    try:
        for item in items:
            rows.append(to_leaves(item, inner))
    except (TypeError, ValueError):
        with _inside(f"{noun} {len(rows)}"):
            raise
    return [[row[i] for row in rows] for i in range(len(leaf_types(inner)))]


def _sequence_leaves(value: Any, element: Type) -> list[Any]:
    if isinstance(element, StructType) and hasattr(value, "items"):  # columns, or a DataFrame
        spread = StructType([(name, SequenceType(t)) for name, t in element.fields])
        columns = to_leaves(dict(value.items()), spread)
        if len(lengths := {len(column) for column in columns}) > 1:
            raise ShapeError(f"The columns differ in length: {sorted(lengths)}.")
        return columns
    is_dense = isinstance(element, TensorType) and element.size is not None
    if is_dense and isinstance(value, np.ndarray) and value.size:
        assert isinstance(element, TensorType)
        return to_leaves(value, TensorType(element.dtype, (None, *element.dims)))
    columns = _transposed(_listed(value, SequenceType(element)), element, "element")
    return [_dense(column, leaf) for column, leaf in zip(columns, leaf_types(element), strict=True)]


def _dense(column: list[Any], leaf: Type) -> Any:
    if not isinstance(leaf, TensorType) or leaf.size is None:
        return column
    return np.stack(column) if column else empty_stack(leaf)
