"""Files written in each released format still open, whole.

Each folder of saved/ is from one release, and never changes. For a new format, run
`python -m tests.compatibility.test_saved_formats FOLDER`, and move that folder into saved/. Runs
record their absolute paths, so choose a folder whose path says nothing about you or your machine.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest

import beamfed as bf
from beamfed.cli.main import run as command
from beamfed.federated.computation import Computation
from beamfed.runs.directory import RunDirectory
from tests.graph.checks import HAS_C_KERNELS

SAVED = Path(__file__).with_name("saved")
NUMBERS = np.arange(48)
COLUMNS = {
    "age": np.where(NUMBERS % 7 == 0, np.nan, 20.0 + NUMBERS),
    "city": np.array(["Oslo", "Zürich", "Lima"], object)[NUMBERS % 3],
    "seen": np.datetime64("2024-01-01") + NUMBERS,
    "pixels": (NUMBERS[:, None] * [1, 2, 3]).astype(np.uint8),
    "bought": np.where(NUMBERS < 24, "no", "yes").astype(object),
}
USERS = np.array([f"0{i % 12}" for i in NUMBERS], object)
TRAIN = ["train", "store", "--model", "linear", "--cohort", "4"]
RUNS = {
    "run": ["--algorithm", "fedadam"],
    "private": [
        "--noise-multiplier",
        "1",
        "--clip",
        "1",
        "--public-statistics",
        "--reproducible-noise",
    ],
}


@pytest.fixture(params=sorted(SAVED.iterdir()), ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """What the release itself said of its files. A copy of them is the working directory."""
    shutil.copytree(request.param, tmp_path / "saved")
    monkeypatch.chdir(tmp_path / "saved")
    return json.loads(Path("expected.json").read_text())


def needs_kernels_of(run):
    """Without the C kernels, a run that began with them can be read but not trained further."""
    kernels = RunDirectory(run).read_manifest().provenance.built_in_kernels
    if kernels != "numpy" and not HAS_C_KERNELS:
        pytest.skip("no C kernels were built")


def test_the_store_has_every_row(expected):
    store = bf.Store("store")
    assert store.fingerprint == expected["fingerprint"]
    clients = dict(store.read(range(store.clients)))
    assert set(clients) == set(USERS)
    for client, rows in clients.items():
        for name, column in COLUMNS.items():
            wanted = column[client == USERS]
            seconds = wanted.astype("M8[s]").astype(float) if name == "seen" else wanted
            np.testing.assert_array_equal(rows[name], seconds)


@pytest.mark.parametrize("name", RUNS)
def test_the_run_reads_and_goes_on(expected, cli, name):
    before = expected[name]
    found = cli("inspect", name, "--json").json
    assert found.pop("privacy", {}) == pytest.approx(before.pop("privacy", {}), rel=1e-3)
    # A later release may say more about a run.
    assert {name: found[name] for name in ["status", *before]} == {"status": "finished", **before}
    assert {event.step for event in bf.events.read_events(f"{name}/events")} == {0, 1, 2}
    assert cli("report", name).status == cli("export", name, "again.tflite").status == 0

    needs_kernels_of(name)
    after = cli(*TRAIN, *RUNS[name], "--rounds", 3, "--out", name, "--json").json
    assert after["history"][:2] == before["history"]
    assert after["history"][2]["train/loss"] == pytest.approx(
        expected[f"{name}, round 3"], rel=1e-4
    )


def test_a_private_run_refuses_another_key(expected, cli):
    Path("private/secret.key").write_bytes(bytes(32))
    result = cli(*TRAIN, *RUNS["private"], "--rounds", 3, "--out", "private")
    assert result.status == 2 and "not the one that this run began with" in result.err


@pytest.mark.parametrize("model", ["run", "model.npz", "model.tflite"])
def test_the_model_scores_as_it_did(expected, cli, model):
    assert cli("predict", model, "store", "--out", "now.csv").status == 0
    now, then = (pyarrow.csv.read_csv(f"{name}.csv").to_pydict() for name in ("now", "predictions"))
    # BLAS decides the last bit.
    assert now.pop("probability") == pytest.approx(then.pop("probability"), rel=1e-6)
    assert now == then


def test_the_plans_and_the_graph_compute(expected):
    for name in ("next", "evaluate", "predict"):
        assert isinstance(RunDirectory("run").read_computation(name), Computation)
    assert bf.evaluate("run", bf.load("store"))["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    graph = bf.graph.from_bytes(Path("graph.pb").read_bytes())
    x, y = (graph.operation(name).output(0) for name in ("x", "y"))
    assert bf.graph.Session(graph).run(y, {x: [1, 2]}).tolist() == [2, 4]


def save(folder):
    # Saved files name the user's lines, and this file's place is nobody's business.
    from beamfed.graph import core

    core.user_location = str
    folder.mkdir()
    os.chdir(folder)
    store = bf.load({"user": USERS, **COLUMNS}, client="user", label="bought").partition("store")
    expected = {"fingerprint": store.fingerprint}
    for name, flags in RUNS.items():
        for out, rounds in ((name, "2"), ("longer", "3")):
            assert command([*TRAIN, *flags, "--rounds", rounds, "--out", out]) == 0
        expected[name] = bf.open_run(name).summary()
        expected[f"{name}, round 3"] = bf.open_run("longer").history[2]["train/loss"]
        shutil.rmtree("longer")
    run = bf.open_run("run")
    expected["loss"] = run.evaluate(bf.load("store"))["loss"]
    run.predict(bf.load("store"), "predictions.csv")
    run.export("model.npz")
    run.export("model.tflite")
    graph = bf.graph.Graph()
    x = graph.op_builder("Placeholder", "x").set_attr("dtype", np.int32).build().output(0)
    graph.op_builder("Add", "y").add_input(x).add_input(x).build()
    Path("graph.pb").write_bytes(bf.graph.to_bytes(graph))
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    save(Path(sys.argv[1]).resolve())
