"""The objectives of classification, regression and next-character prediction.

A `baseline_` metric is the score of the best constant guess on the same rows: their commonest
class, or their mean.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from beamfed.data.names import listing
from beamfed.data.store import Column
from beamfed.features import class_weights, ranking, text
from beamfed.features.answers import best_class
from beamfed.features.class_tables import class_table
from beamfed.features.class_weights import ClassWeight
from beamfed.features.encodings import NUMBER, TEXT, scale_in_words
from beamfed.features.objective import BATCH_ROWS, Objective, Table, Totals, unsaved
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.types import Dims, TensorType
from beamfed.records.tensors import Array


@dataclass(frozen=True)
class Classification(Objective):
    """Predicts one class for each row.

    A row whose label is not among the classes counts as wrong, and adds nothing to the loss.
    """

    kind: ClassVar[str] = "classification"
    metric: ClassVar[str] = "accuracy"
    column: str
    classes: tuple[str, ...]
    cells: str = "text"  # or "number", or "boolean"
    # Class numbers that no training row has, but that keep their position among the classes.
    absent: tuple[str, ...] = ()
    # Whether every training row is known to have one of the classes.
    complete: bool = unsaved(False)
    counts: tuple[int, ...] = unsaved(())  # the number of rows of each class
    weights: tuple[float, ...] = unsaved(())  # the weight of each class in the training loss

    @property
    def reads(self) -> dict[str, TensorType]:
        return {self.column: TEXT if self.cells == "text" else NUMBER}

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def loss(self, logits: Value, cells: Value) -> Value:
        numbered = self.cells != "text" and self.classes == tuple(map(str, range(self.outputs)))
        if self.complete and numbered:
            labels = ops.cast(cells, np.int32)
            losses = ops.softmax_cross_entropy(logits, labels)
        else:
            labels = self.targets(cells)
            losses = _known_losses(logits, labels)
        return (losses * self.example_weights(labels) if self.weights else losses).mean()

    def with_counts(self, columns: Mapping[str, Column]) -> "Classification":
        summary = columns[self.column].summary
        rows = dict(zip(summary.values, summary.counts, strict=True))
        return replace(self, counts=tuple(rows.get(name, 0) for name in self.classes))

    def weighted(self, class_weight: ClassWeight) -> "Classification":
        if class_weight == class_weights.BALANCED:
            weights = class_weights.balanced(self.counts, self.column).tolist()
        else:
            weights = class_weights.named(class_weight, self._names, self.column)
        return replace(self, weights=tuple(weights))

    def example_weights(self, targets: Value) -> Value:
        return ops.take(np.array(self.weights, np.float32), ops.maximum(targets, 0), 0)

    def totals(self, logits: Value, cells: Value, detailed: bool) -> Totals:
        labels, chosen = self.targets(cells), logits.argmax(-1)
        actual = _is_class(labels, self.outputs)
        found = {
            "examples": ops.size(labels),
            "known": (labels >= 0).sum(),
            "loss": _known_losses(logits, labels).sum(),
            "right": (chosen == labels).sum(),
            "actual": actual.sum(0),
        }
        if detailed:
            predicted = _is_class(chosen, self.outputs)
            found |= {"predicted": predicted.sum(0), "hits": (actual & predicted).sum(0)}
        if self.outputs == 2:
            margin = logits[:, 1:] - logits[:, :1]
            ranked = ops.reshape(margin, (None, 1)), actual[:, 1:]
            found[ranking.HISTOGRAM] = ranking.histogram(*ranked, labels[:, None] >= 0)
        elif self.histograms(detailed):
            log_odds = ranking.against_the_rest(ops.reshape(logits, (None, self.outputs)))
            found[ranking.HISTOGRAM] = ranking.histogram(log_odds, actual, labels[:, None] >= 0)
        return found

    def histograms(self, detailed: bool) -> dict[str, tuple[int, ...]]:
        if self.outputs == 2:
            return ranking.shapes(1)  # The second class is the positive one.
        return ranking.shapes(self.outputs) if detailed else {}

    def metrics(self, totals: Totals) -> Totals:
        return {
            "loss": totals["loss"] / totals["known"],
            "accuracy": totals["right"] / totals["examples"],
            "baseline_accuracy": totals["actual"].max() / totals["examples"],
            **ranking.means(totals, "auc", "average_precision"),
        }

    def details(self, totals: Totals) -> Totals:
        actual, hits = totals["actual"], totals["hits"]
        both = actual + totals["predicted"]
        return {
            "balanced_accuracy": (hits / ops.maximum(actual, 1)).sum() / (actual > 0).sum(),
            "macro_f1": (2 * hits / ops.maximum(both, 1)).sum() / (both > 0).sum(),
            "unseen_labels": ops.cast(totals["examples"] - totals["known"], np.int64),
            **ranking.means(totals, "auc_error", "average_precision_error"),
        }

    def tables(self, totals: Totals) -> dict[str, Table]:
        return class_table(self._names, totals)

    def predictions(self, logits: Value) -> dict[str, Value]:
        return {"probabilities": ops.softmax(logits)}

    def describe(self) -> str:
        return f"label: classification, {self.outputs:,} classes: {listing(self._names, 5)}"

    @property
    def _names(self) -> list[str]:
        truths = {"0": "false", "1": "true"} if self.cells == "boolean" else {}
        return [truths.get(name, name) for name in self.classes]

    @property
    def known_labels(self) -> list[str]:
        return [name for name in self.classes if name not in self.absent]

    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        return best_class(self._class_names(), output, every)

    def _class_names(self) -> pa.Array:
        """Returns the classes, in the type that the labels had in the training data."""
        names = pa.array(self.classes)
        if self.cells == "text":
            return names
        whole = all(name.lstrip("-").isdigit() for name in self.classes)
        numbers = names.cast(pa.int64() if whole else pa.float64())
        return numbers.cast(pa.bool_()) if self.cells == "boolean" else numbers

    def counted(self, targets: Value) -> Value:
        return targets >= 0

    def targets(self, cells: Value) -> Value:
        # An absent class is replaced by "", which matches nothing, since no row has an empty label.
        return text.position_in(["" if c in self.absent else c for c in self.classes], cells)


@dataclass(frozen=True)
class Regression(Objective):
    """Predicts the standardized label of each row. The loss is half the squared error."""

    kind: ClassVar[str] = "regression"
    metric: ClassVar[str] = "rmse"
    outputs: ClassVar[int] = 1
    has_unbounded_gradient: ClassVar[bool] = True
    column: str
    mean: float
    deviation: float
    date: bool = False
    # Whether the label's units are restored after the model, because float32 would lose digits.
    outside: bool = False
    gaps: bool = False  # whether a row may lack the label, in which case it is ignored

    @property
    def reads(self) -> dict[str, TensorType]:
        return {self.column: NUMBER}

    def loss(self, output: Value, cells: Value) -> Value:
        targets = self.targets(cells)
        errors = ops.reshape(output, (-1,)) - targets
        if (known := self.counted(targets)) is not None:
            errors = ops.where(known, errors, 0)
        return ops.square(errors).mean() / 2

    def counted(self, targets: Value) -> Value | None:
        return ops.isfinite(targets) if self.gaps else None

    def totals(self, output: Value, cells: Value, detailed: bool) -> Totals:
        labels = self._standardized(cells)
        errors = ops.cast(ops.reshape(output, (-1,)), np.float64) - labels
        terms = {"squared": ops.square(errors), "labels": labels, "squares": ops.square(labels)}
        if detailed:
            terms["absolute"] = ops.abs(errors)
        examples = ops.size(labels)
        if (known := self.counted(labels)) is not None:
            terms = {name: ops.where(known, rows, 0) for name, rows in terms.items()}
            examples = known.sum()
        return {"examples": examples} | {name: rows.sum() for name, rows in terms.items()}

    def metrics(self, totals: Totals) -> Totals:
        squared = totals["squared"] / totals["examples"]
        variance = _scatter(totals) / totals["examples"]
        return {
            "loss": squared / 2,
            "rmse": ops.sqrt(squared) * self.deviation,
            "baseline_rmse": ops.sqrt(ops.maximum(variance, 0)) * self.deviation,
        }

    def details(self, totals: Totals) -> Totals:
        return {
            "mae": totals["absolute"] / totals["examples"] * self.deviation,
            "r2": 1 - totals["squared"] / _scatter(totals),
        }

    def predictions(self, output: Value) -> dict[str, Value]:
        if self.outside:
            return {"standardized": ops.reshape(output, (-1,))}
        return {"prediction": ops.reshape(output, (-1,)) * self.deviation + self.mean}

    def describe(self) -> str:
        return f"label: regression, {scale_in_words(self.mean, self.deviation, self.date)}"

    @property
    def output_shapes(self) -> list[Dims]:
        return [(None, 1), (None,)]

    @property
    def error_unit(self) -> float:
        return self.deviation

    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        predicted = output[:, 0]
        if self.outside:
            predicted = predicted.astype(np.float64) * self.deviation + self.mean
        return {"prediction": predicted.round().astype("datetime64[s]") if self.date else predicted}

    def targets(self, cells: Value) -> Value:
        return ops.cast(self._standardized(cells), np.float32)

    def _standardized(self, cells: Value) -> Value:
        return (ops.cast(cells, np.float64) - self.mean) / self.deviation


@dataclass(frozen=True)
class NextCharacter(Objective):
    """Predicts each UTF-8 byte of a text from the bytes before it.

    So no alphabet is taken from the data. The model gets int32 [texts, steps], and gives [texts,
    steps, 256]. An example is one byte.
    """

    kind: ClassVar[str] = "next character"
    metric: ClassVar[str] = "accuracy"
    example_axes: ClassVar[int] = 2
    batch_rows: ClassVar[int] = BATCH_ROWS // 8
    outputs: ClassVar[int] = text.BYTES
    makes_input: ClassVar[bool] = True
    column: str
    length: int = 80  # a longer text is cut into pieces of so many steps

    @property
    def reads(self) -> dict[str, TensorType]:
        return {self.column: TEXT}

    def prepare(self, cells: Value) -> Value:
        return text.byte_windows(cells, length=self.length)[:, :-1]

    @property
    def input_type(self) -> TensorType:
        return TensorType(np.int32, (None, self.length))  # TFLite needs a fixed number of steps

    @property
    def output_shapes(self) -> list[Dims]:
        return [(None, None, self.outputs)]

    def continue_from(self, cells: Array, model: Callable[[Array], Array]) -> Array:
        ends = [(b"\0" + text.utf8(cell))[-self.length :] for cell in cells]
        padded = np.array([list(end.ljust(self.length, b"\0")) for end in ends], np.int32)
        following: Array = model(padded)[np.arange(len(ends)), [len(end) - 1 for end in ends]]
        return following

    def answers(self, output: Array, every: bool) -> dict[str, Any]:
        names = [bytes([i]).decode(errors="backslashreplace") for i in range(self.outputs)]
        return best_class(pa.array(names), output, every)

    def targets(self, cells: Value) -> Value:
        following = text.byte_windows(cells, length=self.length)[:, 1:]
        return ops.where(following > 0, following, -1)

    def counted(self, targets: Value) -> Value:
        return targets >= 0

    def loss(self, logits: Value, cells: Value) -> Value:
        totals = self.totals(logits, cells, detailed=False)
        return totals["loss"] / ops.cast(ops.maximum(totals["examples"], 1), np.float32)

    def totals(self, logits: Value, cells: Value, detailed: bool) -> Totals:
        labels = self.targets(cells)
        return {
            "examples": (labels >= 0).sum(),
            "loss": _known_losses(logits, labels).sum(),
            "right": (logits.argmax(-1) == labels).sum(),
            "actual": _is_class(ops.ravel(labels), self.outputs).sum(0),
        }

    def metrics(self, totals: Totals) -> Totals:
        found = {
            "loss": totals["loss"] / totals["examples"],
            "accuracy": totals["right"] / totals["examples"],
        }
        if "actual" in totals:  # The plans that release 1 saved do not count the characters.
            found["baseline_accuracy"] = totals["actual"].max() / totals["examples"]
        return found

    def details(self, totals: Totals) -> Totals:
        loss = self.metrics(totals)["loss"]
        return {"perplexity": ops.exp(loss), "bits_per_character": loss / math.log(2)}

    def predictions(self, logits: Value) -> dict[str, Value]:
        return {"probabilities": ops.softmax(logits)}

    def describe(self) -> str:
        return "characters, each predicted from those before it"


def _known_losses(logits: Value, labels: Value) -> Value:
    return ops.where(labels >= 0, ops.softmax_cross_entropy(logits, ops.maximum(labels, 0)), 0)


def _is_class(labels: Value, classes: int) -> Value:
    return labels[:, None] == np.arange(classes, dtype=np.int32)


def _scatter(totals: Totals) -> Value:
    """Returns the sum of the labels' squared distances from their mean."""
    return totals["squares"] - ops.square(totals["labels"]) / totals["examples"]
