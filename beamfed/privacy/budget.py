"""A budget file, to which any number of runs, evaluations and answers are charged.

A user chooses later work after seeing earlier answers, and composing privacy loss distributions is
not known to be valid then. Gaussian differential privacy does compose in that case (Smith and
Thakurta, 2022). So each use is charged as a Gaussian mechanism, plus a small delta for what that
mechanism does not cover.
"""

import dataclasses
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from beamfed.errors import InputError, check_format_version, check_positive
from beamfed.privacy.accounting import Phase, epsilon_of, gaussian_noise_for
from beamfed.privacy.settings import check_delta
from beamfed.records import conditional, files

FORMAT_VERSION = 1
USUAL_DELTA = 1e-6
_MARK = "beamfed_budget"
_MOST_BYTES = 1 << 28
# This share of the budget's delta is reserved for the uses' small deltas. The split must be fixed
# in advance.
_RESERVE = 0.1
# This many uses together get half of the reserve, and all later uses share the other half.
_FIRST_ALLOWANCES = 10
_ROUNDING = 1 + 1e-9
_log = logging.getLogger(__name__)


class Cost(NamedTuple):
    """What one use is charged. The costs of several uses add up, field by field."""

    mu_squared: float  # One over the square of a Gaussian mechanism's noise multiplier.
    delta: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Use:
    """One entry of a budget file."""

    id: str  # The same for every attempt at one piece of work, so that it is charged once.
    what: str  # The work, in words.
    unit: str  # How the work defined a client, from `Unit.describe`.
    mu_squared: float = 0.0
    delta: float = 0.0
    rounds: int = 0  # For a run: how many rounds this use and its earlier uses have paid for.
    time: int = 0


@dataclass(frozen=True)
class Budget:
    """The content of a budget file at the time when it was read."""

    path: str
    epsilon: float
    delta: float
    uses: tuple[Use, ...] = ()

    @property
    def spent(self) -> float:
        """The epsilon of all uses together."""
        return self.epsilon_of(self._mu_squared)

    @property
    def left(self) -> float:
        """The largest epsilon that one more use may have."""
        return self.epsilon_of(max(self.mu_squared_for(self.epsilon) - self._mu_squared, 0))

    @property
    def room(self) -> float:
        """`left`, rounded down for messages."""
        return int(self.left * 999) / 1000

    @property
    def allowance(self) -> float:
        """The small delta that the next use may take. It shrinks, so the reserve never runs out."""
        taken = [use.delta for use in self.uses if use.delta]
        return (self.delta * _RESERVE - sum(taken)) / (len(taken) + _FIRST_ALLOWANCES + 1)

    def epsilon_of(self, mu_squared: float) -> float:
        """Returns the epsilon that this budget counts for a cost of `mu_squared`."""
        phases = [Phase(mu_squared**-0.5)] if mu_squared else []
        return epsilon_of(phases, self.delta * (1 - _RESERVE))

    def mu_squared_for(self, epsilon: float) -> float:
        """Returns the cost that this budget counts as `epsilon`: the inverse of `epsilon_of`."""
        return gaussian_noise_for(epsilon, self.delta * (1 - _RESERVE)) ** -2

    def check(self, cost: Cost, what: str) -> None:
        """Raises an InputError if the budget cannot pay `cost`. `what` names the work."""
        total = self._mu_squared + cost.mu_squared
        if total > self.mu_squared_for(self.epsilon) * _ROUNDING:
            raise InputError(
                f"The budget {self.path} has spent epsilon {self.spent:.4g} of {self.epsilon:g}, "
                f"and {what} would bring that to {self.epsilon_of(total):.4g}. "
                + (f"There is room for `epsilon={self.room}`." if self.room else "It is used up.")
            )
        if cost.delta + sum(use.delta for use in self.uses) > self.delta * _RESERVE:
            raise InputError(f"The budget {self.path} has too little delta left. Try again.")

    def summary(self) -> dict[str, Any]:
        """Returns the budget's figures and its uses, as `beamfed inspect` prints them.

        `epsilon` is what has been spent in all. A use's `epsilon` is what it would spend alone.
        """
        uses = [
            {
                "what": use.what,
                "epsilon": self.epsilon_of(use.mu_squared),
                "clients": use.unit,
                "time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(use.time)),
            }
            for use in self.uses
        ]
        totals = {"epsilon": self.spent, "budget": self.epsilon, "delta": self.delta}
        return {**totals, "left": self.left, "uses": uses}

    @property
    def _mu_squared(self) -> float:
        return sum(use.mu_squared for use in self.uses)


def budget(path: files.PathLike, *, epsilon: float, delta: float = USUAL_DELTA) -> Budget:
    """Creates a privacy budget file, to which runs and answers can be charged, and returns it.

    If the file exists with the same epsilon and delta, it is left as it is. A budget cannot be
    changed, so other figures are an error.

    Args:
      path: Where to keep the file, on a disk or in a bucket.
      epsilon: The most that all uses together may spend.
      delta: The delta of all uses together.
    """
    check_positive("`epsilon`", epsilon)
    check_delta(delta)
    new = Budget(files.absolute(path), float(epsilon), float(delta))
    # If the accountant is not installed, this fails before the file is made.
    new.mu_squared_for(epsilon)
    if not files.list_names(new.path) and conditional.create(new.path, _encoded(new)):
        return new
    if not is_budget(new.path):
        raise InputError(f"{path} exists, and is not a budget. Choose another name.")
    found = open_budget(new.path)
    if (found.epsilon, found.delta) != (new.epsilon, new.delta):
        raise InputError(
            f"{path} is already a budget of epsilon {found.epsilon:g} and delta {found.delta:g}, "
            "and a budget cannot be changed. Choose another name."
        )
    return found


def is_budget(path: files.PathLike) -> bool:
    """Returns whether `path` is a file that begins as a budget file does."""
    if files.list_names(path := files.absolute(path)) or not files.exists(path):
        return False
    with files.open_read(path) as stream:
        return _MARK.encode() in stream.read(64)


def open_budget(path: files.PathLike) -> Budget:
    """Reads a budget file that `bf.budget` created.

    The result has `spent`, the epsilon of all uses so far, and `left`, the largest epsilon that one
    more use may have. Its `summary()` also lists the uses.
    """
    return _read(files.absolute(path))[0]


def charge(path: str, use: Use, cost_after: Callable[[int], Cost]) -> Budget:
    """Records a use and returns the new budget, or raises an InputError if it would overspend.

    A use that is already recorded costs nothing more. `cost_after` computes the cost from the
    number of rounds that earlier uses with the same id have paid for.
    """
    while True:
        before, version = _read(path)
        paid = [other.rounds for other in before.uses if other.id == use.id]
        if paid and max(paid) >= use.rounds:
            return before
        cost = cost_after(max(paid, default=0))
        before.check(cost, use.what)
        new = dataclasses.replace(use, **cost._asdict(), time=int(time.time()))
        after = dataclasses.replace(before, uses=(*before.uses, new))
        if conditional.replace(path, _encoded(after), version, shared=True):
            _warn_of_other_clients(before, use)
            return after


def _warn_of_other_clients(before: Budget, use: Use) -> None:
    if before.uses and use.unit not in {other.unit for other in before.uses}:
        _log.warning(
            "The budget %s was first used for the clients of %s, and now for those of %s. Its "
            "total holds only if these are the same.",
            *(before.path, before.uses[0].unit, use.unit),
        )


def _read(path: str) -> tuple[Budget, conditional.Versioned]:
    found = conditional.read(path) if is_budget(path) and files.size(path) < _MOST_BYTES else None
    if found is None:
        raise InputError(f"{path} is not a budget. Make one with `beamfed budget`.")
    try:
        saved = json.loads(found.content)
        check_format_version(f"The budget {path}", saved[_MARK], FORMAT_VERSION)
        uses = tuple(Use(**use) for use in saved["uses"])
        opened = Budget(path, float(saved["epsilon"]), float(saved["delta"]), uses)
        is_sound = all(use.mu_squared >= 0 and use.delta >= 0 for use in uses)
        if is_sound and opened.epsilon > 0 and 0 < opened.delta < 1:
            return opened, found
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeDecodeError):
        pass
    raise InputError(f"The budget {path} is damaged. Restore it from a copy.")


def _encoded(found: Budget) -> bytes:
    uses = list(map(dataclasses.asdict, found.uses))
    saved = {_MARK: FORMAT_VERSION, "epsilon": found.epsilon, "delta": found.delta, "uses": uses}
    return json.dumps(saved, indent=1).encode() + b"\n"
