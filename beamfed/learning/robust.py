"""Robust aggregation rules, which a minority of clients cannot steer.

A rule must be the last aggregator of a stack. It needs every update at once, so one worker holds
the updates of the whole cohort. Clients count equally, since an attacker could claim any number of
rows.
"""

import itertools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.errors import InputError, check_count
from beamfed.federated.aggregations import federated_aggregate
from beamfed.federated.placed import federated_map, federated_value
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.ops.loops import Rows
from beamfed.graph.types import CLIENTS
from beamfed.learning.stacking import Aggregated, Aggregator, BuiltIn, Rest, Uploads

# The updates travel between workers as one element, and Beam's limit for one is 2 GiB.
MOST_BYTES = 1 << 30
RULES = "median, trimmed-mean:SHARE, krum:COUNT or geometric-median"
_WEISZFELD_STEPS = 50
_LEAST_DISTANCE = 1e-6
_Z_TABLE = np.array([statistics.NormalDist().cdf(z / 100) for z in range(1, 400)])


class Robust(BuiltIn):
    """An aggregator that gathers all updates at the server, and combines them by some rule."""

    def combine(self, updates: Value) -> Value:
        """Returns one flat update from a matrix with a row for each client that reported.

        The matrix has at least one row.
        """
        raise NotImplementedError

    def check(self, cohort: int, values: int) -> None:
        """Raises an InputError unless the rule can take `cohort` updates of `values` numbers."""
        if (size := 4 * cohort * values) > MOST_BYTES:
            raise InputError(
                f"This rule needs all updates on one worker, and those of a cohort of {cohort:,} "
                f"take {size / 2**30:.1f} GiB. The limit is {MOST_BYTES / 2**30:g} GiB, so choose "
                f"a `cohort` of {MOST_BYTES // (4 * values):,} or fewer, or train fewer weights."
            )

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        shapes = {name: leaf.shape for name, leaf in uploads.update.type_signature.member.fields}
        ends = list(itertools.accumulate(map(math.prod, shapes.values())))
        colluding = uploads.colluding
        if colluding is None:
            colluding = federated_value(False, CLIENTS)

        def rows(update: Any, weight: Value, colludes: Value) -> Any:
            """Returns the client's flat update as one row, or no row if the client is absent."""
            flat = ops.concatenate([ops.ravel(update[name]) for name in shapes])
            once_or_never = ops.arange(ops.cast(weight != 0, np.int32))
            return tuple(ops.take(x[None], once_or_never, 0) for x in (flat, colludes))

        def joined(a: Any, b: Any) -> Any:
            return tuple(ops.concatenate(pair) for pair in zip(a, b, strict=True))

        def combined(updates: Value, colludes: Value) -> Any:
            if uploads.colluding is not None:
                updates = _with_little_is_enough(updates, colludes)
            # If no client reported, we add one row of zeros, so that the model does not move.
            missing = ops.cast(ops.size(updates, 0) == 0, np.int32)
            flat = self.combine(
                ops.concatenate([updates, ops.zeros([missing, ends[-1]], np.float32)])
            )
            spans = zip(shapes.items(), [0, *ends], ends, strict=False)
            return {name: flat[a:b].reshape(shape) for (name, shape), a, b in spans}

        sent = federated_map(rows, (uploads.update, uploads.weight, colluding))
        nobody = np.zeros((0, ends[-1]), np.float32), np.zeros(0, bool)
        gathered = federated_aggregate(sent, nobody, joined, joined, lambda total: total)
        return Aggregated(federated_map(combined, gathered))


@dataclass(frozen=True)
class Mean(Robust):
    """The plain mean of the gathered updates, for an attack that must see them all."""

    def combine(self, updates: Value) -> Value:
        return updates.mean(0)


@dataclass(frozen=True)
class Median(Robust):
    def combine(self, updates: Value) -> Value:
        return ops.median(updates, 0)


@dataclass(frozen=True)
class TrimmedMean(Robust):
    share: float

    def combine(self, updates: Value) -> Value:
        count = ops.size(updates, 0)
        # Without the small term, 0.29 * 100 would be truncated to 28.
        cut = ops.cast(ops.cast(count, np.float64) * self.share + 1e-9, count.dtype)
        return ops.take(ops.sort(updates, 0), cut + ops.arange(count - 2 * cut), 0).mean(0)


@dataclass(frozen=True)
class Krum(Robust):
    count: int

    def check(self, cohort: int, values: int) -> None:
        # The matrix of distances between updates needs memory too.
        super().check(cohort, max(values, 4 * cohort))
        if cohort < (least := 2 * self.count + 3):
            raise InputError(
                f"Krum withstands {self.count} attackers only in a `cohort` of {least} or more."
            )

    def combine(self, updates: Value) -> Value:
        count, wide = ops.size(updates, 0), ops.cast(updates, np.float64)
        squares = ops.square(wide).sum(1)
        distances = squares[:, None] + squares[None, :] - 2 * wide @ wide.T
        # One more neighbour is taken, since each update's nearest is itself, at a distance of 0.
        near = ops.arange(ops.minimum(ops.maximum(count - self.count - 2, 1) + 1, count))
        scores = ops.take(ops.sort(distances, 1), near, 1).sum(1)
        best = ops.take(ops.argsort(scores), ops.arange(ops.maximum(count - self.count, 1)), 0)
        return ops.take(updates, best, 0).mean(0)


@dataclass(frozen=True)
class GeometricMedian(Robust):
    """The geometric median, by the smoothed Weiszfeld algorithm of Pillutla et al. (2022)."""

    def combine(self, updates: Value) -> Value:
        wide = ops.cast(updates, np.float64)

        def nearer(point: Value, _step: Value) -> Value:
            distances = ops.sqrt(ops.square(wide - point).sum(1))
            pulls = 1 / ops.maximum(distances, _LEAST_DISTANCE)
            return (pulls[None] @ wide)[0] / pulls.sum()

        steps = Rows.of(ops.arange(_WEISZFELD_STEPS))
        return ops.cast(steps.reduce(wide.mean(0), nearer), np.float32)


def _with_little_is_enough(updates: Value, colludes: Value) -> Value:
    """Replaces each attacker's update with the attackers' mean minus z standard deviations.

    This is the attack of Baruch et al. (2019), who also give the rule for z.
    """
    theirs = ops.cast(colludes, np.float32)[:, None]
    everyone, attackers = ops.cast(ops.size(updates, 0), np.float32), theirs.sum()
    mean = (theirs * updates).sum(0) / ops.maximum(attackers, 1)
    variance = (theirs * ops.square(updates - mean)).sum(0) / ops.maximum(attackers, 1)
    # For the attackers to have a majority, this many honest clients must lie further from the mean
    # than they do.
    supporters = ops.floor(everyone / 2 + 1) - attackers
    share = (everyone - attackers - supporters) / ops.maximum(everyone - attackers, 1)
    z = ops.cast(ops.cast(share, np.float64) > _Z_TABLE, np.float32).sum() / 100
    return ops.where(colludes[:, None], mean - z * ops.sqrt(variance), updates)


def median() -> Aggregator:
    """Returns an aggregator that takes each value's median over the clients (Yin et al., 2018)."""
    return Median()


def trimmed_mean(share: float) -> Aggregator:
    """Returns an aggregator that takes each value's trimmed mean over the clients.

    Args:
      share: The share of the clients to leave out at each end, under 0.5 (Yin et al., 2018).
    """
    if not (isinstance(share, int | float) and 0 <= share < 0.5):
        raise InputError(f"A trimmed mean cuts a share under 0.5 from each end, not {share!r}.")
    return TrimmedMean(float(share))


def krum(count: int) -> Aggregator:
    """Returns the Multi-Krum aggregator (Blanchard et al., 2017).

    It takes the mean of all but the `count` updates that lie furthest from their neighbours.

    Args:
      count: The number of attackers to withstand. The cohort must be at least `2 * count + 3`.
    """
    check_count("The number of attackers that Krum withstands", count, 0)
    return Krum(int(count))


def geometric_median() -> Aggregator:
    """Returns an aggregator that finds the point with the least total distance to the updates."""
    return GeometricMedian()


def robust_rule(text: str) -> Aggregator:
    """Returns the aggregator that a value of `robust` names, such as `krum:3`."""
    name, has_number, number = str(text).partition(":")
    plain = {"median": median, "geometric-median": geometric_median}
    with_number: dict[str, tuple[Callable[[Any], Aggregator], type]] = {
        "trimmed-mean": (trimmed_mean, float),
        "krum": (krum, int),
    }
    if name in plain and not has_number:
        return plain[name]()
    try:
        make, kind = with_number[name]
        argument = kind(number)
    except (KeyError, ValueError):
        raise InputError(f"`robust` is {RULES}, not {text!r}.") from None
    return make(argument)
