"""Finds what a private answer needs first: bounds on each client, and the form of the cells.

What the user does not give is found by a noisy vote of the clients. Each vote takes a share of the
answer's privacy budget, and the answer itself takes the rest. This is sound because Gaussian
mechanisms compose: if their noise multipliers are z / sqrt(share), and the shares sum to 1, they
are together as private as one mechanism with the multiplier z.
"""

import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from beamfed.analytics import groups, mechanisms
from beamfed.analytics.questions import Question, Source
from beamfed.data import by_rule
from beamfed.errors import InputError
from beamfed.federated.placed import federated_map
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.privacy.answers import Allowance
from beamfed.records.tensors import Array

_SIZES, _MAGNITUDES = 2.0 ** np.arange(32), 2.0 ** np.arange(-32, 65)
# A vote takes at least this share of the whole budget, and at most this share of what is left.
_LEAST_SHARE, _MOST_SHARE = 0.01, 0.3
_CLEAR = 5  # Votes must stand out from the noise by this many standard deviations.
# By default a client contributes to at most this many groups. More would raise the threshold that
# every group must pass.
_USUAL_GROUPS = 16
_log = logging.getLogger(__name__)


class Bounds:
    """Finds the bounds of one answer, and tracks how much of the answer's budget is `left`.

    `notes` and `privacy` collect what the answer reports about each bound.
    """

    def __init__(self, question: Question, source: Source, allowance: Allowance) -> None:
        self._question, self._allowance = question, allowance
        self.source, self.left = source, 1.0
        self.notes: list[str] = []
        self.privacy = dict(allowance.summary)

    def spend(self, share: float) -> float:
        """Spends this share of the budget, and returns the noise multiplier that it pays for."""
        self.left -= share
        assert self.left > -1e-9
        return self._allowance.noise / math.sqrt(share)

    def noised_sum(
        self, source: Source, summarize: Callable[[Value], Value], bound: float, share: float
    ) -> tuple[Array, float]:
        """Returns the noised sum of the clients' summaries, and the noise's standard deviation."""
        exact = source.ask(lambda x: mechanisms.bounded_sum(x, summarize, bound))
        return self._noised(exact, bound, share)

    def most_values(self) -> int:
        """Returns the most values that one client counts for, in each group if there are any."""
        if self._question.by is None:
            return self._most("max_per_client", "value", lambda: self._poll_sizes(size))
        vote = self._poll_groups(lambda sizes: ops.concatenate([sizes, np.zeros(1)]).max())
        return self._most("max_per_client", "value", vote, where=" in a group")

    def most_different(self, usual: float = math.inf) -> int:
        """Returns the most distinct values that a client counts for. `usual` caps an estimate."""

        def vote() -> tuple[Array, float]:
            return self._poll_sizes(lambda x: size(ops.unique(x)))

        return self._most("max_per_client", "different value", vote, usual)

    def most_groups(self) -> int:
        """Returns the most groups to which one client contributes."""
        return self._most("max_groups", "group", self._poll_groups(size), _USUAL_GROUPS)

    def range(self) -> tuple[float, float]:
        """Returns the range to which values are clipped."""
        low, high = self._question.range or self._estimated_range()
        origin = "" if self._question.range else ", as estimated; `range` sets it"
        self.privacy["range"] = [low, high]
        self.notes.append(f"Values are clipped to [{low:g}, {high:g}]{origin}.")
        return low, high

    def usual_form(self, among: tuple[int, ...]) -> int:
        """Returns the form, among these of `by_rule.FORMS`, that wins the clients' vote.

        If a client has any fraction, its whole numbers count as fractions too.
        """

        def ballot(forms: Value) -> Value:
            has_fraction = (forms == by_rule.FRACTION).any()
            forms = ops.where(has_fraction & (forms == by_rule.WHOLE), by_rule.FRACTION, forms)
            forms = ops.where(forms >= by_rule.UNDECLARED, by_rule.WORD, forms)
            counts = ops.cast(forms[:, None] == np.array(among, np.int32), np.float64).sum(0)
            return counts / ops.maximum(counts.sum(), 1)

        votes, _ = self.noised_sum(self.source.read_as("form"), ballot, 1, self._share_of_a_vote())
        return among[int(np.argmax(votes))]

    def _most(
        self,
        setting: str,
        noun: str,
        vote: Callable[[], tuple[Array, float]],
        usual: float = math.inf,
        where: str = "",
    ) -> int:
        """Returns the question's `setting`, or else an estimate by `vote`, and notes the result."""
        most, origin = getattr(self._question, setting), ""
        if most is None:
            votes, deviation = vote()
            found = _highest(_SIZES, votes / deviation)
            most = int(min(found or 1, usual))
            if found is None:
                _log.warning(
                    "There are too few clients to estimate privately how much each has, so each "
                    "counts for one %s, and a total may be far too low. Give `%s=N`.",
                    *(noun, setting),
                )
            origin = ", as estimated" if found else ", since there are too few to estimate a bound"
            origin += f"; `{setting}` sets it"
        self.privacy[setting] = most
        plural = "s" if most > 1 else ""
        self.notes.append(f"Each client counts for at most {most:,} {noun}{plural}{where}{origin}.")
        return int(most)

    def _poll_sizes(self, measure: Callable[[Value], Value]) -> tuple[Array, float]:
        share = self._share_of_a_vote()
        return self.noised_sum(self.source, lambda x: _vote(_SIZES, measure(x)), 1, share)

    def _poll_groups(self, measure: Callable[[Value], Value]) -> Callable[[], tuple[Array, float]]:
        """Returns a function that holds a vote on `measure` of each client's group sizes."""

        def sizes(keys: Value, values: Value) -> Value:
            keys, values = groups.complete(keys, values)
            return groups.by_key(keys, ops.ones([ops.size(values), 1], np.float64)).rows[:, 0]

        def votes(pairs: Any) -> Any:
            own = federated_map(sizes, pairs)
            return mechanisms.bounded_sum(own, lambda x: _vote(_SIZES, measure(x)), 1)

        return lambda: self._noised(self.source.ask_by_group(votes), 1, self._share_of_a_vote())

    def _estimated_range(self) -> tuple[float, float]:
        def ballot(values: Value) -> Value:
            x = ops.concatenate([ops.cast(values, np.float64), np.zeros(1)])
            is_signed = ops.cast(x.min() < 0, np.float64)
            return ops.concatenate([_vote(_MAGNITUDES, abs(x).max()), is_signed[None] / 2])

        bound, share = math.hypot(1, 1 / 2), self._share_of_a_vote()
        votes, deviation = self.noised_sum(self.source, ballot, bound, share)
        high = _highest(_MAGNITUDES, votes[:-1] / deviation)
        if high is None:
            raise InputError(
                "Too few clients have numbers to estimate their range privately at this epsilon. "
                "Give `range=(LOW, HIGH)`, from what you know without the data."
            )
        return -high if votes[-1] > 2 * deviation else 0.0, high

    def _noised(self, exact: Any, bound: float, share: float) -> tuple[Array, float]:
        deviation = self.spend(share) * bound
        return self._allowance.add_noise(exact, deviation), deviation

    def _share_of_a_vote(self) -> float:
        """Returns the share of the budget for one vote. A larger population needs less."""
        wanted = self.source.clients / (10 * _CLEAR)
        return min(
            max((self._allowance.noise / wanted) ** 2, _LEAST_SHARE), _MOST_SHARE * self.left
        )


def size(x: Value) -> Value:
    return ops.cast(ops.size(x), np.float64)


def _vote(options: Array, x: Value) -> Value:
    """Returns a one-hot vote for the first option that is at least `x`, or zeros if `x` is zero."""
    choice = ops.searchsorted(options[:-1], ops.cast(x, np.float64))
    return ops.cast((np.arange(len(options)) == choice) & (x > 0), np.float64)


def _highest(options: Array, votes: Array) -> float | None:
    """Returns the highest option with clear support, or None if there is no such option.

    `votes` are in standard deviations of their noise. Page's cumulative sum, taken from the top,
    finds the highest stretch of neighbouring options whose votes stand out together.
    """
    evidence, end = 0.0, len(votes)
    for start in reversed(range(len(votes))):
        end = end if evidence > 0 else start + 1
        evidence = max(evidence + votes[start] - 1, 0)
        if evidence > _CLEAR:
            # The top of the stretch may be mere noise, so an option with few votes counts only if
            # the option below it has support too.
            run = votes[start:end]
            is_backed = (run >= _CLEAR / 2) & np.append(False, run[:-1] >= _CLEAR / 2)
            return float(options[start:end][is_backed | (run >= min(run.max(), _CLEAR - 1))][-1])
    return None
