"""Private estimates of what each column holds: its kind, its scale and its common names.

A name is a value of a category or a label. The estimates take a few passes over a sample of the
clients. Each pass is one Gaussian mechanism, and all passes get an equal share of the privacy that
the run allows for estimates. So a pass may depend on what an earlier pass found.

A pass asks questions about the columns, such as which bin of a histogram a value is in. Each client
has one vote on each question, which it divides among its own cells.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from beamfed.data import by_rule
from beamfed.data.by_rule import Rule, View
from beamfed.data.store import Column
from beamfed.privacy.releases import FEW_CLIENTS, AddNoise, threshold
from beamfed.records.tensors import STRING, Array

# Reads the named columns, a few clients at a time. It yields the "owners", which number each row's
# client within those few, and the cells of each column.
Read: TypeAlias = Callable[[Sequence[str]], Iterator[tuple[Array, Mapping[str, Array]]]]

_FEW_PASSES, _MANY_PASSES = 3, 5
_MAGNITUDES = 4.0 ** np.arange(-10, 26)
_YEARS_1940_TO_2044 = (-9.5e8, 2.35e9)
_BINS, _MOST_BINS_TO_ZOOM_ON = 8, 3
_NAMES_A_CLIENT, _KEYS_A_CLIENT, _MOST_NAMES = 32, 1024, 1024
# Votes are clear, or likely, if they exceed this many deviations of the noise.
_CLEAR, _LIKELY = 4, 2.5
_MINOR = 0.05  # An answer with a smaller share of the votes is ignored.
_COVERAGE = 0.9  # The common names stand for a column only if they cover this share of its cells.
_SIDE_VOTE = 0.5  # the weight of the votes on signs and on whole numbers


def wanted_noise(clients: int, columns: int) -> float:
    """Returns the noise multiplier at which a count of votes is off by about 1% of the clients."""
    return clients / 100 / math.sqrt(2 * _MANY_PASSES * columns)


@dataclass
class Estimate:
    """The questions about one column. `Estimator.fill` writes the answers into it."""

    column: Column
    # "number", "date", "category" or "text". It is "undeclared" if reading the cells needs another
    # `Rule`.
    kind: str = ""
    wants_scale: bool = True
    wants_names: bool = True  # applies only to a column of strings
    may_be_classes: bool = False  # its names are wanted even if they are numbers
    may_be_whole: bool = False
    is_clear: bool = True  # enough clients had values to outweigh the noise
    is_whole: bool = False
    top: float = 0.0  # an upper bound on the magnitude of its usual numbers
    scale: tuple[float, float] = (0.0, 1.0)
    names: tuple[str, ...] = ()  # empty unless the common names cover the column
    # The range that the next histogram covers, or None if no further histogram is needed.
    _window: tuple[float, float] | None = field(default=None, repr=False)


class _Ballot(NamedTuple):
    """One question about one column."""

    column: str
    # Returns the votes of some clients, given the owners and the cells of their rows.
    votes: Callable[[Array, Array], Any]
    squared_norm: float = 1.0  # a bound on the squared norm of one client's votes


class Estimator:
    """Makes the passes over the sample, and adds the noise.

    Args:
      noise: The noise multiplier of all passes together.
      delta: The delta that all thresholds on names and columns share.
      ample: Whether there are enough clients to afford more passes.
    """

    def __init__(
        self, read: Read, rule: Rule, add_noise: AddNoise, noise: float, delta: float, ample: bool
    ) -> None:
        self._read, self._rule, self._add_noise = read, rule, add_noise
        self._passes = _MANY_PASSES if ample else _FEW_PASSES
        self._noise, self._delta, self._left = noise, delta / 2, 1.0

    def common_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Returns the columns in which many clients have values. Call it before `fill`."""
        columns = sorted(columns, key=lambda column: column.name)
        votes = np.zeros(len(columns))
        for owners, cells in self._read([column.name for column in columns]):
            has = np.zeros((owners.max() + 1, len(columns)), bool)
            for place, column in enumerate(columns):
                has[owners[self._is_present(column, cells[column.name])], place] = True
            has &= has.cumsum(1) <= _KEYS_A_CLIENT
            votes += (has / np.sqrt(np.maximum(has.sum(1, keepdims=True), 1))).sum(0)
        deviation = self._spend(1 / (self._passes + 1))
        least = threshold(deviation, self._delta, _KEYS_A_CLIENT)
        is_common = (self._noised(votes, deviation) > least) & (votes > 0)
        return [column for column, kept in zip(columns, is_common, strict=True) if kept]

    def fill(self, estimates: Sequence[Estimate]) -> None:
        """Answers the questions in each estimate, using all of the privacy that is left."""
        share = self._left / self._passes
        asked = [e for e in estimates if e.kind not in ("category", "date")]
        counts, deviation = self._count(list(map(self._forms, asked)), share)
        for estimate, votes in zip(asked, counts, strict=True):
            _read_forms(estimate, self._noised(votes, deviation), deviation)
        for estimate in estimates:
            if estimate.kind == "date" and estimate.wants_scale:
                estimate._window = _YEARS_1940_TO_2044
        named = [e for e in estimates if _has_names(e)]
        self._zoom(estimates, share, named, self._names, self._read_names)
        named = [e for e in named if e.names]
        self._zoom(estimates, share, named, self._coverage, self._read_coverage)
        for _ in range(self._passes - _FEW_PASSES):
            self._zoom(estimates, share, [], self._coverage, self._read_coverage)

    def _zoom(
        self,
        estimates: Sequence[Estimate],
        share: float,
        named: Sequence[Estimate],
        ballot: Callable[[Estimate], _Ballot],
        read: Callable[[Estimate, Any, float, int], None],
    ) -> None:
        """Makes one pass, which narrows the scales that are still open with a histogram each.

        The same pass asks the question `ballot` about each of `named`, and `read` takes the answer.
        """
        open_ones = [e for e in estimates if e._window]
        ballots = [*map(self._histogram, open_ones), *map(ballot, named)]
        counts, deviation = self._count(ballots, share)
        for estimate, votes in zip(open_ones, counts, strict=False):
            _read_histogram(estimate, self._noised(votes, deviation), deviation)
        for estimate, votes in zip(named, counts[len(open_ones) :], strict=True):
            read(estimate, votes, deviation, len(named))

    def _count(self, ballots: Sequence[_Ballot], share: float) -> tuple[list[Any], float]:
        """Returns each ballot's exact votes, and the deviation of the noise that they need."""
        none = np.zeros(0, np.int64)
        totals = [ballot.votes(none, np.zeros(0)) for ballot in ballots]
        names = list(dict.fromkeys(ballot.column for ballot in ballots))
        for owners, cells in self._read(names) if names else ():
            for place, ballot in enumerate(ballots):
                totals[place] += ballot.votes(owners, cells[ballot.column])
        return totals, self._spend(share) * math.sqrt(sum(b.squared_norm for b in ballots))

    def _spend(self, share: float) -> float:
        """Uses up a share of the privacy, and returns the noise multiplier that it pays for."""
        self._left -= share
        assert self._left > -1e-9
        return self._noise / math.sqrt(share)

    def _noised(self, votes: Any, deviation: float) -> Array:
        return self._add_noise(votes, deviation) if deviation else np.asarray(votes, np.float64)

    def _view(self, estimate: Estimate, kind: by_rule.Kind) -> View:
        return View.of(estimate.column, kind, self._rule)

    def _is_present(self, column: Column, cells: Array) -> Array:
        if column.dtype == STRING:
            present = View.of(column, "form", self._rule)(cells) != by_rule.MISSING
        else:
            present = np.isfinite(cells)
        found: Array = present.reshape(len(cells), -1).any(1)
        return found

    def _forms(self, estimate: Estimate) -> _Ballot:
        """Asks which form the cells have, such as a word, a date or a number of some magnitude.

        Two side votes follow: the clients that have a negative number, and those whose numbers are
        all whole.
        """
        as_form, as_number = self._view(estimate, "form"), self._view(estimate, "number")

        def count(owners: Array, cells: Array) -> Array:
            forms, numbers = as_form(cells), as_number(cells)
            is_number = np.isfinite(numbers)
            sizes = np.where(numbers == 0, 0, 1 + np.searchsorted(_MAGNITUDES[:-1], abs(numbers)))
            bins = np.where(is_number, len(by_rule.FORMS) + sizes, forms)
            present, length = forms != by_rule.MISSING, len(by_rule.FORMS) + 1 + len(_MAGNITUDES)
            negative = len(np.unique(owners[numbers < 0]))
            whole = len(np.setdiff1d(owners[is_number], owners[forms == by_rule.FRACTION]))
            side_votes = _SIDE_VOTE * np.array([negative, whole * estimate.may_be_whole])
            return np.append(_votes(owners[present], bins[present], length), side_votes)

        return _Ballot(estimate.column.name, count, 1 + _SIDE_VOTE**2 * (1 + estimate.may_be_whole))

    def _histogram(self, estimate: Estimate) -> _Ballot:
        assert estimate._window is not None
        view = self._view(estimate, "date" if estimate.kind == "date" else "number")
        inner_edges = np.linspace(*estimate._window, _BINS + 1)[1:-1]

        def count(owners: Array, cells: Array) -> Array:
            present = np.isfinite(numbers := view(cells))
            return _votes(owners[present], np.searchsorted(inner_edges, numbers[present]), _BINS)

        return _Ballot(estimate.column.name, count)

    def _names(self, estimate: Estimate) -> _Ballot:
        view = self._view(estimate, "name")

        def count(owners: Array, cells: Array) -> Counter[str]:
            present = (names := view(cells)) != ""
            distinct, codes = np.unique(names[present], return_inverse=True)
            pairs, rows = np.unique(owners[present] * len(distinct) + codes, return_counts=True)
            owners, codes = np.divmod(pairs, max(len(distinct), 1))
            order = np.lexsort((-rows, owners))
            ranks = np.arange(len(order)) - np.searchsorted(owners, owners)
            owners, codes, rows = (x[order[ranks < _NAMES_A_CLIENT]] for x in (owners, codes, rows))
            # A client votes with the square roots of its names' shares. They have a norm of 1, and
            # give its rarer names more weight than plain shares would.
            votes = np.bincount(codes, np.sqrt(rows / np.bincount(owners, rows)[owners]))
            return Counter({distinct[code]: votes[code] for code in np.flatnonzero(votes)})

        return _Ballot(estimate.column.name, count)

    def _read_names(self, estimate: Estimate, votes: Any, deviation: float, asked: int) -> None:
        names = sorted(votes)
        noised = self._noised([votes[name] for name in names], deviation)
        least = threshold(deviation, self._delta / asked, _NAMES_A_CLIENT)
        kept = [names[at] for at in np.argsort(-noised)[:_MOST_NAMES] if noised[at] > least]
        is_numbered = all(name.removeprefix("-").isdecimal() for name in kept)
        estimate.names = tuple(sorted(kept, key=int) if is_numbered else sorted(kept))

    def _coverage(self, estimate: Estimate) -> _Ballot:
        view, known = self._view(estimate, "name"), set(estimate.names)

        def count(owners: Array, cells: Array) -> Array:
            present = (names := view(cells)) != ""
            is_known = np.array([name in known for name in names[present]], np.int64)
            return _votes(owners[present], is_known, 2)

        return _Ballot(estimate.column.name, count)

    def _read_coverage(self, estimate: Estimate, votes: Any, deviation: float, asked: int) -> None:
        others, known = self._noised(votes, deviation)
        if known < _COVERAGE * (known + others - deviation):
            estimate.names = ()
        elif estimate.kind == "text":
            estimate.kind = "category"


def _votes(owners: Array, bins: Array, length: int) -> Array:
    """Returns a histogram in which each client's one vote is divided equally among its cells."""
    return np.bincount(bins, 1 / np.bincount(owners)[owners], length).astype(np.float64)


def _has_names(estimate: Estimate) -> bool:
    if estimate.kind in ("category", "text"):
        return estimate.wants_names
    return estimate.may_be_classes and estimate.kind == "number"


def _read_forms(estimate: Estimate, votes: Array, deviation: float) -> None:
    """Sets the estimate's kind and its first rough scale, from the noised votes of `_forms`."""
    forms, sizes = votes[: len(by_rule.FORMS)], votes[len(by_rule.FORMS) : -2]
    negative, whole = votes[-2:] / _SIDE_VOTE
    sizes = np.where(sizes > _CLEAR * deviation, sizes, 0)
    found = {
        "number": sizes.sum(),
        "date": forms[by_rule.DATE],
        "category": forms[by_rule.WORD] + forms[by_rule.PROSE],
    }
    kind = estimate.kind or max(found, key=found.__getitem__)
    estimate.is_clear = found[kind] > _CLEAR * deviation
    least = max(_CLEAR * deviation + FEW_CLIENTS, _MINOR * found[kind])
    if forms[by_rule.UNDECLARED] > (max(least, found[kind]) if kind == "category" else least):
        estimate.kind = "undeclared"
    elif estimate.is_clear:
        is_prose = kind == "category" and forms[by_rule.PROSE] > forms[by_rule.WORD]
        estimate.kind = "text" if is_prose else kind
    if estimate.kind != "number" or not estimate.is_clear:
        return
    estimate.is_whole = estimate.may_be_whole and whole > sizes.sum() / 2
    if len(usual := np.flatnonzero(sizes[1:] > _MINOR * sizes.sum())):
        top = estimate.top = float(_MAGNITUDES[usual[-1]])
        is_signed = negative > max(_LIKELY * deviation / _SIDE_VOTE, _MINOR * sizes.sum())
        low = -top if is_signed else 0.0
        estimate.scale = _rounded((low + top) / 2, (top - low) / 4)
        estimate._window = (low, top) if estimate.wants_scale else None


def _read_histogram(estimate: Estimate, votes: Array, deviation: float) -> None:
    """Takes the scale from the bins, and narrows the window if the values fill little of it."""
    assert estimate._window is not None
    edges, estimate._window = np.linspace(*estimate._window, _BINS + 1), None
    votes = np.where(votes > _LIKELY * deviation, votes, 0)
    if votes.sum() <= _CLEAR * deviation:
        estimate.is_clear &= estimate.scale != Estimate.scale
        return
    width, middles = edges[1] - edges[0], (edges[:-1] + edges[1:]) / 2
    mean = np.average(middles, weights=votes)
    variance = np.average((middles - mean) ** 2, weights=votes)
    estimate.scale = _rounded(mean, max(math.sqrt(variance), width / 2))
    usual = np.flatnonzero(votes > _MINOR * votes.sum())
    low, high = edges[usual[0]], edges[usual[-1] + 1]
    # We do not narrow a window around zero. The first pass already gave the magnitude there, and
    # the window of a column of mostly zeros would shrink without end.
    if usual[-1] - usual[0] < _MOST_BINS_TO_ZOOM_ON and not low <= 0 <= high:
        estimate._window = (low - width / 4, high + width / 4)


def _rounded(mean: float, deviation: float) -> tuple[float, float]:
    digits = 1 - math.floor(math.log10(deviation))
    return round(float(mean), digits), round(float(deviation), digits)
