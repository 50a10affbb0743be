"""Reports on a run, waits for it or cancels it, from any process."""

import time
from collections.abc import Sequence
from typing import Any

from beamfed.errors import DivergedError, GateError, InputError, JobError
from beamfed.records.locks import has_driver
from beamfed.runners import cancel_job, job_error
from beamfed.runs import outcome, permit
from beamfed.runs.directory import RunDirectory, is_run
from beamfed.runs.outcome import Outcome

_MOST_PAUSE_SECONDS = 10


def report(run: str, beam_flags: Sequence[str] = ()) -> dict[str, Any]:
    """Returns a run's status and progress as JSON. It reads no state, so it is always quick."""
    _check_begun(run)
    status = outcome.status_of(run, beam_flags)
    found = outcome.read(run) or Outcome()
    done = RunDirectory(run).history.read(range(0))[1] if is_run(run) else 0
    told: dict[str, Any] = {"status": status, "round": done, "rounds": max(found.rounds, done)}
    if found.job:
        told["job"] = found.job["id"]
    if status in ("failed", "diverged") and (cause := _cause(found, beam_flags)):
        told["cause"] = cause
    return told


def wait(run: str, beam_flags: Sequence[str] = ()) -> None:
    """Returns once the run has finished, and raises `JobError` if it ends in any other way."""
    pause = 0.2
    while (told := report(run, beam_flags))["status"] == "running":
        time.sleep(pause := min(1.2 * pause, _MOST_PAUSE_SECONDS))
    if told["status"] == "finished":
        return
    place = f"after round {told['round']:,} of {told['rounds']:,}"
    cause = told.get("cause", "Run the command that started it again to go on.")
    if told["status"] == "failed" and (outcome.read(run) or Outcome()).by_gate:
        raise GateError(cause, {"status": "failed"})
    kind = DivergedError if told["status"] == "diverged" else JobError
    error = kind(f"The run {run} has {told['status']} {place}. {cause}")
    error.run = run
    raise error


def cancel(run: str, beam_flags: Sequence[str] = ()) -> bool:
    """Cancels the run, and returns whether its job is known to have ended.

    A job that is still running has lost its permit, and stops at its next round.
    """
    _check_begun(run)
    found = outcome.read(run)
    if has_driver(run) and (found is None or found.ended):
        raise InputError(
            f"The driver of {run} is still preparing its data. Interrupt that command, or cancel "
            "the run when its rounds have begun."
        )
    was_running = outcome.status_of(run, beam_flags) == "running"
    if found is None or found.status in ("finished", "diverged"):
        return True
    if was_running or found.status == "running":
        permit.revoke(run)
    job = found.job_ref
    return cancel_job(job, beam_flags) if job else not was_running


def _check_begun(run: str) -> None:
    if not (is_run(run) or outcome.read(run) or has_driver(run)):
        raise InputError(f"{run} is not a run. Make one with `beamfed train`.")


def _cause(found: Outcome, beam_flags: Sequence[str]) -> str:
    if found.error or not found.job_ref:
        return found.error
    return str(job_error(found.job_ref, beam_flags))
