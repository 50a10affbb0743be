"""How a driver cuts a run into jobs and a cohort into parts, and what it does when a job fails."""

import logging
import re
import time
from types import SimpleNamespace

import pytest

import beamfed as bf
from beamfed.rounds.jobs import RoundJobs
from beamfed.rounds.stages import Stage
from beamfed.runners import Runner
from beamfed.runs import permit
from beamfed.runs.directory import RunDirectory
from beamfed.workflows import driver
from tests.runners.cases import logged_steps, outcome
from tests.workflows.visits import train, visits


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return bf.load(visits(), client="id", label="y").partition(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def calm(store, tmp_path_factory):
    return outcome(train(store, tmp_path_factory.mktemp("calm"), 6).summary())


@pytest.fixture
def fail_in(monkeypatch):
    """Makes each of these rounds fail at the server, once for each time that it is named."""
    finish = Stage.finish

    def arrange(*rounds):
        left = list(rounds)

        def flaky(stage, ticket, totals):
            if ticket.round in left:
                left.remove(ticket.round)
                raise ConnectionResetError("the worker was lost")
            return finish(stage, ticket, totals)

        monkeypatch.setattr(Stage, "finish", flaky)

    return arrange


def test_retries_count_failures_in_a_row(store, calm, tmp_path, fail_in, caplog):
    fail_in(2, 4, 6)
    run = train(store, tmp_path, 6, retries=1, rounds_per_job=3)
    assert (run.status, outcome(run.summary())) == ("finished", calm)
    assert caplog.text.count("retry 1 of 1") == 3


@pytest.mark.parametrize("retries", [0, 1])
def test_one_failure_too_many_ends_the_run(store, tmp_path, fail_in, retries):
    fail_in(*[3] * (retries + 1))
    with pytest.raises(bf.JobError, match="Round 3, at the server: the worker was lost"):
        train(store, tmp_path, 6, retries=retries)
    assert (bf.open_run(tmp_path).round, bf.open_run(tmp_path).status) == (2, "failed")


def test_a_job_that_starts_again_passes_over_its_committed_rounds(
    store, calm, tmp_path, monkeypatch
):
    run_job, work, rounds_worked = RoundJobs.run, Stage.work, []

    def twice(jobs, *arguments):
        run_job(jobs, *arguments)
        rounds_worked.clear()
        run_job(jobs, *arguments)

    def noted(stage, ticket, *rest):
        rounds_worked.append(ticket.round)
        return work(stage, ticket, *rest)

    monkeypatch.setattr(RoundJobs, "run", twice)
    monkeypatch.setattr(Stage, "work", noted)
    assert outcome(train(store, tmp_path, 6, rounds_per_job=6).summary()) == calm
    assert not rounds_worked and logged_steps(tmp_path, "train/loss") == [1, 2, 3, 4, 5, 6]


def test_a_step_that_is_repeated_after_its_state_was_pruned_does_nothing(
    store, calm, tmp_path, monkeypatch
):
    """A runner that has lost a step's output computes it again from the step before."""
    from beamfed.rounds.course import Course

    run_job, enter = RoundJobs.run, Course.enter

    def twice(jobs, *arguments):
        run_job(jobs, *arguments)
        monkeypatch.setattr(Course, "enter", lambda course, ticket: ticket)
        run_job(jobs, *arguments)
        monkeypatch.setattr(Course, "enter", enter)

    monkeypatch.setattr(RoundJobs, "run", twice)
    assert outcome(train(store, tmp_path, 6, rounds_per_job=6).summary()) == calm
    assert logged_steps(tmp_path, "train/loss") == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("start_up", "a_round", "rounds"), [(60, 5, 108), (60, 0.5, 250), (2, 30, 10)]
)
def test_a_job_gets_enough_rounds_to_repay_its_start(start_up, a_round, rounds):
    assert driver.rounds_for_start_up(start_up, a_round) == rounds


@pytest.mark.slow
def test_the_second_job_is_sized_by_the_first(store, tmp_path, monkeypatch):
    sizes, run_job = [], RoundJobs.run

    def noted(jobs, first, evaluated, watch):
        sizes.append(len(evaluated))
        run_job(jobs, first, evaluated, watch)

    monkeypatch.setattr(RoundJobs, "run", noted)
    monkeypatch.setattr(driver, "_ROUNDS_IN_FIRST_JOB", 1)
    monkeypatch.setattr(driver, "rounds_for_start_up", lambda start_up, each: 3 * (start_up > 0))
    train(store, tmp_path, 5, beam_flags=["--direct_running_mode=multi_threading"])
    assert sizes == [1, 3, 1]


def test_the_time_of_a_run_includes_the_start_of_its_jobs(store, tmp_path, monkeypatch, cli):
    run, waited = RoundJobs.run, [0]

    def slow_to_start(*arguments):
        waited[0] += 100
        run(*arguments)

    monkeypatch.setattr(RoundJobs, "run", slow_to_start)
    monkeypatch.setattr(permit, "time", SimpleNamespace(time=lambda: time.time() + waited[0]))
    printed = cli("train", store.path, "--rounds", 2, "--out", tmp_path).out
    assert float(re.search(r"2 rounds in ([\d.]+) s", printed)[1]) > 200
    assert sum(row["seconds"] for row in bf.open_run(tmp_path).history) < 100


def test_a_cohort_of_1000_is_cut_into_250_parts(tmp_path, monkeypatch):
    data = bf.load(visits(range(1000), rows=2), client="id", label="y").partition(tmp_path / "s")
    groups, sizes = Stage.groups, []

    def noted(stage, number):
        sizes.append([len(group) for group in groups(stage, number)])
        return groups(stage, number)

    monkeypatch.setattr(Stage, "groups", noted)
    settings = {"cohort": 1000, "eval_every": 0}
    usual = train(data, tmp_path / "usual", **settings)
    cut = train(data, tmp_path / "cut", work_units=250, **settings)
    assert sizes == [[125] * 8, [4] * 250]
    assert RunDirectory(cut.path).read_work_units() == 250
    for name, weight in usual.weights.items():
        assert cut.weights[name] == pytest.approx(weight, abs=1e-6)
    with pytest.raises(bf.InputError, match="`work_units` was 250 and is now none"):
        train(data, tmp_path / "cut", 2, **settings)


def test_workers_that_would_stay_idle_are_pointed_out(store, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Runner, "parallelism", 16)
    with caplog.at_level(logging.WARNING):
        train(store, tmp_path / "enough", work_units=16)
        assert not caplog.text
        train(store, tmp_path / "usual")
    assert "16 workers, but a cohort is cut into 8 parts" in caplog.text
    assert "`work_units=16`" in caplog.text
