"""What a training run holds out."""

import numpy as np
import pytest

import beamfed as bf
from tests.data.test_holdout import is_held_out
from tests.workflows.visits import train, visits, write_csv

HELD = [client for client in map(str, range(200)) if is_held_out(client)]
TRAINED = [client for client in map(str, range(200)) if not is_held_out(client)]


def test_tomorrows_test_clients_did_not_train_today(tmp_path):
    """Each client has a random label and a mark of its own, so a model can only memorize."""

    def table(clients):
        owners = np.repeat(clients, 4)
        labels = np.random.default_rng(0).integers(2, size=201)
        return {"id": owners, "x": np.eye(201, dtype=np.float32)[owners], "y": labels[owners]}

    settings = {"algorithm": bf.fedavg(bf.models.linear(), server=bf.adam(0.5, tau=1e-6))}
    today = train(table(np.arange(200)), tmp_path / "a", 8, cohort=len(TRAINED), **settings)
    assert today.history[-1]["train/loss"] < 0.2
    tomorrow = train(table(np.arange(201)[::-1]), tmp_path / "b", init_from=today.path, **settings)
    assert tomorrow.history[-1]["test/accuracy"] < 0.7


def test_one_table_in_two_orders_trains_and_tests_on_the_same_clients(tmp_path):
    table = visits(range(50), rows=1)
    runs = [
        train({name: cells[::step] for name, cells in table.items()}, tmp_path / str(step), 3)
        for step in (1, -1)
    ]
    first, second = ([row["train/loss"] for row in run.history] for run in runs)
    assert first == pytest.approx(second, rel=1e-5)
    assert runs[0].history[-1]["test/loss"] == pytest.approx(runs[1].history[-1]["test/loss"], 1e-5)


@pytest.mark.parametrize(
    ("clients", "asked", "mode", "examples"),
    [
        (TRAINED[:8] + HELD[:2], None, "clients", 80),
        (TRAINED[:7] + HELD[:2], None, "rows", 72),
        (TRAINED[:3] + HELD[:1], "clients", "clients", 30),
        (TRAINED[:12] + HELD[:3], "rows", "rows", 120),
        (TRAINED[:12], None, "rows", 96),
        (HELD[:12], None, "rows", 96),
    ],
)
def test_the_mode_is_chosen_and_recorded(clients, asked, mode, examples, tmp_path):
    run = train(visits(clients, rows=10), tmp_path, hold_out=asked)
    assert (run.settings["hold_out"], run.history[0]["train/examples"]) == (mode, examples)
    assert "test/accuracy" in run.history[0]


@pytest.mark.parametrize(
    ("data", "mode", "message"),
    [
        (visits(HELD[:3]), "clients", "none is left to train"),
        (visits(TRAINED[:3]), "clients", "No client is held out"),
        (visits(rows=2), "rows", "too small to hold rows out"),
        (visits(), "both", "'clients' or 'rows'"),
    ],
)
def test_a_mode_that_leaves_a_side_empty_is_refused(data, mode, message, tmp_path):
    with pytest.raises(bf.InputError, match=message):
        train(data, tmp_path, hold_out=mode)


def test_a_private_run_goes_by_the_number_of_clients_alone(tmp_path, caplog):
    privacy = bf.Privacy(noise_multiplier=1.0, public_statistics=True)
    run = train(visits(TRAINED[:12]), tmp_path, privacy=privacy)
    assert run.settings["hold_out"] == "clients" and "test/loss" not in run.history[0]
    assert "no test metrics" in caplog.text


@pytest.mark.slow
def test_the_mode_is_inherited_and_a_change_is_warned_of(tmp_path, caplog):
    first = train(visits(range(4)), tmp_path / "a")
    assert train(visits(), tmp_path / "b", init_from=first.path).settings["hold_out"] == "rows"
    assert "flatter" not in caplog.text
    train(visits(), tmp_path / "c", init_from=first.path, hold_out="clients")
    assert "held out rows, not clients" in caplog.text


@pytest.mark.slow
def test_a_run_keeps_its_mode(tmp_path):
    train(visits(), tmp_path, hold_out="rows")
    assert train(visits(), tmp_path, rounds=2).settings["hold_out"] == "rows"
    with pytest.raises(bf.InputError, match="`hold_out` was rows and is now clients"):
        train(visits(), tmp_path, rounds=3, hold_out="clients")


def test_test_data_with_other_labels_stops_before_the_first_round(tmp_path, cli):
    table = visits()
    data = write_csv(tmp_path / "train.csv", table)
    test = write_csv(tmp_path / "test.csv", {**table, "y": np.char.add(table["y"], ".")})
    flags = ("--client", "id", "--label", "y", "--out", tmp_path / "run")
    status, _, err = cli("train", data, "--test", test, *flags)
    assert status == 2 and "Training has: no, yes. The test data has: no., yes." in err
    assert not (tmp_path / "run").exists()


def test_ids_that_were_written_as_floats_get_a_warning(tmp_path, caplog):
    train(visits(), tmp_path / "a")
    assert "look like" not in caplog.text
    train(visits(f"{n}.0" for n in range(30)), tmp_path / "b")
    assert "look like '0.0', which is another client than '0'" in caplog.text
