"""Counts of the clients' values, in a table of bounded size.

The counts are exact as long as the distinct values fit. When they do not, a rule decides what the
table gives up, and records how much in the table's `loss`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from beamfed.federated.aggregations import federated_aggregate
from beamfed.federated.placed import federated_map
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.registry import register_op
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array, storage_dtype

CAPACITY = 1 << 16
_Compacted = tuple[Array, Array, Any]


class Table(NamedTuple):
    """Keys with counts. In a final result, keys are distinct and sorted, and `loss` has size 1."""

    keys: Value
    counts: Value
    loss: Value


def _grouped(keys: Array, counts: Array) -> tuple[Array, Array]:
    distinct, places = np.unique(keys, return_inverse=True)
    totals = np.zeros(len(distinct), np.int64)
    np.add.at(totals, places, counts)
    return distinct, totals


def _frequent(keys: Array, counts: Array, loss: Array, capacity: int) -> _Compacted:
    """Keeps a Misra-Gries summary. Each count, listed or not, is too low by at most the loss."""
    keys, counts = _grouped(keys, counts)
    cut = np.partition(counts, -capacity - 1)[-capacity - 1] if len(keys) > capacity else 0
    return keys[counts > cut], counts[counts > cut] - cut, loss.sum() + cut


def _smallest(keys: Array, counts: Array, loss: Array, capacity: int) -> _Compacted:
    """Keeps the smallest keys. The loss is 1 if any key was dropped."""
    keys, counts = _grouped(keys, counts)
    return keys[:capacity], counts[:capacity], loss.any() or len(keys) > capacity


def _rounded(keys: Array, counts: Array, loss: Array, capacity: int) -> _Compacted:
    """Zeroes as few low bits of the float64 keys as makes them fit. The loss is that many bits."""
    for bits in range(loss.max(initial=0), 53):
        shift = np.uint64(bits)
        keys, counts = _grouped((keys.view(np.uint64) >> shift << shift).view(np.float64), counts)
        if len(keys) <= capacity:
            break
    return keys, counts, bits


_RULES: dict[str, Callable[..., _Compacted]] = {
    "frequent": _frequent,
    "smallest": _smallest,
    "rounded": _rounded,
}


def _compact_type(*columns: TensorType, rule: str, capacity: int, above: int) -> list[TensorType]:
    return [TensorType(column.dtype, [None]) for column in columns]


def _compact(*table: Array, rule: str, capacity: int, above: int) -> list[Array]:
    """Shrinks the table to `capacity` by `rule`, unless it has at most `above` entries."""
    if len(table[0]) <= above:
        return list(table)
    keys, counts, loss = _RULES[rule](*table, capacity)
    return [keys, counts, np.array([loss], np.int64)]


_COMPACT = register_op(
    "CompactTable", "keys, counts, loss -> table*", type_rule=_compact_type, kernel=_compact
)


def federated_table(vectors: Any, rule: str, capacity: int = CAPACITY) -> Any:
    """Returns, at the server, the `Table` of the keys in the clients' vectors."""
    if capacity < 1:
        raise ValueError(f"A table's capacity is at least 1, not {capacity}.")
    none = np.zeros(0, np.int64)

    def compact(table: Table, above: int = -1) -> Table:
        return Table(*_COMPACT(*table, rule=rule, capacity=capacity, above=above))

    def joined(left: Table, right: Table) -> Any:
        return tree.map_structure(lambda a, b: ops.concatenate([a, b]), left, right)

    return federated_aggregate(
        federated_map(lambda x: compact(Table(x, ops.ones(ops.shape(x), np.int64), none)), vectors),
        Table(np.zeros(0, storage_dtype(vectors.type_signature.member.dtype)), none, none),
        # Compacting needs a sort, so a group's table may first grow to twice its capacity.
        lambda total, one: compact(joined(total, one), above=2 * capacity),
        lambda left, right: compact(joined(left, right)),
        compact,
    )
