"""Statistics of a run's data, which a later run compares with its own to detect drift."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from beamfed.data.store import Column
from beamfed.features.encodings import Category, Number
from beamfed.features.fitted import Features
from beamfed.features.heavy_tails import robust_scale
from beamfed.records.tensors import STRING


@dataclass(frozen=True)
class Figures:
    """The statistics of one column. A figure is None if it does not apply, or is not known."""

    rows: float = math.inf  # infinite for figures that were not counted
    missing: float | None = None  # a share of the rows
    varied: float = math.inf  # how many numbers differ from the commonest one
    mean: float | None = None
    deviation: float | None = None
    median: float | None = None
    span: float | None = None  # from the 5th to the 95th percentile
    heavy_tailed: bool = False
    unknown: float | None = None  # the share of the rows whose category the model does not know
    classes: Mapping[str, float] | None = None  # the share of the rows in each class


@dataclass(frozen=True)
class Profile:
    """The figures of all columns. It holds no category or class that the run's features lack."""

    figures: Mapping[str, Figures] = field(default_factory=dict)  # of the model's columns
    others: tuple[str, ...] | None = None  # the data's further columns, if they are known

    @classmethod
    def of(cls, columns: Mapping[str, Column], rows: int, features: Features) -> "Profile":
        """Returns the profile of a store's columns, given under the names that the model uses."""
        categories = {e.column: e.values for e in features.encodings if isinstance(e, Category)}
        labels = features.objective.by_label if features.objective else ()
        classes = {label.column: label.known_labels for label in labels if label.known_labels}
        ids = {e.column for e in features.encodings if e.kind in ("id", "integers")}
        figures = {}
        for name in features.columns:
            column, found = columns[name], dict[str, Any]()
            # A padded column's summary counts its padding as missing.
            if not column.summary.padded:
                found["missing"] = column.summary.missing / max(rows * math.prod(column.shape), 1)
            if name in classes:
                counts = _counts(column)
                found["classes"] = {c: counts.get(c, 0) / rows for c in classes[name]}
            elif name in categories:
                counts = _counts(column)
                known = sum(counts.get(value, 0) for value in categories[name])
                found["unknown"] = (rows - column.summary.missing - known) / rows
            elif column.dtype != STRING and not column.is_date and name not in ids:
                found |= _of_numbers(column, rows) if found.get("missing") != 1 else {}
            figures[name] = Figures(rows, **found)
        return cls(figures, tuple(name for name in columns if name not in figures))

    @classmethod
    def implied_by(cls, features: Features) -> "Profile":
        """Returns the figures that a model's features imply, for a run that stored no profile."""
        figures = {}
        for part in features.encodings:
            if isinstance(part, Number) and not (part.date or part.heavy_tailed):
                figures[part.column] = Figures(mean=part.mean, deviation=part.deviation)
            elif isinstance(part, Category):
                figures[part.column] = Figures(unknown=0.0)
        return cls(figures)

    def to_json(self) -> dict[str, Any]:
        def known(figures: Figures) -> dict[str, Any]:
            return {k: v for k, v in dataclasses.asdict(figures).items() if v is not None}

        return {"figures": {n: known(f) for n, f in self.figures.items()}, "others": self.others}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Profile":
        figures = {name: Figures(**found) for name, found in saved["figures"].items()}
        return cls(figures, tuple(saved["others"]))


def _counts(column: Column) -> dict[str, int]:
    return dict(zip(column.summary.values, column.summary.counts, strict=True))


def _of_numbers(column: Column, rows: int) -> dict[str, Any]:
    summary = column.summary
    found: dict[str, Any] = {"mean": summary.mean, "deviation": math.sqrt(summary.variance)}
    present = rows if column.shape else rows - summary.missing
    found["varied"] = present - max(summary.counts, default=0)
    if quantiles := summary.quantiles:
        found |= {"median": quantiles[len(quantiles) // 2], "span": quantiles[-2] - quantiles[1]}
    return found | {"heavy_tailed": robust_scale(summary) is not None}
