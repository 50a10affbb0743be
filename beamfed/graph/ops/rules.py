"""Helpers that the ops' type rules and NumPy-like wrappers share."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from beamfed.graph import tree
from beamfed.graph.arrays import as_array
from beamfed.graph.core import Output, Value
from beamfed.graph.locations import at_user_line
from beamfed.graph.operators import ops
from beamfed.graph.tracing import Composite, type_of
from beamfed.graph.types import Dims, ShapeError, TensorType, format_shape
from beamfed.records.tensors import STRING, DType

# NumPy's letters for kinds of dtype.
BOOL, INTEGER, FLOAT, TEXT = "b", "iu", "f", "U"
NUMBER = INTEGER + FLOAT
ANY = BOOL + NUMBER + TEXT
_KIND_NAMES = {"b": "booleans", "i": "integers", "f": "floats", "U": "text"}


def common_dtype(types: Sequence[Any], kinds: str = ANY) -> DType:
    """Returns the dtype that these tensor types must share, which must be of one of the `kinds`."""
    if not types or not all(isinstance(t, TensorType) for t in types):
        raise TypeError("it takes tensors")
    dtype: DType = types[0].dtype
    if any(t.dtype != dtype for t in types):
        raise TypeError("the dtypes differ")
    if dtype.kind not in kinds:
        raise TypeError("it takes " + " or ".join(n for k, n in _KIND_NAMES.items() if k in kinds))
    return dtype


def broadcast_shapes(*shapes: Dims | None) -> Dims | None:
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    result = []
    for dims in itertools.zip_longest(*map(reversed, known), fillvalue=1):
        sizes = set(dims) - {1, None}
        if len(sizes) > 1:
            raise ShapeError(f"{' and '.join(map(format_shape, known))} do not broadcast")
        result.append(sizes.pop() if sizes else None if None in dims else 1)
    return tuple(reversed(result))


def same_dim(dims: Iterable[int | None], what: str) -> int | None:
    """Returns the size that these dimensions must share, or None if all of them are unknown."""
    sizes = {d for d in dims if d is not None}
    if len(sizes) > 1:
        raise ShapeError(f"{what} differ: {' and '.join(map(str, sorted(sizes)))}")
    return sizes.pop() if sizes else None


def product(dims: Iterable[int | None]) -> int | None:
    sizes = list(dims)
    return None if None in sizes else math.prod(d for d in sizes if d is not None)


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= operator.index(axis) < rank:
        raise ShapeError(at_user_line(f"axis {axis} is out of range for rank {rank}"))
    return operator.index(axis) % rank


def checked_axes(axes: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if axes is None:
        return tuple(range(rank))
    found = tuple(checked_axis(a, rank) for a in (axes if isinstance(axes, Sequence) else [axes]))
    if len(set(found)) < len(found):
        raise ShapeError(at_user_line(f"an axis is repeated in {axes}"))
    return found


def splice(x: TensorType, axis: int, *dims: int | None) -> Dims | None:
    """Returns the shape of `x` with one axis replaced by `dims`. It also checks the axis."""
    if x.shape is None:
        return None
    axis = checked_axis(axis, len(x.shape))
    return (*x.shape[:axis], *dims, *x.shape[axis + 1 :])


def no_gradient(*args: Any, **attrs: Any) -> tuple[()]:
    """The gradient rule of an op whose derivative is zero wherever it exists."""
    return ()


def as_value(x: Any) -> Value:
    """Returns `x` as a graph value or an array. It stacks a sequence, or a list of graph values."""
    if isinstance(x, Output):
        return x
    if isinstance(x, Composite):
        stack = getattr(type(x), "stack", None)
        stacked = stack and stack(x)
        if not isinstance(stacked, Output):
            advice = "Select a field of a sequence; use bf.federated_map on a placed value."
            raise TypeError(at_user_line(f"Expected a tensor, got {x.type_signature}. {advice}"))
        return stacked
    if isinstance(x, list | tuple) and any(isinstance(item, Output) for item in tree.leaves(x)):
        return ops().stack(x)
    return as_array(x)


def as_indices(given: Any) -> Value:
    """Works like `as_value`, but makes an empty list int32, since it has no dtype of its own."""
    value = as_value(given)
    return (
        value
        if hasattr(given, "dtype") or 0 not in (value.shape or ())
        else ops().cast(value, np.int32)
    )


def promote(*operands: Any, at_least_float: bool = False) -> list[Value]:
    """Casts the operands to one dtype, which is a float if `at_least_float` is set.

    Python numbers take the dtype of the other operands, except that a Python float among integers
    gives float32. Integers that are combined with floats take the floats' dtype, without widening.
    """
    weak = [type(x) in (bool, int, float) for x in operands]
    values = [x if is_weak else as_value(x) for x, is_weak in zip(operands, weak, strict=True)]
    every = [TensorType(as_value(x).dtype).dtype for x in values]
    strong = [dtype for dtype, is_weak in zip(every, weak, strict=True) if not is_weak]
    if STRING in every:
        if any(dtype != STRING for dtype in every):
            found = " and ".join(str(type_of(x)) for x in values)
            raise TypeError(at_user_line(f"Text and numbers do not combine: {found}."))
        return values
    dtype: DType
    if at_least_float or any(d.kind == "f" for d in every):
        dtype = np.result_type(*([d for d in strong if d.kind == "f"] or [np.dtype(np.float32)]))
    else:
        dtype = np.result_type(*([d for d in strong if d.kind != "b"] or every))
        if dtype.kind == "f":
            raise TypeError(
                at_user_line(
                    "No integer dtype holds both uint64 and signed integers. Cast one operand."
                )
            )
    try:
        return [
            as_array(x, dtype) if is_weak else ops().cast(x, dtype)
            for x, is_weak in zip(values, weak, strict=True)
        ]
    except ValueError as error:
        raise ValueError(at_user_line(str(error))) from None
