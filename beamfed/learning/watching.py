"""Fails a round in which a user's aggregator produces non-finite values, and names it.

A private run is not watched, because a failure would reveal something about data without noise. It
needs no watching either, since its clip turns a non-finite update into zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beamfed.federated.aggregations import federated_max
from beamfed.federated.placed import federated_map, federated_value
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.graph.types import CLIENTS
from beamfed.learning.stacking import Aggregated, Aggregator, AtClients, BuiltIn, Rest, Uploads

_NOBODY = np.int32(-1)


def watched(parts: Sequence[Aggregator]) -> tuple[Aggregator, ...]:
    """Returns the stack with each of the user's own aggregators wrapped in a check."""
    names = tuple(map(_name_of, parts))
    own = [isinstance(part, AtClients) or not isinstance(part, BuiltIn) for part in parts]
    return tuple(
        _Watched(part, names[: at + 1], any(own[at + 1 : at + 2])) if own[at] else part
        for at, part in enumerate(parts)
    )


@dataclass(frozen=True)
class _Watched(Aggregator):
    """Runs a user's aggregator, and checks the updates that it passes on and what it returns."""

    part: Aggregator
    names: tuple[str, ...]  # The names of the stack's aggregators, up to and including this one.
    # If the next aggregator is the user's too, non-finite updates may pass to it, since it may cope
    # with them, as a median does.
    next_is_users: bool

    def init(self, weights: Any) -> Any:
        return self.part.init(weights)

    def aggregate(self, state: Any, uploads: Uploads, rest: Rest) -> Aggregated:
        earlier = federated_value(_NOBODY, CLIENTS) if uploads.culprit is None else uploads.culprit

        def watched_rest(changed: Uploads) -> Any:
            sent = changed.update, changed.weight, uploads.weight, earlier
            update, weight, culprit = federated_map(self._handed_on, sent)
            return rest(changed.replace(update=update, weight=weight, culprit=culprit))

        own = self.part.aggregate(state, uploads, watched_rest)
        found = own.mean, own.state, state, federated_max(earlier)
        return replace(own, mean=federated_map(self._returned, found))

    def _handed_on(self, update: Any, weight: Value, weight_before: Value, earlier: Value) -> Any:
        # An aggregator must not bring an absent client back, whose zeros it may have made NaN.
        weight = ops.where(weight_before != 0, weight, 0)
        update = tree.map_structure(lambda x: ops.where(weight != 0, x, ops.zeros_like(x)), update)
        culprit = self._culprit(_is_finite(update), earlier)
        return update if self.next_is_users else self._checked(culprit, update), weight, culprit

    def _returned(self, mean: Any, state: Any, state_before: Any, earlier: Value) -> Any:
        finite = _is_finite(mean) & (_is_finite(state) | ~_is_finite(state_before))
        return self._checked(self._culprit(finite, earlier), mean)

    def _culprit(self, finite: Value, earlier: Value) -> Value:
        """Returns the index of the aggregator to blame, or `_NOBODY` if the values are finite."""
        blamed = ops.where(earlier > _NOBODY, earlier, len(self.names) - 1)
        return ops.where(finite, _NOBODY, blamed)

    def _checked(self, culprit: Value, tensors: Any) -> Any:
        """Returns the tensors, with a check that fails and names the culprit if there is one."""
        first, *others = tree.leaves(tensors)
        for at, name in enumerate(self.names):
            message = (
                f"The aggregator {name}, number {at + 1} in the stack, turned finite updates into "
                "values that are infinite, NaN or too large to add up. Look in it for an overflow "
                "or a division by zero."
            )
            first = ops.check(first, culprit != at, message)
        return tree.unflatten(tensors, [first, *others])

    def __repr__(self) -> str:
        return repr(self.part)


def _is_finite(tensors: Any) -> Value:
    """Returns whether the tensors' norm is finite. A client is dropped if it fails this test."""
    floats = (ops.cast(x, np.float32) for x in tree.leaves(tensors) if x.dtype.kind == "f")
    return ops.isfinite(sum((ops.square(x).sum() for x in floats), np.float32(0)))


def _name_of(part: Aggregator) -> str:
    named = part.function if isinstance(part, AtClients) else part
    named = getattr(named, "func", named)  # Unwraps a functools.partial.
    return str(getattr(named, "__name__", type(named).__name__))
