"""From the command line: runs exported to ONNX, and ONNX files trained."""

import csv

import numpy as np
import onnx
import pytest

import beamfed as bf
from beamfed.interop.onnx.importing import load_onnx
from beamfed.privacy.statement import NO_GUARANTEE
from tests.interop.onnx.oracle import run_onnxruntime
from tests.interop.onnx.test_onnx_import import convolutional, model_from

IMAGES = np.random.default_rng(0).random((7, 8, 8), np.float32)


def check_export(cli, folder, *inputs):
    path = folder / "model.onnx"
    assert cli("export", folder / "run", path).status == 0
    saved = bf.open_run(folder / "run").saved_model()
    expected = saved.function(*saved.weights.values(), *inputs)
    for pair in zip(run_onnxruntime(path.read_bytes(), *inputs), expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-6, strict=True)
    assert load_onnx(path).metadata == {
        **saved.metadata,
        "guarantee": NO_GUARANTEE,
        "privacy": None,
    }


def train(cli, folder, *arguments):
    return cli("train", *arguments, "--out", folder / "run", "--json").json


@pytest.mark.parametrize("model", ["linear", "mlp", "cnn", "lstm"])
def test_runs_on_images_export(model, cli, tmp_path):
    train(cli, tmp_path, "digits", "--model", model, "--rounds", 1, "--cohort", 2)
    check_export(cli, tmp_path, IMAGES)


@pytest.mark.parametrize("label", ["bought", "spent"])
def test_runs_on_tables_export_with_their_preprocessing(label, cli, tmp_path):
    rng, table = np.random.default_rng(0), tmp_path / "visits.csv"
    with table.open("w", newline="") as stream:
        rows = (
            [i % 12, rng.normal(40, 9) if i % 7 else "", "abc"[i % 3], rng.normal(), "ny"[i % 2]]
            for i in range(240)
        )
        csv.writer(stream).writerows([["user", "age", "city", "spent", "bought"], *rows])
    options = "--client", "user", "--label", label, "--features", "age,city", "--rounds", 1
    train(cli, tmp_path, table, *options)
    numbers, categories = bf.open_run(tmp_path / "run").saved_model().input_types
    ages, cities = np.array([[31], [np.nan], [70]]), np.arange(3)
    check_export(cli, tmp_path, ages.astype(numbers.dtype), cities.astype(categories.dtype))


@pytest.mark.slow
def test_an_onnx_file_is_trained_with_a_frozen_layer(cli, tmp_path):
    onnx.save(convolutional(batch=1), tmp_path / "net.onnx")
    start = load_onnx(tmp_path / "net.onnx").weights
    options = "--model", tmp_path / "net.onnx", "--freeze", "stem_*", "--rounds", 20, "--cohort", 5
    history = train(cli, tmp_path, "digits", *options)["history"]
    assert history[-1]["test/accuracy"] > 0.7

    check_export(cli, tmp_path, IMAGES)
    trained = load_onnx(tmp_path / "model.onnx").weights
    changed = {name for name in start if (trained[name] != start[name]).any()}
    assert changed == {"scale", "shift", "head_w", "head_b"}


def baskets(folder):
    """Whether item 3 is among three, and whether a reading is high: the label needs both."""
    rng = np.random.default_rng(0)
    items, readings = rng.integers(0, 8, (600, 3)), rng.normal(size=(600, 2)).astype(np.float32)
    has_three = (items == 3).any(1).astype(int)
    columns = {"user": np.arange(600) % 30, "items": items, "readings": readings, "has": has_three}
    np.savez(folder / "d.npz", **columns, both=has_three | (readings[:, 0] > 0.5))
    return items, readings


@pytest.mark.slow
def test_a_file_with_two_inputs_gets_the_columns_of_their_names(cli, tmp_path):
    items, readings = baskets(tmp_path)
    model = model_from(
        """(float[N,2] readings, int64[N,3] items) => (float[N,2] y) {
            rows = Gather(table, items) pooled = ReduceSum<keepdims=0>(rows, one)
            weighed = MatMul(readings, w) y = Add(pooled, weighed)
        }""",
        table=np.zeros((8, 2), np.float32),
        w=np.zeros((2, 2), np.float32),
        one=[1],
    )
    onnx.save(model, tmp_path / "net.onnx")
    options = "--client", "user", "--label", "both", "--model", tmp_path / "net.onnx"
    history = train(cli, tmp_path, tmp_path / "d.npz", *options, "--rounds", 15)["history"]
    assert history[-1]["test/accuracy"] > 0.85  # Either input alone allows under 0.8.
    given = {"items": items, "readings": readings}
    check_export(cli, tmp_path, *map(given.get, bf.open_run(tmp_path / "run").saved_model().inputs))


@pytest.mark.slow
def test_a_file_with_an_input_of_integers_is_trained(cli, tmp_path):
    items, _ = baskets(tmp_path)
    model = model_from(
        """(int64[1,3] x) => (float[1,2] y) {
            places = Unsqueeze(x, two) rows = GatherND(table, places)
            y = ReduceSum<keepdims=0>(rows, one)
        }""",
        table=np.zeros((8, 2), np.float32),
        one=[1],
        two=[2],
    )
    onnx.save(model, tmp_path / "net.onnx")
    options = "--client", "user", "--label", "has", "--model", tmp_path / "net.onnx"
    data = tmp_path / "d.npz"
    history = train(cli, tmp_path, data, *options, "--features", "items", "--rounds", 15)["history"]
    assert history[-1]["test/accuracy"] == 1
    check_export(cli, tmp_path, items)
    refused = cli("train", data, *options, "--out", tmp_path / "other")
    assert refused.status == 2 and "Choose its column of integers with --features" in refused.err
