"""Clients of unequal speed, on a simulated clock. No result depends on real time."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from beamfed.errors import InputError, check_count, check_not_negative, check_positive
from beamfed.graph import ops
from beamfed.graph.core import Value
from beamfed.learning.client_parts.attacks import key_of
from beamfed.learning.client_parts.chain import (
    ClientPart,
    Rest,
    Setting,
    Taken,
    Turn,
    is_counted,
    with_update,
)
from beamfed.learning.task import Weights

SECONDS_A_ROW = 0.01  # For a client of median speed.
USUAL_SPREAD = 1.0
USUAL_STALENESS = 16
_COHORTS_AT_ONCE = 4
_MOST_VERSIONS = 256


class _Timed(ClientPart):
    name: ClassVar[str] = "time"
    place: ClassVar[int] = 2
    not_private: ClassVar[str] = "the simulated clock follows the clients' sizes with no noise"
    spread: float

    def seconds(self, setting: Setting, turn: Turn) -> Value:
        """Returns how long the client's turn takes, in simulated seconds."""
        draw = ops.random_normal(key_of(turn.client, setting.seed, "speed"), (), np.float64)
        rows = ops.cast(turn.local.rows_trained(turn.rows), np.float64)
        return SECONDS_A_ROW * rows * ops.exp(self.spread * draw)


@dataclass(frozen=True)
class Speeds(_Timed):
    """Synchronous rounds, which wait for the slowest client or until the deadline."""

    spread: float
    deadline: float | None

    title: ClassVar[str] = "rounds that wait for their clients"

    def init(self, setting: Setting) -> Any:
        return np.float64(0)

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        seconds = self.seconds(setting, turn)
        if self.deadline is None:
            return Taken(rest(turn), maxima={"seconds": seconds})
        is_late = seconds > self.deadline
        found = rest(replace(turn, local=replace(turn.local, is_late=is_late)))
        waited = ops.minimum(seconds, self.deadline)
        return Taken(found, sums={"late": ops.cast(is_late, np.int64)}, maxima={"seconds": waited})

    def update(
        self, setting: Setting, shared: Any, totals: Any, weights: Weights
    ) -> tuple[Any, dict[str, Value]]:
        others = dict(totals)
        clock = shared + ops.maximum(others.pop("seconds"), 0)
        return clock, {"clock": clock, **others}


@dataclass(frozen=True)
class Buffered(_Timed):
    """FedBuff (Nguyen et al., 2022). A round's cohort is the clients that fill the buffer.

    The server keeps its recent versions of the weights, newest first, with the time at which each
    was replaced. A client arrives at a random moment of the round, and has trained from the version
    that was current when it began.
    """

    spread: float
    concurrency: int | None
    versions: int

    title: ClassVar[str] = "FedBuff's buffer"
    counts_clients_equally: ClassVar[bool] = True

    def init(self, setting: Setting) -> Any:
        old = {n: np.zeros((self.versions, *w.shape), w.dtype) for n, w in setting.shared.items()}
        replaced_at = np.full(self.versions, np.finfo(np.float64).min)  # no such version yet
        return {
            "old": old,
            "replaced_at": replaced_at,
            "clock": np.float64(0),
            "lasted": np.float64(0),
        }

    def take(self, setting: Setting, turn: Turn, shared: Any, mine: Any, rest: Rest) -> Taken:
        seconds = self.seconds(setting, turn)
        within = ops.random_uniform(ops.random_key("arrival"), (), np.float64)
        began = shared["clock"] + within * shared["lasted"] - seconds
        staleness = ops.cast(shared["replaced_at"] > began, np.int32).sum()
        stale = {
            name: ops.where(
                staleness > 0, ops.take(old, ops.maximum(staleness - 1, 0), 0), turn.weights[name]
            )
            for name, old in shared["old"].items()
        }
        found = rest(replace(turn, weights={**turn.weights, **stale}))
        factor = 1 / ops.sqrt(1 + ops.cast(staleness, np.float32))
        counted = ops.cast(is_counted(found), np.float64)
        sums = {"seconds": seconds, "staleness": staleness * counted, "clients": counted}
        return Taken(with_update(found, lambda x: x * factor), sums=sums)

    def update(
        self, setting: Setting, shared: Any, totals: Any, weights: Weights
    ) -> tuple[Any, dict[str, Value]]:
        # The cohort's work is divided among the clients that train at the same time.
        lasted = totals["seconds"] / self._at_once(setting)
        clock = shared["clock"] + lasted

        def pushed(newest: Value, older: Value) -> Value:
            return ops.concatenate([newest[None], older[:-1]])

        new = {
            "old": {name: pushed(weights[name], old) for name, old in shared["old"].items()},
            "replaced_at": pushed(clock, shared["replaced_at"]),
            "clock": clock,
            "lasted": lasted,
        }
        staleness = totals["staleness"] / ops.maximum(totals["clients"], 1)
        return new, {"clock": clock, "staleness": staleness}

    def _at_once(self, setting: Setting) -> float:
        population, cohort = setting.scale
        if self.concurrency is None:
            return min(_COHORTS_AT_ONCE * cohort, population)
        if self.concurrency > population:
            raise InputError(
                f"`concurrency={self.concurrency}` is more than the population of {population:,}."
            )
        return self.concurrency


def speeds(*, speed_spread: float = USUAL_SPREAD, deadline: float | None = None) -> ClientPart:
    """Returns a client part that gives each client a speed, and the run a simulated clock.

    A client takes 0.01 seconds for each row that it trains on, times a log-normal factor of its
    own. A round waits for its slowest client.

    Args:
      speed_spread: The standard deviation of the factor's logarithm.
      deadline: A client that would take more than this many seconds is left out of the round.
    """
    check_not_negative("`speed_spread`", speed_spread)
    if deadline is not None:
        check_positive("`deadline`", deadline)
    return Speeds(float(speed_spread), deadline and float(deadline))


def buffered(
    *,
    speed_spread: float = USUAL_SPREAD,
    concurrency: int | None = None,
    max_staleness: int = USUAL_STALENESS,
) -> ClientPart:
    """Returns a client part for FedBuff, whose server steps whenever a cohort has arrived.

    An update that was trained from weights t versions old is multiplied by `1 / sqrt(1 + t)`.

    Args:
      speed_spread: How much the clients' speeds differ, as in `speeds`.
      concurrency: How many clients train at once. The default is four times the cohort, or the
        whole population if that is smaller.
      max_staleness: How many old versions of the weights the server keeps. A client that is slower
        still trains from the oldest.
    """
    check_not_negative("`speed_spread`", speed_spread)
    if concurrency is not None:
        check_count("`concurrency`", concurrency, 1)
    check_count("`max_staleness`", max_staleness, 1, _MOST_VERSIONS)
    return Buffered(float(speed_spread), concurrency, int(max_staleness))
