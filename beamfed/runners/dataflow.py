"""Tracks a job through Dataflow's REST interface.

Beam's own wait gives up at the first 429 or 403 and reports a failed job, so we poll the job
ourselves.
"""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from beamfed.runners.importing import host_logging_kept
from beamfed.runners.options import beam_options
from beamfed.runners.reference import REQUEST_SECONDS, JobRef, JobState

_SERVICE = "https://dataflow.googleapis.com"
_STATES: dict[str, JobState] = {
    "UNKNOWN": "unknown",
    "STOPPED": "queued",  # Dataflow's word for a job that has not started
    "PENDING": "queued",
    "QUEUED": "queued",
    "DONE": "done",
    "FAILED": "failed",
    "CANCELLED": "cancelled",
    "DRAINED": "cancelled",
    "UPDATED": "cancelled",
}


def reference(job_id: str, given: dict[str, Any]) -> JobRef:
    """Returns a reference to the job, with the endpoint only if that needs no credentials.

    Otherwise, whoever can edit a run's files could choose where its readers send their tokens.
    """
    endpoint = given["dataflow_endpoint"] if given["no_auth"] else ""
    return JobRef(
        job_id, "dataflow", given["job_name"], endpoint or "", given["project"], given["region"]
    )


class DataflowJob:
    """The `Tracker` for a job on Dataflow."""

    def __init__(self, ref: JobRef, flags: Sequence[str]) -> None:
        with host_logging_kept():
            options = beam_options(flags)
            import requests
            from apache_beam.internal.gcp import auth
            from apache_beam.options.pipeline_options import GoogleCloudOptions
            from google.auth.transport.requests import AuthorizedSession

            cloud = options.view_as(GoogleCloudOptions)
            anonymous = ref.endpoint or cloud.no_auth
            found = None if anonymous else auth.get_service_credentials(options)
        if hasattr(found, "get_google_auth_credentials"):  # Beam wraps them for apitools
            found = found.get_google_auth_credentials()  # type: ignore[union-attr]
        self._session = AuthorizedSession(found) if found else requests.Session()  # type: ignore[no-untyped-call]
        service = (ref.endpoint or cloud.dataflow_endpoint or _SERVICE).strip().rstrip("/")
        service = service if "://" in service else f"https://{service}"
        project, region, job = (quote(part, safe="") for part in (ref.project, ref.region, ref.id))
        self._url = f"{service}/v1b3/projects/{project}/locations/{region}/jobs/{job}"

    def state(self) -> JobState:
        name = self._request("GET").get("currentState", "JOB_STATE_PENDING")
        return _STATES.get(name.removeprefix("JOB_STATE_"), "running")

    def failure(self) -> str:
        texts = self.messages("JOB_MESSAGE_ERROR")
        # A worker's traceback says more than the summary that follows it.
        return ([text for text in texts if "Traceback" in text] or texts or [""])[-1]

    def messages(self, importance: str) -> list[str]:
        found = self._request("GET", "/messages", params={"minimumImportance": importance})
        messages = found.get("jobMessages", [])
        return [m.get("messageText", "") for m in messages if m["messageImportance"] == importance]

    def ask_to_stop(self) -> bool:
        self._request("PUT", json={"requestedState": "JOB_STATE_CANCELLED"})
        return True

    def _request(self, method: str, path: str = "", **more: Any) -> Any:
        with self._session as session:
            response = session.request(method, self._url + path, timeout=REQUEST_SECONDS, **more)
        response.raise_for_status()
        return response.json()
