"""A detached job on this machine. Each command is a process of its own."""

import json
import os
import re
import shutil
import signal

import pytest

from beamfed.rounds.course import MOST_ROUNDS_A_JOB
from tests.runners.cases import outcome, own_model, training, write_visits

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    return write_visits(tmp_path_factory.mktemp("visits") / "visits.csv")


def test_one_job_partitions_plans_trains_and_writes_the_model(command, cli, visits, tmp_path):
    test = ["--test", write_visits(tmp_path / "test.csv", seed=1)]
    expected = cli(*training(visits, tmp_path / "driven", *test)).json
    detached = training(visits, "run", *test, "--detach")
    submitted = command(*detached, cwd=tmp_path).json
    assert submitted["status"] == "running" and submitted["job"].startswith("beamfed-")
    assert outcome(command("wait", tmp_path / "run", "--json").json) == outcome(expected)
    assert (tmp_path / "run/model.npz").read_bytes() == (tmp_path / "driven/model.npz").read_bytes()
    status = cli("status", tmp_path / "run", "--json").json
    assert status == {"status": "finished", "round": 5, "rounds": 5, "job": submitted["job"]}
    assert cli(*training(visits, tmp_path / "run", *test, "--detach")).json == status


def test_a_job_that_cannot_hold_the_run_says_so_and_the_same_command_goes_on(
    cli, visits, tmp_path, caplog
):
    expected = cli(*training(visits, tmp_path / "driven")).json
    detached = training(visits, tmp_path / "run", "--detach", "--rounds-per-job", 3)
    assert cli(*detached).status == 0
    assert "stops after round 3 of 5" in caplog.text and "the same command again" in caplog.text
    waited = cli("wait", tmp_path / "run")
    assert waited.status == 1 and "has stopped after round 3 of 5" in waited.err
    assert cli(*detached).status == 0
    assert outcome(cli("wait", tmp_path / "run", "--json").json) == outcome(expected)


def test_after_drift_stopped_a_job_the_advice_leads_to_a_run_on_the_mended_file(
    cli, visits, tmp_path
):
    assert cli(*training(visits, tmp_path / "monday")).status == 0
    day, out = write_visits(tmp_path / "day.csv", seed=1), tmp_path / "tuesday"
    sound = day.read_text()
    day.write_text(re.sub(r"(\.\d{4}),", r"\1e3,", sound))
    detached = training(day, out, "--init-from", tmp_path / "monday", "--on-drift", "fail")
    assert cli(*detached, "--detach").status == 0
    assert cli("wait", out).status == 3
    day.write_text(sound)
    refused = cli(*detached, "--detach")
    assert refused.status == 2 and f"Delete that copy, {out / 'data'}, and" in refused.err
    shutil.rmtree(out / "data")
    assert cli(*detached, "--detach").status == 0
    assert cli("wait", out).status == 0


def slow_job(cli, visits, tmp_path, monkeypatch, name):
    """A detached job that hangs in its second round."""
    out = tmp_path / "run"
    hang = f"time.sleep(600 * os.path.exists({str(tmp_path / 'hang')!r}))"
    model = own_model(tmp_path, monkeypatch, name, hang)
    cli(*training(visits, out, model=model, rounds=1))
    (tmp_path / "hang").touch()
    assert cli(*training(visits, out, "--detach", model=model)).json["status"] == "running"
    return out, model


def test_cancel_ends_the_job_and_keeps_the_rounds(command, cli, visits, tmp_path, monkeypatch):
    out, model = slow_job(cli, visits, tmp_path, monkeypatch, "cancelled")
    try:
        refused = cli(*training(visits, out, model=model))
    finally:
        cancelled = command("cancel", out, "--json").json
    assert refused.status == 2 and "is being run by the detached job" in refused.err
    assert (cancelled["status"], cancelled["round"], cancelled["job_ended"]) == ("stopped", 1, True)
    (tmp_path / "hang").unlink()
    assert cli(*training(visits, out, model=model)).json["status"] == "finished"


def test_a_job_that_was_killed_has_failed(cli, visits, tmp_path, monkeypatch):
    out, _ = slow_job(cli, visits, tmp_path, monkeypatch, "killed")
    os.kill(json.loads((out / "status.json").read_text())["job"]["process"], signal.SIGKILL)
    waited = cli("wait", out, "--json")
    assert waited.status == 1 and "its process was killed" in waited.err
    assert json.loads(waited.out)["status"] == "failed"


def test_a_mistake_that_only_planning_finds_is_told_by_wait(cli, visits, tmp_path):
    assert cli(*training(visits, tmp_path / "run", "--detach", "--cohort", 99)).status == 0
    waited = cli("wait", tmp_path / "run")
    assert waited.status == 1 and "--cohort 99 is larger than the population" in waited.err
    assert cli(*training(visits, tmp_path / "run")).json["status"] == "finished"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (["--label", "bougth"], "bought"),
        (["--retries", 2], "--retries needs a driver"),
        (["--runner", "FlinkRunner"], "a detached job would end with it"),
    ],
)
def test_what_can_be_checked_is_refused_before_a_job_starts(
    cli, visits, tmp_path, mistake, message
):
    refused = cli(*training(visits, tmp_path / "run", "--detach", *mistake))
    assert refused.status == 2 and message in refused.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["status", "wait", "cancel"])
def test_a_folder_that_is_no_run_is_named(cli, tmp_path, name):
    refused = cli(name, tmp_path)
    assert refused.status == 2 and "is not a run" in refused.err


@pytest.mark.skipif(not os.getenv("BEAMFED_TEST_LONG_JOB"), reason="`make test-long-job` runs it")
def test_one_job_holds_its_most_rounds(cli, visits, tmp_path):
    rounds = MOST_ROUNDS_A_JOB
    cli(*training(visits, tmp_path / "run", "--detach", "--eval-every", 1, rounds=rounds))
    expected = cli(*training(visits, tmp_path / "driven", "--eval-every", 1, rounds=rounds)).json
    assert outcome(cli("wait", tmp_path / "run", "--json").json) == outcome(expected)
