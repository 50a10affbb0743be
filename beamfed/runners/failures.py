"""One message from a failed worker to the driver.

Runners wrap a worker's exception in tracebacks of their own, or pass on only its text. So the
message travels inside the text, in an envelope that survives any quoting.
"""

import contextlib
import re
from collections.abc import Iterator

from beamfed.errors import InputError, JobError

_ENVELOPE = re.compile(r"beamfed-(input|job)-([0-9a-f]+)-end")


@contextlib.contextmanager
def reporting(where: str = "") -> Iterator[None]:
    """Wraps worker code, so that the driver gets its error as `<where>: <message>`."""
    try:
        yield
    except Exception as error:
        if _ENVELOPE.search(str(error)):
            raise
        message = ": ".join(filter(None, [where, str(error) or type(error).__name__]))
        kind = "input" if isinstance(error, InputError) else "job"
        sealed = message.encode(errors="replace").hex()
        raise RuntimeError(f"{message} [beamfed-{kind}-{sealed}-end]") from error


def explain(error: Exception) -> Exception:
    """The driver's error for a pipeline that failed with this one."""
    if found := _ENVELOPE.search(str(error)):
        message = bytes.fromhex(found[2]).decode()
        return InputError(message) if found[1] == "input" else JobError(message)
    if isinstance(error, InputError | JobError):
        return error
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return JobError(f"The Beam job failed: {lines[-1]}")
