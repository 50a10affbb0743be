"""The interface of aggregators, and how a stack of them runs.

Each aggregator may change the clients' uploads, and then calls the rest of the stack to get their
mean. A client is absent if it sends nothing that counts, and then has a weight of 0.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from beamfed.errors import InputError
from beamfed.federated.aggregations import federated_mean, federated_sum
from beamfed.federated.placed import federated_map
from beamfed.federated.presence import among
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.tree import align, map_structure
from beamfed.learning.algorithm import select


@dataclass(frozen=True)
class Uploads:
    """The clients' updates on their way to the server."""

    update: Any  # At the clients: a float32 tensor for each trainable weight.
    weight: Any  # At the clients: an int32, which is 0 for a client that is absent.
    values: int  # How many numbers a client sends.
    bits: int = 32  # The width of each of those numbers.
    extra_bytes: int = 0  # What a client sends besides the numbers, such as their indices.
    bound: Any = None  # At the server: the norm to which the updates are clipped.
    noise_multiplier: float | None = None  # In a private run: the noise that is yet to be added.
    divisor: float | None = None  # In a private run: the expected size of the cohort.
    # At the clients: the index of the aggregator that made the update non-finite.
    culprit: Any = None
    colluding: Any = None  # At the clients: whether the client is part of a simulated joint attack.

    def replace(self, **changes: Any) -> "Uploads":
        """Returns a copy with some fields changed."""
        return replace(self, **changes)

    def map(self, function: Callable[[Any], Any], **changes: Any) -> "Uploads":
        """Returns a copy with `function` applied to each update, and with other fields changed."""
        return replace(self, update=federated_map(function, self.update), **changes)

    @property
    def bytes(self) -> int:
        """The number of bytes that one client would send."""
        return -(-self.values * self.bits // 8) + self.extra_bytes


@dataclass(frozen=True)
class Aggregated:
    """The result of an aggregator.

    Attributes:
      mean: The aggregated update, at the server.
      state: The aggregator's next state, at the server.
      metrics: Values at the server, by name. The round reports each as `train/NAME`.
      taps: Values at the clients, by name, for error feedback. Only built-in aggregators set it.
    """

    mean: Any
    state: Any = ()
    metrics: Mapping[str, Any] = field(default_factory=dict)
    taps: Mapping[str, Any] = field(default_factory=dict)


Rest: TypeAlias = Callable[[Uploads], Any]


class Aggregator:
    """The base class of aggregators, which turn the clients' updates into one mean.

    Subclass it to keep state at the server or to report metrics. To change each update and nothing
    more, give `fedavg` a plain function of one client's update instead.
    """

    def init(self, weights: Any) -> Any:
        """Returns the aggregator's first state at the server, given the trainable weights."""
        return ()

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        """Aggregates one round's updates, and returns an `Aggregated`.

        Federated aggregations in this method leave out the absent clients: those that dropped out,
        were dropped for a non-finite update, have no rows, or got a weight of 0 from an earlier
        aggregator.

        Args:
          state: The aggregator's state at the server.
          uploads: Has each client's `update` and `weight`, placed at the clients.
          rest: `rest(uploads)` runs the aggregators that follow, and returns their mean. Call it
            exactly once. Only the last aggregator need not call it.
        """
        raise NotImplementedError


class BuiltIn(Aggregator):
    """An aggregator that handles absent clients itself, by their weights of 0.

    That saves the cost of hiding those clients from it.
    """


@dataclass(frozen=True)
class AtClients(BuiltIn):
    """Applies a user's function to each client's update."""

    function: Callable[[Any], Any]

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        def apply(update: Any, weight: Value) -> Any:
            changed = self.function(update)
            if align(changed, list(update)) is None:
                raise InputError(
                    f"An aggregator returns a dict like the update it got: {', '.join(update)}."
                )
            # An absent client's update is zero, which the function could turn into NaN.
            return map_structure(
                lambda old, new: ops.where(
                    weight > 0, ops.reshape(ops.cast(new, old.dtype), old.shape), 0
                ),
                update,
                changed,
            )

        changed = federated_map(apply, (uploads.update, uploads.weight))
        return Aggregated(rest(uploads.replace(update=changed)))


@dataclass(frozen=True)
class Tap(BuiltIn):
    """Lets each client see its own update as it is at this place in the stack."""

    name: str

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        return Aggregated(rest(uploads), taps={self.name: uploads.update})


def as_aggregator(part: Aggregator | Callable[[Any], Any]) -> Aggregator:
    """Returns `part` as an aggregator, wrapping it if it is a function of one update."""
    if isinstance(part, Aggregator):
        return part
    if isinstance(part, type) or not callable(part):
        raise InputError(
            f"{part!r} is not an aggregator. Give one such as bf.aggregators.clip(1.0), an "
            "instance of bf.aggregators.Aggregator, or a function of one client's update."
        )
    return AtClients(part)


def aggregate(parts: Sequence[Aggregator], states: Sequence[Any], uploads: Uploads) -> Aggregated:
    """Runs a stack of aggregators. `states`, like the result's state, has an entry for each."""
    if not parts:
        return Aggregated(_mean(uploads), (), {"upload_bytes": np.int64(uploads.bytes)})
    if isinstance(parts[0], BuiltIn):
        return _stacked(parts, states, uploads)
    found, anyone = among(uploads.weight != 0, lambda: _stacked(parts, states, uploads))
    state = federated_map(select, (anyone, found.state, tuple(states)))
    return Aggregated(found.mean, state, found.metrics)


def _stacked(parts: Sequence[Aggregator], states: Sequence[Any], uploads: Uploads) -> Aggregated:
    inner: list[Aggregated] = []

    def rest(changed: Uploads) -> Any:
        inner.append(aggregate(parts[1:], states[1:], changed))
        return inner[-1].mean

    own = parts[0].aggregate(states[0], uploads, rest)
    if len(inner) > 1 or (parts[1:] and not inner):
        raise InputError(
            f"{parts[0]!r} must be the last aggregator, or hand the updates on exactly once."
        )
    after = inner[0] if inner else Aggregated((), (), {"upload_bytes": np.int64(uploads.bytes)})
    metrics, taps = {**after.metrics, **own.metrics}, {**after.taps, **own.taps}
    return Aggregated(own.mean, (own.state, *after.state), metrics, taps)


def _mean(uploads: Uploads) -> Any:
    if uploads.divisor is None:
        return federated_mean(uploads.update, uploads.weight)
    return federated_sum(uploads.update) / uploads.divisor
