"""SCAFFOLD's control variates, updated by option II of Karimireddy et al. (2020)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from beamfed.errors import InputError
from beamfed.graph import ops, tree
from beamfed.graph.core import Value
from beamfed.learning.aggregators import SecureSum
from beamfed.learning.client_parts.chain import ClientPart, Rest, Setting, Taken, Turn, is_counted
from beamfed.learning.optimizers import Sgd
from beamfed.learning.stacking import Aggregator, Uploads
from beamfed.learning.task import Weights


@dataclass(frozen=True)
class ControlVariates(ClientPart):
    """Keeps a control variate at each client, which estimates that client's gradient.

    The server keeps the sum of all variates, and divides it by the population. So the mean stays
    correct as new clients join.
    """

    name: ClassVar[str] = "control"
    title: ClassVar[str] = "control variates"
    place: ClassVar[int] = 4
    not_private: ClassVar[str] = (
        "SCAFFOLD's control variates reach the server with no clip or noise"
    )
    counts_clients_equally: ClassVar[bool] = True
    needs_plain_steps: ClassVar[bool] = True

    def init(self, setting: Setting) -> Any:
        return tree.map_structure(np.zeros_like, dict(setting.shared))

    first = init

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        optimizer = turn.step.optimizer
        if not isinstance(optimizer, Sgd) or optimizer.momentum or not optimizer.rate:
            raise InputError(
                "SCAFFOLD reads a client's gradients from its steps, so the clients need plain "
                "SGD, with a `client.rate` above 0 and no `client.momentum`."
            )
        mean = tree.map_structure(lambda total: total / float(setting.scale.population), shared)

        def correction(own: Weights, _start: Weights) -> Value:
            """Returns a penalty whose gradient is the server's variate minus the client's."""
            return sum((own[name] * (mean[name] - mine[name])).sum() for name in mean)

        found = rest(turn.with_penalty(correction))
        length = ops.cast(turn.local.steps(turn.rows), np.float32) * optimizer.rate_at(
            turn.finished
        )
        has_moved = is_counted(found) & (length > 0)
        change = {n: ops.where(has_moved, found["update"][n] / length - mean[n], 0) for n in mean}
        return Taken(found, tree.map_structure(ops.add, mine, change), {"change": change})

    def update(
        self, setting: Setting, shared: Any, totals: Any, weights: Weights
    ) -> tuple[Any, dict[str, Value]]:
        return tree.map_structure(ops.add, shared, totals["change"]), {}

    def stacked(self, stack: Sequence[Aggregator]) -> Sequence[Aggregator]:
        if any(isinstance(part, SecureSum) for part in stack):
            raise InputError("SCAFFOLD's control variates would go around the secure sum.")
        return stack

    def sent(self, uploads: Uploads, found: Any) -> Uploads:
        return uploads.replace(extra_bytes=uploads.extra_bytes + 4 * uploads.values)


def control_variates() -> ClientPart:
    """Returns a client part that corrects each client's drift, as in SCAFFOLD.

    Each local gradient gains the estimated mean gradient of all clients, minus the client's own
    estimated gradient. The clients must use plain SGD.
    """
    return ControlVariates()
