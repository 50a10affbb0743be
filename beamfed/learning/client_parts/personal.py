"""Personal models: each client keeps some layers, or a whole model, for itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from beamfed.errors import InputError, check_not_negative
from beamfed.federated import rounds
from beamfed.federated.computation import Computation
from beamfed.federated.placed import federated_broadcast, federated_map
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.net import Role, matching
from beamfed.graph.types import Type
from beamfed.learning.client_parts.chain import ClientPart, Rest, Setting, Taken, Turn, is_counted
from beamfed.learning.local import Proximal, drifted
from beamfed.learning.task import Task, Weights

PERSONAL = "personal"


def own_weights(weights: Weights, mine: Mapping[str, Any]) -> dict[str, Value]:
    """Returns a client's personal model, or the shared model if the client has not trained yet."""
    own = mine["weights"]
    return {n: ops.where(mine["trained"], own[n], w) if n in own else w for n, w in weights.items()}


def personal_evaluation(task: Task, types: Sequence[Type]) -> Computation:
    """Returns the evaluation of each client's own model, for the round's parameter `types`."""

    def evaluate(state: Any, mine: Any, data: Any) -> Any:
        weights = federated_map(own_weights, (federated_broadcast(state.weights), mine[PERSONAL]))
        return task.evaluation(weights, data)

    return rounds.traced(evaluate, types)


class _Personal(ClientPart):
    name: ClassVar[str] = PERSONAL
    place: ClassVar[int] = 5

    def own(self, task: Task) -> Sequence[str]:
        """Returns the names of the weights of which each client has its own copy."""
        raise NotImplementedError

    def first(self, setting: Setting) -> Any:
        weights = setting.task.model.weights
        own = {name: np.zeros_like(weights[name]) for name in self.own(setting.task)}
        return {"weights": own, "trained": False}


def _after(start: Weights, found: Mapping[str, Any], mine: Any) -> Any:
    """Returns a client's next state, given the result of its training from the weights `start`."""
    end = {name: start[name] - step for name, step in found["update"].items()}
    end |= drifted(start, found["drift"])
    own = {name: end[name] for name in mine["weights"]}
    return {"weights": own, "trained": mine["trained"] | is_counted(found)}


@dataclass(frozen=True)
class PersonalLayers(_Personal):
    """FedPer (Arivazhagan et al., 2019), and for normalization layers FedBN (Li et al., 2021)."""

    patterns: tuple[str, ...]

    title: ClassVar[str] = "`personal` layers"

    def own(self, task: Task) -> Sequence[str]:
        chosen = matching(task.model.roles, self.patterns)
        if not (own := [name for name in task.model.changing if name in chosen]):
            raise InputError("The weights that `personal` matches are all frozen.")
        if set(task.model.names(Role.TRAINABLE)) <= chosen:
            raise InputError("`personal` matches every weight, so the clients would share nothing.")
        return own

    def stays(self, task: Task) -> Sequence[str]:
        return self.own(task)

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        start = own_weights(turn.weights, mine)
        found = rest(replace(turn, weights=start))
        sent = {
            kind: {name: x for name, x in found[kind].items() if name not in mine["weights"]}
            for kind in ("update", "drift")
        }
        return Taken({**found, **sent}, _after(start, found, mine))


@dataclass(frozen=True)
class PersonalModel(_Personal):
    """Ditto (Li et al., 2021), in which each client trains the shared model and its own."""

    mu: float

    title: ClassVar[str] = "Ditto's personal models"

    def own(self, task: Task) -> Sequence[str]:
        return list(task.model.changing)

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        def towards_shared(own: Weights, _start: Weights) -> Value:
            return Proximal(self.mu)(own, {name: turn.weights[name] for name in own})

        start = own_weights(turn.weights, mine)
        # The penalties of other parts are for the shared model's update alone.
        personal = rest(replace(turn, weights=start).with_step(penalty=towards_shared))
        return Taken(rest(turn), _after(start, personal, mine))


def personal_layers(patterns: str | Sequence[str]) -> ClientPart:
    """Returns a client part with which each client keeps some weights for itself.

    A client trains its own copy of the weights whose names match `patterns`, and never sends them.
    """
    return PersonalLayers((patterns,) if isinstance(patterns, str) else tuple(patterns))


def personal_model(*, mu: float = 0.1) -> ClientPart:
    """Returns a client part with which each client also trains a personal model, as in Ditto.

    The personal model's loss gains `mu / 2` times its squared distance from the shared model.
    """
    check_not_negative("`mu`", mu)
    return PersonalModel(float(mu))
