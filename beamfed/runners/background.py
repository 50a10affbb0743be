"""Runs a detached job of the DirectRunner as a background process, in its own session.

The job has a folder in the temporary directory. The process holds a lock on the file `process`
there for as long as it lives, so another process that reuses its id is never mistaken for it. The
process writes its output to `log`, and leaves a file named `done` or `failed`.
"""

import contextlib
import fcntl
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from beamfed.errors import JobError
from beamfed.runners.host import allow_long_pipeline
from beamfed.runners.reference import JobRef, JobState

_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# The job is sent through a pipe, since the flags and the pipeline may hold secrets.
_PROGRAM = """
import pickle, sys
sys.path[:], job = pickle.load(sys.stdin.buffer)
from beamfed.runners.background import serve
serve(*job)
"""


def start(pipeline: bytes, flags: Sequence[str], name: str) -> JobRef:
    """Starts a process that runs `pipeline`, a serialized proto, and returns a reference to it."""
    folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    with (folder / "process").open("w") as held, (folder / "log").open("w") as log:
        fcntl.flock(held, fcntl.LOCK_EX)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | dict.fromkeys(_BLAS_THREADS, "1"),
            pass_fds=[held.fileno()],
            start_new_session=True,
        )
        held.write(str(child.pid))
    threading.Thread(target=child.wait, name="beamfed-reaper", daemon=True).start()
    assert child.stdin is not None
    try:
        with child.stdin:
            pickle.dump((sys.path, (str(folder), pipeline, list(flags))), child.stdin)
    except BrokenPipeError:
        raise JobError(f"The job's process ended as it began. See {folder / 'log'}.") from None
    host = socket.gethostname()
    return JobRef(folder.name, "process", name, str(folder), host=host, process=child.pid)


def serve(folder: str, pipeline: bytes, flags: Sequence[str]) -> None:
    """Runs the job inside the background process, and records how it ended."""
    try:
        _run(pipeline, flags)
    except Exception as error:
        traceback.print_exc()
        Path(folder, "failed").write_text(f"{type(error).__name__}: {error}", errors="replace")
        sys.exit(1)
    Path(folder, "done").touch()


def _run(pipeline: bytes, flags: Sequence[str]) -> None:
    from beamfed.runners.options import parse_flags

    options = parse_flags(flags)
    import apache_beam as beam
    from apache_beam.portability import common_urns
    from apache_beam.portability.api import beam_runner_api_pb2
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    proto: Any = beam_runner_api_pb2.Pipeline.FromString(pipeline)
    steps = proto.components.transforms.values()
    allow_long_pipeline(
        sum(step.spec.urn == common_urns.primitives.GROUP_BY_KEY.urn for step in steps)
    )
    restored = beam.Pipeline.from_runner_api(proto, FnApiRunner(), options)
    restored.run(test_runner_api=False).wait_until_finish()


class BackgroundJob:
    """The `Tracker` for a background process on this machine."""

    def __init__(self, ref: JobRef) -> None:
        self._folder = Path(ref.endpoint)
        if ref.host != socket.gethostname() or self._folder.name != ref.id:
            raise LookupError(f"The job runs on {ref.host}.")

    def state(self) -> JobState:
        if self._is_alive():
            return "running"
        if (self._folder / "done").exists():
            return "done"
        return "cancelled" if (self._folder / "cancelled").exists() else "failed"

    def failure(self) -> str:
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / "failed").read_text()
        return f"its process was killed, and its output is in {self._folder / 'log'}"

    def ask_to_stop(self) -> bool:
        if self._folder.stat().st_uid != os.getuid():
            raise PermissionError("The job is another user's.")
        if self._is_alive():
            (self._folder / "cancelled").touch()
            with contextlib.suppress(ProcessLookupError):
                # SIGKILL is safe: a job's writes are atomic, or are repaired on resuming.
                os.killpg(int((self._folder / "process").read_text()), signal.SIGKILL)
        return True

    def _is_alive(self) -> bool:
        with (self._folder / "process").open() as held:
            try:
                fcntl.flock(held, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False
