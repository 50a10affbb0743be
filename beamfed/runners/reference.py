"""The reference to a submitted job, and the interface for asking a runner about it."""

import dataclasses
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Protocol, TypeVar

JobState = Literal["queued", "running", "done", "failed", "cancelled", "unknown"]
ENDED: tuple[JobState, ...] = ("done", "failed", "cancelled")
REQUEST_SECONDS = 15

_Result = TypeVar("_Result")


@dataclasses.dataclass(frozen=True)
class JobRef:
    """All that another process needs to ask about a job. It holds no credentials."""

    id: str  # the runner's own
    runner: str = ""  # whom to ask: "process", "flink", "dataflow", "prism" or "portable"
    name: str = ""
    endpoint: str = ""  # Flink's REST address, a job server's, or the folder of a local process
    project: str = ""
    region: str = ""
    host: str = ""
    process: int = 0

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if value or name == "id"}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "JobRef":
        known = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in fields.items() if name in known})


class Tracker(Protocol):
    """Asks one kind of runner about one job. Any method may raise if the runner is unreachable."""

    def state(self) -> JobState: ...

    def failure(self) -> str:
        """Returns the text of the error that ended the job, if the runner still has it."""

    def ask_to_stop(self) -> bool:
        """Asks the runner to cancel the job. Returns whether `state` will show the stop."""


def in_background(call: Callable[[], _Result]) -> Future[_Result]:
    """Runs a call that may block for ever on a daemon thread, which the caller can abandon."""
    outcome: Future[_Result] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="beamfed-job", daemon=True).start()
    return outcome
