"""Tracks a run's best round by a validation metric, and decides when to stop early.

Each commit records the standing after its round, which follows from the previous commit. So a run
that is killed and resumed chooses the same best round.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

PREFIX = "_best/"  # Metrics with this prefix are stored in commits, and hidden from users.
VALIDATION = "validation/"


class Standing(NamedTuple):
    """The best round so far, its value of the metric, and the evaluations since that round."""

    round: int = 0  # 0 until an evaluation has given a finite value
    value: float | None = None
    evaluations_since: int = 0

    @classmethod
    def of(cls, metrics: Mapping[str, Any]) -> "Standing":
        """Reads the standing from a commit's metrics."""
        return cls(
            **{name: metrics[PREFIX + name] for name in cls._fields if PREFIX + name in metrics}
        )

    def to_metrics(self) -> dict[str, Any]:
        return {PREFIX + name: value for name, value in self._asdict().items()}


@dataclass(frozen=True)
class Choice:
    """How a run chooses its best round, and how many evaluations it waits for a better one."""

    metric: str  # such as validation/accuracy
    sign: int  # 1 if higher is better, and -1 if lower is
    patience: int | None = None
    # Whether evaluating the best round later needs its clients' states, as personal models do.
    needs_client_states: bool = False

    @classmethod
    def from_setting(cls, text: str, patience: int | None = None) -> "Choice":
        direction, _, metric = text.partition(":")
        return cls(metric, 1 if direction == "max" else -1, patience)

    @property
    def setting(self) -> str:
        """The choice as the manifest stores it, such as `max:validation/accuracy`.

        The patience is left out, so that a resumed run may raise it.
        """
        return f"{'max' if self.sign > 0 else 'min'}:{self.metric}"

    def after(self, before: Standing, number: int, metrics: Mapping[str, Any]) -> Standing:
        """Returns the standing after a round with these metrics. The earlier round wins a tie."""
        if not any(name.startswith(VALIDATION) for name in metrics):
            return before
        value = metrics.get(self.metric, math.nan)
        is_better = before.value is None or self.sign * value > self.sign * before.value
        if math.isfinite(value) and is_better:
            return Standing(number, value)
        return before._replace(evaluations_since=before.evaluations_since + 1)

    def stops(self, standing: Standing) -> bool:
        return self.patience is not None and standing.evaluations_since >= self.patience
