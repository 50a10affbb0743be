"""The statistics. Each takes a sequence or a tensor at each client, and skips missing values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from beamfed.analytics.columns import hashed, numbers, present
from beamfed.analytics.tables import CAPACITY, Table, federated_table
from beamfed.federated.aggregations import federated_max, federated_min, federated_sum
from beamfed.federated.computation import federated_computation
from beamfed.federated.placed import federated_map
from beamfed.graph import ops
from beamfed.graph.core import Value, current_graph
from beamfed.graph.types import SequenceType, type_at_clients

QUARTILES = (0.0, 0.25, 0.5, 0.75, 1.0)
# Numbers above _HUGE are summed in units of _HUGE_UNIT, so that no partial sum overflows.
_HUGE, _HUGE_UNIT = np.float64(2.0**900), np.float64(2.0**64)


def _statistic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a statistic also be called outside a computation, with a list for each client.

    Such a call runs in the current federated context.
    """

    @functools.wraps(function)
    def call(values: Any, *args: Any, **kwargs: Any) -> Any:
        if current_graph() is not None:
            return function(values, *args, **kwargs)
        dtypes = [np.asarray(client).dtype for client in values if np.size(client)]
        is_text = any(dtype.kind in "OUS" for dtype in dtypes)
        dtype = np.str_ if is_text else np.result_type(*set(dtypes) or [np.float64])
        kind = type_at_clients(SequenceType(dtype))
        return federated_computation(lambda data: function(data, *args, **kwargs), kind)(values)

    return call


@_statistic
def count(values: Any) -> Any:
    """Returns the number of values that all clients hold, not counting missing values."""
    return federated_sum(federated_map(lambda x: ops.cast(ops.size(x), np.int64), present(values)))


@_statistic
def sum(values: Any) -> Any:
    """Returns the sum of all clients' values: an int64 for integers, and otherwise a float64."""
    vectors = present(values)
    if vectors.type_signature.member.dtype.kind == "f":
        ordinary, huge = _float_sums(values)
        return ordinary + huge * _HUGE_UNIT
    total = federated_sum(numbers(values).sum())

    def checked(exact: Value, rough: Value) -> Value:
        message = "the sum does not fit in int64; cast the values to floats, or give `range`"
        return ops.check(exact, abs(rough) < 2.0**63, message)

    return federated_map(checked, (federated_sum(vectors.astype(np.int64).sum()), total))


@_statistic
def mean(values: Any) -> Any:
    """Returns the mean of all clients' values, or NaN if there are none.

    Every value counts equally, so a client with more values has more weight.
    """
    (ordinary, huge), size = _float_sums(values), count(values).astype(np.float64)
    return ordinary / size + huge / size * _HUGE_UNIT


def _float_sums(values: Any) -> tuple[Any, Any]:
    """Returns the sum of the ordinary numbers, and the sum of the huge ones in `_HUGE_UNIT`s."""

    def sums(x: Value) -> Value:
        is_huge = abs(x) > _HUGE
        parts = ops.where(is_huge, 0, x), ops.where(is_huge, x, 0) / _HUGE_UNIT
        return ops.stack([part.sum() for part in parts])

    totals = federated_sum(federated_map(sums, numbers(values)))
    return federated_map(lambda x: x[0], totals), federated_map(lambda x: x[1], totals)


@_statistic
def histogram(values: Any, edges: Sequence[float]) -> Any:
    """Returns the number of values in each bin between the ascending `edges`.

    A bin includes its lower edge. The first and last bins also count the values beyond them.
    """
    return federated_sum(federated_map(lambda x: bin_counts(x, edges), numbers(values)))


def bin_counts(x: Value, edges: Sequence[float]) -> Value:
    if len(edges) < 2 or not np.all(np.diff(edges) >= 0):
        raise ValueError(f"A histogram needs two or more ascending edges, not {edges}.")
    bins = ops.searchsorted(np.asarray(edges[1:-1], np.float64), x, "right")
    return ops.scatter_add(np.zeros(len(edges) - 1, np.int64), bins, np.int64(1))


@_statistic
def quantiles(values: Any, at: Sequence[float] = QUARTILES, capacity: int = CAPACITY) -> Any:
    """Returns quantiles of all clients' values, interpolated as by NumPy.

    The result has `values`, with one for each quantile, and `relative_error`.

    Args:
      values: The numbers at the clients.
      at: The quantiles to compute, each from 0 to 1.
      capacity: The result is exact for up to this many distinct numbers. Beyond that, the numbers
        lose their last bits, and `relative_error` bounds the error of the two numbers that a
        quantile lies between.
    """
    if not all(0 <= q <= 1 for q in at):
        raise ValueError(f"Each quantile in `at` must be between 0 and 1, but got {list(at)}.")

    def read(table: Table, least: Value, most: Value) -> dict[str, Value]:
        ends = ops.cumsum(table.counts)
        last = ops.maximum(table.counts.sum() - 1, 0)
        keys = ops.concatenate([table.keys, np.array([np.nan])])

        def ranked(rank: Value) -> Value:
            key = ops.take(keys, ops.searchsorted(ends, ops.cast(rank, np.int64), "right"), 0)
            inner = ops.where(rank == 0, least, ops.where(rank == last, most, key))
            return ops.where(ops.isnan(key), key, inner)

        place = np.asarray(at, np.float64) * ops.cast(last, np.float64)
        below, above, bits = ranked(ops.floor(place)), ranked(ops.ceil(place)), table.loss[0]
        return {
            # Halving first keeps the difference from overflowing.
            "values": (below / 2 + (above / 2 - below / 2) * (place - ops.floor(place))) * 2,
            "relative_error": ops.where(bits > 0, 2.0 ** ops.cast(bits - 52, np.float64), 0),
        }

    vectors = numbers(values)
    table = federated_table(vectors, "rounded", capacity)
    return federated_map(read, (table, *extent(vectors)))


def extent(values: Any) -> tuple[Any, Any]:
    """Returns the least and the greatest number, or (inf, -inf) if there are no numbers."""
    vectors = numbers(values)
    least, most = (
        federated_map(lambda x, end=end: ops.concatenate([x, np.array([end])]), vectors)
        for end in (np.inf, -np.inf)
    )
    return federated_min(least.min()), federated_max(most.max())


@_statistic
def heavy_hitters(values: Any, top: int = 20, capacity: int = CAPACITY) -> Any:
    """Returns the commonest values of all clients.

    The result has `values`, their `counts`, and `undercount`, which is the most by which a count
    may be too low. Of equally common values, the smaller comes first.

    Args:
      values: The numbers or texts at the clients.
      top: How many values to return.
      capacity: The result is exact for up to this many distinct values. `undercount` never exceeds
        the number of all values divided by `capacity`.
    """
    if top < 0:
        raise ValueError(f"top is a number of values, and cannot be {top}.")

    def read(table: Table) -> dict[str, Value]:
        order = ops.argsort(-table.counts)[: min(top, capacity)]
        keys, counts = (ops.take(column, order, 0) for column in (table.keys, table.counts))
        return {"values": keys, "counts": counts, "undercount": table.loss[0]}

    return federated_map(read, federated_table(present(values), "frequent", capacity))


@_statistic
def distinct(values: Any, capacity: int = CAPACITY) -> Any:
    """Returns the number of distinct values that the clients hold.

    The result has `count`, and `relative_deviation`, which is the count's standard deviation as a
    share of the count.

    Args:
      values: The numbers or texts at the clients.
      capacity: The count is exact up to this number. Beyond that, it is estimated from the
        `capacity` smallest hashes of the values.
    """
    if capacity < 3:
        raise ValueError(f"An estimate needs a capacity of at least 3, not {capacity}.")

    def read(table: Table) -> dict[str, Value]:
        is_full, hashes = table.loss[0] > 0, ops.cast(table.keys, np.float64)
        covered = ops.concatenate([hashes, np.ones(1)]).max() / 2.0**64
        estimate = ops.where(is_full, ops.round((capacity - 1) / covered), ops.size(hashes))
        return {
            "count": ops.cast(estimate, np.int64),
            "relative_deviation": ops.where(is_full, np.float64(capacity - 2) ** -0.5, 0),
        }

    hashes = federated_map(hashed, present(values))
    return federated_map(read, federated_table(hashes, "smallest", capacity))
