"""A question about a column, and the form of its answer."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from beamfed.data.by_rule import Kind
from beamfed.errors import InputError, suggest
from beamfed.records.tensors import DType

MOMENTS = ("count", "sum", "mean", "variance", "deviation")
STATISTICS = (*MOMENTS, "histogram", "quantiles", "heavy-hitters", "distinct")
OF_NUMBERS = (*MOMENTS[1:], "quantiles")
DEFAULT_BINS, DEFAULT_TOP = 10, 20
_MOST_BINS = 1 << 16
_MOST_TOP = 1 << 20  # No table of values is longer than this.
_MOST_UNIT_BINS = 33  # Whole numbers get a bin each, if that takes at most this many bins.
_APPLIES_TO = {
    "bins": ("histogram", "quantiles"),
    "range": (*OF_NUMBERS, "histogram"),
    "by": MOMENTS,
    "at": ("quantiles",),
    "top": ("heavy-hitters",),
}


class Source(Protocol):
    """One column of a population."""

    @property
    def clients(self) -> int: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def declared_form(self) -> int | None:
        """The column's form, one of `by_rule.FORMS`, if it is known without reading the cells."""

    def read_as(self, kind: Kind) -> "Source":
        """Returns the same column, with its cells read as `kind`."""

    def ask(self, statistic: Callable[[Any], Any]) -> Any:
        """Runs a federated function of the clients' values, and returns its result."""

    def ask_by_group(self, statistic: Callable[[Any], Any]) -> Any:
        """Works like `ask`, but each client has two vectors: its values' groups and the values."""


@dataclass(frozen=True)
class Question:
    """What `analyze` is asked to compute. The fields are its arguments of the same names."""

    statistic: str
    bins: int | None = None
    range: Sequence[float] | None = None
    at: Sequence[float] | None = None
    top: int | None = None
    epsilon: float | None = None
    max_per_client: int | None = None
    by: str | None = None
    max_groups: int | None = None

    def __post_init__(self) -> None:
        if self.statistic not in STATISTICS:
            raise InputError(
                f"There is no statistic '{self.statistic}'.{suggest(self.statistic, STATISTICS)} "
                f"Choose {', '.join(STATISTICS)}."
            )
        for name, statistics in _APPLIES_TO.items():
            if getattr(self, name) is not None and self.statistic not in statistics:
                raise InputError(f"`{name}` goes with {' or '.join(statistics)}.")
        private_only = ["max_per_client", "max_groups"]
        if self.statistic == "quantiles":
            private_only.append("bins")
        for name in private_only:
            if getattr(self, name) is not None and self.epsilon is None:
                raise InputError(f"`{name}` goes with `epsilon`. Give both, or leave it out.")
        self._require("bins", f"from 1 to {_MOST_BINS}", lambda n: 1 <= n <= _MOST_BINS)
        self._require("top", f"from 1 to {_MOST_TOP:,}", lambda n: 1 <= n <= _MOST_TOP)
        self._require("max_per_client", "from 1 to 2**31", lambda n: 1 <= n <= 2**31)
        self._require("max_groups", f"from 1 to {_MOST_BINS}", lambda n: 1 <= n <= _MOST_BINS)
        if self.max_groups is not None and self.by is None:
            raise InputError("`max_groups` goes with `by`.")
        self._require("at", "from 0 to 1", lambda at: len(at) and all(0 <= q <= 1 for q in at))
        self._require(
            "range",
            "two finite numbers, the lower first",
            lambda ends: len(ends) == 2 and 0 < ends[1] - ends[0] < math.inf,
        )

    def _require(self, name: str, rule: str, holds: Callable[[Any], Any]) -> None:
        if (value := getattr(self, name)) is not None and not holds(value):
            raise InputError(f"`{name}` must be {rule}, not {value}.")

    def may_have_unit_bins(self, low: float, high: float) -> bool:
        """Returns whether whole numbers in this range would get a bin each."""
        span = math.floor(high) - math.ceil(low)
        return self.bins is None and 0 <= span < _MOST_UNIT_BINS and high < 2**52

    def edges(self, low: float, high: float, whole: bool) -> tuple[list[float], list[str]]:
        """Returns a histogram's edges and bin names. `whole` says that all values are integers."""
        if whole and self.may_have_unit_bins(low, high):
            first, last = math.ceil(low), math.floor(high)
            return [n - 0.5 for n in range(first, last + 2)], list(map(str, range(first, last + 1)))
        if high - low == math.inf:
            raise InputError("The values span more than a float64 holds. Give `range=(LOW, HIGH)`.")
        if low == high:
            return [low, high], [spell(np.float64(low))]
        edges = np.unique(np.linspace(low, high, (self.bins or DEFAULT_BINS) + 1)).tolist()
        digits = next(n for n in range(6, 18) if len({f"{x:.{n}g}" for x in edges}) == len(edges))
        names = [f"[{a:.{digits}g}, {b:.{digits}g})" for a, b in itertools.pairwise(edges)]
        return edges, [*names[:-1], names[-1][:-1] + "]"]


@dataclass(frozen=True)
class Answer:
    """The result of `analyze`. `result` is a number, or a dict by bin, quantile, value or group."""

    result: Any
    error: dict[str, float] | None = None  # None if the answer is exact, or has only `intervals`.
    notes: tuple[str, ...] = ()  # The error and the privacy, in words.
    edges: list[float] | None = None  # The edges of a histogram's bins.
    privacy: dict[str, Any] | None = None
    statistic: str = ""
    column: str | None = None
    # A private answer has a 95% interval [low, high] for a number, or one for each entry of a dict.
    interval: list[float] | None = None
    intervals: dict[str, list[float]] | None = None
    of_dates: bool = False  # Whether the values are dates, in seconds since 1970.


def spell(value: Any) -> str:
    """Returns a value as a key of a result. A whole number gets no decimal point."""
    return str(value).removesuffix(".0") if isinstance(value, np.floating) else str(value)


def by_value(values: Any, counts: Any) -> dict[str, int]:
    return {spell(value): max(round(count), 0) for value, count in zip(values, counts, strict=True)}
