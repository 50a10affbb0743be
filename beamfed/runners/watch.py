"""What the driver does while a job runs."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from beamfed.runners.reference import JobRef

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Watch:
    """The driver's callbacks for a running job.

    `advanced` is called from time to time, and returns whether the job has made progress since the
    last call. `submitted` is called once the runner has the job.
    """

    advanced: Callable[[], bool] | None = None
    submitted: Callable[[JobRef], None] = lambda job: None

    def has_advanced(self) -> bool:
        """Calls `advanced`. An I/O error there says nothing about the job, so it is not raised."""
        try:
            return self.advanced is not None and self.advanced()
        except OSError as error:
            _log.debug("The job's progress could not be read: %s", error)
            return False


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `action` every so many seconds on another thread, until the block ends.

    If a call raises, the calls stop, and its error is raised when the block ends.
    """
    ended, errors = threading.Event(), list[Exception]()

    def repeat() -> None:
        try:
            while not ended.wait(seconds):
                action()
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=repeat, name="beamfed-watch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
    if errors:
        raise errors[0]
