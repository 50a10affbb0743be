"""Ops that order values."""

import numpy as np

from beamfed.graph.core import Value
from beamfed.graph.ops import elementwise, rules
from beamfed.graph.ops.indexing import take_along_axis
from beamfed.graph.ops.rules import as_value
from beamfed.graph.registry import register_op
from beamfed.graph.types import ShapeError, TensorType
from beamfed.records.tensors import Array


def _argsort_type(x: TensorType, *, axis: int = -1) -> TensorType:
    rules.splice(x, axis)
    return TensorType(np.int32, x.shape)


def _top_k_type(x: TensorType, *, k: int) -> TensorType:
    rules.common_dtype([x], rules.NUMBER)
    shape = rules.splice(x, -1, k)
    if k < 0 or (x.shape and x.shape[-1] is not None and k > x.shape[-1]):
        raise ShapeError(f"the last axis has fewer than k={k} elements")
    return TensorType(np.int32, shape)


def _top_k(x: Array, k: int) -> Array:
    if k > x.shape[-1]:
        raise ValueError(f"the last axis has {x.shape[-1]} elements, fewer than k={k}")
    descending = -x if x.dtype.kind == "f" else ~x
    if x.ndim == 1 and 0 < k < len(x) // 8:
        bound = np.partition(descending, k - 1)[k - 1]
        near = np.flatnonzero(~(descending > bound))
        return near[np.argsort(descending[near], kind="stable")[:k]].astype(np.int32)
    return np.argsort(descending, kind="stable")[..., :k].astype(np.int32)


def _unique_type(x: TensorType) -> list[TensorType]:
    if len(x.dims) != 1:
        raise ShapeError("it takes a vector")
    return [TensorType(x.dtype, [None]), TensorType(np.int32, x.shape)]


def _unique(x: Array) -> list[Array]:
    values, inverse = np.unique(x, return_inverse=True)
    return [values, inverse.astype(np.int32)]


def _search_type(ordered: TensorType, values: TensorType, *, side: str = "left") -> TensorType:
    rules.common_dtype([ordered, values])
    if len(ordered.dims) != 1 or side not in ("left", "right"):
        raise ShapeError("it searches a vector, from the side 'left' or 'right'")
    return TensorType(np.int32, values.shape)


ARGSORT = register_op(
    "ArgSort",
    "input -> indices",
    type_rule=_argsort_type,
    kernel=lambda x, axis: np.argsort(x, axis, kind="stable").astype(np.int32),
    memory="new",
)
TOP_K = register_op(
    "TopKIndices", "input, @k -> indices", type_rule=_top_k_type, kernel=_top_k, memory="new"
)
UNIQUE = register_op(
    "Unique",
    "x -> y, idx",
    type_rule=_unique_type,
    kernel=_unique,
    gradient=rules.no_gradient,
    memory="new",
)
SEARCH_SORTED = register_op(
    "SearchSorted",
    "sorted_inputs, values -> output",
    type_rule=_search_type,
    kernel=lambda ordered, values, side: np.searchsorted(ordered, values, side).astype(np.int32),
    memory="new",
)


def argsort(x: Value, axis: int = -1) -> Value:
    """Returns the int32 indices that sort `x` along an axis. Equal values keep their order."""
    return ARGSORT(as_value(x), axis=axis)


def sort(x: Value, axis: int = -1) -> Value:
    """Returns `x` sorted in ascending order along an axis."""
    return take_along_axis(x, argsort(x, axis), axis)


def top_k(x: Value, k: int) -> tuple[Value, Value]:
    """Returns the `k` largest values along the last axis, largest first, and their indices."""
    indices = TOP_K(as_value(x), k=k)
    return take_along_axis(x, indices), indices


def unique(x: Value, return_inverse: bool = False) -> Value:
    """Returns the distinct values of a vector, sorted.

    With `return_inverse`, it also returns the index of each element of `x` among those values.
    """
    values, inverse = UNIQUE(elementwise.stop_gradient(x))
    return (values, inverse) if return_inverse else values


def searchsorted(ordered: Value, values: Value, side: str = "left") -> Value:
    """Returns the index at which each of `values` would be inserted into the sorted vector.

    `side` is "left" to insert before any equal elements of `ordered`, or "right" to insert after
    them.
    """
    return SEARCH_SORTED(*rules.promote(ordered, values), side=side)
