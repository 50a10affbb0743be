"""Converts tidy rows to the types and shapes that `schema.py` decided for their columns."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import arrays, name_lists, padding
from beamfed.data.ingest.cells import READINGS
from beamfed.data.ingest.schema import Recipe
from beamfed.data.media import columns as media
from beamfed.data.store import Column
from beamfed.records.tensors import STRING, Array


def convert(
    found: Mapping[str, pa.Array], count: int, columns: Mapping[str, Column], recipe: Recipe
) -> dict[str, Array | pa.Array]:
    """Converts one part's tidy rows. Numbers become NumPy arrays; text stays in Arrow."""
    typed = {}
    for name, column in columns.items():
        own, reading = recipe.get(name, (None, None))
        values = found[own] if own is not None and own in found else pa.nulls(count)
        if column.summary.padded:
            typed[name] = padding.padded(values, column)
            continue
        if column.summary.name_lists:  # Blocks with one name in each row are not lists yet.
            values = name_lists.stored(values, divide=False)
        if reading == media.PACKED or (column.preparation and own is None):
            typed[name] = media.unpacked(values, column)
            continue
        if column.dtype == STRING:
            typed[name] = arrays.as_text(values).fill_null("")
            continue
        if values.type == pa.string():
            text = pc.utf8_trim_whitespace(values)
            values = READINGS[reading].parse(text) if reading else pa.nulls(count)
        present = ~arrays.is_missing(values).to_numpy(zero_copy_only=False)
        if present.all():
            typed[name] = _numbers(values, column)
        else:
            typed[name] = np.full((count, *column.shape), np.nan, column.dtype)
            if present.any():
                typed[name][present] = _numbers(values.filter(present), column)
    return typed


def _numbers(values: pa.Array, column: Column) -> Array:
    items = arrays.as_numbers(arrays.unnest(values)[0])
    if items.null_count:
        items = items.cast(pa.float64(), safe=False)
    with np.errstate(over="ignore"):
        numbers: Array = items.to_numpy(zero_copy_only=False).astype(column.dtype, copy=False)
    return numbers.reshape(-1, *column.shape)
