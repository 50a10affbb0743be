"""Class weights, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.utils.class_weight import compute_sample_weight

import beamfed as bf
from tests.workflows.visits import train, visits, write_csv


def rare(seed=0, rows=400, share=0.1):
    rng = np.random.default_rng(seed)
    y = rng.random(rows) < share
    x = rng.normal(size=rows) + 1.5 * y
    return {"id": np.arange(rows) % 4, "x": x, "y": np.where(y, "yes", "no")}


def from_zero(net, x):
    return net.dense(x, net.outputs, "output", init=0.0)


@pytest.mark.parametrize("loss", [None, bf.ops.softmax_cross_entropy])
@pytest.mark.parametrize("given", ["balanced", {"yes": 7}])
def test_a_step_weighs_each_row_as_scikit_learn_does(tmp_path, given, loss):
    rows = rare()
    algorithm = bf.fedsgd(from_zero, client=bf.sgd(1.0), class_weight=given, loss=loss)
    run = train(rows, tmp_path, algorithm=algorithm, eval_every=0)
    x = (rows["x"] - rows["x"].mean()) / rows["x"].std()
    errors = compute_sample_weight(given, rows["y"]) * ((rows["y"] == "yes") - 0.5)
    assert run.weights["output/kernel"][0, 1] == pytest.approx((errors * x).mean(), rel=1e-5)
    assert run.weights["output/bias"][1] == pytest.approx(errors.mean(), abs=1e-6)


@pytest.mark.slow
def test_balanced_weights_find_a_rare_class_here_and_in_the_next_run(cli, tmp_path):
    rows = rare(rows=2000, share=0.02)
    data = write_csv(tmp_path / "rare.csv", rows)
    flags = ["--client", "id", "--label", "y", "--model", "linear", "--rounds", 4, "--test", data]
    flags += ["--batch-size", 50]
    pooled = LogisticRegression(class_weight="balanced").fit(rows["x"][:, None], rows["y"])
    best = (pooled.predict(rows["x"][rows["y"] == "yes", None]) == "yes").mean()
    plain, weighted = tmp_path / "plain", tmp_path / "weighted"
    assert "Its AUC is 0.8" in cli("train", data, *flags, "--out", plain).out
    flags += ["--class-weight", "balanced", "--init-from", plain]
    assert cli("train", data, *flags, "--out", weighted).status == 0
    recalls = [bf.evaluate(run, data)["by_class"]["yes"]["recall"] for run in (plain, weighted)]
    assert recalls[0] < 0.1 and recalls[1] == pytest.approx(best, abs=0.1)
    assert "counts" not in str(bf.open_run(weighted).saved_model().metadata)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["balance"], "--class-weight is 'balanced', or has a weight"),
        (["yes=many"], "weights as in yes=10,no=1"),
        (["yes=-1"], "'yes' needs a number from 0"),
        (["yess=2"], "'yess', which is no class of 'y'. Did you mean yes?"),
        (["balanced", "--label", "x"], "needs a label of classes, and the task is regression"),
        (
            ["balanced", "--noise-multiplier", 1, "--labels", "no,yes", "--scale", "x=0:1"],
            "which a private run does not read from the data",
        ),
    ],
)
def test_weights_that_cannot_apply_are_refused(cli, tmp_path, flags, message):
    data = write_csv(tmp_path / "a.csv", visits())
    label = [] if "--label" in flags else ["--label", "y"]
    found = cli(
        "train", data, "--client", "id", *label, "--class-weight", *flags, "--out", tmp_path / "r"
    )
    assert found.status == 2 and message in found.err
