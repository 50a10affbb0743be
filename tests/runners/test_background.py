"""Detached jobs of the DirectRunner."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile

import pytest

import beamfed as bf
from beamfed.runners import Job, JobRef, Runner, cancel_job, job_error, job_state, reporting
from tests.runners.servers import wait_for

SUBMITTER = """
import json, pathlib, sys, time
import apache_beam as beam
from beamfed.runners import Job, Runner

def work(folder):
    while not (folder / "go").exists():
        time.sleep(0.02)
    (folder / "result").write_text("written")

job = Job(Runner(), lambda start: start | beam.Map(work), name="runs/Night 1")
print(json.dumps(job.detach(pathlib.Path(sys.argv[1])).to_json()))
"""


@pytest.fixture(autouse=True)
def own_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)


def detach(work):
    import apache_beam as beam

    return Job(Runner(), lambda start: start | beam.Map(work)).detach()


@pytest.mark.slow
def test_a_job_outlives_its_submitter_and_keeps_none_of_its_pipes(tmp_path):
    # This returns only once every holder of the pipes has closed them.
    done = subprocess.run([sys.executable, "-c", SUBMITTER, tmp_path], capture_output=True)
    assert done.returncode == 0, done.stderr
    ref = JobRef.from_json(json.loads(done.stdout))
    try:
        assert ref.name.startswith("beamfed-runs-night-1-")
        assert job_state(ref) == "running" and os.getsid(ref.process) == ref.process
        assert job_state(dataclasses.replace(ref, host="another")) == "unknown"
    finally:
        (tmp_path / "go").touch()
    wait_for(lambda: job_state(ref) != "running", "the job")
    assert job_state(ref) == "done" and (tmp_path / "result").read_text() == "written"
    assert cancel_job(ref) and job_state(ref) == "done"


def test_a_cancelled_job_is_gone():
    import time

    ref = detach(lambda _: time.sleep(600))
    assert cancel_job(ref) and job_state(ref) == "cancelled"
    wait_for(lambda: not os.path.exists(f"/proc/{ref.process}"), "the process to end", 30)


def test_a_failed_job_keeps_its_error():
    def refuse(_):
        with reporting("Round 3"):
            raise bf.InputError("the cause")

    ref = detach(refuse)
    wait_for(lambda: job_state(ref) != "running", "the job")
    error = job_error(ref)
    assert (job_state(ref), type(error), str(error)) == (
        "failed",
        bf.InputError,
        "Round 3: the cause",
    )
