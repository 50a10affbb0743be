"""Sorts rows that arrived in no particular order, and their columns."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from beamfed.data.ingest.cells import only
from beamfed.records.tensors import Array


def by_name(name: str) -> tuple[list[str | int], str]:
    """Returns a sort key for a column's name that puts `x2` before `x10`."""
    words = re.split(r"(\d{1,18})", name)
    return [int(word) if at % 2 else word for at, word in enumerate(words)], name


def sorted_order(
    clients: pa.Array, values: dict[str, Array | pa.Array], order_by: Sequence[str]
) -> Array:
    """Returns the order that sorts rows by client, then `order_by`, then each other column.

    Missing values come last.
    """
    keys = [clients, *(_key(values[name]) for name in dict.fromkeys([*order_by, *values]))]
    names = list(map(str, range(len(keys))))
    batch = pa.record_batch(keys, names)
    order: Array = pc.sort_indices(batch, [(name, "ascending") for name in names]).to_numpy()
    return order


def _key(values: Array | pa.Array) -> pa.Array:
    if not isinstance(values, np.ndarray):
        return only(values, pc.not_equal(values, ""))
    if values.ndim == 1:  # Arrow cannot sort float16
        return pa.array(values.astype(np.float32) if values.dtype == np.float16 else values)
    kind = pa.binary(values.nbytes // len(values))
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])
