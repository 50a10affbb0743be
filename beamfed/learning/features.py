"""From a store's columns to a model's input and target."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from beamfed.data.settings import Settings
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.graph import ops
from beamfed.graph.core import Value


@dataclass(frozen=True)
class Features:
    """Saved with a run, and applied alike in training, evaluation and prediction."""

    names: list[str]
    label: str
    outputs: int

    @property
    def columns(self) -> list[str]:
        """All that training reads from the store."""
        return [*self.names, self.label]

    def inputs(self, rows: Mapping[str, Value]) -> dict[str, Value]:
        """The numeric inputs of an exported model, from a batch of raw columns."""
        return {name: rows[name] for name in self.names}

    def encode(self, inputs: Mapping[str, Value]) -> Value:
        """The model's `x`. This part is inside an exported model."""
        parts = [
            x / 255 if x.dtype == np.uint8 else ops.cast(x, np.float32) for x in inputs.values()
        ]
        if len(parts) == 1 and parts[0].ndim > 1:
            return parts[0]
        return ops.concatenate([ops.reshape(x, (None, -1)) for x in parts], 1)

    def target(self, rows: Mapping[str, Value]) -> Value:
        return ops.cast(rows[self.label], np.int32)

    def describe(self) -> list[tuple[str, str]]:
        """What was inferred for each column, for printing."""
        return [
            *((name, "numbers") for name in self.names),
            (self.label, f"{self.outputs} classes"),
        ]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Features":
        return cls(**saved)


def fit_features(columns: Mapping[str, Column], data: Settings) -> Features:
    if data.label is None:
        raise InputError(
            f"Name the column to predict with --label. The columns are: {', '.join(columns)}."
        )
    names = data.features or [n for n in columns if n != data.label and n not in data.exclude]
    return Features(list(names), data.label, int(columns[data.label].summary.max) + 1)
