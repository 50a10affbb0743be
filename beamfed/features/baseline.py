"""A model's score beside that of always guessing the commonest class, or the mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_GUESSES = {"accuracy": "the commonest class", "rmse": "the mean"}


@dataclass(frozen=True)
class Baseline:
    """The value of one metric for the model, and for the best constant guess."""

    metric: str
    model: float
    guessing: float
    auc: float | None = None

    @classmethod
    def among(cls, metrics: Mapping[str, Any], prefix: str = "") -> "Baseline | None":
        """Returns the comparison in these metrics, whose names start with `prefix`.

        It returns None if the metrics have no baseline, or if there were no rows to measure it on.
        """
        for metric in _GUESSES:
            model, guessing = (metrics.get(prefix + n) for n in (metric, f"baseline_{metric}"))
            if isinstance(model, float) and isinstance(guessing, float) and math.isfinite(guessing):
                return cls(metric, model, guessing, metrics.get(f"{prefix}auc"))
        return None

    @classmethod
    def latest(cls, history: Sequence[Mapping[str, Any]]) -> "Baseline | None":
        """Returns the comparison in a run's last evaluation that has one."""
        return next(filter(None, (cls.among(row, "test/") for row in reversed(history))), None)

    @property
    def beaten(self) -> bool:
        return self.model < self.guessing if self.metric == "rmse" else self.model > self.guessing

    def to_json(self) -> dict[str, Any]:
        compared = {"metric": self.metric, "model": self.model, "guessing": self.guessing}
        return compared | {"beaten": self.beaten}

    def describe(self) -> str:
        verdict = "beats" if self.beaten else "does no better than"
        sentence = (
            f"The model {verdict} always guessing {_GUESSES[self.metric]}: "
            f"{self.metric} {self.model:.4g} against {self.guessing:.4g}."
        )
        if self.beaten or self.auc is None or math.isnan(self.auc):
            return sentence
        # With a rare class, a model can rank the rows well and still lose on accuracy.
        return f"{sentence} Its AUC is {self.auc:.4g}, where guessing has 0.5."
