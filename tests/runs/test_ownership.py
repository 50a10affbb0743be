"""beamfed deletes or replaces only what it wrote, and a run notices when its files change."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import beamfed as bf
from beamfed.records import ownership
from tests.workflows.visits import After, contents, train, visits, write_csv

COLUMNS = ("--client", "id", "--label", "y", "--rounds", 1)
PRIVATE = bf.Privacy(noise_multiplier=1.0, public_statistics=True)
RELEASE_1 = Path(__file__).parent.parent / "compatibility/saved/v1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(visits(), tmp_path_factory.mktemp("ownership") / "run", rounds=12)


def users_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")


@pytest.mark.parametrize(
    "name",
    [
        *("data/shard-00000.tfrecord", "test-data/a.csv", "states/texas.csv", "keys/house.txt"),
        *("secret.key", "privacy.txt", "lock", "plan.tfrecord", "status.json", "model.npz"),
        ".partial-" + "a" * 32,
    ],
)
def test_a_folder_is_not_a_run_by_its_names(name, tmp_path):
    users_file(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(bf.InputError, match=f"may be yours: {name.split('/')[0]}"):
        train(visits(), tmp_path, privacy=PRIVATE)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["shard-00000.tfrecord", "shard-00001.index", ".partitioning/a"])
def test_a_folder_is_not_a_store_by_its_names(name, tmp_path):
    users_file(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(bf.InputError, match="may be yours"):
        bf.load(visits(), client="id").partition(tmp_path)
    assert contents(tmp_path) == before


def test_what_a_killed_attempt_left_is_cleared_and_hidden_files_stay(tmp_path):
    for name in (ownership.MARK, "shard-00007.tfrecord", ".partial-notes", ".DS_Store"):
        users_file(tmp_path / name)
    manifest = bf.load(visits(), client="id").partition(tmp_path).manifest
    own = [f"{manifest.shards[0].name}.{suffix}" for suffix in ("index", "keys", "tfrecord")]
    own += [f"{manifest.first_sources.name}.marks", "store.tfrecord"]
    assert sorted(os.listdir(tmp_path)) == [".DS_Store", ".partial-notes", *own]


def test_a_store_in_the_runs_folder_outlives_a_refusal(tmp_path):
    store = bf.load(visits(), client="id", label="y").partition(tmp_path / "data")
    before = contents(tmp_path)
    with pytest.raises(bf.InputError, match="`cohort=1000`"):
        train(store, tmp_path, cohort=1000)
    assert contents(tmp_path) == before
    assert train(store, tmp_path).round == 1


@pytest.mark.parametrize("name", ["model.npz", "status.json"])
def test_a_users_file_in_a_run_is_kept(name, tmp_path):
    train(visits(), tmp_path)
    users_file(tmp_path / name)
    with pytest.raises(bf.InputError, match=f"{name} exists"):
        train(visits(), tmp_path, rounds=2)
    assert (tmp_path / name).read_text() == "mine"


@pytest.mark.parametrize("suffix", ["npz", "tflite", "onnx"])
def test_an_export_replaces_only_an_export(suffix, run, tmp_path):
    path = tmp_path / f"model.{suffix}"
    path.touch()
    assert run.export(path) == run.export(path)
    for name in (f"a.{suffix}", f"b.{suffix}.json"):
        users_file(tmp_path / name)
        before = contents(tmp_path)
        with pytest.raises(bf.InputError, match=f"{name} exists"):
            run.export(tmp_path / name.removesuffix(".json"))
        assert contents(tmp_path) == before


def test_an_export_spares_arrays_and_other_makers_models(run, tmp_path, test_data):
    np.savez(tmp_path / "train.npz", **visits())
    shutil.copy(test_data / "tflite/hello_world_float.tflite", tmp_path / "theirs.tflite")
    before = contents(tmp_path)
    for path in before:
        with pytest.raises(bf.InputError, match="not a model that beamfed wrote"):
            run.export(path)
    assert contents(tmp_path) == before


def test_an_export_of_release_1_can_be_replaced(run, tmp_path):
    for name in ("model.npz", "model.tflite"):
        shutil.copy(RELEASE_1 / name, tmp_path)
        shutil.copy(RELEASE_1 / f"{name}.json", tmp_path)
        run.export(tmp_path / name)
        assert (tmp_path / name).read_bytes() != (RELEASE_1 / name).read_bytes()


@pytest.mark.parametrize("failing", [1, 2])
def test_a_full_disk_leaves_both_files_of_an_export_or_neither(failing, run, tmp_path, monkeypatch):
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == failing:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        run.export(tmp_path / "model.npz")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])
def test_results_replace_only_results(name, run, tmp_path):
    data = bf.load(visits(), client="id")
    run.predict(data, tmp_path / name, probabilities=True)
    run.evaluate(data, per_client=tmp_path / name)
    assert run.predict(data, tmp_path / name)["rows"] == 180
    (tmp_path / name).write_text("id,prediction\n1,rain\n")
    with pytest.raises(bf.InputError, match="not a table of results"):
        run.predict(data, tmp_path / name)
    assert "rain" in (tmp_path / name).read_text()


@pytest.mark.parametrize("swapped", ["*", "shard-*.tfrecord"])
def test_a_store_that_is_swapped_under_a_live_run_stops_it(swapped, tmp_path):
    tables = ({**visits(seed=seed), "y": np.arange(180) % 2} for seed in (0, 1))
    first, _ = (
        bf.load(table, client="id", label="y").partition(tmp_path / name)
        for table, name in zip(tables, "ab", strict=True)
    )
    ours, theirs = (sorted((tmp_path / name).glob(swapped)) for name in "ab")
    swap = After(2, lambda: list(map(shutil.copy, theirs, ours)))
    with pytest.raises(bf.InputError, match="was replaced by other data"):
        train(first, tmp_path / "run", rounds=5, progress=swap)
    stopped = bf.open_run(tmp_path / "run")
    assert stopped.status == "failed" and stopped.round < 5
    # A small store is kept in memory, so a few more rounds may finish on the original data.
    original = bf.load({**visits(), "y": np.arange(180) % 2}, client="id", label="y")
    assert stopped.state_sha256 == train(original, tmp_path / "same", stopped.round).state_sha256


def test_a_store_that_is_written_again_alike_is_no_change(run, tmp_path):
    data = bf.load(visits(), client="id", label="y")
    store = data.partition(tmp_path / "store")
    rebuild = After(2, lambda: [shutil.rmtree(store.path), data.partition(store.path)])
    assert train(store, tmp_path / "run", 12, progress=rebuild).state_sha256 == run.state_sha256


@pytest.mark.parametrize("rounds", [1, 12])
def test_a_deleted_history_is_named_by_every_command(rounds, tmp_path, cli):
    data, out = write_csv(tmp_path / "visits.csv", visits()), tmp_path / "run"
    training = ("train", data, *COLUMNS[:-1], rounds, "--out", out)
    assert cli(*training).status == 0
    shutil.rmtree(out / "history")
    before = contents(tmp_path)
    for command in (
        training,
        ("export", out, tmp_path / "model.npz"),
        ("predict", out, data, "--out", tmp_path / "out.csv"),
        ("evaluate", out, data),
        ("inspect", out),
    ):
        status, _, err = cli(*command)
        assert status == 2 and "history is missing or empty" in err, command
    assert contents(tmp_path) == before


def test_a_history_that_is_deleted_under_a_live_run_stops_it(tmp_path):
    with pytest.raises(bf.InputError, match="deleted or replaced while the run was live"):
        train(visits(), tmp_path, 5, progress=After(2, lambda: shutil.rmtree(tmp_path / "history")))


def test_another_runs_history_is_not_served(run, tmp_path):
    train(visits(), tmp_path / "other", rounds=12, seed=1)
    theirs, ours = (
        sorted(Path(path, "history").iterdir()) for path in (run.path, tmp_path / "other")
    )
    for source, target in zip(theirs, ours, strict=True):
        shutil.copy(source, target)
    with pytest.raises(bf.InputError, match="not the state that the run's history committed"):
        bf.open_run(tmp_path / "other").export(tmp_path / "model.npz")


def test_a_changed_key_is_refused_until_it_is_restored(tmp_path):
    train(visits(), tmp_path, privacy=PRIVATE)
    key = (tmp_path / "secret.key").read_bytes()
    (tmp_path / "secret.key").write_bytes(bytes([key[0] ^ 1]) + key[1:])
    with pytest.raises(bf.InputError, match="not the one that this run began with"):
        train(visits(), tmp_path, rounds=2, privacy=PRIVATE)
    (tmp_path / "secret.key").write_bytes(key)
    assert train(visits(), tmp_path, rounds=2, privacy=PRIVATE).round == 2


@pytest.mark.parametrize("suffix", ["tfrecord", "index", "keys"])
def test_the_advice_for_a_missing_shard_works(suffix, tmp_path, cli):
    data, out = write_csv(tmp_path / "visits.csv", visits()), tmp_path / "run"
    assert cli("train", data, *COLUMNS, "--out", out).status == 0
    next(out.glob(f"data/shard-*.{suffix}")).unlink()
    again = ("train", data, *COLUMNS[:-1], 2, "--out", out, "--json")
    assert f"delete the folder {out / 'data'} and run the command" in cli(*again).err
    shutil.rmtree(out / "data")
    assert cli(*again).json["round"] == 2


def test_a_report_replaces_only_a_report(run, tmp_path):
    for _ in range(2):
        bf.write_report(run, tmp_path / "report.html")
    users_file(tmp_path / "index.html")
    with pytest.raises(bf.InputError, match="not a report that beamfed wrote"):
        bf.write_report(run, tmp_path / "index.html")
    assert (tmp_path / "index.html").read_text() == "mine"


def test_an_export_spares_another_runs_model_and_results_spare_a_data_frame(run, tmp_path):
    train(visits(), tmp_path / "other")
    pd.DataFrame({"id": [1], "prediction": ["rain"]}).to_parquet(tmp_path / "mine.parquet")
    before = contents(tmp_path)
    with pytest.raises(bf.InputError, match="the model of another run"):
        run.export(tmp_path / "other/model.npz")
    with pytest.raises(bf.InputError, match="not a table of results"):
        run.predict(visits(), tmp_path / "mine.parquet")
    assert contents(tmp_path) == before
