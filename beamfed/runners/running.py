"""A job from its submission to its end, which the driver follows, detaches from or cancels."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from typing import Any

import grpc
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from apache_beam.runners.portability.portable_runner import PortableRunner

from beamfed.errors import JobError
from beamfed.runners import dataflow, flink, job_servers
from beamfed.runners.failures import RunnerError, explain
from beamfed.runners.options import STALL_FLAG
from beamfed.runners.reference import ENDED, JobRef, JobState, in_background
from beamfed.runners.tracking import cancel_job, job_error, job_state
from beamfed.runners.watch import Watch

_POLL_SECONDS = 0.5
_STATE_SECONDS = 5.0  # the longest pause between two questions to the runner
_ARRIVAL_SECONDS = 45  # how long a cancellation waits for a job that is on its way to the runner
_FLINK_SECONDS = 900  # how long a job server may take to hand a job to Flink
_LATE_MESSAGE_POLLS = 10
_log = logging.getLogger(__name__)


class RunningJob:
    """Submits a pipeline and tracks it. Beam's calls may block for ever, so each has a thread."""

    def __init__(self, pipeline: Any, given: dict[str, Any], flags: Sequence[str]) -> None:
        """Submits the job. `given` has the values of its options, and `flags` the user's flags."""
        self._given, self._flags = given, flags
        self._is_dataflow = isinstance(pipeline.runner, DataflowRunner)
        self._has_server = isinstance(pipeline.runner, PortableRunner)
        self._flink = flink.rest_address(given["flink_master"]) if self._has_server else ""
        self._namesakes = self._flink_jobs()
        self._submitted = in_background(lambda: pipeline.run(test_runner_api=False))
        # On Dataflow this never completes, since we poll the job instead.
        self._finished: Future[Any] = Future()
        if not self._is_dataflow:
            self._finished = in_background(self._wait_until_finish)
        self._ref = in_background(self._identify)
        self._has_ended = False
        self._warnings: set[str] = set()

    def reference(self) -> JobRef:
        """Waits until the runner has the job, and no longer needs this process for it."""
        ref = self._ref.result()
        if ref is None:
            raise JobError("The job was built, and nothing was submitted.")
        if ref.runner != "flink" and self._finished.done():
            self._raise_if_failed(ref)
        if not ref.endpoint and self._has_server:
            raise JobError(f"The job did not appear on Flink at {self._flink_shown}.")
        _log.info("Submitted the job %s.", ref.id)
        return ref

    def follow(self, watch: Watch, stall_seconds: float) -> None:
        """Waits until the job is done. If the runner does not answer, it is asked again."""
        ref, has_started = None, False
        advanced_at = began = ask_at = time.monotonic()
        state: JobState = "unknown"
        with _dead_workers() as deaths:
            while not self._is_settled():
                if deaths:
                    raise RunnerError(f"{deaths[0]}. Run the same command again to go on.")
                if ref is None and self._ref.done():
                    ref = self._announce(watch)
                    if ref is None and self._is_dataflow:
                        return  # a dry run
                if ref and time.monotonic() >= ask_at:
                    if self._is_dataflow:
                        self._pass_on_warnings(ref)
                    if self._is_polled(ref) or not has_started:
                        state = job_state(ref, self._flags)
                    ask_at = time.monotonic() + min((ask_at - began) / 10, _STATE_SECONDS)
                    has_started = has_started or state == "running"
                    if state in ENDED and self._is_polled(ref):
                        return self._end(ref, state)
                if watch.has_advanced() or (state == "queued" and not has_started):
                    advanced_at = time.monotonic()
                elif time.monotonic() - advanced_at > stall_seconds:
                    raise RunnerError(
                        f"The job made no progress in {stall_seconds:g} seconds: it hangs, or has "
                        "lost its workers. Run the same command again to go on, or give a slow "
                        f"job more time with {STALL_FLAG}=SECONDS."
                    )
        self._raise_if_failed(ref or self._announce(watch))

    def cancel(self) -> None:
        """Stops the job if it can, and logs whether the runner confirmed that."""
        # The DirectRunner's workers run inside `pipeline.run`, and cannot be cancelled.
        if self._has_ended or not (self._has_server or self._is_dataflow):
            return
        arrived = wait([self._ref], _ARRIVAL_SECONDS).done
        if arrived and (self._ref.exception() or self._ref.result() is None):
            return
        ref = self._ref.result() if arrived else None
        stopped = ref is not None and cancel_job(ref, self._flags)
        if self._has_server:  # this also ends the workers that Beam started for the job
            wait([in_background(lambda: self._submitted.result().cancel())], 5)
        name = ref.id if ref else self._given["job_name"]
        if stopped:
            _log.warning("The job %s was cancelled.", name)
        else:
            _log.warning("The runner did not confirm that the job %s stopped. It may run on.", name)

    def _wait_until_finish(self) -> Any:
        result = self._submitted.result()
        if self._has_server:
            result._message_stream = _until_lost(result._message_stream)
        return result.wait_until_finish()

    def _announce(self, watch: Watch) -> JobRef | None:
        if ref := self._ref.result():
            _log.info("Submitted the job %s.", ref.id)
            watch.submitted(ref)
        return ref

    def _pass_on_warnings(self, ref: JobRef) -> None:
        """Logs Dataflow's new warnings. Only they say why a job has no workers, such as a quota."""
        with contextlib.suppress(Exception):
            for text in dataflow.DataflowJob(ref, self._flags).messages("JOB_MESSAGE_WARNING"):
                if text not in self._warnings:
                    self._warnings.add(text)
                    _log.warning("Dataflow says: %s", text)

    def _is_settled(self) -> bool:
        """Waits briefly for Beam to report the job's end, and returns whether that report is final.

        A failure that the job server reports for a Flink job is not final: Flink must be asked.
        """
        if not wait([self._finished], _POLL_SECONDS).done:
            return False
        ref = self._ref.result()
        if ref and ref.runner == "flink" and self._finished.exception():
            time.sleep(_POLL_SECONDS)
            return False
        return True

    def _is_polled(self, ref: JobRef) -> bool:
        """Returns whether we must ask the runner itself for the job's state.

        That is always so on Dataflow. On Flink it is so once the job server has failed or is lost,
        since Flink may still be running the job.
        """
        return self._is_dataflow or (ref.runner == "flink" and self._finished.done())

    def _end(self, ref: JobRef, state: JobState) -> None:
        self._has_ended = True
        if state == "cancelled":
            raise JobError(f"The job {ref.id} was cancelled. Run the same command again to go on.")
        if state == "failed":
            for _ in range(_LATE_MESSAGE_POLLS if self._is_dataflow else 0):
                # Dataflow's messages arrive up to a minute after the state.
                with contextlib.suppress(Exception):
                    if dataflow.DataflowJob(ref, self._flags).failure():
                        break
                time.sleep(_STATE_SECONDS)
            raise job_error(ref, self._flags)

    def _raise_if_failed(self, ref: JobRef | None) -> None:
        error = self._finished.exception()
        # If gRPC lost the job server, the job may be running still.
        self._has_ended = not hasattr(error, "details")
        if ref and "failed in state CANCELLED" in str(error):
            self._end(ref, "cancelled")
        if isinstance(error, Exception):
            raise explain(error, on_runner=self._has_server) from error
        if (state := self._finished.result()) not in ("DONE", None):
            raise RunnerError(f"The job ended as {state}. Run the same command again to go on.")

    def _identify(self) -> JobRef | None:
        result, name = self._submitted.result(), self._given["job_name"]
        if self._is_dataflow:
            has_job = getattr(result, "has_job", False)
            return dataflow.reference(result.job_id(), self._given) if has_job else None
        if not self._has_server:
            return None
        deadline = time.monotonic() + _FLINK_SECONDS
        while self._namesakes is not None and time.monotonic() < deadline:
            has_finished = self._finished.done()
            new = (self._flink_jobs() or set()) - self._namesakes
            if len(new) == 1:
                return JobRef(new.pop(), "flink", name, self._flink_shown)
            if new or has_finished:
                break
            time.sleep(_POLL_SECONDS)
        endpoint = self._given["job_endpoint"] or ""
        return job_servers.reference(result._job_id, name, "" if endpoint == "embed" else endpoint)

    def _flink_jobs(self) -> set[str] | None:
        """Returns the ids of Flink's jobs with this job's name, or None if it cannot be asked."""
        for _ in range(3 if self._flink else 0):
            with contextlib.suppress(OSError, ValueError, KeyError):
                return flink.jobs_named(self._flink, self._given["job_name"])
            time.sleep(_POLL_SECONDS)
        return None

    @property
    def _flink_shown(self) -> str:
        return flink.without_credentials(self._flink)


def _until_lost(messages: Iterator[Any]) -> Iterator[Any]:
    """Yields a job's messages until the server is lost, where Beam would print a traceback."""
    with contextlib.suppress(grpc.RpcError):
        yield from messages


@contextlib.contextmanager
def _dead_workers() -> Iterator[list[str]]:
    """Yields a list that collects the deaths of worker processes.

    In Beam's `multi_processing` mode, such a death only ends one thread, and the job would wait for
    ever.
    """
    deaths, usual = list[str](), threading.excepthook

    def hook(failure: threading.ExceptHookArgs) -> None:
        if str(failure.exc_value).startswith("Worker subprocess exited"):
            deaths.append(str(failure.exc_value))
        else:
            usual(failure)

    threading.excepthook = hook
    try:
        yield deaths
    finally:
        if threading.excepthook is hook:
            threading.excepthook = usual
