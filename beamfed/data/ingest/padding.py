"""Lists of unequal length, which a store pads with NaN up to the longest.

Padded integers are float64, which holds them exactly, and other padded numbers are float32.
"""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest import arrays
from beamfed.data.ingest.evidence import Evidence
from beamfed.data.rows import from_numpy
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.graph.scope import hash_text
from beamfed.records.tensors import Array

_EXACT = 2**53
_ALWAYS_ALLOWED = 2**25  # A padded column may always have this many values.
_MOST_GROWTH = 20  # Beyond that, padding may multiply its size by at most this.


def longest(seen: Sequence[Evidence]) -> tuple[int, ...] | None:
    """Returns the shape that holds every list, or None unless only their first axes differ."""
    shapes = {shape for evidence in seen for shape in evidence.shapes}
    lists = [shape for shape in shapes if shape]
    if len(lists) < len(shapes) or len({shape[1:] for shape in lists}) != 1:
        return None
    return None if any(evidence.dates for evidence in seen) else max(lists)


def check_growth(name: str, shape: tuple[int, ...], rows: int, seen: Sequence[Evidence]) -> None:
    items = sum(evidence.items for evidence in seen)
    if rows * math.prod(shape) > max(_ALWAYS_ALLOWED, _MOST_GROWTH * items):
        raise InputError(
            f"Padding the lists in column {name!r} to the longest, of {shape[0]:,}, would make it "
            f"over {_MOST_GROWTH} times as large, which is the limit. Cut the longest lists."
        )


def padded(lists: pa.Array, column: Column) -> Array:
    """Pads the lists to the column's shape. A list that is too long keeps its last items."""
    found = np.full((len(lists), *column.shape), np.nan, column.dtype)
    if not arrays.is_list(lists.type) or not len(steps := lists.flatten()):
        return found
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    numbers = arrays.as_numbers(arrays.unnest(steps)[0]).cast(pa.float64(), safe=False)
    values = numbers.to_numpy(zero_copy_only=False).reshape(-1, *column.shape[1:])
    kept = np.minimum(lengths, column.shape[0])
    places = np.arange(len(values)) - np.repeat(np.cumsum(lengths) - kept, lengths)
    owners = np.repeat(np.arange(len(lists)), lengths)
    found[owners[places >= 0], places[places >= 0]] = values[places >= 0]
    return found


def unpadded(values: Array) -> pa.Array:
    """Converts a store's padded column back to lists."""
    is_real = np.logical_not(np.isnan(values).reshape(*values.shape[:2], -1).all(2))
    within = np.logical_or.accumulate(is_real[:, ::-1], 1)[:, ::-1]
    steps = from_numpy(values[within])
    if values.dtype == np.float64 and values.ndim == 2:
        steps = pa.array(values[within], from_pandas=True).cast(pa.int64(), safe=False)
    return pa.ListArray.from_arrays(np.r_[0, np.cumsum(within.sum(1))].astype(np.int32), steps)


def numbered_ids(lists: pa.Array) -> pa.Array:
    """Converts lists of ids to lists of integers. An id that is not a plain integer is hashed."""
    coded = arrays.as_text(lists.flatten()).dictionary_encode()
    numbers = pa.array(map(_number_of, coded.dictionary.to_pylist()), pa.int64())
    ends = np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())
    return pa.ListArray.from_arrays(np.r_[0, ends].astype(np.int32), numbers.take(coded.indices))


def _number_of(name: str) -> int:
    is_plain = len(name) < 16 and name.isascii() and name.isdigit() and name == str(int(name))
    return int(name) if is_plain else hash_text(name) % _EXACT
