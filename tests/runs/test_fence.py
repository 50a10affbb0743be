"""A job that has lost its run changes nothing in the run that is at its path now."""

import itertools
import shutil

import pytest

import beamfed as bf
from beamfed.runs.permit import Permit
from tests.runners.cases import logged_steps, outcome
from tests.workflows.visits import After, contents, train, visits

PRIVATE = {"privacy": bf.Privacy(noise_multiplier=1, clip=1), "scales": {"x": (0, 1)}}
PRIVATE |= {"labels": ["no", "yes"], "eval_every": 0}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return bf.load(visits(), client="id", label="y").partition(tmp_path_factory.mktemp("store"))


@pytest.mark.parametrize("settings", [{}, PRIVATE], ids=["plain", "private"])
@pytest.mark.slow
def test_a_pause_after_any_check_of_the_permit_is_harmless(store, tmp_path, monkeypatch, settings):
    other = train(store, tmp_path / "other", 1, seed=1, **settings)
    out, held = tmp_path / "run", Permit._held

    def replaced_after_check(number):
        checks, found = itertools.count(1), {}

        def check_and_pause(permit, recorded):
            passed = held(permit, recorded)
            if next(checks) == number:
                shutil.rmtree(out)
                found.update(contents(shutil.copytree(other.path, out)))
            return passed

        shutil.rmtree(out, ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(Permit, "_held", check_and_pause)
            try:
                train(store, out, 2, **settings)
            except (bf.JobError, bf.InputError):
                assert found
        return found

    for number in itertools.count(1):
        if not (before := replaced_after_check(number)):
            break
        assert before.items() <= contents(out).items(), number
        assert outcome(bf.open_run(out).summary()) == outcome(other.summary())
        assert bf.open_run(out).status == "finished"
    assert number > 8  # three in each round, and more at the end


@pytest.mark.slow
def test_a_run_goes_on_past_what_a_stale_job_left(store, tmp_path):
    stale, out = tmp_path / "stale", tmp_path / "run"
    train(store, stale, 3, seed=1)
    for folder in ("states", "history", "events"):
        shutil.copytree(stale / folder, out / folder)
    run = train(store, out, 2)
    assert outcome(run.summary()) == outcome(train(store, tmp_path / "clean", 2).summary())
    assert logged_steps(out, "train/loss") == [1, 2]


def test_cancel_stops_a_driver_at_its_next_round(store, tmp_path):
    answers = []
    cancel = After(2, lambda: answers.append(bf.open_run(tmp_path).cancel()))
    with pytest.raises(bf.JobError, match="was cancelled, so this job stops"):
        train(store, tmp_path, 9, progress=cancel, retries=3)
    run = bf.open_run(tmp_path)
    assert (run.round, run.status, answers) == (2, "stopped", [False])
    assert train(store, tmp_path, 3).status == "finished"


def test_a_deleted_run_is_not_made_again(store, tmp_path):
    out = tmp_path / "run"
    with pytest.raises(bf.JobError, match="was deleted"):
        train(store, out, 9, progress=After(2, lambda: shutil.rmtree(out)))
    assert not out.exists()


def test_of_two_permits_for_one_run_only_the_first_is_taken(tmp_path):
    first, second = (Permit.new(str(tmp_path), "pipeline", 5) for _ in range(2))
    first.take()
    first.take()  # as a job does that is started again
    with pytest.raises(bf.JobError, match="taken over by another job"):
        second.take()
    Permit.new(str(tmp_path), "pipeline", 5).take()
    with pytest.raises(bf.JobError, match="taken over by another job"):
        first.check()
