"""Partial aggregates that merge to the same bits in any order and grouping."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from beamfed.records.tensors import Array

Totals = list[list[Any]]  # the accumulator's leaves for each aggregation
Merge = Callable[[Totals, Totals], Totals]


@dataclass
class Tally:
    """The totals of some of a round's numbered groups.

    The groups are the leaves of a fixed binary tree. Two nodes merge only if they are siblings, and
    the left one is always the first operand. If n groups arrive in order, a tally holds about
    log2(n) nodes at a time. In the worst order it holds n / 2.
    """

    ticket: Any = None  # Passed on to the server's step. Every group has the same one.
    groups: int = 0
    nodes: dict[tuple[int, int], Totals] = field(default_factory=dict)  # by (level, index)
    packs: dict[int, Any] = field(default_factory=dict)  # where each group put its clients' states

    @classmethod
    def of(cls, ticket: Any, groups: int, index: int, totals: Totals) -> Self:
        """Returns the tally of one group, lifted past the levels where it has no sibling."""
        return cls().absorb(cls(ticket, groups, {(0, index): totals}), lambda left, right: left)

    def absorb(self, other: Self, merge: Merge) -> Self:
        """Merges `other` into this tally and returns it. No array of either tally is modified."""
        self.ticket, self.groups = self.ticket or other.ticket, self.groups or other.groups
        self.packs |= other.packs
        for (level, index), totals in other.nodes.items():
            while 1 << level < self.groups:
                if (level, index ^ 1) in self.nodes:
                    sibling = self.nodes.pop((level, index ^ 1))
                    totals = merge(sibling, totals) if index & 1 else merge(totals, sibling)
                elif (index ^ 1) << level < self.groups:
                    break
                level, index = level + 1, index // 2
            self.nodes[level, index] = totals
        return self

    @property
    def nbytes(self) -> int:
        return bytes_in(list(self.nodes.values()))

    def total(self) -> Totals:
        root = (self.groups - 1).bit_length(), 0
        if set(self.nodes) != {root}:
            raise RuntimeError("the runner lost or repeated a group of clients")
        return self.nodes[root]


def bytes_in(value: Any) -> int:
    """Returns the size of an array, or of nested lists of arrays such as a growing accumulator."""
    return sum(map(bytes_in, value)) if isinstance(value, list) else np.asarray(value).nbytes


@dataclass(frozen=True)
class ExactSum:
    """A sum of float arrays with no rounding, for clients that come in no fixed order.

    Each value is cut into 30-bit digits on one fixed grid, and the digits are summed as integers,
    which is exact for up to 2**33 terms. Only the digit positions that occur are stored.
    """

    digits: dict[int, Array]
    non_finite: Array

    @classmethod
    def of(cls, value: Array) -> "ExactSum":
        finite = np.isfinite(value)
        rest = np.where(finite, value, 0).astype(np.float64)
        digits = {}
        while largest := np.abs(rest).max(initial=0):
            place = (int(np.frexp(largest)[1]) - 1) // 30
            digit = np.trunc(np.ldexp(rest, -30 * place))
            digits[place] = digit.astype(np.int64)
            rest = rest - np.ldexp(digit, 30 * place)
        return cls(digits, np.where(finite, 0, value))

    def __add__(self, other: "ExactSum") -> "ExactSum":
        digits = dict(self.digits)
        for place, digit in other.digits.items():
            digits[place] = digits[place] + digit if place in digits else digit
        with np.errstate(invalid="ignore"):
            return ExactSum(digits, self.non_finite + other.non_finite)

    def rounded(self) -> Array:
        total = np.zeros(self.non_finite.shape)
        with np.errstate(all="ignore"):
            for place in sorted(self.digits, reverse=True):
                total = total + np.ldexp(self.digits[place].astype(np.float64), 30 * place)
            total = total + self.non_finite
            return np.where(np.isnan(total), np.nan, total).astype(self.non_finite.dtype)
