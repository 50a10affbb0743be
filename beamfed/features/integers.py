"""Encodings that give a model integers, either unchanged or as rows of an embedding table.

A `padded` column holds lists of unequal length, which the store pads with NaN. If its `mask` is
set, the model gets a further input of that name, which marks the real steps.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.scope import hash_text
from beamfed.graph.types import TensorType, format_shape
from beamfed.records.tensors import STRING


@dataclass(frozen=True)
class Integers:
    """Integers that reach the model unchanged, with 0 for any padding."""

    kind: ClassVar[str] = "integers"
    column: str
    shape: tuple[int, ...]
    padded: bool = False
    mask: str = ""

    @property
    def type(self) -> TensorType:
        return TensorType(np.float64 if self.padded else np.int64, self.shape)

    def prepare(self, cells: Value) -> Value:
        return ops.cast(ops.where(ops.isnan(cells), 0, cells) if self.padded else cells, np.int64)

    def encode(self, x: Value) -> Value:
        return x

    def describe(self) -> str:
        if self.padded:
            return f"lists of integers, padded to {format_shape(self.shape)}"
        return f"integers {format_shape(self.shape)}, as they are" if self.shape else "integer"


@dataclass(frozen=True)
class Ids:
    """Ids, each of which becomes the number of a row in an embedding table.

    Row 0 is for padding, missing ids and ids that training never saw. The other rows are for the
    known `values` in order, or else for `buckets`. A number's bucket is its remainder, so ids below
    `buckets` never collide. A string's bucket comes from its hash.
    """

    kind: ClassVar[str] = "id"
    column: str
    values: tuple[str, ...] = ()
    buckets: int = 0
    numeric: bool = False
    shape: tuple[int, ...] = ()
    padded: bool = False
    mask: str = ""

    @property
    def type(self) -> TensorType:
        return TensorType(np.float64 if self.numeric else STRING, self.shape)

    @property
    def rows(self) -> int:
        return 1 + (self.buckets or len(self.values))

    def prepare(self, cells: Value) -> Value:
        keys = ops.cast(cells, np.float64) if self.numeric else ops.string_hash(cells)
        if not self.buckets:
            return self._looked_up(keys)
        present = ops.isfinite(keys) if self.numeric else ops.string_length(cells) > 0
        bucket = ops.cast(ops.where(present, keys, 0) % self.buckets, np.int32)
        return ops.where(present, 1 + bucket, 0)

    def encode(self, rows: Value) -> Value:
        return rows

    def describe(self) -> str:
        what = f"lists of up to {self.shape[0]:,} ids" if self.shape else "id"
        if self.buckets:
            return f"{what}, embedded in a table of {self.buckets:,} rows"
        return f"{what}, embedded: {len(self.values):,} values"

    def _looked_up(self, keys: Value) -> Value:
        read = float if self.numeric else hash_text
        known = np.array(list(map(read, self.values)), keys.dtype)
        order = np.argsort(known).astype(np.int32)
        place = ops.minimum(ops.searchsorted(known[order], keys), len(known) - 1)
        return ops.where(ops.take(known[order], place, 0) == keys, ops.take(1 + order, place, 0), 0)


def real_steps(cells: Value) -> Value:
    """Returns the mask of a batch of padded lists: 1 at each step that has a value, else 0."""
    present = ~ops.isnan(cells)
    return ops.cast(
        present.any(tuple(range(2, cells.ndim))) if cells.ndim > 2 else present, np.int64
    )
