"""The permit to write to a run, which one attempt holds at a time.

A runner may keep running a job that it reports as cancelled. So every job checks its permit as it
goes, and stops once the run is cancelled, deleted or taken over. A worker can pause between a check
and its write; the file names in `names.py` make that late write harmless.
"""

import contextlib
import dataclasses
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from beamfed.errors import DivergedError, GateError, JobError
from beamfed.records import conditional, files
from beamfed.runners.failures import describe, located, reporting
from beamfed.runs import outcome
from beamfed.runs.directory import OUTCOME_FILE
from beamfed.runs.outcome import Keeper, Outcome, Status

_MOST_ERROR_CHARACTERS = 2000


class RevokedError(JobError):
    """The attempt has lost its permit."""


def _new_token() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Permit:
    """One attempt's right to write. It is held while `status.json` has the attempt's token."""

    run: str
    keeper: Keeper
    first: Outcome  # what is recorded when the permit is taken
    replaces: str = field(repr=False)  # the token that the run had when this attempt was submitted

    @classmethod
    def new(cls, run: str, keeper: Keeper, rounds: int, ends_with_process: bool = True) -> "Permit":
        """Returns a permit that is not taken yet. Nothing is written until `take`."""
        before = outcome.read(run)
        first = Outcome(
            status="running",
            token=_new_token(),
            keeper=keeper,
            rounds=rounds,
            host=socket.gethostname(),
            process=os.getpid() if ends_with_process else 0,
            started=time.time(),
            seconds_before=outcome.seconds_taken(run, before),
        )
        return cls(run, keeper, first, before.token if before else "")

    def with_nothing_to_run(self) -> "Permit":
        """Returns the permit for an attempt that finds all its rounds committed.

        Such an attempt adds nothing to the run's recorded time.
        """
        before = outcome.read(self.run)
        if before and before.token == self.first.token:
            return self  # This attempt committed them, and the runner then restarted it.
        if before and before.status in ("finished", "diverged"):
            return dataclasses.replace(self, first=before)
        untimed = dataclasses.replace(self.first, ended=self.first.started)
        return dataclasses.replace(self, first=untimed)

    def check_free(self) -> None:
        """Raises `RevokedError` unless this attempt holds the permit, or can take it."""
        self._taken(outcome.read(self.run))

    def take(self) -> None:
        """Takes the permit from the previous attempt. A restarted job may call this again."""
        _change(self.run, self._taken)

    def check(self) -> None:
        """Raises `RevokedError` unless this attempt holds the permit."""
        self._held(outcome.read(self.run))

    def confirm_running(self) -> None:
        """Checks the permit, and clears a recorded failure that the runner has since retried."""
        if self._held(outcome.read(self.run)).status == "failed":
            self.record(status="running", error="", ended=0.0)

    def record(self, **changes: Any) -> None:
        _change(self.run, lambda found: dataclasses.replace(self._held(found), **changes))

    def end(self, status: Status, error: str = "", **changes: Any) -> None:
        ended = self.first.ended or time.time()
        self.record(status=status, error=error[:_MOST_ERROR_CHARACTERS], ended=ended, **changes)

    def write(self, path: str, content: bytes) -> None:
        """Replaces a file whose name has no run id, such as the model, if the permit is held."""
        while True:
            before = conditional.read(path)
            # We read before we check, so the version that we replace cannot be a later attempt's.
            self.check()
            if (before and before.content == content) or conditional.replace(path, content, before):
                return

    @contextlib.contextmanager
    def driving(self) -> Iterator[None]:
        """Wraps a driver's work. If it fails, records the cause and revokes its jobs' permit."""
        try:
            yield
        except BaseException as error:
            if isinstance(error, JobError):
                error.run = self.run
            # If the failure cannot be recorded, the run's status will read as stopped.
            with contextlib.suppress(OSError, RevokedError):
                cause = describe(error) if isinstance(error, Exception) else ""
                self.end(_status_after(error), cause, token=_new_token())
            raise

    @contextlib.contextmanager
    def working(self, where: str = "") -> Iterator[None]:
        """Wraps a worker's step.

        An error goes to the driver. If the run has no driver, it is recorded in `status.json`.
        """
        if self.keeper == "driver":
            with reporting(where):
                yield
            return
        try:
            with located(where):
                yield
        except Exception as error:
            with contextlib.suppress(OSError, RevokedError):
                if self._held(outcome.read(self.run)).status != "finished":
                    self.end(_status_after(error), str(error), by_gate=isinstance(error, GateError))
            raise

    def _taken(self, found: Outcome | None) -> Outcome:
        return self.first if (found.token if found else "") == self.replaces else self._held(found)

    def _held(self, found: Outcome | None) -> Outcome:
        if found and found.token == self.first.token:
            return found
        if found is None:
            cause = "was deleted"
        else:
            cause = (
                "was cancelled" if found.status == "stopped" else "was taken over by another job"
            )
        raise RevokedError(f"The run {self.run} {cause}, so this job stops.")


def revoke(run: str) -> None:
    """Revokes the permit from whichever attempt holds it, unless the run finished or diverged."""

    def revoked(found: Outcome | None) -> Outcome | None:
        if found is None or found.status in ("finished", "diverged"):
            return found
        ended = found.ended or outcome.last_progress(run, found)
        return dataclasses.replace(found, status="stopped", token=_new_token(), ended=ended)

    _change(run, revoked)


def _change(run: str, change: Callable[[Outcome | None], Outcome | None]) -> None:
    """Applies `change` to `status.json` by a conditional write, retrying if another write wins."""
    path = files.join(run, OUTCOME_FILE)
    while True:
        before = conditional.read(path)
        found = Outcome.parse(before.content) if before else None
        wanted = change(found)
        if wanted is None or wanted == found or conditional.replace(path, wanted.encode(), before):
            return


def _status_after(error: BaseException) -> Status:
    if isinstance(error, DivergedError):
        return "diverged"
    return "failed" if isinstance(error, Exception) else "stopped"
