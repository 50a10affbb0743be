"""Frozen weights are stored once, beside the plan and the states."""

import gc
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import beamfed as bf
from beamfed.errors import InputError
from beamfed.rounds.engine import cached_engine
from beamfed.runs import frozen_file
from beamfed.runs.directory import RunDirectory
from tests.workflows.visits import train, visits, write_csv

COMPATIBILITY = Path(__file__).parents[1] / "compatibility"
WIDTH = 200


def wide(seed=0, as_constant=False):
    """A large frozen matrix between two small layers."""
    matrix = np.random.default_rng(seed).normal(0, 0.1, (WIDTH, WIDTH)).astype(np.float32)

    def model(net, x):
        hidden = net.dense(x, WIDTH, name="first")
        base = matrix if as_constant else net.weight("base", init=matrix)
        return net.dense(bf.ops.tanh(hidden @ base), net.outputs, name="last")

    return model, matrix


def as_a_new_process():
    cached_engine.cache_clear()
    gc.collect()
    frozen_file._in_use.clear()


@pytest.mark.slow
def test_they_are_stored_once_and_train_as_a_constant_does(tmp_path):
    model, matrix = wide()
    run = train(visits(), tmp_path / "run", 2, bf.fedavg(model, freeze="base"))
    plain = train(visits(), tmp_path / "plain", 2, bf.fedavg(wide(as_constant=True)[0]))
    assert run.state_sha256 == plain.state_sha256
    assert run.history[-1]["test/loss"] == plain.history[-1]["test/loss"]
    as_a_new_process()
    weights = bf.open_run(run.path).weights
    assert list(weights) == ["first/kernel", "first/bias", "base", "last/kernel", "last/bias"]
    assert_array_equal(weights["base"], matrix)
    files = [path for path in (tmp_path / "run").rglob("*") if path.is_file()]
    holders = {path.name for path in files if matrix[0].tobytes() in path.read_bytes()}
    assert holders == {"frozen.tfrecord", "model.npz"}
    nodes = RunDirectory(run.path).read_computation("next").function.walk()
    square = {op.type for op in nodes for value in op.outputs if value.shape == matrix.shape}
    assert square == {"Frozen"}  # so there is no gradient for it, and no copy


def test_a_worker_reads_them_once_for_all_its_threads_and_computations(tmp_path, monkeypatch):
    algorithm = bf.fedavg(wide()[0], freeze="base")
    train(visits(), tmp_path, 1, algorithm)
    as_a_new_process()
    reads, read = [], frozen_file._read
    monkeypatch.setattr(frozen_file, "_read", lambda *args: reads.append(args) or read(*args))
    kept = [RunDirectory(str(tmp_path)).read_computation(name) for name in ("next", "evaluate")]
    nodes = [op for comp in kept for op in comp.function.walk() if op.type == "Frozen"]
    assert len(nodes) == 2 and not reads
    with ThreadPoolExecutor(8) as pool:
        arrays = list(pool.map(lambda op: op.definition.kernel(**op.attrs), nodes * 8))
    assert len(reads) == 1 and all(array is arrays[0] for array in arrays)


@pytest.mark.slow
def test_every_command_finds_them(tmp_path, cli):
    data, run = write_csv(tmp_path / "visits.csv", visits()), tmp_path / "run"
    start = ["train", data, "--client", "id", "--label", "y", "--json"]

    def anew(*words):
        as_a_new_process()
        return cli(*words)

    whole = anew(*start, "--freeze", "dense1", "--rounds", 2, "--out", tmp_path / "whole").json
    first = bf.open_run(tmp_path / "whole").weights
    others = {name.partition("/")[0] for name in first} - {"dense1"}
    only = [word for name in sorted(others) for word in ("--train-only", name)]
    anew(*start, *only, "--rounds", 1, "--out", run)
    resumed = anew(*start, *only, "--rounds", 2, "--out", run).json
    assert resumed["state_sha256"] == whole["state_sha256"]
    assert "train-only" in anew("inspect", run, "--job").out.replace("_", "-")
    assert anew("export", run, tmp_path / "model.npz").status == 0
    assert_array_equal(np.load(tmp_path / "model.npz")["dense1/kernel"], first["dense1/kernel"])
    as_a_new_process()
    predicted = bf.open_run(run).predict(bf.load(data))["prediction"].to_pylist()
    accuracy = np.mean(np.array(predicted) == visits()["y"])
    assert anew("evaluate", run, data, "--json").json["accuracy"] == pytest.approx(accuracy)


@pytest.mark.slow
def test_a_later_run_starts_from_the_earlier_weights_whichever_are_frozen(tmp_path):
    before = train(visits(), tmp_path / "a", 1, bf.fedavg(wide()[0], freeze="base"))
    algorithm = bf.fedavg(wide(seed=1)[0], client=bf.sgd(1e-4), freeze="first")
    after = train(visits(), tmp_path / "b", 1, algorithm, init_from=before.path).weights
    assert_array_equal(after["first/kernel"], before.weights["first/kernel"])
    assert 0 < np.abs(after["base"] - before.weights["base"]).max() < 1e-3
    shutil.rmtree(before.path)
    as_a_new_process()
    assert train(visits(), tmp_path / "b", 2, algorithm, init_from=before.path).round == 2


@pytest.mark.slow
def test_other_frozen_weights_make_another_run(tmp_path):
    out, algorithms = tmp_path / "run", [bf.fedavg(wide(n)[0], freeze="base") for n in (0, 1)]
    first = train(visits(), out, 1, algorithms[0]).state_sha256
    with pytest.raises(InputError, match="the frozen weights changed"):
        train(visits(), out, 2, algorithms[1])
    shutil.rmtree(out)  # the same plan at the same path, which this process has compiled
    assert train(visits(), out, 1, algorithms[1]).state_sha256 != first


@pytest.mark.slow
def test_a_file_that_is_not_whole_is_named(tmp_path):
    for name in "ab":
        train(visits(), tmp_path / name, 1, bf.fedavg(wide()[0], freeze="base"), eval_every=0)
    path = tmp_path / "a" / "frozen.tfrecord"
    own, foreign = path.read_bytes(), (tmp_path / "b" / path.name).read_bytes()
    header = own[: 16 + int.from_bytes(own[:8], "little")]
    cases = {own[:-9]: "is damaged", header: "0 of 1", b"": "is damaged", foreign: "another run"}
    for content, message in [*cases.items(), (None, "is missing")]:
        path.unlink() if content is None else path.write_bytes(content)
        as_a_new_process()
        with pytest.raises(InputError, match=f"frozen.tfrecord.*{message}"):
            _ = bf.open_run(tmp_path / "a").weights


def test_a_run_of_release_1_resumes_and_exports(tmp_path):
    """Its states hold the frozen weights. That release also computed the expected ones."""
    saved = shutil.copytree(COMPATIBILITY / "frozen_v1", tmp_path / "saved")
    store = shutil.copytree(COMPATIBILITY / "saved" / "v1" / "store", tmp_path / "store")
    algorithm = bf.fedavg(bf.models.mlp([3]), freeze=["dense1"])
    run = bf.train(algorithm, bf.load(store), rounds=3, cohort=4, out=saved / "run")
    exported = np.load(run.export(tmp_path / "model.npz")[0])
    for name, weight in json.loads((saved / "weights_after_round_3.json").read_text()).items():
        assert_allclose(exported[name], weight, 1e-4, 1e-6)
