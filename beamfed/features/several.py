"""The objective for several labels, each of which is a class or a number."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import numpy as np

from beamfed.data.names import listing
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.features.class_weights import ClassWeight
from beamfed.features.objective import Objective, Table, Totals
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.types import TensorType
from beamfed.records.tensors import Array

_T = TypeVar("_T")


@dataclass(frozen=True)
class Several(Objective):
    """Predicts several labels, each with an objective of its own.

    The model gives the outputs for all labels side by side, and the loss is the sum of their
    losses. A label's metrics are named as in `price/rmse`. A plain `rmse` or `accuracy` is the mean
    over the labels that have that metric.
    """

    kind: ClassVar[str] = "several labels"
    column: str  # the first label
    each: tuple[Objective, ...]

    @property
    def by_label(self) -> Sequence[Objective]:
        return self.each

    @property
    def metric(self) -> str:
        return self.each[0].metric

    @property
    def has_unbounded_gradient(self) -> bool:
        return any(part.has_unbounded_gradient for part in self.each)

    @property
    def error_unit(self) -> float | None:
        units = [part.error_unit or 0 for part in self.each if part.metric == self.metric]
        return float(np.mean(units)) or None

    @property
    def reads(self) -> dict[str, TensorType]:
        return {name: cell for part in self.each for name, cell in part.reads.items()}

    @property
    def outputs(self) -> int:
        return sum(part.outputs for part in self.each)

    def cells_of(self, batch: Mapping[str, Value], x: Any) -> Any:
        return {part.column: part.cells_of(batch, x) for part in self.each}

    def targets(self, cells: Any) -> Value:
        """Returns a column for each label, all of floats if any label is a regression."""
        dtype = np.float32 if self.has_unbounded_gradient else np.int32
        return ops.stack([ops.cast(p.targets(cells[p.column]), dtype) for p in self.each], 1)

    def counted(self, targets: Value) -> Value | None:
        each = (part.counted(targets[:, at]) for at, part in enumerate(self.each))
        known = [rows for rows in each if rows is not None]
        return ops.stack(known).all(0) if known else None

    def loss(self, output: Value, cells: Any) -> Value:
        return sum(part.loss(own, cells[part.column]) for part, own in self._split(output))

    def totals(self, output: Value, cells: Any, detailed: bool) -> Totals:
        found = [
            part.totals(own, cells[part.column], detailed) for part, own in self._split(output)
        ]
        return {"examples": found[0]["examples"], **_numbered(found)}

    def histograms(self, detailed: bool) -> dict[str, tuple[int, ...]]:
        return _numbered([part.histograms(detailed) for part in self.each])

    def metrics(self, totals: Totals) -> Totals:
        found = [part.metrics(own) for part, own in self._own(totals)]
        overall = {"loss": sum(own["loss"] for own in found)}
        for part in self.each:
            for name in (part.metric, f"baseline_{part.metric}"):
                if name not in overall:
                    overall[name] = ops.stack([own[name] for own in found if name in own]).mean()
        return overall | self._labelled(found)

    def details(self, totals: Totals) -> Totals:
        return self._labelled([part.details(own) for part, own in self._own(totals)])

    def tables(self, totals: Totals) -> dict[str, Table]:
        return self._labelled([part.tables(own) for part, own in self._own(totals)])

    def with_counts(self, columns: Mapping[str, Column]) -> "Several":
        return replace(self, each=tuple(part.with_counts(columns) for part in self.each))

    def weighted(self, class_weight: ClassWeight) -> "Several":
        if not any(part.known_labels for part in self.each):
            raise InputError(
                f"`class_weight` needs a label of classes, and {listing(self.labels)} are numbers."
            )
        each = (part.weighted(class_weight) if part.known_labels else part for part in self.each)
        return replace(self, each=tuple(each))

    def predictions(self, output: Value) -> dict[str, Value]:
        found = [
            ops.reshape(x, (None, part.outputs))
            for part, own in self._split(output)
            for x in part.predictions(own).values()
        ]
        return {"predictions": ops.concatenate(found, 1)}

    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for part, own in self._split(output):
            for name, cells in part.answers(own, every).items():
                what, mark, which = name.partition("_")
                if (column := f"{what}_{part.column}{mark}{which}") in found:
                    raise InputError(
                        f"Two columns would be named {column!r}. Leave out `probabilities=True`."
                    )
                found[column] = cells
        return found

    def describe(self) -> str:
        return f"{len(self.each):,} labels"

    def _split(self, output: Value) -> Iterator[tuple[Objective, Value]]:
        ends = itertools.accumulate(part.outputs for part in self.each)
        for part, end in zip(self.each, ends, strict=True):
            yield part, output[:, end - part.outputs : end]

    def _own(self, totals: Totals) -> Iterator[tuple[Objective, Totals]]:
        """Yields each label's objective, with the totals that belong to it."""
        names = list(totals)
        for at, part in enumerate(self.each):
            own = (name for name in names if name.startswith(f"{at}/"))
            yield part, {name.partition("/")[2]: totals[name] for name in own}

    def _labelled(self, found: Sequence[Mapping[str, _T]]) -> dict[str, _T]:
        pairs = zip(self.each, found, strict=True)
        return {f"{part.column}/{name}": x for part, own in pairs for name, x in own.items()}


def _numbered(found: Sequence[Mapping[str, _T]]) -> dict[str, _T]:
    """Joins the labels' totals, with each label's position as a prefix.

    A label's name would not do as the prefix, because it could clash with another total's name.
    """
    return {f"{at}/{name}": x for at, own in enumerate(found) for name, x in own.items()}
