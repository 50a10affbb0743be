"""Carries one clear message from a failed worker to the driver.

Runners wrap a worker's exception in tracebacks of their own, or pass on only its text. So the
message travels inside that text, in an envelope: `beamfed-<kind>-<message in hex>-end`. The
envelope survives any quoting.
"""

import contextlib
import errno
import logging
import re
from collections.abc import Iterator

from beamfed.errors import DivergedError, GateError, InputError, JobError


class RunnerError(JobError):
    """The runner, a worker or a service failed. The same job may succeed if it is run again."""


class TooLongError(JobError):
    """The job server walks a job by recursion, and this one has too many steps for its stack."""


_KINDS: dict[str, type[Exception]] = {
    "input": InputError,
    "gate": GateError,
    "diverged": DivergedError,
    "runner": RunnerError,
    "job": JobError,
}
_ENVELOPE = re.compile(rf"beamfed-({'|'.join(_KINDS)})-([0-9a-f]+)-end")
_STACK_LINE = re.compile(r"\s|Traceback|During handling|The above exception|[\"'>)]*$")
# The loggers to which Beam writes a worker's traceback, before it raises the same error.
_LOGGERS = ("", "apache_beam.runners.common", "apache_beam.runners.worker.sdk_worker")
_LASTING = (
    FileNotFoundError,
    FileExistsError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)
# Flink walks a job's graph by recursion, and Java's default stack overflows at 200 rounds.
JAVA_STACK = "-Xss16m"
_FULL_DISK = "Free some space, and run the same command again."


@contextlib.contextmanager
def located(where: str = "") -> Iterator[None]:
    """Turns any error of worker code into one of ours, with the text `<where>: <message>`."""
    try:
        yield
    except Exception as error:
        if _ENVELOPE.search(str(error)):
            raise
        usual = RunnerError if _is_transient(error) else JobError
        kind = next((kind for kind in _KINDS.values() if isinstance(error, kind)), usual)
        raise kind(": ".join(filter(None, [where, describe(error)]))) from error


@contextlib.contextmanager
def reporting(where: str = "") -> Iterator[None]:
    """Works like `located`, and also puts the message in an envelope for the driver to open."""
    try:
        with located(where):
            yield
    except (GateError, InputError, JobError) as error:
        if _ENVELOPE.search(str(error)):
            raise
        name = next(name for name, kind in _KINDS.items() if isinstance(error, kind))
        sealed = str(error).encode(errors="replace").hex()
        raise RuntimeError(f"{error} [beamfed-{name}-{sealed}-end]") from error


def _is_transient(error: Exception) -> bool:
    """Returns whether this is an I/O error that a retry may avoid, such as a lost connection."""
    if not isinstance(error, OSError) or isinstance(error, _LASTING):
        return False
    return error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENAMETOOLONG)


def describe(error: BaseException) -> str:
    """Returns the error as a message for a user, without Python's error number."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error) or type(error).__name__
    cause = ": ".join(str(part) for part in (error.filename, error.strerror.rstrip(".")) if part)
    return f"{cause}. {_FULL_DISK}" if error.errno in (errno.ENOSPC, errno.EDQUOT) else f"{cause}."


def explain(error: Exception, on_runner: bool = False) -> BaseException:
    """Returns the error that the driver should raise for a pipeline that failed with `error`.

    `on_runner` says that the job had reached a runner, where another try may succeed.
    """
    text = str(error)
    if text.startswith("KeyboardInterrupt"):
        return KeyboardInterrupt()  # Beam treated Ctrl-C as a failure of the running step.
    if found := _ENVELOPE.search(text):
        return _KINDS[found[1]](bytes.fromhex(found[2]).decode())
    if isinstance(error, GateError | InputError | JobError):
        return error
    if missing := re.search(r"No module named \W*([\w.]+)", text):
        return JobError(f"The workers cannot import {missing[1]}. Install it where they run.")
    if on_runner and re.search("java.lang.StackOverflowError|RecursionError", text):
        return TooLongError(
            "The job has too many rounds for the job server's stack. Give a lower "
            f"`rounds_per_job`, such as 10, or start a server in Java with {JAVA_STACK}."
        )
    if callable(details := getattr(error, "details", None)):  # an error from gRPC
        return RunnerError(
            f"The job server was lost or refused the job: {details()}. "
            "Check it, and run the same command again."
        )
    lines = [line for line in text.splitlines() if not _STACK_LINE.match(line)]
    return (RunnerError if on_runner else JobError)(
        f"The Beam job failed: {lines[-1].rstrip('.') if lines else type(error).__name__}. "
        "Run the same command again to go on, with BEAMFED_DEBUG=1 to see Beam's log."
    )


@contextlib.contextmanager
def told_once() -> Iterator[None]:
    """Keeps Beam from logging the errors that the driver is about to raise anyway."""

    def is_news(record: logging.LogRecord) -> bool:
        if record.levelno < logging.ERROR:
            return True
        error = record.exc_info[1] if record.exc_info else None
        told = _ENVELOPE.search(f"{record.msg} {record.args} {error}")
        return not told and not isinstance(error, KeyboardInterrupt)

    for name in _LOGGERS:
        logging.getLogger(name).addFilter(is_news)
    try:
        yield
    finally:
        for name in _LOGGERS:
            logging.getLogger(name).removeFilter(is_news)
