"""Reduces Arrow's many types to a few: numbers, times, text, and lists of those."""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import cells

_LISTS = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
)


class RaggedError(Exception):
    """Lists differ in length. `row` is the first row that differs."""

    def __init__(self, row: int) -> None:
        self.row = row


def flatten(columns: Mapping[str, pa.Array]) -> Iterator[tuple[str, pa.Array]]:
    """Yields plain columns: a struct `a` gives `a.x` and `a.y`, and encodings are undone."""
    for name, values in columns.items():
        values = _decoded(values)
        if pa.types.is_struct(values.type):
            inner = (f"{name}.{field.name}" for field in values.type)
            yield from flatten(dict(zip(inner, values.flatten(), strict=True)))
        else:
            yield name, values


def _decoded(values: pa.Array) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):
        values = values.combine_chunks()
    if isinstance(values.type, pa.FixedShapeTensorType):
        shape, values = values.type.shape, values.storage
        if values.null_count == 0:
            values = values.flatten()
            for size in reversed(shape):
                values = pa.FixedSizeListArray.from_arrays(values, size)
    elif isinstance(values.type, pa.UuidType):
        values = pa.array([value and str(value) for value in values.to_pylist()], pa.string())
    elif isinstance(values.type, pa.BaseExtensionType):
        values = values.storage
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.type in (pa.large_string(), pa.string_view()):
        values = values.cast(pa.string())
    return values


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, _LISTS)


def leaf_type(kind: pa.DataType) -> pa.DataType:
    return leaf_type(kind.value_type) if is_list(kind) else kind


def is_date(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def is_number(kind: pa.DataType) -> bool:
    """Whether `as_numbers` accepts this type. Dates and times count as numbers."""
    types = pa.types
    tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal, types.is_null)
    return any(test(kind) for test in (*tests, types.is_time, types.is_duration, is_date))


def as_numbers(values: pa.Array) -> pa.Array:
    if pa.types.is_temporal(values.type):
        return cells.seconds(values)
    if pa.types.is_decimal(values.type):
        return values.cast(pa.string()).cast(pa.float64())  # a direct cast misses the last bit
    return values


def as_text(values: pa.Array) -> pa.Array:
    """Converts values to text, with null where missing. A list's items are joined by spaces.

    Raises one of Arrow's errors if the values are not text, as for the bytes of a picture.
    """
    if is_list(values.type):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        offsets = pa.array(np.concatenate([[0], np.cumsum(lengths)]), pa.int32())
        words = as_text(values.flatten()).fill_null("")
        values = pc.binary_join(pa.ListArray.from_arrays(offsets, words), " ")
    elif pa.types.is_floating(values.type):
        values = cells.only(values, pc.invert(is_missing(values)))
        # Integer ids become floats if one id is missing. They must still be spelt as integers.
        wide = values.cast(pa.float64())
        is_whole = pc.and_(pc.equal(pc.trunc(wide), wide), pc.less(pc.abs(wide), 2.0**63))
        whole = cells.only(wide, is_whole).cast(pa.int64()).cast(pa.string())
        values = pc.coalesce(whole, values.cast(pa.string()))
    text = values.cast(pa.string())
    return cells.only(text, pc.not_equal(text, ""))


def is_missing(values: pa.Array) -> pa.Array:
    if is_list(values.type):
        return pc.equal(pc.list_value_length(values).fill_null(0), 0)
    return values.is_null(nan_is_null=True)


def unnest(values: pa.Array) -> tuple[pa.Array, tuple[int, ...]]:
    """Returns the items of lists that all have one shape, and that shape.

    No row may be missing. Raises RaggedError if the lists differ in length.
    """
    shape: tuple[int, ...] = ()
    rows = len(values)
    while is_list(values.type) and len(values):
        lengths = pc.list_value_length(values).fill_null(0).to_numpy()
        if (odd := np.flatnonzero((lengths != lengths[0]) | (lengths == 0))).size:
            raise RaggedError(int(odd[0]) * rows // len(values))
        shape += (int(lengths[0]),)
        values = values.flatten()
    return values, shape
