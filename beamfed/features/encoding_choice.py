"""Chooses the encoding that turns each column into a model's input."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beamfed.data.settings import TEXT_KINDS
from beamfed.data.store import Column
from beamfed.errors import InputError
from beamfed.features import array_scales, encodings, heavy_tails, misreadings
from beamfed.features.by_name import mask_name
from beamfed.features.encodings import Encoding
from beamfed.features.guessing import (
    OR_PUBLIC,
    KnownColumns,
    check_size,
    is_too_fine,
    spelled,
    wrong_type_error,
)
from beamfed.features.integers import Ids, Integers
from beamfed.features.next_token import NextToken
from beamfed.features.objective import Objective
from beamfed.graph.types import TensorType
from beamfed.records.tensors import STRING

_MOST_ONE_HOT = 1024
_PRIVATE_BUCKETS = 128  # A private run has fewer buckets, because each bucket's weights get noise.
_ID_BUCKETS, _PRIVATE_ID_BUCKETS = 2**16, 2**12


def offered(
    known: KnownColumns, names: Sequence[str], objective: Objective | None
) -> dict[str, TensorType]:
    """Returns the batch type of each column and mask that a model may take by name."""
    if objective and objective.makes_input:
        return {objective.column: TensorType(np.int32, (None, None))}
    types = {}
    for name in names:
        column = known.columns[name]
        if known.kinds.get(name) == "id":
            types[name] = TensorType(np.int32, (None, *column.shape))
        elif known.is_integer(name):
            types[name] = TensorType(np.int64, (None, *column.shape))
        else:
            is_wide = known.kind(name) in TEXT_KINDS
            types[name] = TensorType(np.float32, (None, *([None] if is_wide else column.shape)))
        if mask := known.mask_of(name):
            types[mask] = TensorType(np.int64, (None, column.shape[0]))
    return types


class EncodingChooser:
    """Chooses encodings for a model. `by_name` has the inputs that it takes by name, if any."""

    def __init__(
        self, known: KnownColumns, by_name: Sequence[str], objective: Objective | None
    ) -> None:
        self._known, self._by_name = known, set(by_name)
        if isinstance(objective, NextToken):
            self._by_name |= {objective.column, objective.mask}

    def needed(self, names: Sequence[str]) -> list[str]:
        """Returns the columns among `names` that the model or the objective reads."""
        if not self._by_name:
            return list(names)
        return [name for name in names if self._by_name & {name, self._known.mask_of(name) or name}]

    def encoding(self, name: str, as_characters: bool, for_classes: bool = False) -> Encoding:
        """Returns the encoding of one column, and warns if the column may be misread.

        Args:
          as_characters: Whether the model reads text as characters.
          for_classes: Whether the model predicts classes, so that heavy tails may be compressed.
        """
        column, kind = self._known.columns[name], self._known.kind(name)
        if column.summary.padded and not self._known.public:
            raise InputError(
                f"A private run does not read the length of the longest list in {name!r} from the "
                f"data. Pad the lists to one length, or `exclude` the column. {OR_PUBLIC}"
            )
        if self._stays_integer(name):
            return Integers(name, column.shape, column.summary.padded, self._given_mask(name))
        if kind == "id":
            return self._ids(column)
        if kind == "array":
            return self._array(column)
        if kind == "characters" or (as_characters and column.dtype == STRING):
            return encodings.Characters(name)
        declarations = self._known.kinds, self._known.scales, self._known.categories
        if not any(name in declared for declared in declarations):
            self._known.warn(self._misreading(column, kind))
        if kind == "text":
            return encodings.Words(name)
        if kind == "category":
            return self._category(column)
        # Regression keeps its inputs linear, since its label may follow them into the tails.
        may_compress = for_classes and not column.is_date and name not in self._known.scales
        robust = heavy_tails.robust_scale(column.summary) if may_compress else None
        mean, deviation = robust or self._known.scale(column)
        outside = is_too_fine(mean, deviation)
        # A private estimate of the scale may be far off. Compressing the tails keeps the values
        # outside it from swamping the rest.
        compresses = bool(robust) or name in self._known.estimated
        return encodings.Number(name, mean, deviation, column.is_date, outside, compresses)

    def _stays_integer(self, name: str) -> bool:
        return name in self._by_name and self._known.is_integer(name)

    def _given_mask(self, name: str) -> str:
        """Returns the name of the column's mask among the model's inputs, or "" if it gets none."""
        if self._by_name:
            return mask if (mask := self._known.mask_of(name)) in self._by_name else ""
        mask = mask_name(name)
        while mask in self._known.columns:
            mask += "_"
        return mask if self._known.columns[name].summary.padded else ""

    def _ids(self, column: Column) -> Ids:
        name, summary, numeric = column.name, column.summary, column.dtype != STRING
        if numeric and self._known.public and not (summary.integral and summary.max <= 2**53):
            raise wrong_type_error(name, "numbers", "id")
        if len(column.shape) > 1:
            raise InputError(
                f"A row of {name!r} has the shape {list(column.shape)}, and ids come alone or in a "
                "flat list."
            )
        ids = Ids(name, (), 0, numeric, column.shape, summary.padded, self._given_mask(name))
        if not self._known.public:
            return replace(ids, buckets=_PRIVATE_ID_BUCKETS)
        if summary.values:
            return replace(ids, values=tuple(summary.values))
        are_small = numeric and summary.min >= 0 and summary.max < _ID_BUCKETS
        return replace(ids, buckets=int(summary.max) + 1 if are_small else _ID_BUCKETS)

    def _array(self, column: Column) -> Encoding:
        uint8 = column.dtype == np.uint8
        gaps = not uint8 and (column.summary.missing > 0 or not self._known.public)
        tensor = encodings.Tensor(column.name, column.shape, uint8, gaps)
        if column.summary.padded:
            tensor = encodings.Padded(**vars(tensor), mask=self._given_mask(column.name))
        if column.name in self._known.scales:
            return array_scales.declared(tensor, *self._known.scales[column.name])
        if self._known.scales_arrays and column.preparation and not uint8:
            return array_scales.of_spectrogram(tensor, column)
        if not self._known.public or column.name in self._by_name:
            return tensor
        check_size(column)
        if not (self._known.scales_arrays or uint8 or array_scales.is_scaled(column)):
            self._known.warn(misreadings.of_unscaled_array(column))
            return tensor
        return array_scales.measured(tensor, column)

    def _category(self, column: Column) -> Encoding:
        summary, numeric = column.summary, column.dtype != STRING
        if declared := self._known.categories.get(column.name):
            cells = "number" if numeric else "text"
            names = (spelled(value, column.name, cells, "categories") for value in declared)
            return encodings.Category(column.name, tuple(dict.fromkeys(names)), numeric)
        if self._known.public and not summary.many_values and len(summary.values) <= _MOST_ONE_HOT:
            blank = [""] if not summary.values or (summary.missing and not numeric) else []
            return encodings.Category(column.name, (*summary.values, *blank), numeric)
        if numeric:
            raise wrong_type_error(column.name, "numbers", "category")
        buckets = _MOST_ONE_HOT if self._known.public else _PRIVATE_BUCKETS
        return encodings.HashedCategory(column.name, buckets)

    def _misreading(self, column: Column, kind: str) -> str | None:
        """Returns a warning if the guessed `kind` of the column looks wrong."""
        if kind == "number":
            return misreadings.of_number(column)
        if self._known.label and (hint := misreadings.of_context(column, self._known.label)):
            return hint
        return misreadings.of_category(column) if kind == "category" else None


def as_image(encoding: Encoding) -> Encoding:
    """Marks a flat array of a square length, as LEAF stores images, to be read as an image."""
    if isinstance(encoding, encodings.Tensor) and len(encoding.shape) == 1:
        side = math.isqrt(encoding.shape[0])
        return replace(encoding, square=side >= 4 and side * side == encoding.shape[0])
    return encoding
