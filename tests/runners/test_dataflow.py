"""Submissions to a mock of Dataflow, which runs a job from its staged files alone."""

import io
import logging
import os
import subprocess
import sys
import time
import types
import zipfile

import numpy as np
import pytest

import beamfed as bf
from beamfed.runners import Job, JobRef, Runner, Watch, cancel_job, job_error, job_state
from tests.runners import google_cloud
from tests.runners.cases import outcome, own_model, training, write_visits
from tests.runners.servers import wait_for

POLL = f"GET {google_cloud.JOBS}/[^/]+"
WORKER = """
import os, sys
import beamfed
assert beamfed.__file__.startswith(os.getcwd()), beamfed.__file__
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

pipeline = beam_runner_api_pb2.Pipeline.FromString(sys.stdin.buffer.read())
for environment in pipeline.components.environments.values():
    environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([])).wait_until_finish()
"""


@pytest.fixture
def cloud(monkeypatch):
    from apache_beam.internal.gcp import auth
    from apache_beam.io.filesystems import FileSystems

    monkeypatch.setattr(auth, "get_service_credentials", lambda options: None)
    monkeypatch.setattr(FileSystems, "_pipeline_options", None)
    with google_cloud.running() as cloud:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", cloud.url)
        cloud.flags = [
            *("--runner=DataflowRunner", "--project=project", "--region=region", "--no_auth"),
            *("--temp_location=gs://bucket/temp", f"--dataflow_endpoint={cloud.url}"),
            "--experiments=disable_logging_submission_environment",
        ]
        yield cloud


def staged(cloud, job):
    """The job's pipeline, and its other files by name."""
    environment = job["environment"]
    pipeline = cloud.read(environment["sdkPipelineOptions"]["options"]["pipelineUrl"])
    packages = environment["workerPools"][0]["packages"]
    return pipeline, {
        p["name"]: cloud.read("gs://" + p["location"].split("/", 1)[1]) for p in packages
    }


# Each job starts a process, so only `make test-job-server` has Dataflow partition the files too.
@pytest.mark.parametrize("jobs", [2 if os.getenv("BEAMFED_TEST_PROCESSES") else 1])
@pytest.mark.slow
def test_a_job_runs_from_what_was_staged_though_some_polls_fail(
    jobs, cloud, cli, tmp_path, monkeypatch
):
    def run_job(job):
        if len(cloud.jobs) == jobs:
            cloud.refusals.append(("GET /bucket/run/history/.*", 403))
            wait_for(lambda: not cloud.refusals, "the driver to look at the history")
        cloud.refusals += [(POLL, 429), (POLL, 403)]
        pipeline, files = staged(cloud, job)
        (wheel,) = files["extra_packages.txt"].decode().split()
        zipfile.ZipFile(io.BytesIO(files[wheel])).extractall(worker := tmp_path / "worker")
        alone = {**os.environ, "PYTHONPATH": str(worker)}
        ran = subprocess.run([sys.executable, "-c", WORKER], input=pipeline, cwd=worker, env=alone)
        return "JOB_STATE_FAILED" if ran.returncode else "JOB_STATE_DONE"

    cloud.run_job = run_job
    visits, model = write_visits(tmp_path / "visits.csv"), own_model(tmp_path, monkeypatch, "flown")
    expected = outcome(cli(*training(visits, tmp_path / "direct", model=model, rounds=2)).json)
    cloud.objects["visits.csv"] = visits.read_bytes()
    if jobs == 1:
        bf.load("gs://bucket/visits.csv", client="user", label="bought").partition(
            "gs://bucket/run/data"
        )
    command = training("gs://bucket/visits.csv", "gs://bucket/run", model=model, rounds=2)
    assert outcome(cli(*command, *cloud.flags).json) == expected
    assert len(cloud.jobs) == jobs  # one holds both rounds
    assert not cloud.refusals
    assert outcome(cli("inspect", "gs://bucket/run", "--json").json) == expected
    assert "run/lock" not in cloud.objects


def test_local_paths_are_refused_before_submission(cloud, cli, tmp_path):
    visits = write_visits(tmp_path / "visits.csv")
    store = bf.load(visits, client="user", label="bought").partition(tmp_path / "store").path
    for command, local in [
        (training(visits, "gs://bucket/run"), visits),
        (["train", store, "--out", "gs://bucket/run"], store),
        (["train", "digits", "--out", tmp_path / "run"], tmp_path / "run"),
    ]:
        refused = cli(*command, *cloud.flags)
        assert refused.status == 2 and f"cannot reach the local path {local}" in refused.err
    assert not cloud.jobs and not cloud.objects and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_job_is_as_large_for_any_model_and_population_and_ends_with_a_message(cloud):
    def submit(clients, units, *flags):
        rows = {"user": np.arange(clients), "x": np.ones(clients), "y": np.arange(clients) % 2}
        store = bf.load(rows, client="user", label="y").partition(f"gs://bucket/s{clients:05}")
        algorithm = bf.fedavg(bf.models.mlp([units, units]))
        how = {"out": f"gs://bucket/r{clients:05}", "beam_flags": [*cloud.flags, *flags]}
        bf.train(algorithm, bf.load(store), rounds=1, **how)

    with pytest.raises(bf.JobError, match="no progress in 2 seconds"):
        submit(20, 2, "--stall_timeout=2")
    assert cloud.jobs["job-0"]["currentState"] == "JOB_STATE_CANCELLED"
    cloud.errors = ["Workflow failed. Causes: The worker lost contact with the service."]
    with pytest.raises(bf.JobError, match="The worker lost contact with the service"):
        submit(5000, 500)
    small, large = (len(staged(cloud, job)[0]) + job["requestBytes"] for job in cloud.jobs.values())
    assert large < small * 1.01


def empty_job(cloud):
    return Job(Runner(cloud.flags), lambda start: None, name="gs://bucket/runs/Night_1/")


def test_only_a_job_that_has_left_the_queue_can_stall(cloud, monkeypatch, caplog):
    from beamfed.runners import running

    minutes, states = [0], []

    def on_poll(job):
        minutes[0] += 40
        job["currentState"] = "JOB_STATE_QUEUED" if len(states) < 3 else "JOB_STATE_RUNNING"
        states.append(job["currentState"])

    clock = types.SimpleNamespace(monotonic=lambda: 60 * minutes[0], sleep=time.sleep)
    monkeypatch.setattr(running, "time", clock)
    monkeypatch.setattr(running, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(running, "_STATE_SECONDS", 0)
    cloud.on_poll, cloud.warnings = on_poll, ["The quota of CPUs is used up."]
    with caplog.at_level(logging.INFO, "beamfed"), pytest.raises(bf.JobError, match="in 3600 sec"):
        empty_job(cloud).run(watch=Watch(advanced=lambda: False))
    assert states[:5] == ["JOB_STATE_QUEUED"] * 3 + ["JOB_STATE_RUNNING"] * 2
    assert [r.getMessage() for r in caplog.records if r.name.startswith("beamfed")] == [
        "Submitted the job job-0.",
        "Dataflow says: The quota of CPUs is used up.",
        "The job job-0 was cancelled.",
    ]


def test_a_detached_job_is_asked_about_and_cancelled_with_no_flags(cloud):
    ref = JobRef.from_json(empty_job(cloud).detach().to_json())
    job = cloud.jobs[ref.id]
    assert job["name"].startswith("beamfed-runs-night-1-") and job_state(ref) == "running"
    cloud.refusals = [(POLL, 429)]
    assert job_state(ref) == "unknown"

    cloud.refusals = [("PUT .*", 403)] * 3
    assert not cancel_job(ref) and job["currentState"] == "JOB_STATE_RUNNING"
    cloud.refusals = [("PUT .*", 429)]
    assert cancel_job(ref) and job["currentState"] == "JOB_STATE_CANCELLED"
    assert job_state(ref) == "cancelled"

    cloud.warnings, cloud.errors = ["A worker is slow."], ["The workers did not start."]
    assert job_state(ref) == "failed" and "The workers did not start." in str(job_error(ref))
