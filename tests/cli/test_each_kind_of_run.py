"""Each kind of run goes through every command that takes a run, with a process for each command.

A command that runs in the tests' own process finds all that other tests have imported, and so can
pass where a user's would fail.
"""

import csv
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import beamfed as bf
from tests.cli import small_files
from tests.interop.onnx.oracle import run_onnxruntime
from tests.interop.tflite.oracle import run_litert

pytestmark = pytest.mark.slow

PROCESS = Path(__file__).parents[2] / "pipelines" / "custom_process.py"
DATA = "images.npz --client writer"
PRIVACY = "--noise-multiplier 0.5 --reproducible-noise"
STARTS = {
    "plain": f"train {DATA} --label label",
    "private": f"train {DATA} --label label --model linear {PRIVACY} --public-statistics",
    "k-means": f"train {DATA} --features image --algorithm kmeans --clusters 3",
    "tflite": f"train {DATA} --label label --model net.tflite",
    "onnx": f"train {DATA} --label label --model net.onnx",
    "process": f"run my_process.py:fedsgd {DATA} --label label",
}
FORMATS = ["tflite", "onnx", "npz"]
each_kind = pytest.mark.parametrize("kind", STARTS)
each_kind_of_model = pytest.mark.parametrize("kind", [k for k in STARTS if k != "process"])


class Started(NamedTuple):
    """A run of two rounds, the words that made it, and what they printed."""

    path: Path
    words: list
    summary: dict


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    small_files.write_images(folder / "images.npz", clients=12)
    small_files.write_images(folder / "new.npz", clients=12)
    small_files.write_tflite(folder / "net.tflite")
    small_files.write_onnx(folder / "net.onnx")
    shutil.copy(PROCESS, folder / "my_process.py")
    return folder


@pytest.fixture(autouse=True)
def in_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


@pytest.fixture(scope="module")
def started():
    return {}


@pytest.fixture
def run(kind, started, command):
    if kind not in started:
        words = STARTS[kind].split()
        summary = command(*words, "--rounds", 2, "--out", kind, "--json").json
        started[kind] = Started(Path(kind), words, summary)
    return started[kind]


def succeeds(result):
    assert result.status == 0, result.err
    return result.out


def model_outputs(run, images):
    saved = bf.open_run(run.path).saved_model()
    return saved.function(*saved.weights.values(), images)


def predictions_in(path):
    with open(path) as stream:
        return [int(row["prediction"]) for row in csv.DictReader(stream)]


@each_kind
def test_resume(run, command, tmp_path):
    first = command(*run.words, "--rounds", 1, "--out", tmp_path, "--json").json
    second = command(*run.words, "--rounds", 2, "--out", tmp_path, "--json").json
    assert second["history"][0]["seconds"] == first["history"][0]["seconds"]
    assert first["state_sha256"] != second["state_sha256"] == run.summary["state_sha256"]


@each_kind
def test_init_from(kind, run, command, tmp_path):
    words = [*run.words, "--init-from", run.path, "--rounds", 1, "--out", tmp_path, "--json"]
    summary = command(*words).json
    # The seed gives both runs one first cohort, on which the later start does better.
    loss = "loss" if kind == "process" else "train/loss"
    assert summary["history"][0][loss] < run.summary["history"][0][loss]
    if kind == "private":
        assert summary["privacy"]["rounds"] == 3


@each_kind
def test_inspect(run, command):
    out = succeeds(command("inspect", run.path))
    assert "2 rounds" in out and run.summary["state_sha256"] in out


@each_kind
def test_report(kind, run, command, tmp_path):
    succeeds(command("report", run.path, "--out", tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text()
    assert kind in page and "<svg" in page


@each_kind_of_model
def test_evaluate_and_predict(kind, run, command, tmp_path):
    new, out = np.load("new.npz"), tmp_path / "predictions.csv"
    metrics = command("evaluate", run.path, "new.npz", "--json").json
    succeeds(command("predict", run.path, "new.npz", "--out", out))
    assert (metrics["examples"], metrics["clients"]) == (240, 12)
    if kind == "k-means":
        (centroids,) = bf.open_run(run.path).weights.values()
        squared = np.square(new["image"].reshape(-1, 1, 64) - centroids).sum(2)
        assert predictions_in(out) == list(squared.argmin(1))
        assert metrics["loss"] == pytest.approx(squared.min(1).mean(), rel=1e-4)
    else:
        classes = model_outputs(run, new["image"])[0].argmax(1)
        assert predictions_in(out) == list(classes)
        assert metrics["accuracy"] == pytest.approx(np.mean(classes == new["label"]))


@each_kind_of_model
@pytest.mark.parametrize("suffix", FORMATS)
def test_export(run, suffix, command, tmp_path):
    path, images = tmp_path / f"model.{suffix}", np.load("new.npz")["image"]
    succeeds(command("export", run.path, path))
    if suffix == "npz":
        for name, weight in bf.open_run(run.path).weights.items():
            np.testing.assert_array_equal(np.load(path)[name], weight)
    else:
        is_onnx = suffix == "onnx"
        found = run_onnxruntime(path.read_bytes(), images) if is_onnx else run_litert(path, images)
        for pair in zip(found, model_outputs(run, images), strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-4, atol=1e-5)

    out = tmp_path / "predictions.csv"
    succeeds(command("predict", path, "new.npz", "--out", out))
    bf.predict(run.path, bf.load("new.npz"), tmp_path / "expected.csv")
    assert predictions_in(out) == predictions_in(tmp_path / "expected.csv")


@pytest.mark.parametrize("kind", ["process"])
@pytest.mark.parametrize(
    "words",
    [
        ["evaluate", "new.npz"],
        ["predict", "new.npz", "--out", "refused.csv"],
        *(["export", f"refused.{suffix}"] for suffix in FORMATS),
    ],
    ids=" ".join,
)
def test_a_process_has_no_model(run, words, command, folder):
    status, out, err = command(words[0], run.path, *words[1:])
    assert (status, out) == (2, "")
    assert "not made by `beamfed train`" in err and len(err.splitlines()) == 1
    assert not list(folder.glob("refused*"))
