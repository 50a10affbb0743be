"""Asks a runner about a job, or cancels it, from any process.

`flags` are Beam's flags. They are needed only for credentials, which a `JobRef` leaves out.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from beamfed.runners import failures
from beamfed.runners.reference import (
    ENDED,
    REQUEST_SECONDS,
    JobRef,
    JobState,
    Tracker,
    in_background,
)

__all__ = ["JobRef", "JobState", "cancel_job", "job_error", "job_state"]

_STOP_SECONDS = 60
_log = logging.getLogger(__name__)
_Answer = TypeVar("_Answer")


def job_state(ref: JobRef, flags: Sequence[str] = ()) -> JobState:
    """Returns the job's state, or "unknown" if the runner is unreachable or has forgotten it."""
    return _ask(ref, flags, lambda tracker: tracker.state()) or "unknown"


def job_error(ref: JobRef, flags: Sequence[str] = ()) -> BaseException:
    """Returns the error that `Job.run` would have raised, for a job whose state is "failed"."""
    text = _ask(ref, flags, lambda tracker: tracker.failure())
    cause = RuntimeError(text or f"the runner gave no reason for the job {ref.id}")
    return failures.explain(cause, on_runner=True)


def cancel_job(ref: JobRef, flags: Sequence[str] = ()) -> bool:
    """Asks the runner to cancel the job. Returns True only if the job is known to have stopped."""
    deadline, will_show = time.monotonic() + _STOP_SECONDS, None
    for _ in range(3):  # a request may be throttled
        if job_state(ref, flags) in ENDED:
            return True
        will_show = _ask(ref, flags, lambda tracker: tracker.ask_to_stop())
        if will_show is not None or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    pause = 0.1
    while will_show and time.monotonic() < deadline:
        if job_state(ref, flags) in ENDED:
            return True
        time.sleep(pause := min(2 * pause, 3))
    return False


def _ask(
    ref: JobRef, flags: Sequence[str], question: Callable[[Tracker], _Answer]
) -> _Answer | None:
    try:
        return in_background(lambda: question(_tracker(ref, flags))).result(3 * REQUEST_SECONDS)
    except Exception as error:
        _log.debug("The runner did not answer about the job %s: %r", ref.id, error)
        return None


def _tracker(ref: JobRef, flags: Sequence[str]) -> Tracker:
    if ref.runner == "process":
        from beamfed.runners.background import BackgroundJob

        return BackgroundJob(ref)
    if ref.runner == "flink":
        from beamfed.runners.flink import FlinkJob

        return FlinkJob(ref, flags)
    if ref.runner == "dataflow":
        from beamfed.runners.dataflow import DataflowJob

        return DataflowJob(ref, flags)
    if ref.runner in ("portable", "prism") and ref.endpoint:
        from beamfed.runners.job_servers import ServedJob

        return ServedJob(ref)
    raise LookupError("Only the process that submitted this job can reach it.")
