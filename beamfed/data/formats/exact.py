"""Special cases of typed columns, where a plain reading would change the file's values."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data import limits
from beamfed.data.ingest import arrays
from beamfed.data.ingest.survey import is_needed
from beamfed.data.rows import Request
from beamfed.errors import InputError

_DIGITS_OF_A_FLOAT = 15


def columns_of(
    found: Mapping[str, pa.Array], name: str, request: Request | None = None
) -> tuple[dict[str, pa.Array], frozenset[str]]:
    """Flattens structs into columns. Also returns the names of columns that became text.

    A decimal with many digits and no fraction becomes text, since a float would round it. It is
    then read as digits in a CSV file are: as an integer if it fits, and otherwise as a code.
    """
    columns, digits = {}, set()
    for key, values in _fields(found, name, 0):
        if key in columns:
            raise InputError(f"{name} has 2 columns named {key!r}. Rename them.")
        if isinstance(values.type, pa.FixedShapeTensorType) and values.type.permutation:
            values = _in_logical_order(values)
        elif _is_long_integer(values.type):
            values = values.cast(pa.string())
            digits.add(key)
        elif _rounds_in_a_list(values) and (request is None or is_needed(key, request)):
            raise InputError(
                f"{name}: the lists of column {key!r} hold decimals beyond 2^53, which a float "
                "would round. Save them as integers, or leave the column out with `exclude`."
            )
        columns[key] = values
    return columns, frozenset(digits)


def _fields(found: Mapping[str, pa.Array], name: str, depth: int) -> Iterator[tuple[str, pa.Array]]:
    for key, values in found.items():
        if depth + _list_depth(values.type) > limits.NESTING:
            raise limits.too_deep(f"{name}, column {key!r},")
        if pa.types.is_struct(values.type):
            inner = (f"{key}.{field.name}" for field in values.type)
            yield from _fields(dict(zip(inner, values.flatten(), strict=True)), name, depth + 1)
        else:
            yield key, values


def _list_depth(kind: pa.DataType) -> int:
    depth = 0
    while arrays.is_list(kind):
        depth, kind = depth + 1, kind.value_type
    return depth


def _in_logical_order(tensors: pa.FixedShapeTensorArray) -> pa.Array:
    """Applies a tensor's permutation, which says that its axes are stored in another order."""
    kind, storage = tensors.type, tensors.storage
    size = math.prod(kind.shape)
    order = np.arange(size).reshape(kind.shape).transpose(kind.permutation)
    starts = (storage.offset + np.arange(len(storage))) * size
    items = storage.values.take(np.add.outer(starts, order.ravel()).ravel())
    gaps = storage.is_null() if storage.null_count else None
    lists = pa.FixedSizeListArray.from_arrays(items, size, mask=gaps)
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(items.type, order.shape), lists)


def _is_long_integer(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_decimal(kind) and kind.scale == 0 and kind.precision > _DIGITS_OF_A_FLOAT
    )


def _rounds_in_a_list(values: pa.Array) -> bool:
    if not (arrays.is_list(values.type) and _is_long_integer(arrays.leaf_type(values.type))):
        return False
    largest = pc.max(pc.abs(pc.list_flatten(values, recursive=True))).as_py()
    return largest is not None and largest > 2**53
