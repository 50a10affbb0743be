"""The objective for rows that may each have any number of the classes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from beamfed.data import limits
from beamfed.data.names import listing
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.features import class_weights, ranking, text
from beamfed.features.class_tables import class_table
from beamfed.features.class_weights import ClassWeight
from beamfed.features.encodings import NUMBER, TEXT
from beamfed.features.objective import Objective, Table, Totals, unsaved
from beamfed.graph import ops
from beamfed.graph.core import Output, Value
from beamfed.graph.types import TensorType
from beamfed.records.tensors import STRING, Array


@dataclass(frozen=True)
class MultiLabel(Objective):
    """Predicts any number of classes for each row.

    The model gives a logit for each class, and the loss is their mean binary cross-entropy. A class
    is predicted if its probability is above a half. A name that is not among the classes is
    ignored.
    """

    kind: ClassVar[str] = "multilabel"
    metric: ClassVar[str] = "f1"
    unknown_labels: ClassVar[str] = "They are passed over."
    column: str
    classes: tuple[str, ...]
    # How the data gives the classes: "names" for a list of names, "array" for an array of zeros and
    # ones, or "columns" for a column of zeros and ones for each class.
    cells: str = "names"
    # For each class, the number of rows without it and with it.
    counts: tuple[tuple[float, float], ...] = unsaved(())
    weights: tuple[tuple[float, float], ...] = unsaved(())  # the weights of those rows

    @property
    def reads(self) -> dict[str, TensorType]:
        if self.cells == "columns":
            return dict.fromkeys(self.classes, NUMBER)
        return {self.column: TEXT if self.cells == "names" else TensorType(bool, (self.outputs,))}

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def terms(self) -> int:
        return self.outputs

    @property
    def shares(self) -> Array | None:
        if self.weights or not self.counts:
            return None
        lacking, having = np.maximum(self.counts, 0).T + 0.5  # so that no share is 0 or 1
        return np.asarray(having / (lacking + having))

    @property
    def known_labels(self) -> list[str] | None:
        return list(self.classes) if self.cells == "names" else None

    def cells_of(self, batch: Mapping[str, Value], x: Any) -> Value:
        if self.cells == "columns":
            return ops.stack([batch[name] for name in self.classes], 1)
        return batch[self.column]

    def targets(self, cells: Value) -> Value:
        if self.cells == "names":
            return text.names_among(self.classes, cells)
        return ops.cast(ops.cast(cells, np.float32) > 0, np.float32)

    def loss(self, output: Value, cells: Value) -> Value:
        targets = self.targets(cells)
        losses = ops.sigmoid_cross_entropy(_logits(output), targets)
        if self.weights:
            lacking, having = np.array(self.weights, np.float32).T
            losses = losses * ops.where(targets > 0, having, lacking)
        return losses.mean()

    def totals(self, output: Value, cells: Value, detailed: bool) -> Totals:
        logits, targets = _logits(output), self.targets(cells)
        actual, predicted = targets > 0, logits > 0
        found = {
            "examples": ops.size(targets, 0),
            "loss": ops.sigmoid_cross_entropy(logits, targets).mean(1).sum(),
            "right": (actual == predicted).all(1).sum(),
            "actual": actual.sum(0),
            "predicted": predicted.sum(0),
            "hits": (actual & predicted).sum(0),
        }
        if self.histograms(detailed):
            found[ranking.HISTOGRAM] = ranking.histogram(logits, actual)
        return found

    def histograms(self, detailed: bool) -> dict[str, tuple[int, ...]]:
        return ranking.shapes(self.outputs) if detailed else {}

    def metrics(self, totals: Totals) -> Totals:
        actual, predicted, hits = (totals[name].sum() for name in ("actual", "predicted", "hits"))
        return {
            "loss": totals["loss"] / totals["examples"],
            "accuracy": totals["right"] / totals["examples"],
            "f1": 2 * hits / (actual + predicted),
            "precision": hits / predicted,
            "recall": hits / actual,
        }

    def details(self, totals: Totals) -> Totals:
        both, hits = totals["actual"] + totals["predicted"], totals["hits"]
        return {
            "macro_f1": (2 * hits / ops.maximum(both, 1)).sum() / (both > 0).sum(),
            "hamming_loss": (both - 2 * hits).mean() / totals["examples"],
            **ranking.means(totals),
        }

    def tables(self, totals: Totals) -> dict[str, Table]:
        return class_table(self.classes, totals)

    def with_counts(self, columns: Mapping[str, Column]) -> "MultiLabel":
        summary = columns[self.column].summary
        if self.cells == "columns":
            shares = np.array([columns[name].summary.mean for name in self.classes])
            rows = sum(summary.counts)
        elif self.cells == "array":
            shares, rows = np.array(summary.last_axis.means), max(summary.last_axis.counts or [0])
        else:
            rows = round(sum(summary.counts) / (summary.mean_words or 1))
            having = dict(zip(summary.values, summary.counts, strict=True))
            shares = np.array([having.get(name, 0) for name in self.classes]) / max(rows, 1)
        return replace(self, counts=tuple((rows - n, n) for n in (shares * rows).round().tolist()))

    def weighted(self, class_weight: ClassWeight) -> "MultiLabel":
        if class_weight == class_weights.BALANCED:
            pairs = class_weights.balanced(self.counts, self.column).tolist()
        else:
            pairs = [(1, w) for w in class_weights.named(class_weight, self.classes, self.column)]
        return replace(self, weights=tuple(map(tuple, pairs)))

    def predictions(self, output: Value) -> dict[str, Value]:
        return {"probabilities": ops.sigmoid(_logits(output))}

    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        is_numbered = all(name.isdecimal() and name == str(int(name)) for name in self.classes)
        names = np.array(list(map(int, self.classes)) if is_numbered else self.classes, object)
        lists = [json.dumps(names[row].tolist(), ensure_ascii=False) for row in output > 0.5]
        found = {"prediction": pa.array(lists, pa.string(), mask=np.isnan(output).any(1))}
        if every:
            found |= {f"probability_{n}": p for n, p in zip(self.classes, output.T, strict=True)}
        return found

    def describe(self) -> str:
        return f"label: multilabel, any of {self.outputs:,} classes: {listing(self.classes, 5)}"


def _logits(output: Value) -> Value:
    """Returns the model's output without a final sigmoid.

    A pretrained multi-label model often ends in a sigmoid, and the loss applies its own.
    """
    ends_in_sigmoid = isinstance(output, Output) and output.op.type == "Sigmoid"
    return output.op.inputs[0] if ends_in_sigmoid else output


def fit_multilabel(labels: Sequence[Column], declared: Sequence[str], public: bool) -> MultiLabel:
    """Returns the objective for one label of lists, or for several labels of zeros and ones.

    `declared` holds the names that the user gave to the classes, if any.
    """
    first = labels[0]
    if len(labels) == 1 and first.dtype == STRING:
        return MultiLabel(first.name, _names_in(first, tuple(declared), public))
    if len(labels) == 1 and first.shape:
        classes = tuple(declared or map(str, range(first.shape[0])))
        if len(set(classes)) != first.shape[0] or len(classes) != first.shape[0]:
            raise InputError(
                f"`labels` needs a different name for each of the {first.shape[0]:,} places of "
                f"{first.name!r}."
            )
        return MultiLabel(first.name, classes, "array")
    for label in labels:
        summary = label.summary
        is_binary = not summary.many_values and set(summary.values) <= {"0", "1"}
        if label.dtype == STRING or label.shape or not is_binary:
            raise InputError(
                "`task='multilabel'` takes one label of lists, or several of 0 and 1, and "
                f"{label.name!r} has other values. Mend it, or leave out `task`."
            )
    if declared:
        raise InputError("Each `label` is a class here, under its own name. Leave out `labels`.")
    return MultiLabel(first.name, tuple(label.name for label in labels), "columns")


def _names_in(label: Column, declared: tuple[str, ...], public: bool) -> tuple[str, ...]:
    if len(set(declared)) < len(declared):
        raise InputError(f"`labels` needs different names: {listing(declared)}.")
    if declared:
        return declared
    if not public:
        raise InputError(
            f"A private run does not read the classes of {label.name!r} from the data. Name them "
            "with `labels=[A, B]`."
        )
    if label.summary.many_values:
        raise InputError(
            f"The label {label.name!r} has over {limits.DISTINCT_VALUES:,} different names, which "
            "is the limit on classes. Choose some of them with `labels=[A, B]`."
        )
    if not (names := tuple(label.summary.values)):
        raise InputError(
            f"Every list of the label {label.name!r} is empty. Choose another `label`."
        )
    if set(names) <= {"0", "1"}:
        raise InputError(
            f"The lists of the label {label.name!r} hold only 0 and 1. If each place is a class, "
            "save them at one length in JSON, Parquet or NPZ, or as a column for each. If 0 and 1 "
            "are the classes, give `labels=[0, 1]`."
        )
    return tuple(sorted(names, key=int)) if all(map(str.isdecimal, names)) else names
