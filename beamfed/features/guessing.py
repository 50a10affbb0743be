"""What is known about each column, from its summary and from what the user declared.

`encoding_choice.py` uses this to choose the model's inputs, and `objective_choice.py` uses it to
choose what the model predicts.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from beamfed.data.names import require
from beamfed.data.settings import TEXT_KINDS, Settings, label_columns
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.features import text
from beamfed.features.by_name import TOKEN_MASK, mask_name
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING

_log = logging.getLogger(__name__)
_MOST_WARNINGS = 10
OR_PUBLIC = "If such facts are no secret, pass `public_statistics=True`."
MOST_GUESSED_CLASSES = 20  # More different values than this do not suggest classes.


@dataclass(frozen=True)
class Declared:
    """Facts that the user gives about the data. They take the place of the columns' summaries."""

    labels: Sequence[Any] = ()  # the classes, in the order of the model's outputs
    scales: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # (mean, deviation)
    categories: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    estimated: frozenset[str] = frozenset()  # the columns whose `scales` are private estimates

    def __post_init__(self) -> None:
        for name, values in self.categories.items():
            if isinstance(values, str) or not 0 < len(set(map(str, values))) == len(values):
                raise InputError(f"In `categories`, {name!r} needs a list of different names.")
            if name in self.scales:
                raise InputError(f"{name!r} is in both `scales` and `categories`. Choose one.")
        for name, (mean, deviation) in self.scales.items():
            if not (math.isfinite(mean) and 0 < deviation < math.inf):
                raise InputError(
                    f"In `scales`, {name!r} needs a finite mean and a deviation above zero, "
                    f"not {mean} and {deviation}."
                )


class KnownColumns:
    """The store's columns, together with the user's settings and declarations for them.

    Args:
      public: Whether the columns' statistics may be used. If false, the statistics are removed from
        the summaries here, so that none can reach a private model.
      scales_arrays: Whether an array may be scaled by its measured values. If false, an array gets
        only a scale that the user declared.
    """

    def __init__(
        self,
        columns: Mapping[str, Column],
        data: Settings,
        public: bool,
        declared: Declared,
        scales_arrays: bool,
    ) -> None:
        self.columns = {
            name: c if public else replace(c, summary=_no_statistics(c))
            for name, c in columns.items()
        }
        self.data, self.public, self.classes = data, public, declared.labels
        self.kinds = {require(name, columns): kind for name, kind in data.columns.items()}
        self.scales = {require(name, columns): s for name, s in declared.scales.items()}
        self.categories = {require(name, columns): n for name, n in declared.categories.items()}
        self.estimated = declared.estimated
        labels = [self.columns[require(name, columns)] for name in label_columns(data)]
        self.label = labels[0] if len(labels) == 1 else None  # None unless there is exactly one
        self.scales_arrays = scales_arrays
        self._warnings = 0

    def kind(self, name: str) -> str:
        """Returns the column's kind, such as "number" or "text", as declared or else as guessed."""
        column, declared = self.columns[name], self.kinds.get(name)
        if name in self.categories:
            if declared not in (None, "category"):
                raise InputError(f"{name!r} has `categories`, so its kind cannot be {declared}.")
            declared = "category"
        if column.dtype != STRING:
            if declared in ("text", "characters") or (declared == "category" and column.shape):
                raise wrong_type_error(name, "numbers", declared)
            if declared == "id" or (column.summary.padded and self.is_integer(name)):
                return "id"
            return "array" if column.shape else declared or "number"
        if name in self.scales or declared not in (None, *TEXT_KINDS):
            raise wrong_type_error(name, "text", declared or "number")
        return declared or ("text" if _is_prose(column.summary) else "category")

    def is_integer(self, name: str) -> bool:
        """Returns whether the column holds integers, other than pixels.

        It is false for a column whose kind or scale the user declared.
        """
        column = self.columns[name]
        if name in self.kinds or (name in self.scales and name not in self.estimated):
            return False
        if column.summary.padded:
            return column.dtype == np.float64 and len(column.shape) == 1
        is_picture = column.dtype == np.uint8 and len(column.shape) > 1
        return column.dtype.kind in "biu" and not is_picture

    def mask_of(self, name: str) -> str:
        """Returns the name of a padded column's mask.

        The name is empty if the column is not padded, or if the data has a column of that name.
        """
        is_new = name != TOKEN_MASK and mask_name(name) not in self.columns
        return mask_name(name) if self.columns[name].summary.padded and is_new else ""

    def scale(self, column: Column) -> tuple[float, float]:
        """Returns the column's mean and deviation, as declared or else as measured."""
        if column.name in self.scales:
            mean, deviation = self.scales[column.name]
            return float(mean), float(deviation)
        assert self.public, "a private run declares or estimates every scale"
        check_size(column)
        return column.summary.mean, math.sqrt(column.summary.variance)

    def warn(self, message: str | None) -> None:
        """Logs the message, if there is one. Warnings stop after the first few."""
        if message is None:
            return
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS:
            _log.warning("%s", message)
        elif self._warnings == _MOST_WARNINGS + 1:
            _log.warning("More columns may be misread. Check what is inferred for each.")


def _no_statistics(column: Column) -> ColumnSummary:
    return ColumnSummary(padded=column.summary.padded, name_lists=column.summary.name_lists)


def check_size(column: Column) -> None:
    """Raises an error if the column's numbers are too large to standardize.

    An array must also fit in float32, because it is converted to float32 before it is scaled. A
    single number need not, because it can be standardized first.
    """
    summary = column.summary
    overflows = column.shape and max(-summary.min, summary.max) > float(np.finfo(np.float32).max)
    if overflows or not math.isfinite(summary.mean + summary.variance):
        raise InputError(
            f"Column {column.name!r} has numbers too large to standardize, from "
            f"{summary.min:.3g} to {summary.max:.3g}. Mend them, or `exclude` the column."
        )


def _is_prose(summary: ColumnSummary) -> bool:
    """Returns whether a column of strings looks like free text rather than a category."""
    if summary.many_values:
        return summary.mean_words >= 2
    cells, distinct = sum(summary.counts), len(summary.values)
    if distinct <= min(100, cells / 5):
        return False
    pairs = zip(summary.values, summary.counts, strict=True)
    words = sum(text.count_words(value) * count for value, count in pairs) / cells
    is_mostly_unique = distinct > max(MOST_GUESSED_CLASSES, cells / 2)
    return words > 2 or (words > 1.5 and is_mostly_unique)


def is_too_fine(mean: float, deviation: float) -> bool:
    """Returns whether float32 would lose the digits in which numbers of this scale differ."""
    return deviation > 0 and not (abs(mean) < 1e4 * deviation and 1e-30 < deviation < 1e30)


def spelled(value: Any, column: str, cells: str, setting: str = "labels") -> str:
    """Returns a declared class or category, spelt as a column's summary would spell it."""
    if cells == "text":
        return str(value)
    try:
        number = float({"true": 1, "false": 0}.get(str(value).lower(), value))
    except ValueError:
        raise InputError(f"`{setting}` has {value!r}, and {column!r} holds numbers.") from None
    return str(int(number)) if number.is_integer() else repr(number)


def wrong_type_error(name: str, stored: str, wanted: str) -> InputError:
    return InputError(
        f"The store holds column {name!r} as {stored}, so it cannot be read as {wanted}. "
        f"Partition the files again with `columns={{{name!r}: {wanted!r}}}`."
    )
