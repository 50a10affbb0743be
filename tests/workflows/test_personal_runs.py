"""Personalized runs and their kin, through the commands."""

import csv

import numpy as np
import pytest

import beamfed as bf
from tests.workflows.visits import write_csv

pytestmark = pytest.mark.slow

DATA = ["--client", "id", "--label", "y"]


@pytest.fixture(scope="module")
def table():
    """Half of the clients have the opposite rule, so no shared model can beat chance."""
    ids = np.repeat(np.arange(12), 40)
    x = np.random.default_rng(0).normal(size=len(ids))
    return {"id": ids, "x": x, "y": np.where((x > 0) == ids % 2, "yes", "no")}


@pytest.fixture(scope="module")
def data(table, tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("data") / "opposites.csv", table)


@pytest.fixture(scope="module")
def store(data):
    return bf.load(data, client="id", label="y").partition(data.with_name("store"))


@pytest.fixture(scope="module")
def ditto(store, data):
    algorithm = bf.ditto(bf.models.linear(), client=bf.sgd(0.5), mu=0.01)
    return bf.train(algorithm, store, rounds=4, out=data.with_name("ditto"))


def test_each_client_is_scored_with_its_own_model_on_its_own_rows(ditto, cli, store):
    assert ditto.settings["hold_out"] == "rows" and ditto.history[-1]["test/accuracy"] > 0.9
    assert cli("evaluate", ditto.path, store.path, "--json").json["accuracy"] > 0.9
    assert cli("evaluate", ditto.path, store.path, "--shared", "--json").json["accuracy"] < 0.6


@pytest.mark.parametrize("client", ["2", "3"])
def test_predict_and_export_can_use_one_clients_model(ditto, cli, data, table, tmp_path, client):
    model, out = tmp_path / "own.tflite", tmp_path / "out.csv"
    assert cli("export", ditto.path, model, "--as-client", client).status == 0
    for source in ([ditto.path, "--as-client", client], [model]):
        assert cli("predict", *source, data, "--out", out).status == 0
        right = np.array([row["prediction"] for row in csv.DictReader(out.open())]) == table["y"]
        alike = table["id"] % 2 == int(client) % 2
        assert right[alike].mean() > 0.85 and right[~alike].mean() < 0.15


def test_a_new_client_gets_the_shared_model(ditto, caplog):
    weights = ditto.as_client("newcomer").weights
    assert all(np.array_equal(weights[name], shared) for name, shared in ditto.weights.items())
    assert "has not trained, so it gets the shared model" in caplog.text


def test_a_gate_judges_the_model_that_is_exported(ditto, tmp_path, caplog):
    with pytest.raises(bf.GateError):
        ditto.export(tmp_path / "shared.npz", require="test/accuracy>=0.9")
    ditto.as_client("0").export(tmp_path / "own.npz")
    assert "This is the shared model" not in caplog.text
    ditto.export(tmp_path / "shared.npz")
    assert "This is the shared model" in caplog.text


def test_fine_tuning_is_measured_on_rows_that_it_has_not_seen(cli, store, table, tmp_path):
    flags = ["--model", "linear", "--rounds", 1, "--hold-out", "rows", "--batch-size", 0, "--json"]
    trained = cli("train", store.path, *flags, "--client-lr", 0.5, "--out", tmp_path).json
    before, after = (
        cli("evaluate", tmp_path, store.path, "--finetune-epochs", epochs, "--json").json
        for epochs in (0, 2)
    )
    assert before["loss"] == pytest.approx(trained["history"][-1]["test/loss"])

    run, losses = bf.open_run(tmp_path), []
    kernel, bias = (np.float64(weight) for weight in run.weights.values())
    x = (table["x"] - table["x"].mean()) / table["x"].std()
    is_test = np.arange(1, 41) * (5**0.5 - 1) / 2 % 1 < 0.2
    for own, y in zip(x.reshape(12, 40, 1), (table["y"] == "yes").reshape(12, 40), strict=True):
        w, b, y = kernel, bias, np.eye(2)[y.astype(int)]

        def probabilities(rows, own=own):
            scores = np.exp(own[rows] @ w + b)  # noqa: B023
            return scores / scores.sum(1, keepdims=True)

        for _ in range(2):
            error = (probabilities(~is_test) - y[~is_test]) / (~is_test).sum()
            w, b = w - 0.5 * own[~is_test].T @ error, b - 0.5 * error.sum(0)
        losses += list(-np.log((probabilities(is_test) * y[is_test]).sum(1)))
    assert after["examples"] == len(losses)
    assert after["loss"] == pytest.approx(np.mean(losses), rel=2e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--algorithm scaffold --top-k 0.5 --error-feedback",
        "--algorithm fedbuff --concurrency 8 --attackers 0.3 --attack label-flip",
        "--personal output/bias --robust krum:1 --deadline 0.5 --attackers 0.3 --attack scale:-2",
    ],
)
def test_the_flags_train_and_their_job_file_gives_the_same_bits(cli, store, tmp_path, flags):
    usual = ["--model", "linear", "--rounds", 2, "--cohort", 6, "--json"]
    trained = cli("train", store.path, *usual, *flags.split(), "--out", tmp_path / "a").json
    job = cli("inspect", tmp_path / "a", "--job").out
    assert "algorithm_json" not in job and "algorithm-json" not in job
    (tmp_path / "job.yaml").write_text(job)
    (tmp_path / "a").rename(tmp_path / "first")
    assert cli("apply", tmp_path / "job.yaml").status == 0
    assert bf.open_run(tmp_path / "a").state_sha256 == trained["state_sha256"]


def test_flipped_labels_teach_the_opposite(tmp_path, table):
    table = {**table, "y": np.where(table["x"] > 0, "yes", "no")}
    algorithm = bf.fedavg(bf.models.linear(), attackers=0.99, attack="label-flip")
    run = bf.train(algorithm, bf.load(table, client="id", label="y"), rounds=5, out=tmp_path)
    assert run.history[-1]["test/accuracy"] < 0.15


def test_a_private_run_keeps_its_clients_own_models_to_itself(store, tmp_path):
    privacy = bf.Privacy(noise_multiplier=1, public_statistics=True)
    algorithm = bf.fedavg(bf.models.linear(), personal="output/bias")
    run = bf.train(algorithm, store, rounds=1, privacy=privacy, out=tmp_path)
    with pytest.raises(bf.InputError, match="a client's own model has no noise"):
        run.as_client("1")
