"""Validation rows, the best round, patience, and the other habits of an experiment."""

import sys

import numpy as np
import pytest

import beamfed as bf
from beamfed.data.holdout import set_aside_validation
from beamfed.data.sampling import Population
from beamfed.runs.best import Choice, Standing
from beamfed.runs.stored import stored
from tests.workflows.visits import After, train, visits, write_csv

ROWS = 20
# With labels of pure noise and a high rate, the validation loss goes up and down.
NOISE = visits(range(4), ROWS) | {"x": visits(range(4), ROWS, seed=1)["x"]}
JUMPY = bf.fedavg(bf.models.linear(), client=bf.sgd(2.0), batch_size=2)
PATIENT = {"keep_best": "loss", "patience": 4, "eval_every": 1}


def timeless(run):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in run.history]


def interrupt():
    raise KeyboardInterrupt


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return bf.load(NOISE, client="id", label="y").partition(tmp_path_factory.mktemp("noise") / "s")


@pytest.fixture(scope="module")
def patient(store, tmp_path_factory):
    return train(store, tmp_path_factory.mktemp("patient") / "run", 40, JUMPY, **PATIENT)


def test_validation_rows_come_out_of_the_training_rows_alone():
    test = Population(1, "test").kept_rows(1000)
    fitting, validation = (p.kept_rows(1000) for p in set_aside_validation(Population(1, "train")))
    assert sorted([*fitting, *validation, *test]) == list(range(1000))
    assert (len(fitting), len(validation), len(test)) == pytest.approx((640, 160, 200), abs=2)
    whole, same = (p.kept_rows(1000) for p in set_aside_validation(Population(1)))
    assert list(same) == list(validation) and sorted([*whole, *same]) == list(range(1000))


def test_the_first_of_equals_is_best_and_only_evaluations_try_the_patience():
    choice, standing = Choice("validation/accuracy", 1, patience=2), Standing()
    for number, value in enumerate([float("nan"), 0.5, None, 0.7, 0.7, None], 1):
        metrics = {} if value is None else {choice.metric: value}
        standing = choice.after(standing, number, metrics)
    assert standing == (4, 0.7, 1) and not choice.stops(standing)
    assert choice.stops(choice.after(standing, 7, {"validation/overflowed": 1}))


@pytest.mark.slow
def test_patience_ends_a_run_that_has_its_model_and_its_best_state(patient, store, cli, tmp_path):
    losses = [row["validation/loss"] for row in patient.history]
    best = int(np.argmin(losses)) + 1
    assert (patient.best_round, patient.round, patient.status) == (best, best + 4, "finished")
    last = best + 4
    assert stored(patient).directory.stored_states() == [0, best, last - 2, last - 1, last]
    assert patient.history[0]["train/examples"] == 4 * 13
    assert cli("inspect", f"{patient.path}/model.npz").status == 0
    assert f"The best round is {best}," in cli("inspect", patient.path).out

    shorter = train(store, tmp_path / "shorter", best, JUMPY, validation=True)
    exported = cli("export", patient.path, tmp_path / "m.npz", "--round", "best", "--json").json
    assert exported["round"] == best
    assert (tmp_path / "m.npz").read_bytes() == (tmp_path / "shorter/model.npz").read_bytes()
    rows = set_aside_validation(Population(1, "train"))[1].has_rows(np.arange(80) % ROWS + 1)
    file = write_csv(tmp_path / "v.csv", {name: cells[rows] for name, cells in NOISE.items()})
    measured = cli("evaluate", patient.path, file, "--round", "best", "--json").json
    assert measured["round"] == best and measured["loss"] == pytest.approx(min(losses))
    assert patient.at_round("best").state_sha256 == shorter.state_sha256


def test_predict_takes_a_round_as_evaluate_does(patient, tmp_path):
    patient.export(tmp_path / "best.npz", round="best")
    wanted = bf.predict(tmp_path / "best.npz", NOISE)
    assert patient.predict(NOISE, round="best") == wanted != patient.predict(NOISE)
    assert bf.predict(patient.path, NOISE, round=patient.best_round) == wanted
    with pytest.raises(bf.InputError, match="has not kept the state of round 999"):
        patient.predict(NOISE, round=999)
    with pytest.raises(bf.InputError, match=r"is a model file\. Name the run's folder"):
        bf.predict(tmp_path / "best.npz", NOISE, round=1)


@pytest.mark.slow
def test_interrupts_change_no_choice_and_leave_a_model(patient, store, tmp_path):
    out = tmp_path / "run"
    for number in (patient.best_round, patient.round - 1):
        with pytest.raises(KeyboardInterrupt):
            train(store, out, 40, JUMPY, **PATIENT, progress=After(number, interrupt))
        stopped = bf.open_run(out)
        stopped.export(tmp_path / "m.npz")
        assert stopped.status == "stopped"
        assert (out / "model.npz").read_bytes() == (tmp_path / "m.npz").read_bytes()
    for _ in range(2):
        resumed = train(store, out, 40, JUMPY, **PATIENT, rounds_per_job=3)
        assert timeless(resumed) == timeless(patient) and resumed.status == "finished"
    longer = train(store, out, 40, JUMPY, **PATIENT | {"patience": 5})
    assert longer.round > patient.round
    with pytest.raises(bf.InputError, match="`keep_best` was min:validation/loss"):
        train(store, out, 40, JUMPY, keep_best="accuracy")


@pytest.mark.slow
def test_a_run_with_no_driver_stops_at_the_same_round(patient, tmp_path):
    import apache_beam as beam

    data = bf.load(write_csv(tmp_path / "noise.csv", NOISE), client="id", label="y")
    rounds = patient.round + 3
    with beam.Pipeline(runner="FnApiRunner") as pipeline:
        pipeline | bf.Train(JUMPY, data, out=tmp_path / "piped", rounds=rounds, **PATIENT)
    detached = train(data, tmp_path / "detached", rounds, JUMPY, **PATIENT, detach=True).wait()
    for run in (bf.open_run(tmp_path / "piped"), detached):
        assert run.status == "finished" and timeless(run) == timeless(patient)


@pytest.mark.slow
def test_personal_models_of_the_best_round_are_kept(store, tmp_path):
    ditto = bf.ditto(bf.models.linear(), client=bf.sgd(2.0), batch_size=2)
    run = train(store, tmp_path / "run", 40, ditto, **PATIENT)
    shorter = train(store, tmp_path / "shorter", run.best_round, ditto, validation=True)
    assert run.round == run.best_round + 4
    assert run.evaluate(store, round="best") == shorter.evaluate(store)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_best": "acuracy"}, "Did you mean accuracy"),
        ({"keep_best": "train/loss"}, "no evaluation gives"),
        ({"keep_best": "baseline_accuracy"}, "better, or a lower"),
        ({"patience": 0}, "at least 1"),
        ({"patience": 1, "eval_every": 0}, "nothing is evaluated"),
        ({"patience": 1, "privacy": bf.Privacy(epsilon=1)}, "have no noise"),
        ({"pooled": True, "cohort": 2}, "there is one client"),
    ],
)
def test_mistakes_are_refused(store, tmp_path, settings, message):
    with pytest.raises(bf.InputError, match=message):
        train(store, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_pooled_step_is_the_step_of_all_the_clients_rows(store, tmp_path):
    """The mean of full-batch gradients, weighted by rows, is the gradient of the pooled rows."""
    algorithm = bf.fedsgd(bf.models.linear())
    federated = train(store, tmp_path / "a", 2, algorithm, validation=True).history[-1]
    pooled = train(store, tmp_path / "b", 2, algorithm, validation=True, pooled=True).history[-1]
    assert (pooled["train/clients"], federated["train/clients"]) == (1, 4)
    for name in ("train/examples", "train/loss", "validation/loss", "test/loss"):
        assert pooled[name] == pytest.approx(federated[name], rel=1e-5)


def test_a_callback_and_the_table_have_the_history(store, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)  # a notebook, whose stderr is no terminal
    seen = []
    run = train(store, tmp_path / "run", 3, eval_every=2, progress=[True, seen.append])
    assert seen == timeless(run) and "0/3" in capsys.readouterr().err
    table = run.history_table()
    assert table["round"].to_pylist() == [1, 2, 3]
    assert table["test/loss"].to_pylist() == [None, *(row["test/loss"] for row in seen[1:])]
