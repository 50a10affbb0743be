"""A round of the user's own, with a model."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import beamfed as bf
from tests.features.test_by_name import imported, predictions, softmax
from tests.workflows.visits import train, visits, write_csv


def fedsgd(model, state, data):
    def at_client(weights, rows):
        return bf.value_and_grad(model.loss)(weights, rows.stack())

    each = bf.federated_map(at_client, (bf.federated_broadcast(state.weights), data))
    loss, gradients = bf.federated_mean(each, weight=data.count())
    return {"weights": state.weights - 0.5 * gradients}, {"train": {"loss": loss}}


def by_name(net, *, x):
    return net.dense(bf.ops.tanh(net.dense(x[:, None], 3, "first")), net.outputs)


WEIGHTS = {"w": np.float32([[1, -2]]), "b": np.float32([0.5, 0])}
FROM_A_FILE = imported(lambda w, b, x: x @ w + b, WEIGHTS, x=bf.TensorType(np.float32, (None, 1)))
linear = bf.process(model=bf.models.linear())(fedsgd)


@pytest.mark.parametrize(
    ("model", "freeze"), [(bf.models.mlp([4]), ()), (by_name, ["first"]), (FROM_A_FILE, ["b"])]
)
def test_any_model_trains_as_the_built_in_algorithm_would(tmp_path, model, freeze):
    data = bf.load(bf.load(visits(), client="id", label="y").partition(tmp_path / "store"))
    own = bf.run(bf.process(model=model, freeze=freeze)(fedsgd), data, rounds=2, out=tmp_path / "a")
    usual = train(data, tmp_path / "b", 2, bf.fedsgd(model, client=bf.sgd(0.5), freeze=freeze))
    assert list(own.weights) == list(usual.weights)
    for name, weight in usual.weights.items():
        assert_allclose(own.weights[name], weight, atol=1e-6)
    for name in ("train/loss", "test/loss", "test/accuracy"):
        assert own.history[-1][name] == pytest.approx(usual.history[-1][name], rel=1e-5)


@pytest.mark.slow
def test_its_run_resumes_and_serves_every_command(cli, tmp_path):
    table, name = visits(), f"{__name__}:linear"
    data, out = write_csv(tmp_path / "a.csv", table), tmp_path / "run"
    flags = [data, "--client", "id", "--label", "y", "--json", "--out"]
    cli("run", name, *flags, out)
    resumed = cli("run", name, *flags, out, "--rounds", 2).json
    whole = cli("train", "--algorithm", name, *flags, tmp_path / "b", "--rounds", 2).json
    assert resumed["state_sha256"] == whole["state_sha256"]
    assert cli("export", out, tmp_path / "m.tflite").status == 0
    answers = [row["prediction"] for row in predictions(tmp_path / "m.tflite", data, tmp_path)]
    assert cli("evaluate", out, data, "--json").json["accuracy"] == np.mean(answers == table["y"])
    assert cli("train", *flags, tmp_path / "c", "--init-from", out, "--rounds", 1).status == 0
    private = cli(
        "train",
        "--algorithm",
        name,
        *flags,
        tmp_path / "d",
        "--noise-multiplier",
        1,
        "--public-statistics",
    )
    assert private.status == 2 and "no private form" in private.err


def test_it_keeps_a_state_sets_statistics_and_is_given_an_evaluation(tmp_path):
    def with_a_mean(net, x):
        net.statistic("mean", np.float32(0))
        net.update("mean", x.mean())
        return net.dense(x, net.outputs, "output")

    def worst_client(model, state, data):
        def error(weights, rows):
            batch = rows.stack()
            return bf.ops.softmax_cross_entropy(
                model.apply(weights, batch), model.labels(batch)
            ).mean()

        errors = bf.federated_map(error, (bf.federated_broadcast(state.weights), data))
        return {"worst": bf.federated_max(errors), "rounds": state.rounds}

    @bf.process(
        lambda model: {"weights": model.weights, "rounds": 0},
        model=with_a_mean,
        evaluate=worst_client,
    )
    def only_statistics(model, state, data):
        def at_client(weights, rows):
            return {**weights, **model.loss_and_statistics(weights, rows.stack())[1]}

        found = bf.federated_map(at_client, (bf.federated_broadcast(state.weights), data))
        return {"weights": bf.federated_max(found), "rounds": state.rounds + 1}, {}

    table = visits(range(5))
    data = bf.load(table, client="id", label="y")
    run = bf.train(only_statistics, data, test=data, rounds=2, out=tmp_path)
    x, w = (table["x"] - table["x"].mean()) / table["x"].std(), run.weights
    assert w["mean"] == pytest.approx(x.reshape(5, 6).mean(1).max(), rel=1e-5)
    chances = softmax(x[:, None] * w["output/kernel"])[np.arange(30), 1 * (table["y"] == "yes")]
    losses, last = -np.log(chances).reshape(5, 6).mean(1), run.history[-1]
    assert (last["test/worst"], last["test/loss"]) == pytest.approx(
        (losses.max(), losses.mean()), 1e-5
    )
    assert_array_equal([last["test/rounds"], run.state["rounds"]], 2)


def test_mistakes_are_named(tmp_path):
    with pytest.raises(bf.InputError, match="a first state alone, or else a `model`"):
        bf.process(0, evaluate=fedsgd)
    with pytest.raises(bf.InputError, match="the first state is a function of it"):
        bf.process({"count": 0}, model=by_name)
    without = bf.process(lambda model: model.weights, model=by_name)(fedsgd)
    with pytest.raises(bf.InputError, match="a dict that has all of its weights"):
        train(visits(), tmp_path, 1, without)
