"""Tracks a job on one of Beam's job servers, through Beam's job API."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from beamfed.runners.importing import import_beam
from beamfed.runners.reference import REQUEST_SECONDS, JobRef, JobState

_STATES: dict[str, JobState] = {
    "UNSPECIFIED": "unknown",
    "STOPPED": "queued",  # the API's word for a job that has not started
    "STARTING": "queued",
    "DONE": "done",
    "FAILED": "failed",
    "CANCELLED": "cancelled",
}


def reference(job_id: str, name: str, endpoint: str) -> JobRef:
    # Prism numbers its jobs, and the other servers give each a UUID.
    return JobRef(
        job_id, "prism" if re.fullmatch(r"job-\d+", job_id) else "portable", name, endpoint
    )


class ServedJob:
    """The `Tracker` for a job on a job server.

    Only Prism really stops a job that it reports as cancelled. The other servers just stop
    following the job, so for them that state is "unknown".
    """

    def __init__(self, ref: JobRef) -> None:
        import_beam()
        from apache_beam.portability.api import beam_job_api_pb2

        self._ref, self._api = ref, beam_job_api_pb2

    def state(self) -> JobState:
        with self._service() as service:
            request = self._api.GetJobStateRequest(job_id=self._ref.id)
            found = service.GetState(request, timeout=REQUEST_SECONDS).state
        state = _STATES.get(self._api.JobState.Enum.Name(found), "running")
        return "unknown" if state == "cancelled" and self._ref.runner != "prism" else state

    def failure(self) -> str:
        import grpc

        request, errors = self._api.JobMessagesRequest(job_id=self._ref.id), [""]
        with self._service() as service, contextlib.suppress(grpc.RpcError):
            for each in service.GetMessageStream(request, timeout=REQUEST_SECONDS):
                if each.message_response.importance == self._api.JobMessage.JOB_MESSAGE_ERROR:
                    errors.append(each.message_response.message_text)
        return errors[-1]

    def ask_to_stop(self) -> bool:
        with self._service() as service:
            service.Cancel(self._api.CancelJobRequest(job_id=self._ref.id), timeout=REQUEST_SECONDS)
        return self._ref.runner == "prism"

    @contextlib.contextmanager
    def _service(self) -> Iterator[Any]:
        import grpc
        from apache_beam.portability.api import beam_job_api_pb2_grpc

        with grpc.insecure_channel(self._ref.endpoint) as channel:
            service = beam_job_api_pb2_grpc.JobServiceStub(channel)
            if self._ref.runner == "prism":
                self._check_name(service)
            yield service

    def _check_name(self, service: Any) -> None:
        """Checks that the id still names our job. A restarted Prism reuses its ids."""
        jobs = service.GetJobs(self._api.GetJobsRequest(), timeout=REQUEST_SECONDS).job_info
        options = {job.job_id: job.pipeline_options for job in jobs}[self._ref.id]
        if options["beam:option:job_name:v1"] != self._ref.name:
            raise LookupError(f"The id {self._ref.id} now belongs to another job.")
