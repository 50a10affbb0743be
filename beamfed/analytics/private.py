"""Answers with user-level differential privacy. The number of clients is taken as public."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from beamfed.analytics import mechanisms
from beamfed.analytics.bounds import Bounds, size
from beamfed.analytics.moments import Moment
from beamfed.analytics.questions import DEFAULT_TOP, MOMENTS, Answer, Question, Source, spell
from beamfed.analytics.statistics import QUARTILES, bin_counts
from beamfed.data.by_rule import DATE, FRACTION, WHOLE, WORD
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.privacy import intervals
from beamfed.privacy.answers import Allowance
from beamfed.privacy.intervals import Figure
from beamfed.privacy.releases import WIDTH_95, threshold
from beamfed.records.tensors import STRING, Array

_QUANTILE_BINS = 64
# By default a client reports at most this many values. More would raise the threshold that every
# value must pass.
_USUAL_VALUES = 8
# This share of the budget that is left after the bounds goes to choosing which groups to show.
_SHARE_FOR_GROUPS = 1 / 3
_LIKE_DATES = 1e8  # A range that reaches this far may be dates, in seconds since 1970.


def has_threshold(question: Question, source: Source) -> bool:
    """Returns whether the answer may name values or groups, which costs a part of delta."""
    if question.statistic == "histogram":
        return source.dtype == STRING
    return question.statistic == "heavy-hitters" or question.by is not None


def answer(question: Question, source: Source, allowance: Allowance) -> Answer:
    """Computes the private answer to `question`, within the privacy that `allowance` paid for."""
    bounds = Bounds(question, source, allowance)
    release = _Release(question, bounds, allowance)
    method = "moment" if question.statistic in MOMENTS else question.statistic.replace("-", "_")
    found: Answer = getattr(release, method)()
    notes = (*found.notes, *bounds.notes, allowance.promise)
    return dataclasses.replace(found, notes=notes, privacy=bounds.privacy)


class _Release:
    """Computes one private answer. `answer` calls the method that is named after the statistic."""

    def __init__(self, question: Question, bounds: Bounds, allowance: Allowance) -> None:
        self._question, self._bounds, self._allowance = question, bounds, allowance

    def moment(self) -> Answer:
        most, statistic = self._bounds.most_values(), self._question.statistic
        moment = Moment(statistic, *(() if statistic == "count" else self._bounds.range()))
        if self._question.by is not None:
            return self._by_group(moment, most)
        sums, deviation = self._total(lambda x: moment.terms(x).sum(0), most, moment.width)
        return _one(moment.figure(sums, deviation))

    def histogram(self) -> Answer:
        form = self._form_of_bins()
        if form == WORD:
            return self._histogram_of_names()
        self._bounds.source = self._bounds.source.read_as("date" if form == DATE else "amount")
        most = self._bounds.most_values()
        edges, names = self._question.edges(*self._bounds.range(), whole=form == WHOLE)
        counts, deviation = self._binned(edges, most)
        found = _counts(dict(zip(names, counts, strict=True)), deviation)
        edges_shown = edges if names[0].startswith("[") else None
        return dataclasses.replace(found, edges=edges_shown, of_dates=form == DATE)

    def quantiles(self) -> Answer:
        most, (low, high) = self._bounds.most_values(), self._bounds.range()
        edges = np.linspace(low, high, (self._question.bins or _QUANTILE_BINS) + 1)
        counts, deviation = self._binned(edges.tolist(), most)
        # The noise of the cumulative count is a random walk. Dividing by the noisy total pins both
        # of its ends, so the noise at the quantile q scales with sqrt(q * (1 - q)).
        wander = deviation * math.sqrt(len(counts))
        total = max(counts.sum(), wander)
        below = np.clip(np.cumsum([0, *counts]) / total, 0, 1)
        rising = (np.maximum.accumulate(below) + np.minimum.accumulate(below[::-1])[::-1]) / 2
        at = np.asarray(self._question.at or QUARTILES[1:-1], np.float64)
        width, reach = float(edges[1] - low), WIDTH_95 * wander / total * np.sqrt(at * (1 - at))
        least = np.maximum(np.interp(at - reach, rising, edges, left=low) - width, low)
        most_of = np.minimum(np.interp(at + reach, rising, edges, right=high) + width, high)
        error = {"rank_deviation": float(wander / total / 2), "bin_width": width}
        note = (
            f"Read from noisy bins of width {width:.3g}. The share of values below each has a "
            f"standard deviation of about {error['rank_deviation']:.2g}."
        )
        names = list(map(spell, at))
        found = dict(zip(names, np.interp(at, rising, edges).tolist(), strict=True))
        ends = dict(zip(names, np.stack([least, most_of], 1).tolist(), strict=True))
        return Answer(found, error, (note,), intervals=ends)

    def heavy_hitters(self) -> Answer:
        most = self._bounds.most_different(_USUAL_VALUES)
        found, deviation = self._common(most, self._bounds.left)
        top = list(_descending(found).items())[: self._question.top or DEFAULT_TOP]
        self._bounds.notes.insert(0, "The counts are of clients, not of rows.")
        return _counts(dict(top), deviation)

    def distinct(self) -> Answer:
        most = self._bounds.most_different()
        deviation, buckets = self._bounds.spend(self._bounds.left) * most, mechanisms.CAPACITY
        exact = self._bounds.source.ask(lambda x: mechanisms.occupied_buckets(x, most))
        occupied = self._allowance.add_noise(exact, deviation)
        free = float(np.clip(1 - occupied / buckets, 1 / buckets, 1))
        # This is linear counting (Whang et al., 1990), whose own variance adds to the noise's.
        variance = (deviation / free) ** 2 + buckets * (1 / free + math.log(free) - 1)
        count = round(-buckets * math.log(free))
        return _one(intervals.total(count, math.sqrt(variance)).within(0)._replace(value=count))

    def _by_group(self, moment: Moment, most: int) -> Answer:
        bounds, most_groups = self._bounds, self._bounds.most_groups()
        keys, rows = bounds.source.ask_by_group(
            lambda x: mechanisms.bounded_groups(x, moment.terms, moment.width, most, most_groups)
        )
        shown, _ = self._thresholded(rows[:, 0], most_groups, bounds.left * _SHARE_FOR_GROUPS)
        bounds.notes.append(
            f"A group shows only if about {bounds.privacy['threshold']:,.0f} clients or more "
            "count in it."
        )
        deviation = bounds.spend(bounds.left) * most * math.sqrt(moment.width * most_groups)
        sums = self._allowance.add_noise(rows[shown >= 0, 1:], deviation)
        figures = (moment.figure(row, deviation) for row in sums)
        return _several(dict(zip(keys[shown >= 0], figures, strict=True)))

    def _form_of_bins(self) -> int:
        """Returns what a histogram counts: `WORD`, `WHOLE`, `FRACTION` or `DATE`."""
        source, question = self._bounds.source, self._question
        if source.declared_form is not None:
            return source.declared_form
        forms = (FRACTION, WHOLE, DATE, *([WORD] if source.dtype == STRING else []))
        if question.range and max(map(abs, question.range)) < _LIKE_DATES:
            if not question.may_have_unit_bins(*question.range):
                return FRACTION
            forms = (FRACTION, WHOLE)
        return self._bounds.usual_form(forms)

    def _histogram_of_names(self) -> Answer:
        most = self._bounds.most_values()
        # In a small population, more categories pass the threshold if each client reports fewer.
        named = min(most, _USUAL_VALUES, 1 + self._bounds.source.clients // 200)
        if not (names := sorted(self._common(named, self._bounds.left / 2)[0])):
            return Answer({}, intervals={})
        counts, deviation = self._total(lambda x: _counts_of(names, x), most)
        return _counts(_descending(dict(zip(names, counts, strict=True))), deviation)

    def _total(
        self, summarize: Callable[[Value], Value], most: int, width: int = 1
    ) -> tuple[Array, float]:
        """Spends the rest of the budget on a noised sum, and returns it with its deviation.

        One value may add at most 1 to each of `width` entries of a summary. A client with more than
        `most` values is scaled down to count as `most`.
        """

        def weighed(x: Value) -> Value:
            return ops.cast(summarize(x), np.float64) * (most / ops.maximum(size(x), most))

        bounds = self._bounds
        return bounds.noised_sum(bounds.source, weighed, most * math.sqrt(width), bounds.left)

    def _binned(self, edges: list[float], most: int) -> tuple[Array, float]:
        return self._total(lambda x: bin_counts(ops.cast(x, np.float64), edges), most)

    def _common(self, most: int, share: float) -> tuple[dict[str, float], float]:
        """Returns the noised number of clients for each common value, and the noise's deviation."""
        bounds, population = self._bounds, self._bounds.source.clients
        most = min(most, mechanisms.CAPACITY)
        asked = min(population, mechanisms.CAPACITY // most)
        # The sample's size is random, so the table has room for ten standard deviations more.
        room, rate = min(population, asked + 10 * math.isqrt(asked) + 30), asked / population
        found = bounds.source.ask(lambda x: mechanisms.holders(x, most, room * most, rate))
        counts, deviation = self._thresholded(found["counts"], most, share)
        bounds.privacy["threshold"] /= rate
        bounds.notes.append(
            f"A value shows only if about {bounds.privacy['threshold']:,.0f} clients or more have "
            f"it among their {most:,} commonest."
        )
        if rate < 1:
            bounds.notes.append(f"The values were found in a sample of about {asked:,} clients.")
            deviation = math.hypot(deviation, math.sqrt(counts.max(initial=0) * (1 - rate)))
        names = map(spell, found["values"][counts >= 0])
        return dict(zip(names, counts[counts >= 0] / rate, strict=True)), deviation / rate

    def _thresholded(self, clients: Array, most: int, share: float) -> tuple[Array, float]:
        """Returns noised counts of clients, with -1 below the threshold, and their deviation."""
        deviation = self._bounds.spend(share) * math.sqrt(most)
        least = threshold(deviation, self._allowance.threshold_delta, most)
        self._bounds.privacy["threshold"] = least
        noised = self._allowance.add_noise(clients, deviation)
        return np.where(noised > least, noised, -1), deviation


def _counts_of(names: list[str], x: Value) -> Value:
    """Returns how often each of the sorted `names` occurs in `x`."""
    known = np.array(names, object)
    places = ops.searchsorted(known[:-1], x)
    matches = ops.cast(ops.take(known, places, 0) == x, np.int64)
    return ops.scatter_add(np.zeros(len(names), np.int64), places, matches)


def _descending(counts: Mapping[str, float]) -> dict[str, float]:
    return dict(sorted(counts.items(), key=lambda item: -item[1]))


def _one(figure: Figure) -> Answer:
    found = _with_deviation(figure.value, figure.deviation)
    return dataclasses.replace(found, interval=[figure.low, figure.high])


def _several(figures: Mapping[str, Figure]) -> Answer:
    ends = {name: [figure.low, figure.high] for name, figure in figures.items()}
    return Answer({name: figure.value for name, figure in figures.items()}, intervals=ends)


def _counts(counts: Mapping[str, float], deviation: float) -> Answer:
    moment = Moment("count")
    found = _several({n: moment.figure(np.array([x]), deviation) for n, x in counts.items()})
    return dataclasses.replace(_with_deviation(found.result, deviation), intervals=found.intervals)


def _with_deviation(result: Any, deviation: float) -> Answer:
    shown = f"{deviation:.3g}" if deviation < 100 else f"{deviation:,.0f}"
    note = f"The noise has a standard deviation of {shown}."
    return Answer(result, {"deviation": float(deviation)}, (note,))
