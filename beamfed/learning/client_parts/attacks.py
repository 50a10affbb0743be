"""Simulated hostile clients, for testing how well an aggregation rule withstands them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from beamfed.errors import InputError, check_share
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.learning.aggregators import SecureSum
from beamfed.learning.client_parts.chain import (
    ClientPart,
    Rest,
    Setting,
    Taken,
    Turn,
    is_counted,
    with_update,
)
from beamfed.learning.robust import Mean, Robust
from beamfed.learning.stacking import Aggregator, Uploads
from beamfed.learning.task import Weights

_KINDS = "scale:FACTOR, label-flip or little-is-enough"


def key_of(client: Value, seed: int, purpose: str) -> Value:
    """Returns a random key for a client that, unlike `ops.random_key`, is equal in every round."""
    return ops.fold_in(ops.fold_in(np.uint64(seed % 2**64), purpose), client)


@dataclass(frozen=True)
class Attackers(ClientPart):
    """Makes a share of the clients attack. `attackers` creates it, and describes the attacks."""

    share: float
    kind: str
    factor: float = 1.0

    name: ClassVar[str] = "attack"
    title: ClassVar[str] = "an attack"
    place: ClassVar[int] = 3

    @property
    def not_private(self) -> str:  # type: ignore[override]
        if self.kind == "little-is-enough":
            return "the attack little-is-enough makes one update of several clients' data"
        return ""

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        attacks = ops.random_uniform(key_of(turn.client, setting.seed, "attackers")) < self.share
        if self.kind == "label-flip":
            kind, task = setting.task.objective.kind, turn.step.task
            flipping = replace(task, distort=lambda x: ops.where(attacks, _flipped(x, kind), x))
            turn = turn.with_step(task=flipping)
        found = rest(turn)
        if self.kind == "scale":
            found = with_update(found, lambda x: ops.where(attacks, self.factor * x, x))
        count = ops.cast(attacks & is_counted(found), np.int64)
        return Taken({**found, "attacks": attacks}, sums={"attackers": count})

    def update(
        self, setting: Setting, shared: Any, totals: Any, weights: Weights
    ) -> tuple[Any, dict[str, Value]]:
        return shared, dict(totals)

    def stacked(self, stack: Sequence[Aggregator]) -> Sequence[Aggregator]:
        """Makes sure that the updates are gathered at the server, if the attack needs that.

        Clients cannot talk to each other within a round, so the joint update of little-is-enough is
        computed where all updates are gathered.
        """
        if self.kind != "little-is-enough" or any(isinstance(part, Robust) for part in stack):
            return stack
        if any(isinstance(part, SecureSum) for part in stack):
            raise InputError("The attack little-is-enough cannot be simulated with a secure sum.")
        return [*stack, Mean()]

    def sent(self, uploads: Uploads, found: Any) -> Uploads:
        return (
            uploads.replace(colluding=found.attacks) if self.kind == "little-is-enough" else uploads
        )


def _flipped(outputs: Value, kind: str) -> Value:
    """Returns outputs whose loss against the true label equals the loss against the flipped one."""
    if kind == "classification":
        return ops.flip(outputs, -1)  # class k of K becomes K - 1 - k
    if kind in ("regression", "multilabel"):
        return -outputs  # a number is mirrored in the labels' mean, and each yes becomes no
    raise InputError(f"The attack label-flip needs classes or a number as the label, not {kind}.")


def attackers(share: float, attack: str) -> ClientPart:
    """Returns a client part that makes some clients attack whenever they take part.

    Args:
      share: The probability that a client is an attacker. Its id and the seed decide.
      attack: With `scale:FACTOR`, the attackers multiply their updates by FACTOR. With
        `label-flip`, they train on flipped labels. With `little-is-enough`, they all send the same
        update, which is as far from the mean of their true updates as it can be without standing
        out (Baruch et al., 2019).
    """
    check_share("`attackers`", share)
    kind, _, number = str(attack).partition(":")
    if attack in ("label-flip", "little-is-enough"):
        return Attackers(float(share), kind)
    try:
        factor = float(number)
    except ValueError:
        factor = math.nan
    if kind != "scale" or not math.isfinite(factor):
        raise InputError(f"`attack` is {_KINDS}, such as scale:-10, not {attack!r}.")
    return Attackers(float(share), kind, factor)
