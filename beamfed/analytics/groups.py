"""Totals for each group of values. A group is named by a string, which is its key."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from beamfed.federated.aggregations import federated_aggregate
from beamfed.federated.placed import federated_map
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.registry import register_op
from beamfed.graph.types import TensorType
from beamfed.records.tensors import STRING, Array

_UNSORTED = 4096  # A worker's table may grow to this many rows before equal keys are merged.


class Totals(NamedTuple):
    """A row of totals for each key. In a final result, the keys are distinct and sorted."""

    keys: Value
    rows: Value


def _merged_type(keys: TensorType, rows: TensorType, *, centred: bool, above: int) -> list[Any]:
    return [TensorType(STRING, [None]), TensorType(np.float64, [None, rows.dims[1]])]


def _merged(keys: Array, rows: Array, *, centred: bool, above: int) -> list[Array]:
    """Sums the rows that have equal keys, unless there are at most `above` rows."""
    if len(keys) <= above:
        return [keys, rows]
    distinct, places = np.unique(keys, return_inverse=True)
    totals = np.zeros((len(distinct), rows.shape[1]))
    np.add.at(totals, places, rows)
    # We use Chan's formula, since a plain sum of squares loses precision to cancellation.
    if centred:
        shifts = rows[:, 1] / rows[:, 0] - (totals[:, 1] / totals[:, 0])[places]
        np.add.at(totals[:, 2], places, rows[:, 0] * shifts**2)
    return [distinct, totals]


_MERGED = register_op("SumByKey", "keys, rows -> totals*", type_rule=_merged_type, kernel=_merged)


def by_key(keys: Value, rows: Value, centred: bool = False) -> Totals:
    """Returns the sum of each key's rows.

    If `centred` is true, a row holds a count, a sum, and the sum of squared distances from its own
    mean. Merged rows keep that meaning.
    """
    return Totals(*_MERGED(keys, rows, centred=centred, above=-1))


def federated_totals(
    pairs: Any, own: Callable[[Value, Value], Totals], width: int, centred: bool = False
) -> Any:
    """Returns the sum by key, at the server, of `own(keys, values)` at each client.

    Pairs with a missing key or value are left out first. `width` is the length of a row of totals.
    """

    def joined(left: Totals, right: Totals, above: int = -1) -> Totals:
        both = tree.map_structure(lambda a, b: ops.concatenate([a, b]), left, right)
        return Totals(*_MERGED(*both, centred=centred, above=above))

    return federated_aggregate(
        federated_map(lambda keys, values: own(*complete(keys, values)), pairs),
        Totals(np.zeros(0, object), np.zeros((0, width))),
        lambda total, one: joined(total, one, _UNSORTED),
        joined,
        lambda total: by_key(total.keys, total.rows, centred),
    )


def complete(keys: Value, values: Value) -> tuple[Value, Value]:
    """Returns the pairs in which neither key nor value is missing. A text value becomes 1."""
    if values.dtype == STRING:
        values = ops.where(ops.string_length(values) > 0, np.float64(1), np.nan)
    values = ops.cast(values, np.float64)
    kept = ops.flatnonzero((ops.string_length(keys) > 0) & ops.isfinite(values))
    return ops.take(keys, kept, 0), ops.take(values, kept, 0)
