"""How each kind of column becomes a model's input.

An encoding has two steps. `prepare` turns the raw column into an input of an exported model.
`encode` runs inside that model, so it uses only ops that every exporter supports.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from beamfed.data.names import listing, quote
from beamfed.features import text
from beamfed.features.integers import Ids, Integers
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.graph.types import TensorType, format_shape
from beamfed.records.tensors import STRING

TEXT, NUMBER = TensorType(STRING), TensorType(np.float64)
_LINEAR_REACH = 3.0  # Past this many deviations, a heavy-tailed number grows as a logarithm.
_SECONDS_A_DAY = 86_400
_DATES_REACH = 3.0  # how many deviations the mean of new dates may be from the training data's


@dataclass(frozen=True)
class Number:
    """A number or a date, which is standardized.

    A missing value becomes the mean. If the deviation is 0, the input is always 0.
    """

    kind: ClassVar[str] = "number"
    type: ClassVar[TensorType] = NUMBER
    column: str
    mean: float
    deviation: float
    date: bool = False
    # Whether it is standardized before the model, because float32 would lose its digits.
    outside: bool = False
    # Whether `mean` is a median, and values far from it are compressed by a logarithm.
    heavy_tailed: bool = False

    def prepare(self, cells: Value) -> Value:
        cells = ops.cast(cells, np.float64)
        return (cells - self.mean) / self.deviation if self.outside else cells

    def describe(self) -> str:
        if not self.deviation:
            return "never varies, so it is ignored"
        if self.heavy_tailed:
            return f"number with heavy tails, median {self.mean:.4g}, scale {self.deviation:.4g}"
        kind = "date" if self.date else "number"
        return f"{kind}, {scale_in_words(self.mean, self.deviation, self.date)}"

    def is_outrun_by(self, mean: float) -> bool:
        """Whether this is a date, and new dates with this mean are far from those of training.

        That happens to a timestamp as time passes, and the growing input then swamps the others.
        """
        return self.date and 0 < self.deviation * _DATES_REACH < abs(mean - self.mean)


def scale_in_words(mean: float, deviation: float, date: bool) -> str:
    if date:
        day = np.datetime64(int(mean // _SECONDS_A_DAY), "D")
        return f"mean {day}, deviation {deviation / _SECONDS_A_DAY:.4g} days"
    rounded = (f"{x:,.0f}" if 1e4 <= abs(x) < 1e12 else f"{x:.4g}" for x in (mean, deviation))
    return "mean {}, deviation {}".format(*rounded)


def standardize(numbers: Sequence[Number], matrix: Value) -> Value:
    """Standardizes all number columns at once, so that the op count does not grow with them."""
    means = np.array([0 if n.outside or not n.deviation else n.mean for n in numbers], np.float32)
    factors = [1 if n.outside else n.deviation and 1 / n.deviation for n in numbers]
    scaled = (matrix - means) * np.array(factors, np.float32)
    scaled = ops.where(ops.isfinite(scaled), scaled, 0)
    if not any(heavy := [n.heavy_tailed for n in numbers]):
        return scaled
    within = ops.clip(scaled, -_LINEAR_REACH, _LINEAR_REACH)
    beyond = ops.log(1 + ops.abs(scaled - within))
    compressed = within + ops.where(scaled < 0, -beyond, beyond)
    share = np.array(heavy, np.float32)
    return compressed * share + scaled * (1 - share)


@dataclass(frozen=True)
class Category:
    """A category, which is one-hot. An unknown value has the position -1, and is all zeros."""

    kind: ClassVar[str] = "category"
    column: str
    values: tuple[str, ...]
    numeric: bool = False

    @property
    def type(self) -> TensorType:
        return NUMBER if self.numeric else TEXT

    def prepare(self, cells: Value) -> Value:
        return text.position_in(self.values, cells)

    def encode(self, positions: Value) -> Value:
        return _one_hot(positions, len(self.values))

    def describe(self) -> str:
        names = [quote(value) if "," in value else value or "(missing)" for value in self.values]
        return f"category, one-hot of {len(names):,}: {listing(names, 4)}"


@dataclass(frozen=True)
class HashedCategory:
    """A category that is one-hot by its hash, because its values are too many or not known."""

    kind: ClassVar[str] = "hashed category"
    type: ClassVar[TensorType] = TEXT
    column: str
    buckets: int

    def prepare(self, cells: Value) -> Value:
        return ops.string_hash(cells, self.buckets)

    def encode(self, buckets: Value) -> Value:
        return _one_hot(buckets, self.buckets)

    def describe(self) -> str:
        return f"category, hashed into {self.buckets:,} buckets"


@dataclass(frozen=True)
class Words:
    """Text, as the counts of its words in hash buckets."""

    kind: ClassVar[str] = "text"
    type: ClassVar[TensorType] = TEXT
    column: str
    buckets: int = 4096

    def prepare(self, cells: Value) -> Value:
        return text.bag_of_words(cells, self.buckets)

    def encode(self, counts: Value) -> Value:
        return counts

    def describe(self) -> str:
        return f"text, a bag of words hashed into {self.buckets:,} buckets"


@dataclass(frozen=True)
class Characters:
    """The end of a text, as a one-hot row for each byte. Padding is all zeros."""

    kind: ClassVar[str] = "characters"
    type: ClassVar[TensorType] = TEXT
    column: str
    length: int = 80

    def prepare(self, cells: Value) -> Value:
        return text.last_bytes(cells, length=self.length)

    def encode(self, ids: Value) -> Value:
        return _one_hot(ids - 1, text.BYTES - 1)

    def describe(self) -> str:
        return f"characters, the last {self.length} one-hot"


@dataclass(frozen=True)
class Tensor:
    """An array, which is standardized if it has a scale.

    Without a scale, bytes are divided by 255 and other values are left alone. If `gaps` is true,
    NaN then becomes 0.
    """

    kind: ClassVar[str] = "array"
    column: str
    shape: tuple[int, ...]
    uint8: bool
    gaps: bool = False
    square: bool = False  # a flat row that the model gets as a square image
    # The scale is one pair for the whole array, or a pair for each position of its last axis.
    means: tuple[float, ...] = ()
    deviations: tuple[float, ...] = ()
    # The mean square of the values that the model gets, or 1 if it is not known.
    mean_square: float = 1.0

    @property
    def type(self) -> TensorType:
        return TensorType(np.uint8 if self.uint8 else np.float32, self.shape)

    @property
    def squared_norm(self) -> float:
        return math.prod(self.shape) * self.mean_square

    def prepare(self, cells: Value) -> Value:
        return ops.cast(cells, self.type.dtype)

    def encode(self, x: Value) -> Value:
        if self.means:
            factors = np.array([1 / d if d else 0 for d in self.deviations], np.float32)
            x = (ops.cast(x, np.float32) - np.array(self.means, np.float32)) * factors
        elif self.uint8:
            x = x / 255
        if self.square:
            x = ops.reshape(x, (None, self._side, self._side))
        return ops.where(ops.isfinite(x), x, 0) if self.gaps else x

    def describe(self) -> str:
        image = f", read as a {self._side} by {self._side} image" if self.square else ""
        return f"array {self.type}, {self._treatment}{image}"

    @property
    def _treatment(self) -> str:
        match self.means, self.deviations:
            case (), _:
                return "divided by 255" if self.uint8 else "0 for NaN" if self.gaps else "as it is"
            case (0,), (deviation,):
                return f"divided by {deviation:.4g}"
            case (mean,), (deviation,):
                return scale_in_words(mean, deviation, date=False)
        if len(set(self.deviations)) == 1:
            return f"centred, and divided by {self.deviations[0]:.4g}"
        return f"each of {len(self.means):,} values standardized"

    @property
    def _side(self) -> int:
        return math.isqrt(self.shape[0])


@dataclass(frozen=True)
class Padded(Tensor):
    """Lists of numbers of unequal length. `mask` names the input that marks their real steps."""

    kind: ClassVar[str] = "sequence"
    mask: str = ""

    def describe(self) -> str:
        treatment = self._treatment if self.means else "as they are"
        return f"lists padded to {format_shape(self.shape)}, {treatment}"


Encoding: TypeAlias = (
    Number | Category | HashedCategory | Words | Characters | Tensor | Padded | Integers | Ids
)


def _one_hot(positions: Value, depth: int) -> Any:
    """Returns one-hot rows. Unlike `ops.one_hot`, it gives zeros for a position out of range."""
    every = np.arange(depth, dtype=np.int32)
    return ops.cast(ops.equal(ops.expand_dims(positions, -1), every), np.float32)
