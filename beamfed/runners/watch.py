"""What the driver does while a job runs."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Watch:
    """`advanced` is asked now and then whether the job has got further since it was last asked."""

    advanced: Callable[[], bool] | None = None
    submitted: Callable[[str], None] = lambda job: None


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Calls `action` on another thread until the block ends, which raises the error of a call."""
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
