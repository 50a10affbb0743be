"""A run's course: everything that a job needs to take the run to its end without a driver."""

import functools
import math
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass

from beamfed.errors import InputError
from beamfed.rounds.stages import Stage, Ticket
from beamfed.runners.sealing import seal
from beamfed.runs import submitted
from beamfed.runs.best import Choice, Standing
from beamfed.runs.directory import KEPT_STATES, Commit, RunDirectory
from beamfed.runs.history import SINGLE_ROUNDS, History
from beamfed.runs.permit import Permit

# Runners walk a pipeline's graph by recursion, and Dataflow limits the graph's size.
MOST_ROUNDS_A_JOB = 250
_TIDY_SECONDS = 5
_MOST_UNTIDIED_ROUNDS = 256


@dataclass(frozen=True, kw_only=True)
class Course:
    """A planned run, with the steps that begin a round, commit it and finish the run."""

    permit: Permit
    stages: tuple[Stage, ...]  # the round itself, and then any test, and any validation
    rounds: int
    check: Callable[[Commit, History], None]  # sees each commit, and may raise to stop the run
    on_finish: Callable[[Permit], None]  # called when every round is committed; it may raise too
    choice: Choice | None = None

    @property
    def directory(self) -> RunDirectory:
        return self.stages[0].directory

    @property
    def modules(self) -> set[str]:
        """The modules that define the user's ops. The rest of the user's code is in the plan."""
        return {module for stage in self.stages for module in stage.modules}

    def sealed(self, for_other_processes: bool) -> bytes:
        return seal(self, self.modules if for_other_processes else None)

    def read_commit(self, number: int) -> Commit | None:
        history = self.directory.history
        found = history.read_latest(number)
        if not found and number <= self.rounds - SINGLE_ROUNDS and history.in_block(number):
            (found,) = history.read_span(range(number, number + 1))
        return found

    def enter(self, ticket: Ticket) -> Ticket:
        """Begins a round. If a restarted job committed it before, the ticket says to skip it."""
        self.permit.confirm_running()
        if self.stops_after(ticket.round - 1):
            return Ticket(ticket.round, ticket.course, is_committed=True, is_past_end=True)
        is_committed = self.read_commit(ticket.round) is not None
        return Ticket(ticket.round, ticket.course, is_committed)

    def stops_after(self, number: int) -> bool:
        """Returns whether the run stops early after this round, for lack of improvement."""
        choice = self.choice
        return bool(choice and choice.patience and choice.stops(self._standing(number)))

    def commit(self, ticket: Ticket) -> Commit:
        """Writes the round's commit and events, and from time to time prunes old files."""
        directory, seconds, metrics = self.directory, time.time() - ticket.started, ticket.metrics
        if self.choice:
            standing = self.choice.after(self._standing(ticket.round - 1), ticket.round, metrics)
            metrics = metrics | standing.to_metrics()
        commit = Commit(ticket.round, ticket.state_sha256, seconds, metrics)
        self.permit.check()
        if directory.history.append(commit):
            directory.events.update(commit, self.permit.check)
        # Pruning lags by a few seconds, so that a reader of a live run can open the state it chose.
        interval = _rounds_between_tidying(seconds)
        if commit.round % interval == 0:
            self._tidy(commit.round - interval + 1)
        return commit

    def finish(self, number: int) -> None:
        """Ends the run after this round: prunes it, calls `on_finish` and records the status."""
        self.permit.check()
        self._tidy(number)
        (last,) = self.directory.history.read_span(range(number, number + 1))
        self.directory.events.update(last, self.permit.check, whole=True)
        self.on_finish(self.permit)
        self.permit.end("finished")
        submitted.clear(self.permit)

    def prune(self, latest: int) -> None:
        best = self._standing(latest).round
        if best and self.choice and self.choice.needs_client_states:
            # The best round's clients' states are in files that pruning later rounds would delete.
            latest = min(latest, best + KEPT_STATES - 1)
        self.directory.prune_states(latest, best)

    def _standing(self, number: int) -> Standing:
        if not (self.choice and number):
            return Standing()
        commit = self.read_commit(number)
        if commit is None or not commit.state_sha256:
            self.permit.check()
            raise InputError(
                f"The commit of round {number} in {self.directory.file('history')} is lost, and "
                "it recorded the best round so far. Restore the history from a copy to go on."
            )
        return Standing.of(commit.metrics)

    def _tidy(self, latest: int) -> None:
        self.prune(latest)
        self.directory.history.compact(latest)
        self.directory.sync()


def course_of(ticket: Ticket) -> Course:
    return _opened(ticket.course)


def evaluated(numbers: range, every: int, last: int) -> tuple[bool, ...]:
    """Returns, for each of these rounds, whether it is evaluated."""
    return tuple(bool(every) and (n % every == 0 or n == last) for n in numbers)


@functools.lru_cache(maxsize=8)
def _opened(sealed: bytes) -> Course:
    course: Course = pickle.loads(sealed)
    return course


def _rounds_between_tidying(seconds_a_round: float) -> int:
    """Returns a power of two, so that rounds of unequal duration still agree on when to tidy."""
    rounds = min(_TIDY_SECONDS / max(seconds_a_round, 1e-3), _MOST_UNTIDIED_ROUNDS)
    return 1 << int(math.log2(max(rounds, 1)))
