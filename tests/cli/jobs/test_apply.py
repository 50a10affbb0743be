"""`beamfed apply` runs its steps as the commands do."""

import json
from pathlib import Path

import pytest

from tests.workflows.visits import train, visits, write_csv

JOB = """
parameters: {date: null, rounds: 2}
beam: {runner: DirectRunner}
steps:
  - partition: {data: "${date}.csv", client: id, label: y, out: store}
  - train: {data: store, model: linear, rounds: "${rounds}", out: "runs/${date}"}
  - evaluate: {run: "runs/${date}", data: store, per-client: clients.csv}
  - predict: {run: "runs/${date}", data: "${date}.csv", out: predicted.csv}
  - analyze: {statistic: count, data: store}
  - export: {run: "runs/${date}", file: model.npz}
  - inspect: {path: model.npz}
  - report: {runs: "runs/${date}"}
"""
APPLY = ("apply", "jobs/job.yaml", "--set", "date=2026-01-31", "--json")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "2026-01-31.csv", visits())
    Path("jobs").mkdir()


@pytest.mark.slow
def test_a_job_runs_and_resumes_and_then_trains_nothing(cli):
    Path("jobs/job.yaml").write_text(JOB)
    first = cli(*APPLY, "--set", "rounds=1").json["steps"]
    assert [step["line"] for step in first] == list(range(5, 13))
    assert (first[3]["rows"], first[4]["result"]) == (180, 180)
    second, third = (cli(*APPLY).json["steps"] for _ in range(2))
    assert second[1]["state_sha256"] == train(visits(), "direct", 2).state_sha256
    # A round's seconds would differ if it had been computed again.
    assert second[1]["history"][:1] == first[1]["history"]
    assert third[1]["history"] == second[1]["history"]


def test_a_step_does_not_suggest_commands_to_type_next(cli):
    Path("job.yaml").write_text("steps: [train: {data: digits, model: linear, rounds: 1}]")
    in_a_job = cli("apply", "job.yaml").out
    alone = cli("train", "digits", "--model", "linear", "--rounds", 1).out
    assert alone.startswith(in_a_job.split("runs/digits")[0]) and "state_sha256" in in_a_job
    assert "beamfed inspect" in alone and "beamfed inspect" not in in_a_job


def test_nothing_runs_if_the_last_step_has_a_mistake(cli):
    Path("jobs/job.yaml").write_text(JOB + "  - train: {data: store, batch-size: -1}\n")
    refused = cli(*APPLY)
    assert refused.status == 2 and "line 13: --batch-size" in json.loads(refused.out)["error"]
    Path("jobs/job.yaml").write_text(JOB)
    assert len(cli(*APPLY, "--check").json["steps"]) == 8
    assert sorted(map(str, Path().iterdir())) == ["2026-01-31.csv", "jobs"]


@pytest.mark.slow
def test_a_failed_step_ends_the_job_with_its_own_status(cli):
    diverging = JOB.replace("model: linear", "model: mlp, client-lr: 1e30")
    Path("jobs/job.yaml").write_text(diverging)
    failed = cli(*APPLY)
    found = json.loads(failed.out)
    assert (failed.status, found["status"]) == (1, "diverged")
    assert found["failed_step"] == {"command": "train", "line": 6}
    assert [step["command"] for step in found["steps"]] == ["partition"]
    assert not Path("model.npz").exists()


def test_a_detached_run_must_be_waited_for(cli):
    steps = ["train: {data: digits, detach: true}", "export: {run: ./runs/digits, file: m.npz}"]
    Path("job.yaml").write_text(f"steps: [{', '.join(steps)}]")
    assert "put a wait step" in cli("apply", "job.yaml").err and not Path("runs").exists()
    Path("job.yaml").write_text(f"steps: [{', wait: {run: runs/digits}, '.join(steps)}]")
    assert cli("apply", "job.yaml", "--check").status == 0
