"""Packs: columns with the same kind of encoding, which are encoded together as one matrix.

A plan then needs no op for each column. A pack gives the same values as its columns' own encodings
would give one at a time.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from beamfed.features.encodings import Category, Encoding, HashedCategory, Number, standardize
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.scope import hash_text
from beamfed.records.tensors import Array


@dataclass(frozen=True)
class NumberPack:
    members: Sequence[Number]

    def prepare(self, cells: Value) -> Value:
        cells = ops.cast(cells, np.float64)
        if any(n.outside for n in self.members):
            scales = [(n.mean, n.deviation) if n.outside else (0, 1) for n in self.members]
            means, deviations = np.array(scales, np.float64).T
            cells = (cells - means) / deviations
        return ops.cast(cells, np.float32)

    def encode(self, matrix: Value) -> Value:
        return standardize(self.members, matrix)


@dataclass(frozen=True)
class CategoryPack:
    """Categories that have the same type, and the same number of values or buckets."""

    members: Sequence[Category | HashedCategory]

    def prepare(self, cells: Value) -> Value:
        first = self.members[0]
        if isinstance(first, HashedCategory):
            return first.prepare(cells)
        keys = ops.cast(cells, np.float64) if first.numeric else ops.string_hash(cells)
        matches = ops.cast(ops.equal(keys[..., None], self._known), np.int32)
        return ops.max(matches * np.arange(1, len(first.values) + 1, dtype=np.int32), -1) - 1

    def encode(self, positions: Value) -> Value:
        return self.members[0].encode(positions)

    @functools.cached_property
    def _known(self) -> Array:
        """A row for each column, with its values as numbers or as hashes."""
        return np.stack([_keys_of(c) for c in self.members if isinstance(c, Category)])


Pack: TypeAlias = NumberPack | CategoryPack


def _keys_of(category: Category) -> Array:
    if category.numeric:
        return np.array([float(value or "nan") for value in category.values])
    return np.array(list(map(hash_text, category.values)), np.uint64)


def category_packs(encodings: Iterable[Encoding]) -> list[CategoryPack]:
    """Returns a pack for each set of two or more categories that can be encoded together."""
    alike: dict[Hashable, list[Category | HashedCategory]] = {}
    for e in encodings:
        if isinstance(e, Category):
            alike.setdefault((e.kind, e.numeric, len(e.values)), []).append(e)
        elif isinstance(e, HashedCategory):
            alike.setdefault((e.kind, e.buckets), []).append(e)
    return [CategoryPack(members) for members in alike.values() if len(members) > 1]
