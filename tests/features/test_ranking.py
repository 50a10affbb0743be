"""AUC, average precision and the metrics of each class, against scikit-learn."""

import numpy as np
import pytest
from sklearn import metrics

import beamfed as bf
from beamfed.features import ranking
from beamfed.runs.stored import stored
from tests.workflows.visits import train


def measured(scores, actual):
    found = ranking.by_class(ranking.histogram(scores[:, None], actual[:, None]))
    return {name: x.item() for name, x in found.items()}


def scored(seed, rows, centre, width, share=0.3):
    rng = np.random.default_rng(seed)
    actual = rng.random(rows) < share
    actual[:2] = True, False
    return centre + width * (rng.normal(size=rows) + actual), actual


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("rows", "centre", "width", "share"),
    [
        (5000, 0, 1, 0.3),
        (5000, -5, 0.01, 0.01),
        (300, 0, 1e-5, 0.5),
        (300, 0, 500, 0.5),
        (4, 9, 0, 0.5),
    ],
)
def test_the_error_is_within_its_bound_for_any_scores(seed, rows, centre, width, share):
    scores, actual = scored(seed, rows, centre, width, share)
    found = measured(scores, actual)
    exact = {
        "auc": metrics.roc_auc_score(actual, scores),
        "average_precision": metrics.average_precision_score(actual, scores),
    }
    for name, value in exact.items():
        assert abs(found[name] - value) <= found[f"{name}_error"] + 1e-12


@pytest.mark.parametrize(("centre", "share"), [(0, 0.5), (-5, 0.01)])
def test_the_bound_is_as_small_as_the_manual_says(centre, share):
    found = measured(*scored(0, 100_000, centre, 1, share))
    assert 0 < found["auc_error"] < 0.002 and 0 < found["average_precision_error"] < 0.002


def table(classes, seed=0, rows=900):
    rng = np.random.default_rng(seed)
    y = rng.choice(classes, rows, p=np.arange(classes, 0, -1) / (classes * (classes + 1) / 2))
    # One client has several batches.
    ids = np.maximum(np.arange(rows) // 60, 9)
    return {"id": ids, "x": rng.normal(size=(rows, classes)) + np.eye(classes)[y], "y": y}


def probabilities(run, rows):
    return bf.lite.Interpreter(run.path).run(rows["x"].astype(np.float32))[0].astype(float)


@pytest.mark.parametrize("classes", [2, 4])
def test_a_runs_metrics_are_scikit_learns(tmp_path, classes):
    rows = table(classes)
    data = bf.load(bf.load(rows, client="id", label="y").partition(tmp_path / "store"))
    run = train(data, tmp_path / "run", test=data)
    found, y, chances = run.evaluate(data), rows["y"], probabilities(run, rows)
    ranked = (y, chances[:, 1]) if classes == 2 else (np.eye(classes)[y], chances)
    exact = {
        "auc": metrics.roc_auc_score(*ranked),
        "average_precision": metrics.average_precision_score(*ranked),
    }
    for name, value in exact.items():
        assert abs(found[name] - value) <= found[f"{name}_error"] < 0.002
        assert run.history[-1].get(f"test/{name}") == (found[name] if classes == 2 else None)
    expected = np.transpose(metrics.precision_recall_fscore_support(y, chances.argmax(1)))
    names = "precision", "recall", "f1", "examples"
    by_class = [[found["by_class"][str(c)][name] for name in names] for c in range(classes)]
    np.testing.assert_allclose(by_class, expected)
    assert found["macro_f1"] == pytest.approx(
        metrics.f1_score(y, chances.argmax(1), average="macro")
    )


@pytest.mark.slow
def test_test_data_of_one_class_has_no_auc(cli, tmp_path):
    rows = table(2, rows=120)
    np.savez(tmp_path / "zeros.npz", **{name: x[rows["y"] == 0] for name, x in rows.items()})
    run = train(rows, tmp_path / "run", test=bf.load(tmp_path / "zeros.npz", label="y"))
    assert "test/auc" not in run.history[-1] and run.status == "finished"
    assert cli("evaluate", run.path, tmp_path / "zeros.npz", "--json").json["auc"] is None
    assert "class  examples  precision" in cli("evaluate", run.path, tmp_path / "zeros.npz").out


def test_neither_training_nor_a_private_model_depends_on_them(tmp_path):
    privacy = bf.Privacy(noise_multiplier=1, reproducible=True)
    runs = []
    for seed in (1, 2):
        test = bf.load(table(2, seed), client="id", label="y")
        runs.append(
            train(table(2), tmp_path / str(seed), test=test, privacy=privacy, labels=[0, 1])
        )
        runs[-1].export(tmp_path / f"{seed}.onnx")
    assert runs[0].history[-1]["test/auc"] != runs[1].history[-1]["test/auc"]
    for suffix in ("onnx", "onnx.json"):
        assert (tmp_path / f"1.{suffix}").read_bytes() == (tmp_path / f"2.{suffix}").read_bytes()
    plan = stored(runs[0]).directory
    for name, has_histogram in {"next": False, "evaluate": True}.items():
        types = {op.type for op in plan.read_computation(name).function.walk()}
        assert ("ScatterAdd" in types) == has_histogram
