"""`status.json`: who may write to a run, and how its last attempt went."""

import dataclasses
import json
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, Literal, get_args

from beamfed.records import conditional, files, ownership
from beamfed.records.locks import has_driver, is_alive
from beamfed.runners import JobRef, job_state
from beamfed.runs.directory import OUTCOME_FILE, RunDirectory, is_run

Status = Literal["running", "finished", "stopped", "diverged", "failed"]
# What takes the run to its end: a driver that watches its jobs, a detached job, or a user's own
# pipeline.
Keeper = Literal["driver", "job", "pipeline"]
# If its runner cannot be asked, a job counts as stopped after this long without a commit.
SILENT_SECONDS = 3600
_MOST_BYTES = 1 << 20
_BY_JOB_STATE: Mapping[str, Status] = {
    "queued": "running",
    "running": "running",
    "failed": "failed",
    "cancelled": "stopped",
    "done": "stopped",  # A job that finishes its run records "finished" itself.
}


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The content of `status.json`. An attempt is one try at taking the run to its end."""

    status: Status = "stopped"
    token: str = ""  # identifies the one attempt that may write
    keeper: Keeper = "driver"
    rounds: int = 0  # the round that the attempt was asked to reach
    job: Mapping[str, Any] | None = None  # the latest job, from `JobRef.to_json`
    host: str = ""
    # The id of a process on `host` that the attempt cannot outlive, or 0 if there is none.
    process: int = 0
    error: str = ""
    by_gate: bool = False  # whether the error is a `GateError`
    started: float = 0.0
    ended: float = 0.0
    seconds_before: float = 0.0  # the time that earlier attempts took

    @classmethod
    def parse(cls, content: bytes) -> "Outcome | None":
        """Returns the outcome in a file's content, or None if it is damaged or not beamfed's."""
        try:
            found = cls(**(saved := json.loads(content)))
        except (TypeError, ValueError):
            return None
        return found if saved.get("status") in get_args(Status) else None

    def encode(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @property
    def job_ref(self) -> JobRef | None:
        return JobRef.from_json(self.job) if self.job else None


def read(run: str) -> Outcome | None:
    found = conditional.read(files.join(run, OUTCOME_FILE))
    return Outcome.parse(found.content) if found else None


def status_of(run: str, beam_flags: Sequence[str] = ()) -> Status:
    """Returns the run's status.

    A killed job or driver leaves `running` in the file, so we check whether it is still alive.
    """
    if (found := read(run)) is None:
        # Release 1 recorded no outcome, and wrote the model when it finished.
        has_model = files.exists(files.join(run, "model.npz"))
        return "finished" if has_model else "running" if has_driver(run) else "stopped"
    if found.status not in ("running", "failed"):
        return found.status
    status = _checked(run, found, beam_flags)
    # If the file has changed meanwhile, the attempt may have just ended, so we look again.
    return status if read(run) == found else status_of(run, beam_flags)


def _checked(run: str, found: Outcome, beam_flags: Sequence[str]) -> Status:
    # A worker records its failure even if the runner then retries, so the runner's answer wins.
    if found.keeper == "job" and (job := found.job_ref):
        told = _BY_JOB_STATE.get(job_state(job, beam_flags))
        if told:
            return told
    if found.status == "failed":
        return "failed"
    if found.keeper == "driver":
        is_running = has_driver(run)
    elif found.process and found.host == socket.gethostname():
        is_running = is_alive(found.process)
    else:
        is_running = time.time() - last_progress(run, found) < SILENT_SECONDS
    return "running" if is_running else "stopped"


def last_progress(run: str, found: Outcome) -> float:
    """Returns the time of the attempt's last commit, or of its start if it has made none."""
    if not is_run(run):
        return found.started
    history = RunDirectory(run).history
    _, last = history.read(range(0))
    return max(found.started, history.read_span(range(last, last + 1))[0].wall_time)


def seconds_taken(run: str, found: Outcome | None) -> float:
    """Returns the seconds that all attempts took, including partitioning and starting jobs."""
    if found is None or not found.started:
        return 0.0
    return found.seconds_before + (found.ended or last_progress(run, found)) - found.started


def check_replaceable(run: str) -> None:
    """Refuses a `status.json` that beamfed did not write.

    Release 1 wrote no such file, so in one of its runs the file may be the user's.
    """

    def is_ours(stream: IO[bytes]) -> bool:
        return Outcome.parse(stream.read(_MOST_BYTES)) is not None

    ownership.check_file(files.join(run, OUTCOME_FILE), "a run's status", is_ours)
