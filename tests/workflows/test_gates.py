"""`export` with requirements, and of a chosen round."""

import json
import math
import shutil

import numpy as np
import pytest

import beamfed as bf
from beamfed.workflows.conditions import Condition
from tests.workflows.visits import After, contents, train, visits, write_csv

PRIVATE = bf.Privacy(noise_multiplier=0.1, public_statistics=True)


def flipped(table):
    return table | {"y": np.where(table["y"] == "yes", "no", "yes")}


def accuracy(run):
    return run.history[-1]["test/accuracy"]


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return train(visits(), tmp_path_factory.mktemp("gates") / "good", 5)


def test_a_gate_that_fails_leaves_the_old_model_and_one_that_holds_replaces_it(good, cli, tmp_path):
    model = tmp_path / "out/model.npz"
    train(flipped(visits()), tmp_path / "old").export(model)
    before, reached = contents(model.parent), accuracy(good)
    export = ["export", good.path, model, "--json", "--require", "round == 5", "--require"]
    stopped = cli(*export, f"test/accuracy>{reached!r}")
    assert stopped.status == 3 and contents(model.parent) == before
    found = [(c["value"], c["holds"]) for c in json.loads(stopped.out)["conditions"]]
    assert found == [(5, True), (reached, False)]
    assert cli(*export, f"test/accuracy>={reached!r}").json["round"] == 5
    np.testing.assert_array_equal(np.load(model)["output/kernel"], good.weights["output/kernel"])
    written = model.stat()
    assert cli(*export, "test/macro_f1>0.5").status == 0  # which is in no history
    assert model.stat().st_ino == written.st_ino
    assert "hold this model already" in cli("export", good.path, model).out


@pytest.mark.parametrize("value", [None, math.nan, math.inf, -math.inf, "1", [1]])
@pytest.mark.parametrize("relation", [">=", "<=", "==", "<", ">"])
def test_only_a_finite_number_passes(value, relation):
    assert not Condition.parse(f"m{relation}1").check(value)["holds"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--require test/accuracy", "In a shell it needs the quotes"),
        ("--require test/accuracy>=nan", "takes a metric"),
        ("--require test/accuracy=>0.9", "takes a metric"),
        ("--require test/acuracy>=0.9", "Did you mean test/accuracy?"),
        ("--require accuracy>=0.9", "Did you mean test/accuracy?"),
        ("--round 2", "has those of: 3, 4, 5"),
        ("--round last", "or best"),
        ("--tolerance 0.1", "goes with --no-worse-than"),
        ("--test digits", "Test data is for"),
        ("--no-worse-than absent", "is not a run"),
        ("--no-worse-than latest:absent/*", "Check the pattern"),
    ],
)
def test_wrong_requirements_are_refused(flags, message, good, cli, tmp_path):
    refused = cli("export", good.path, tmp_path / "m.npz", *flags.split())
    assert refused.status == 2 and message in refused.err and not contents(tmp_path)


@pytest.mark.slow
def test_an_absent_metric_does_not_pass(tmp_path):
    run, test = train(visits(), tmp_path / "run", eval_every=0), visits(seed=1)
    for condition in ("test/loss<9", "privacy/epsilon<9"):
        with pytest.raises(bf.GateError, match="has no finite value"):
            run.export(tmp_path / "m.npz", require=condition)
    assert run.export(tmp_path / "m.npz", require="test/loss<9", test=test)


@pytest.mark.slow
def test_an_unfinished_run_passes_only_at_a_round_that_is_named(tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(visits(), tmp_path / "stopped", 9, progress=After(2, interrupt))
    with pytest.raises(bf.DivergedError):
        wild = bf.fedavg(bf.models.linear(), server=bf.sgd(1e30))
        train(visits() | {"x": visits(seed=1)["x"]}, tmp_path / "diverged", 2, wild)
    for status in ("stopped", "diverged"):
        run = bf.open_run(tmp_path / status)
        for chosen in (None, "best"):
            with pytest.raises(bf.GateError, match=f"has the status {status}"):
                run.export(tmp_path / "m.npz", require="test/accuracy>=0", round=chosen)
        assert not (tmp_path / "m.npz").exists()
    assert run.export(tmp_path / "m.npz", require="test/accuracy>=0", round=1)


@pytest.mark.slow
def test_a_kept_round_is_the_model_and_the_score_of_a_run_that_ended_there(good, cli, tmp_path):
    shorter = train(visits(), tmp_path / "shorter", 3)
    export = ["export", good.path, tmp_path / "m.npz", "--round", 3, "--json"]
    [checked] = cli(*export, "--require", "test/loss<9").json["conditions"]
    assert checked["value"] == pytest.approx(shorter.history[-1]["test/loss"], rel=1e-6)
    assert (tmp_path / "m.npz").read_bytes() == (tmp_path / "shorter/model.npz").read_bytes()


@pytest.mark.slow
def test_the_best_round_has_the_least_error_on_the_test_data(cli, tmp_path):
    table = visits()
    rising, falling = (table | {"y": table["x"] * sign} for sign in (1, -1))
    slow = bf.fedavg(bf.models.linear(), client=bf.sgd(0.05))
    run = train(rising, tmp_path / "run", 5, slow)
    export = ["export", run.path, tmp_path / "m.npz", "--round", "best", "--json"]
    assert cli(*export).json["round"] == 5
    assert cli(*export, "--test", write_csv(tmp_path / "t.csv", falling)).json["round"] == 3


@pytest.mark.parametrize("hold_out", ["clients", "rows"])
@pytest.mark.slow
def test_two_runs_are_measured_on_the_same_data(hold_out, tmp_path):
    store = bf.load(visits(), client="id", label="y").partition(tmp_path / "store")
    ours, model = train(store, tmp_path / "runs/a", 5, hold_out=hold_out), tmp_path / "m.npz"
    assert ours.export(model, no_worse_than=f"latest:{tmp_path}/runs/*")  # it is the first
    # Each is good by its own history, and wrong about the other's rows.
    theirs = train(flipped(visits()), tmp_path / "runs/b", 5, hold_out=hold_out)
    assert min(accuracy(ours), accuracy(theirs)) > 0.8
    assert ours.export(model, no_worse_than=f"latest:{tmp_path}/runs/*")
    test = flipped(visits(seed=1))
    with pytest.raises(bf.GateError) as stopped:
        ours.export(model, no_worse_than=theirs.path, test=test)
    [found] = stopped.value.findings["conditions"]
    assert [found["value"], found["bound"]] == [
        r.evaluate(test)["accuracy"] for r in (ours, theirs)
    ]
    assert ours.export(model, no_worse_than=theirs.path, test=test, tolerance=1)
    with pytest.raises(bf.GateError) as stopped:
        ours.export(model, no_worse_than=theirs.path, require="round>5")
    assert stopped.value.findings["conditions"][1]["value"] == pytest.approx(accuracy(ours))
    shutil.rmtree(store.path)
    with pytest.raises(bf.InputError, match="is gone or has changed"):
        ours.export(model, no_worse_than=theirs.path)


@pytest.mark.slow
def test_a_run_of_another_task_is_not_compared(good, tmp_path):
    other = train(visits() | {"y": visits()["x"]}, tmp_path / "other")
    with pytest.raises(bf.InputError, match="another label or task"):
        good.export(tmp_path / "m.npz", no_worse_than=other.path)


@pytest.mark.slow
def test_a_private_runs_gate_takes_only_what_is_public(good, tmp_path):
    run, model = train(visits(), tmp_path / "run", 3, privacy=PRIVATE), tmp_path / "m.npz"
    test = visits(range(100, 130), seed=1)
    for asked in ({"require": "test/loss<9"}, {"round": "best"}, {"no_worse_than": good.path}):
        for data in ({}, {"test": test}, {"public_test": True}):
            with pytest.raises(bf.InputError, match="is private"):
                run.export(model, **asked, **data)
    with pytest.raises(bf.InputError, match="'train/loss' has no noise"):
        run.export(model, require="train/loss<9")
    spent = run.summary()["privacy"]["epsilon"]
    with pytest.raises(bf.GateError, match="privacy/epsilon"):
        run.export(model, require=f"privacy/epsilon<{spent}", round=1)
    assert not model.exists()
    assert run.export(model, require="test/loss<9", test=test, public_test=True)
