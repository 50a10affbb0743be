"""Chooses each column's encoding, and the objective, from summaries and from what the user said."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beamfed.data import limits
from beamfed.data.names import listing, require
from beamfed.data.settings import TEXT_KINDS, Settings
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.learning import encodings
from beamfed.learning.encodings import Encoding
from beamfed.learning.objectives import Classification, NextCharacter, Objective, Regression
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING

_MOST_ONE_HOT = 1024
_PRIVATE_BUCKETS = 128  # every bucket's weights take noise, so there are fewer
_MOST_GUESSED_CLASSES, _MOST_CLASSES_OF_ARRAYS = 20, 1000
_OR_PUBLIC = "If such facts are no secret, pass --public-statistics."


@dataclass(frozen=True)
class Declared:
    """What the user says of the data. It takes the place of what the summaries say."""

    labels: Sequence[Any] = ()  # the classes, in the order of the model's outputs
    scales: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # mean and deviation

    def __post_init__(self) -> None:
        for name, (mean, deviation) in self.scales.items():
            if not (math.isfinite(mean) and 0 < deviation < math.inf):
                raise InputError(
                    f"The scale of {name!r} needs a finite mean and a deviation above zero, "
                    f"not {mean} and {deviation}."
                )


class Guesser:
    """Unless `public`, it is given no summaries, so that nothing of them can reach a model."""

    def __init__(
        self, columns: Mapping[str, Column], data: Settings, public: bool, declared: Declared
    ) -> None:
        self._columns = {
            name: c if public else Column(name, c.dtype, c.shape, c.is_date, ColumnSummary())
            for name, c in columns.items()
        }
        self._data, self._public, self._labels = data, public, declared.labels
        self._kinds = {require(name, columns): kind for name, kind in data.columns.items()}
        self._scales = {require(name, columns): s for name, s in declared.scales.items()}

    def kind(self, name: str) -> str:
        column, said = self._columns[name], self._kinds.get(name)
        if column.dtype != STRING:
            if said in ("text", "characters") or (said == "category" and column.shape):
                raise _stored_otherwise(name, "numbers", said)
            return "array" if column.shape else said or "number"
        if name in self._scales or said not in (None, *TEXT_KINDS):
            raise _stored_otherwise(name, "text", said or "number")
        summary = column.summary
        varied = summary.many_values or len(summary.values) > min(100, sum(summary.counts) / 5)
        return said or ("text" if summary.mean_words > 2 and varied else "category")

    def require_scales(self, names: Sequence[str]) -> None:
        numbers = [n for n in names if self.kind(n) in ("number", "date") and n not in self._scales]
        if numbers and not self._public:
            raise _undeclared_scales(numbers)

    def encoding(self, name: str, as_characters: bool) -> Encoding:
        column, kind = self._columns[name], self.kind(name)
        summary = column.summary
        if kind == "array":
            uint8 = column.dtype == np.uint8
            gaps = not uint8 and (summary.missing > 0 or not self._public)
            return encodings.Tensor(name, column.shape, uint8, gaps)
        if kind == "characters" or (as_characters and column.dtype == STRING):
            return encodings.Characters(name)
        if kind == "text":
            return encodings.Words(name)
        if kind == "category":
            return self._category(column)
        mean, deviation = self._scale(column)
        fits = abs(mean) < 1e4 * deviation and 1e-30 < deviation < 1e30
        return encodings.Number(name, mean, deviation, column.is_date, deviation > 0 and not fits)

    def objective(self, name: str, features: Sequence[str]) -> Objective:
        column = self._columns[name]
        if column.shape:
            raise InputError(
                f"The label {name!r} holds arrays of shape {list(column.shape)}, and a label is "
                "one class or number a row. If it is one-hot, save its argmax instead."
            )
        if (self._data.task or self._task(column, features)) == "classification":
            return self._classification(column)
        if column.dtype == STRING:
            raise InputError(
                f"Regression needs numbers, and the label {name!r} holds text. Use --task "
                f"classification, or find the cells that are no numbers with --kind {name}=number."
            )
        mean, deviation = self._scale(column)
        return Regression(name, mean, deviation or 1.0, column.is_date)

    def next_character(self, candidates: Sequence[str]) -> NextCharacter:
        texts = [name for name in candidates if self._columns[name].dtype == STRING]
        for chosen in (
            [name for name in texts if self.kind(name) == "characters"],
            [name for name in texts if self.kind(name) == "text"],
            texts,
        ):
            if len(chosen) == 1:
                return NextCharacter(chosen[0])
        raise InputError(
            "Name the one text column whose characters to predict with --features, or a column "
            f"to predict with --label. The columns are: {listing(self._columns)}."
        )

    def _task(self, label: Column, features: Sequence[str]) -> str:
        if self._labels or label.dtype == STRING or self.kind(label.name) == "category":
            return "classification"
        if label.name in self._scales or label.is_date:
            return "regression"
        if not self._public:
            raise InputError(
                f"A private run reads nothing about the label {label.name!r} from the data. Name "
                "its classes with --labels A,B, or for regression give its mean and deviation "
                f"with --scale {label.name}=MEAN:DEVIATION. {_OR_PUBLIC}"
            )
        summary, distinct = label.summary, len(label.summary.values)
        of_arrays = any(self._columns[name].shape for name in features) and summary.min in (0, 1)
        most = _MOST_CLASSES_OF_ARRAYS if of_arrays else _MOST_GUESSED_CLASSES
        few = not summary.many_values and distinct <= min(most, max(3, sum(summary.counts) / 2))
        return "classification" if summary.integral and few else "regression"

    def _classification(self, label: Column) -> Classification:
        name, summary = label.name, label.summary
        cells = {"b": "boolean", **dict.fromkeys("iuf", "number")}.get(label.dtype.kind, "text")
        seen = tuple(summary.values)
        if self._labels:
            classes = tuple(_spelled(value, name, cells) for value in self._labels)
            if len(set(classes)) < max(len(classes), 2):
                raise InputError(f"--labels needs two or more different names: {listing(classes)}.")
            if others := [value for value in seen if value not in classes]:
                raise InputError(f"--labels lacks values that {name!r} has: {listing(others, 5)}.")
            return Classification(name, classes, cells, complete=self._public)
        if not self._public:
            raise InputError(
                f"A private run does not read the classes of {name!r} from the data. Name them "
                f"with --labels A,B. {_OR_PUBLIC}"
            )
        if summary.many_values:
            raise InputError(
                f"The label {name!r} has over {limits.DISTINCT_VALUES:,} different values, which "
                "is the limit on classes. Choose another label, or --task regression."
            )
        if len(seen) < 2:
            raise InputError(
                f"The label {name!r} is {listing(seen)} in every row, so there is nothing to "
                "learn. Choose another --label."
            )
        if cells == "number" and len({float(value) for value in seen}) < len(seen):
            raise InputError(
                f"The label {name!r} has very long numbers. Use --kind {name}=category."
            )
        # Class numbers keep their places where a few are missing, as a pretrained model expects.
        numbered = cells != "text" and summary.integral and summary.min == 0
        if numbered and summary.max < 2 * len(seen):
            classes = tuple(map(str, range(int(summary.max) + 1)))
            absent = tuple(sorted(set(classes) - set(seen), key=int))
            return Classification(name, classes, cells, absent, complete=True)
        return Classification(name, seen, cells, complete=True)

    def _category(self, column: Column) -> Encoding:
        summary, numeric = column.summary, column.dtype != STRING
        if self._public and not summary.many_values and len(summary.values) <= _MOST_ONE_HOT:
            blank = [""] if not summary.values or (summary.missing and not numeric) else []
            return encodings.Category(column.name, (*summary.values, *blank), numeric)
        if numeric:
            raise _stored_otherwise(column.name, "numbers", "category")
        buckets = _MOST_ONE_HOT if self._public else _PRIVATE_BUCKETS
        return encodings.HashedCategory(column.name, buckets)

    def _scale(self, column: Column) -> tuple[float, float]:
        if column.name in self._scales:
            mean, deviation = self._scales[column.name]
            return float(mean), float(deviation)
        if not self._public:
            raise _undeclared_scales([column.name])
        summary = column.summary
        if not math.isfinite(summary.mean + summary.variance):
            raise InputError(
                f"Column {column.name!r} has numbers too large to standardize, from "
                f"{summary.min:.3g} to {summary.max:.3g}. Mend them, or --exclude the column."
            )
        return summary.mean, math.sqrt(summary.variance)


def _spelled(value: Any, label: str, cells: str) -> str:
    """A declared class as a summary would spell it."""
    if cells == "text":
        return str(value)
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except ValueError:
        raise InputError(f"--labels has {value!r}, and {label!r} holds numbers.") from None
    return str(int(number)) if number.is_integer() else repr(number)


def _undeclared_scales(names: Sequence[str]) -> InputError:
    return InputError(
        f"A private run does not read means and deviations from the data. Declare them for "
        f"{listing(names)}, as in --scale {names[0]}=MEAN:DEVIATION; rough values serve. "
        f"{_OR_PUBLIC}"
    )


def _stored_otherwise(name: str, stored: str, wanted: str) -> InputError:
    return InputError(
        f"The store holds column {name!r} as {stored}, so it cannot be read as {wanted}. "
        f"Partition the files again with --kind {name}={wanted}."
    )
