"""Tracks a job through Flink's REST interface.

Beam's job server reports a job as cancelled while Flink is still running it, and forgets the job
when the server exits. So we ask Flink itself whenever we know its address.
"""

import argparse
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlsplit

import requests

from beamfed.runners.reference import REQUEST_SECONDS, JobRef, JobState

_STATES: dict[str, JobState] = {
    "INITIALIZING": "queued",
    "CREATED": "queued",
    "FINISHED": "done",
    "FAILED": "failed",
    "CANCELED": "cancelled",
}


def rest_address(master: str | None) -> str:
    """Returns the URL for a value of `--flink_master`, or "" if that names no cluster."""
    master = (master or "").strip().rstrip("/")
    if not master or master in ("[auto]", "[local]", "[collection]"):
        return ""
    return master if "://" in master else f"http://{master}"


def without_credentials(address: str) -> str:
    parts = urlsplit(address)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


def jobs_named(address: str, name: str) -> set[str]:
    jobs = _request("GET", f"{address}/v1/jobs/overview")["jobs"]
    return {job["jid"] for job in jobs if job["name"] == name}


class FlinkJob:
    """The `Tracker` for a job on a Flink cluster."""

    def __init__(self, ref: JobRef, flags: Sequence[str]) -> None:
        parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False, exit_on_error=False)
        parser.add_argument("--flink_master")
        given = rest_address(parser.parse_known_args(list(flags))[0].flink_master)
        self._url = f"{given or ref.endpoint}/v1/jobs/{quote(ref.id, safe='')}"

    def state(self) -> JobState:
        return _STATES.get(_request("GET", f"{self._url}/status")["status"], "running")

    def failure(self) -> str:
        found = _request("GET", f"{self._url}/exceptions")
        newest_first = found.get("exceptionHistory", {}).get("entries") or [{}]
        return str(newest_first[0].get("stacktrace") or found.get("root-exception") or "")

    def ask_to_stop(self) -> bool:
        _request("PATCH", f"{self._url}?mode=cancel")
        return True


def _request(method: str, url: str) -> Any:
    response = requests.request(method, url, timeout=REQUEST_SECONDS)
    response.raise_for_status()
    return response.json()
