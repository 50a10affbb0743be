"""The built-in aggregators, which transform the clients' updates on their way to the server.

The aggregators of a stack apply from left to right. Compression is simulated: the server gets the
values that it would reconstruct, and the round reports the bytes that would have been sent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamfed.errors import InputError, check_count, check_positive, check_share
from beamfed.federated.aggregations import federated_secure_sum, federated_sum
from beamfed.federated.placed import federated_broadcast, federated_map, federated_value
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.types import SERVER, leaf_types
from beamfed.learning.robust import geometric_median, krum, median, trimmed_mean
from beamfed.learning.stacking import Aggregated, Aggregator, BuiltIn, Rest, Uploads
from beamfed.privacy.noise import add_gaussian_noise

__all__ = [
    "Aggregated",
    "Aggregator",
    "adaptive_clip",
    "clip",
    "geometric_median",
    "krum",
    "median",
    "quantize",
    "secure_sum",
    "top_k",
    "trimmed_mean",
]

# Clipping aims slightly low, so that float32 rounding cannot leave a norm above its bound.
_ROOM_FOR_ROUNDING = 1 - 2e-6
# In a private run, a secure sum's rounding may add at most this share of its limit to a norm.
_MOST_GROWTH = 0.5
# The deviation of the noise on adaptive clipping's count, as a share of the cohort's size. The
# value is that of Andrew et al. (2021).
_COUNT_NOISE = 0.05


@dataclass(frozen=True)
class Clip(BuiltIn):
    """Clips each update to a fixed Euclidean norm."""

    norm: float

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        clipped, counts = _clipped(uploads, federated_value(_bound(self.norm), SERVER))
        return Aggregated(rest(clipped), (), {"clipped": counts.over})


@dataclass(frozen=True)
class AdaptiveClip(BuiltIn):
    """Clips each update to a bound that tracks a quantile of the updates' norms.

    See Andrew et al. (2021), "Differentially Private Learning with Adaptive Clipping".
    """

    start: float
    quantile: float
    rate: float

    def init(self, weights: Any) -> Any:
        return _bound(self.start)

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        clipped, counts = _clipped(uploads, state)
        cohort, count_noise = uploads.divisor, 0.0
        if cohort and (noise := uploads.noise_multiplier):
            # The count and the update share the run's noise multiplier. The paper's split has no
            # solution if the cohort is under 10 times the multiplier, so we give the count at least
            # the multiplier. The update's noise then grows by at most 16%.
            count_noise = max(_COUNT_NOISE * cohort, noise)
            left = (noise**-2 - (2 * count_noise) ** -2) ** -0.5
            clipped = clipped.replace(noise_multiplier=left)

        def adapted(bound: Value, counts: Any) -> Value:
            # Each client adds or subtracts 1/2, so the count's sensitivity is 1/2.
            excess = ops.cast(counts["within"] - counts["over"], np.float32) / 2
            if count_noise:
                excess = add_gaussian_noise(excess, count_noise, "clipped count")
            size = cohort or ops.cast(ops.maximum(counts["within"] + counts["over"], 1), np.float32)
            within = ops.clip(excess / size + 0.5, 0, 1)
            return bound * ops.exp(-self.rate * (within - self.quantile))

        bound = federated_map(adapted, (state, counts))
        return Aggregated(rest(clipped), bound, {"clipped": counts.over, "clip": state})


def _clipped(uploads: Uploads, bound: Any) -> tuple[Uploads, Any]:
    """Returns the clipped uploads, and how many updates were within the bound and over it."""
    sent = uploads.update, uploads.weight, federated_broadcast(bound)
    update, counts = federated_map(_clip_one, sent)
    return uploads.replace(update=update, bound=bound), federated_sum(counts)


def _clip_one(update: Any, weight: Value, bound: Value) -> Any:
    """Clips one client's update. An absent client's or a non-finite update becomes zeros."""
    norm = ops.sqrt(sum(ops.square(x).sum() for x in tree.leaves(update)))
    is_counted, over = (weight > 0) & ops.isfinite(norm), norm > bound
    scale = ops.where(over, bound / norm * _ROOM_FOR_ROUNDING, 1)
    found = {"within": is_counted & ~over, "over": is_counted & over}
    return (
        tree.map_structure(lambda x: ops.where(is_counted, x * scale, 0), update),
        tree.map_structure(lambda x: ops.cast(x, np.int32), found),
    )


@dataclass(frozen=True)
class GaussianNoise(BuiltIn):
    """Adds a private run's noise. `private_stack` places it after the clip.

    The noise is calibrated for the sum but added to the mean, so it is divided by the same divisor.
    """

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        assert uploads.noise_multiplier is not None and uploads.divisor is not None
        factor = uploads.noise_multiplier / uploads.divisor

        def noised(mean: Any, bound: Value) -> Any:
            return add_gaussian_noise(mean, ops.cast(bound, np.float64) * factor, "update")

        return Aggregated(federated_map(noised, (rest(uploads), uploads.bound)))


@dataclass(frozen=True)
class Quantize(BuiltIn):
    """Rounds each tensor of an update at random to `bits` bits a value."""

    bits: int

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        steps = 2 ** (self.bits - 1) - 1

        def quantized(x: Value, key: Value) -> Value:
            largest = ops.abs(x).max()
            scaled = x / ops.where(largest > 0, largest, 1) * steps
            return _rounded_at_random(scaled, key) / steps * largest

        scales = 4 * len(_sizes(uploads))
        changes = {"bits": self.bits, "extra_bytes": uploads.extra_bytes + scales}
        # This text seeds the random rounding, so changing it would change the results of runs.
        purpose = f"Quantize(bits={self.bits!r})"
        return Aggregated(rest(uploads.map(_keyed(quantized, purpose), **changes)))


@dataclass(frozen=True)
class TopK(BuiltIn):
    """Keeps the values of largest magnitude in each tensor of an update, and zeroes the others."""

    share: float

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        def sparsified(x: Value) -> Value:
            flat = ops.ravel(x)
            indices = ops.sort(ops.top_k(ops.abs(flat), self._kept(flat.shape[0]))[1])
            dense = ops.sparse_to_dense(indices, flat.shape, ops.take(flat, indices, 0))
            return ops.reshape(dense, x.shape)

        kept = sum(map(self._kept, _sizes(uploads)))
        changes = {"values": kept, "extra_bytes": uploads.extra_bytes + 4 * kept}
        sparse = uploads.map(lambda update: tree.map_structure(sparsified, update), **changes)
        return Aggregated(rest(sparse))

    def _kept(self, size: int) -> int:
        return max(math.ceil(round(self.share * size, 6)), min(size, 1))


@dataclass(frozen=True)
class SecureSum(BuiltIn):
    """Encodes the updates as integers, and averages them with `federated_secure_sum`."""

    bits: int
    limit: float | None

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        limit = federated_value(_bound(self.limit), SERVER) if self.limit else uploads.bound
        if limit is None:
            raise InputError(
                "A secure sum needs the range of its inputs. Clip the updates first "
                "(`bf.aggregators.clip`), or in Python give it a limit."
            )
        steps = 2 ** (self.bits - 1) - 1

        if uploads.divisor:
            uploads = self._with_room_to_round(uploads, limit, steps)

        def encoded(update: Any, weight: Value, limit: Value) -> Any:
            def levels(x: Value, key: Value) -> Value:
                scaled = ops.clip(ops.cast(x, np.float64) / limit, -1, 1) * steps
                return (ops.cast(_rounded_at_random(scaled, key), np.int64) + steps) * weight

            return _keyed(levels, "secure sum")(update)

        def decoded(totals: Any, clients: Value, limit: Value) -> Any:
            divisor = uploads.divisor or ops.cast(ops.maximum(clients, 1), np.float64)
            step, offset = ops.cast(limit, np.float64) / steps, ops.cast(clients, np.int64) * steps
            return tree.map_structure(
                lambda x: ops.cast(ops.cast(x - offset, np.float64) * step / divisor, np.float32),
                totals,
            )

        sent = federated_map(encoded, (uploads.update, uploads.weight, federated_broadcast(limit)))
        totals = federated_secure_sum(sent, 2 * steps), federated_secure_sum(uploads.weight, 1)
        # A secure sum's masks hide which values are zero, so a client sends every value, even after
        # top-k.
        dense = Uploads(sent, uploads.weight, sum(_sizes(uploads)), self.bits)
        mean = federated_map(decoded, (*totals, limit))
        return Aggregated(mean, (), {"upload_bytes": np.int64(dense.bytes)})

    def _with_room_to_round(self, uploads: Uploads, limit: Any, steps: int) -> Uploads:
        """Clips the updates a little further, to leave room for rounding.

        Rounding moves each value by up to one step, and a private run's guarantee needs the rounded
        update to stay within the clip.
        """
        size = sum(_sizes(uploads))
        if (growth := math.sqrt(size) / steps) > _MOST_GROWTH:
            needed = math.ceil(math.log2(math.sqrt(size) / _MOST_GROWTH + 1)) + 1
            raise InputError(
                f"In a private run, {self.bits} bits are too few for a model of {size:,} values: "
                "rounding would use up the clip. "
                f"Give `bf.aggregators.secure_sum={needed}` or more."
            )
        room = federated_map(lambda b, x: ops.maximum(b - x * growth, 0), (uploads.bound, limit))
        update, _ = federated_map(
            _clip_one, (uploads.update, uploads.weight, federated_broadcast(room))
        )
        return uploads.replace(update=update)


def _bound(value: float) -> np.float32:
    """Converts a bound to a finite float32, since a secure sum turns an infinite bound into NaN."""
    return np.float32(min(value, float(np.finfo(np.float32).max)))


def _sizes(uploads: Uploads) -> list[int]:
    leaves: list[Any] = list(leaf_types(uploads.update.type_signature.member))
    return [leaf.size for leaf in leaves]


def _keyed(function: Callable[[Value, Value], Value], purpose: str) -> Callable[[Any], Any]:
    """Returns a function that applies `function(tensor, key)` to each tensor of an update.

    The random key differs for each client, round and tensor.
    """

    def apply(update: Any) -> Any:
        key, leaves = ops.random_key(purpose), enumerate(tree.leaves(update))
        return tree.unflatten(update, (function(x, ops.fold_in(key, i)) for i, x in leaves))

    return apply


def _rounded_at_random(x: Value, key: Value) -> Value:
    """Rounds up or down at random, so that the expected result is `x`."""
    below = ops.floor(x)
    return below + ops.cast(ops.random_uniform(key, x.shape) < x - below, x.dtype)


def clip(norm: float) -> Aggregator:
    """Returns an aggregator that scales down each update whose Euclidean norm exceeds `norm`.

    The norm is taken over all tensors of the update together.
    """
    check_positive("The norm of `bf.aggregators.clip`", norm)
    return Clip(float(norm))


def adaptive_clip(start: float = 0.1, quantile: float = 0.5, rate: float = 0.2) -> Aggregator:
    """Returns an aggregator that clips updates to a bound that tracks a quantile of their norms.

    After each round the bound is multiplied by `exp(-rate * (share - quantile))`, where `share` is
    the share of the updates that were within it (Andrew et al., 2021).

    Args:
      start: The bound in the first round.
      quantile: The share of the updates that should be within the bound.
      rate: How fast the bound adapts.
    """
    check_positive("The start of `bf.aggregators.adaptive_clip`", start)
    check_share("The clip's quantile", quantile)
    check_positive("The clip's rate", rate)
    return AdaptiveClip(float(start), float(quantile), float(rate))


def quantize(bits: int = 8) -> Aggregator:
    """Returns an aggregator that compresses each value of an update to `bits` bits, from 2 to 24.

    Each tensor `x` is rounded at random, without bias, to an even grid from `-max(abs(x))` to
    `max(abs(x))`. The grid includes zero.
    """
    check_count("The bits of `bf.aggregators.quantize`", bits, 2, 24)
    return Quantize(int(bits))


def top_k(share: float) -> Aggregator:
    """Returns an aggregator that keeps only the values of largest magnitude in an update.

    Args:
      share: The share of each tensor's values to keep, such as 0.01. At least one is kept.
    """
    check_positive("The share that `bf.aggregators.top_k` keeps", share)
    if share > 1:
        raise InputError(f"`bf.aggregators.top_k` keeps a share, such as 0.01, not {share:g}.")
    return TopK(float(share))


def secure_sum(bits: int = 24, limit: float | None = None) -> Aggregator:
    """Returns an aggregator that averages the updates with `federated_secure_sum`.

    It must be the last aggregator of a stack. Clients count equally.

    Args:
      bits: The width of the integers to which values are rounded, from 2 to 32.
      limit: Values are clipped to [-limit, limit] before they are rounded. The default is the norm
        of the clip that comes earlier in the stack.
    """
    check_count("The bits of `bf.aggregators.secure_sum`", bits, 2, 32)
    if limit is not None:
        check_positive("The limit of a secure sum", limit)
    return SecureSum(int(bits), limit)
