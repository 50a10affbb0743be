"""The driver: submits a run's rounds as jobs, and watches their commits."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from beamfed.data.dataset import build_store
from beamfed.errors import DivergedError, InputError, JobError
from beamfed.rounds.course import MOST_ROUNDS_A_JOB, Course, evaluated
from beamfed.rounds.jobs import RoundJobs
from beamfed.runners import Runner, Watch
from beamfed.runners.failures import TooLongError
from beamfed.runs.directory import Commit, RunDirectory
from beamfed.runs.permit import Permit
from beamfed.workflows.progress import Progress
from beamfed.workflows.setting_up import set_up
from beamfed.workflows.spec import RunSpec
from beamfed.workflows.starting import Setup, start

_ROUNDS_IN_FIRST_JOB = 100
_LEAST_ROUNDS_A_JOB = 10
# A job that is too long for its server is shortened by this factor. The factor is large because
# every failed submission takes time.
_SHORTENING = 8
_START_UP_SHARE = 0.1  # The largest share of a job's time that its start-up should take.
_MOST_PAUSE_SECONDS = 60
_log = logging.getLogger(__name__)
_Result = TypeVar("_Result")


def drive(
    directory: RunDirectory, spec: RunSpec, runner: Runner, progress: Progress | None
) -> None:
    """Runs a claimed run up to the rounds of its spec, starting after its last committed round."""
    permit = Permit.new(directory.path, "driver", spec.rounds)
    setup = _retried(
        lambda: set_up(spec, directory, partial(build_store, runner=runner)), spec.retries
    )
    course, done = start(directory, setup, runner, permit)
    if progress:
        progress.start(done, setup.facts.to_json())
    course.permit.take()
    with course.permit.driving():
        if done == course.rounds:
            course.finish(done)
        else:
            _Driver(course, setup, runner, done, progress if done < spec.rounds else None).run()


def rounds_for_start_up(start_up_seconds: float, seconds_a_round: float) -> int:
    """Returns how many rounds a job needs for its start-up to be a small share of its time."""
    wanted = start_up_seconds * (1 / _START_UP_SHARE - 1) / max(seconds_a_round, 1e-3)
    return min(max(math.ceil(wanted), _LEAST_ROUNDS_A_JOB), MOST_ROUNDS_A_JOB)


class _Driver:
    """Submits one job after another, and follows the commits that the jobs write."""

    def __init__(
        self, course: Course, setup: Setup, runner: Runner, done: int, progress: Progress | None
    ) -> None:
        self._course, self._runner, self._progress = course, runner, progress
        self._spec, self._eval_every = setup.spec, setup.evaluates_every
        self._jobs = RoundJobs(runner, course, setup.spec.about())
        self._done, self._seconds_in_rounds = done, 0.0
        self._last: Commit | None = None
        self._most_a_job = MOST_ROUNDS_A_JOB
        usual = 1 if runner.is_direct else _ROUNDS_IN_FIRST_JOB
        self._rounds_a_job = min(setup.spec.rounds_per_job or usual, MOST_ROUNDS_A_JOB)
        if min(setup.spec.rounds_per_job or 0, course.rounds - done) > MOST_ROUNDS_A_JOB:
            _log.warning("A job holds at most %d rounds.", MOST_ROUNDS_A_JOB)

    def run(self) -> None:
        course = self._course
        while self._done < course.rounds and not course.stops_after(self._done):
            _retried(self._run_job, self._spec.retries, self._after_failure)

    def _run_job(self) -> None:
        course, first = self._course, self._done + 1
        numbers = range(first, min(first + self._rounds_a_job, course.rounds + 1))
        self._check_history()
        is_watched = len(numbers) > 1 or not self._runner.is_direct
        watch = Watch(
            self._catch_up if is_watched else None,
            lambda job: course.permit.record(job=job.to_json()),
        )
        began, self._seconds_in_rounds = time.monotonic(), 0.0
        try:
            self._jobs.run(first, evaluated(numbers, self._eval_every, course.rounds), watch)
        except TooLongError:
            if self._spec.rounds_per_job or len(numbers) == 1:
                raise
            self._rounds_a_job = self._most_a_job = max(len(numbers) // _SHORTENING, 1)
            _log.warning(
                "The job server cannot hold %d rounds in one job, so each now has %d. Give "
                "`rounds_per_job` to avoid the failed first submission.",
                *(len(numbers), self._most_a_job),
            )
            self._catch_up()
            return
        self._catch_up(numbers.stop - 1)
        if self._done < numbers.stop - 1 and not course.stops_after(self._done):
            raise JobError(
                f"The runner reported success, but round {self._done + 1} is not in "
                f"{course.directory.path}. Check that the workers and the driver share that path."
            )
        if numbers and not self._spec.rounds_per_job and not self._runner.is_direct:
            start_up = time.monotonic() - began - self._seconds_in_rounds
            each = self._seconds_in_rounds / len(numbers)
            self._rounds_a_job = min(rounds_for_start_up(start_up, each), self._most_a_job)

    def _after_failure(self) -> bool:
        """Returns whether the failed job committed any round. Raises if the run was cancelled."""
        self._course.permit.check()
        self._catch_up()
        return self._seconds_in_rounds > 0

    def _check_history(self) -> None:
        """Raises if the last commit that this driver saw has been deleted or replaced."""
        if self._last is None:
            return
        directory = self._course.directory
        found = directory.history.read_latest(self._last.round)
        if found is None or found.state_sha256 != self._last.state_sha256:
            self._course.permit.check()
            raise InputError(
                f"The commit of round {self._last.round} in {directory.file('history')} was "
                "deleted or replaced while the run was live. Restore the history to go on."
            )

    def _catch_up(self, last: int | None = None) -> bool:
        """Reads and reports the new commits, up to round `last`. Returns whether there were any."""
        before = self._done
        while self._done != last and (new := self._course.read_commit(self._done + 1)):
            self._done, self._last = new.round, new
            self._seconds_in_rounds += new.seconds
            if self._progress:
                self._progress.advance(new.round, new.shown_metrics)
        return self._done > before


def _retried(
    attempt: Callable[[], _Result], retries: int, got_further: Callable[[], bool] = lambda: False
) -> _Result:
    """Calls `attempt`, and again after a `JobError`, up to `retries` times in a row.

    The count of failures starts over whenever `got_further` says that the attempt made progress.
    """
    failures = 0
    while True:
        try:
            return attempt()
        except DivergedError:
            raise
        except JobError as error:
            failures = 1 if got_further() else failures + 1
            if failures > retries:
                raise
            _log.warning("%s\nSubmitting it again: retry %d of %d.", error, failures, retries)
            time.sleep(min(2 ** (failures - 1) - 1, _MOST_PAUSE_SECONDS))
