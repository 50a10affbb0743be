"""One command on each job server. `make test-servers` adds those with worker processes."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest

import beamfed as bf
from beamfed.rounds.jobs import RoundJobs
from beamfed.runners import Runner, reporting
from beamfed.runners.failures import explain
from beamfed.runners.job_servers import ServedJob, reference
from pipelines import predict_in_pipeline
from tests.runners import servers
from tests.runners.cases import outcome, own_model, training, write_visits

pytestmark = pytest.mark.slow

SLOW = [k for k in ("processes", "prism") if os.getenv(f"BEAMFED_TEST_{k.upper()}")]


@pytest.fixture
def visits(tmp_path):
    return write_visits(tmp_path / "visits.csv")


def test_the_python_job_server(cli, visits, tmp_path, monkeypatch, caplog):
    import apache_beam as beam

    model = own_model(tmp_path, monkeypatch, "portable")
    expected = outcome(cli(*training(visits, tmp_path / "direct", model=model, rounds=3)).json)
    with servers.cluster("threads", tmp_path) as cluster:
        flags = ["--rounds-per-job=2", *cluster.flags]  # a job of two rounds, and a job of one
        found = cli(*training(visits, tmp_path / "run", *flags, model=model, rounds=3))
        assert outcome(found.json) == expected

        assert "binary-compatible" not in caplog.text

        def refuse(_):
            with reporting("Round 3"):
                raise bf.InputError('a "quoted"\nmessage')

        with pytest.raises(bf.InputError, match=r'^Round 3: a "quoted"\nmessage$'):
            Runner(cluster.flags).run(lambda start: start | beam.Map(refuse))
        with pytest.raises(bf.InputError, match="Unknown flag --of_no_server"):
            Runner([*cluster.flags, "--of_no_server=1"]).run(lambda start: None)
        hasty = Runner([*cluster.flags, "--stall_timeout=0.5"])
        with pytest.raises(bf.JobError, match="no progress in 0.5 seconds"):
            hasty.run(lambda start: start | beam.Map(lambda _: time.sleep(600)))


@pytest.mark.parametrize("kind", SLOW)
class TestWithWorkerProcesses:
    """Every job starts its workers anew, which is too slow for `make test`."""

    __test__ = bool(SLOW)

    def test_one_seed_gives_the_direct_runners_bits(self, kind, cli, visits, tmp_path, monkeypatch):
        model = own_model(tmp_path, monkeypatch, "portable")
        expected = outcome(cli(*training(visits, tmp_path / "direct", model=model)).json)
        with servers.cluster(kind, tmp_path) as cluster:
            for per_job in (1, 5):
                flags = ["--rounds-per-job", per_job, *cluster.flags]
                found = cli(*training(visits, tmp_path / f"k{per_job}", *flags, model=model))
                assert outcome(found.json) == expected

            model = own_model(tmp_path, monkeypatch, "failing", "assert len(x) < 2, 'too tall'")
            store = tmp_path / "direct" / "data"
            out = ["--out", tmp_path / "failed", "--rounds", 1]
            failed = cli("train", store, *out, "--model", model, *cluster.flags)
        assert failed.status == 1 and "Traceback" not in failed.err
        assert "Error: Round 1: client 'u" in failed.err and "too tall" in failed.err

    def test_predict_and_the_handler_give_the_local_rows(
        self, kind, cli, visits, tmp_path, monkeypatch
    ):
        run, out = tmp_path / "run", tmp_path / "job.csv"
        cli(*training(visits, run, model=own_model(tmp_path, monkeypatch, "served"), rounds=1))
        files = [write_visits(tmp_path / f"new{seed}.csv", seed, 60) for seed in (1, 2)]
        cli("predict", run, *files, "--out", tmp_path / "here.csv")
        scoring = ["evaluate", run, visits, "--client", "user", "--per-client"]
        cli(*scoring, tmp_path / "scored-here.csv")
        cli(*training(visits, tmp_path / "plain", rounds=1))
        rows = [{"user": f"u{n}", "a": n / 7 - 3, "b": None if n % 4 else 0.5} for n in range(40)]
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        program = [sys.executable, predict_in_pipeline.__file__, tmp_path / "plain"]
        program += [tmp_path / "rows.jsonl", "--at-least=0", "--out", tmp_path / "sure"]
        with servers.cluster(kind, tmp_path) as cluster:
            assert cli("predict", run, *files, "--out", out, *cluster.flags).status == 0
            assert cli(*scoring, tmp_path / "scored.csv", *cluster.flags).status == 0
            subprocess.run([*program, *cluster.flags], check=True)
        assert (tmp_path / "scored.csv").read_text() == (tmp_path / "scored-here.csv").read_text()
        assert out.read_text() == (tmp_path / "here.csv").read_text()
        answers = bf.predict(tmp_path / "plain", tmp_path / "rows.jsonl").to_pylist()
        expected = [json.dumps(row | answer) for row, answer in zip(rows, answers, strict=True)]
        assert sorted((tmp_path / "sure").read_text().splitlines()) == sorted(expected)

    def test_lost_workers_end_the_job_and_the_run_goes_on(self, kind, cli, visits, tmp_path):
        expected = cli(*training(visits, tmp_path / "direct", rounds=12)).json["state_sha256"]
        out = tmp_path / "run"
        cli(*training(visits, out, rounds=1))
        with servers.cluster(kind, tmp_path) as cluster:

            def kill_workers():
                servers.wait_for(lambda: any(out.glob("history/round-000002.*")), "round 2")
                servers.kill_group(cluster.pool)

            threading.Thread(target=kill_workers, daemon=True).start()
            flags = ["--rounds-per-job=11", "--stall_timeout=90", *cluster.flags]
            lost = cli(*training(visits, out, *flags, rounds=12))
        assert lost.status == 1 and "Traceback" not in lost.err, lost.err
        assert "the same command again" in lost.err
        assert cli(*training(visits, out, rounds=12)).json["state_sha256"] == expected

    def test_sigterm_cancels_the_job(self, kind, cli, visits, tmp_path):
        out = tmp_path / "run"
        cli(*training(visits, out, rounds=1))
        with servers.cluster(kind, tmp_path) as cluster:
            flags = ["--rounds-per-job=11", *cluster.flags]
            command = map(str, training(visits, out, *flags, rounds=1000))
            with subprocess.Popen(
                [sys.executable, "-m", "beamfed", *command], stderr=subprocess.PIPE, text=True
            ) as driver:
                assert any("Submitted the job" in line for line in driver.stderr)
                driver.send_signal(signal.SIGTERM)
                rest = driver.stderr.read()
            about_the_job, last = filter(None, rest.splitlines())
            job_id = re.search(r"job-[\w-]+", about_the_job)[0]
            endpoint = cluster.flags[-1].removeprefix("--job_endpoint=")
            state = ServedJob(reference(job_id, "", endpoint)).state() if kind != "prism" else None
        assert driver.returncode == 130
        # Beam's Python job server calls a job cancelled, and runs it on. So there the job is known
        # to be over only if it has failed by then, at the fence.
        if about_the_job.endswith("was cancelled."):
            assert kind == "prism" or state == "failed"
        else:
            assert kind != "prism" and about_the_job.endswith("It may run on.")
        assert last == "Interrupted. Run the same command again to go on."
        assert bf.open_run(out).round >= 1


if "prism" in SLOW:

    def test_prism_is_started_for_the_user(cli, visits, tmp_path):
        expected = outcome(cli(*training(visits, tmp_path / "direct")).json)
        flags = ["--runner=PrismRunner", "--prism_location", os.environ["BEAMFED_TEST_PRISM"]]
        command = map(str, training(visits, tmp_path / "run", "--rounds-per-job=2", *flags))
        subprocess.run([sys.executable, "-m", "beamfed", *command], check=True)
        assert outcome(bf.open_run(tmp_path / "run").summary()) == expected


def test_jobs_get_shorter_when_one_overflows_the_servers_stack(cli, visits, tmp_path, monkeypatch):
    expected, run, lengths = (
        cli(*training(visits, tmp_path / "a", rounds=8)).json,
        RoundJobs.run,
        [],
    )

    def run_if_short(jobs, first, evaluated, watch):
        lengths.append(len(evaluated))
        if len(evaluated) > 4:
            raise explain(RuntimeError("RecursionError: maximum recursion depth"), on_runner=True)
        run(jobs, first, evaluated, watch)

    monkeypatch.setattr(RoundJobs, "run", run_if_short)
    command = training(visits, tmp_path / "b", "--direct_running_mode=multi_threading", rounds=8)
    assert "Give a lower --rounds-per-job" in cli(*command, "--rounds-per-job", 5).err
    assert outcome(cli(*command).json) == outcome(expected)
    assert lengths == [5, 8, *[1] * 8]
