"""A run's status, and divergence."""

import json
import math

import numpy as np
import pytest

import beamfed as bf
from beamfed.workflows import health
from tests.workflows.visits import After, train, visits, write_csv


def regression(tmp_path, *flags):
    table = visits(rows=300)
    data = write_csv(tmp_path / "table.csv", {**table, "y": table["x"] * 3})
    columns = ("--client", "id", "--label", "y", "--model", "linear")
    return "train", data, *columns, "--out", tmp_path / "run", "--json", *flags


@pytest.mark.parametrize("rounds", [1, 50])
def test_a_run_whose_clients_are_all_dropped_has_diverged_and_has_no_loss(rounds, tmp_path, cli):
    status, out, err = cli(*regression(tmp_path, "--client-lr", 50, "--rounds", rounds))
    found = json.loads(out)
    assert (status, found["status"], found["round"]) == (1, "diverged", min(rounds, 3))
    assert "--client-lr" in found["error"] and "Error: Training diverged" in err
    assert not any("train/loss" in row for row in found["history"])
    assert cli("inspect", tmp_path / "run", "--json").json["status"] == "diverged"


def test_a_finite_loss_that_blew_up_has_diverged_each_time_that_it_is_asked(tmp_path, cli, caplog):
    command = regression(tmp_path, "--client-lr", 0.1, "--server-lr", 4, "--rounds", 8)
    for _ in range(2):
        status, out, _ = cli(*command)
        found = json.loads(out)
        assert (status, found["status"]) == (1, "diverged")
        assert 1e3 < found["history"][-1]["train/loss"] < math.inf
    assert cli("export", tmp_path / "run", tmp_path / "model.npz").status == 0
    assert "diverged, so its model" in caplog.text


def test_a_model_that_is_not_finite_is_never_committed(tmp_path):
    class Exploding:
        def init(self, weights):
            return ()

        def step(self, state, weights, gradients, finished):
            scale = bf.ops.where(finished < 2, np.float32(0), np.float32(np.inf))
            return state, bf.map_structure(lambda w, g: w - g - scale, weights, gradients)

    with pytest.raises(bf.DivergedError, match="Round 3.*not finite"):
        train(visits(), tmp_path, 5, bf.fedavg(bf.models.linear(), server=Exploding()))
    run = bf.open_run(tmp_path)
    assert (run.round, run.status) == (2, "diverged")
    assert all(np.isfinite(weight).all() for weight in run.weights.values())
    assert not list(tmp_path.glob("states/round-000003.*"))


@pytest.mark.parametrize(
    ("row", "other", "message"),
    [
        ({"train/examples": 0, "train/late": 3}, {"train/examples": 1}, "raise `deadline`"),
        ({"train/attackers": 0}, {"train/attackers": 1}, "No attacker took part"),
        ({"test/recall": 0.0}, {"test/recall": 0.1, "test/precision": 1.0}, "F1 is 0"),
    ],
)
def test_a_run_that_did_not_do_what_was_meant_says_so(row, other, message, caplog):
    health.check_ending([row, other], True)
    assert not caplog.text
    health.check_ending([row, row], True)
    assert message in caplog.text


def test_a_loss_that_overflows_is_told_and_not_committed():
    metrics = health.screen(None, {"test/loss": math.inf, "test/rmse": math.nan, "test/n": 1.0})
    assert metrics == {"test/overflowed": 1, "test/n": 1.0}
    with pytest.raises(bf.DivergedError, match="no longer finite"):
        health.check_ending([metrics], has_usual_loss=False)


@pytest.mark.parametrize(
    ("losses", "test_loss", "diverged"),
    [
        ([1, 0.5, 0.2], 0.2, False),
        ([0.001, 0.5, 0.4, 0.5], 0.5, False),  # a lucky first cohort
        ([1, 0.5, 0.5, 900], 0.5, False),  # an outlier in the last cohort
        ([1, 0.5, 0.5, 0.5], 1e5, False),  # an outlier in the test data
        ([1, 500, 300, 2], 2, False),
        ([1, 0.5, 0.5, 900], 900, True),
        ([1, 30, 200, 900], 0.5, True),
        ([5000], 5000, True),
        ([1], 1e20, True),
    ],
)
def test_which_losses_have_blown_up(losses, test_loss, diverged):
    history = [{"train/loss": loss} for loss in losses]
    history[-1]["test/loss"] = test_loss
    assert (health._blown_up_loss(history) is not None) == diverged


def test_the_status_follows_the_driver(tmp_path):
    seen = []

    def interrupt():
        seen.append(bf.open_run(tmp_path).status)
        raise KeyboardInterrupt

    assert train(visits(), tmp_path).status == "finished"
    with pytest.raises(KeyboardInterrupt):
        train(visits(), tmp_path, 3, progress=After(2, interrupt))
    assert [*seen, bf.open_run(tmp_path).status] == ["running", "stopped"]
    (tmp_path / "status.json").write_text('{"status": "running"}')  # as a kill leaves it
    assert bf.open_run(tmp_path).status == "stopped"


def test_wrong_input_prints_json_too(tmp_path, cli):
    status, out, _ = cli("inspect", tmp_path / "nothing", "--json")
    assert status == 2 and "nothing" in json.loads(out)["error"]


def test_train_takes_a_store_and_shows_progress(tmp_path, capsys):
    store = bf.load(visits(), client="id", label="y").partition(tmp_path / "store")
    run = train(store, tmp_path / "a", test=store, progress=True)
    assert "Round 1/1: train/loss" in capsys.readouterr().err
    assert run.state_sha256 == train(bf.load(store), tmp_path / "b", eval_every=0).state_sha256
    with pytest.raises(bf.InputError, match="progress is True, a function"):
        train(store, tmp_path / "c", progress="yes")


@pytest.mark.parametrize("flag", ["--rounds-per-job", "--threads"])
@pytest.mark.parametrize("number", [10**9, 10**20])
def test_huge_counts_meet_a_limit(flag, number, tmp_path, cli):
    status, _, err = cli("train", "digits", "--rounds", number, flag, number, "--out", tmp_path)
    assert status == 2 and f"{flag} is at most" in err


@pytest.mark.slow
def test_escape_characters_in_names_reach_no_terminal(tmp_path, command):
    table, name = visits(), "a\x1b[2Jb"
    columns = {"id": table["id"], name: table["x"], f"{name}_id": np.arange(180), "y": table["y"]}
    data = write_csv(tmp_path / f"{name}.csv", columns)
    (tmp_path / "mine.py").write_text(
        "import beamfed as bf\n"
        "@bf.process(0)\n"
        "def step(state, data):\n"
        f"    return state, {{{name!r}: state}}\n"
    )
    flags = (data, "--client", "id", "--rounds", 1, "--out")
    for status, arguments in [
        (0, ("train", *flags, "a", "--label", "y")),  # a warning
        (2, ("train", *flags, "b", "--label", "a[2Jc")),  # a hint
        (0, ("run", "mine:step", *flags, "c")),  # a metric in the progress line
    ]:
        found = command(*arguments, cwd=tmp_path)
        assert found.status == status, found.err
        assert "\x1b" not in found.out + found.err and "\\x1b[2Jb" in found.err
