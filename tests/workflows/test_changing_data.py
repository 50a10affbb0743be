"""Runs on a store that grows or forgets, and forgetting in a run."""

import shutil

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import beamfed as bf
from beamfed.rounds import keyed
from tests.data.changes.growing import (
    append,
    check_holds,
    day,
    for_test_changes,
    joined,
    saved,
    traces,
    user,
)
from tests.workflows.visits import After, train

pytestmark = pytest.mark.slow

DAYS = [day(0, range(30), rows=5), day(1, range(20, 45), rows=3)]
FORGOTTEN = "had clients forgotten since this run began"


@pytest.mark.parametrize("hold_out", ["clients", pytest.param("rows", marks=for_test_changes)])
def test_a_run_goes_on_unchanged_when_its_store_grows(tmp_path, hold_out, caplog):
    def run(name, rounds, **settings):
        data = bf.load(tmp_path / "store")
        return train(data, tmp_path / name, rounds, cohort=8, hold_out=hold_out, **settings)

    def outcome(run):
        return run.state_sha256, run.history[-1]["test/loss"]

    append(DAYS[0], tmp_path / "store")
    expected = outcome(run("whole", 3))
    run("resumed", 1)
    live = run("live", 3, progress=After(1, lambda: append(DAYS[1], tmp_path / "store")))
    append(day(2, [1, 50]), tmp_path / "store")
    assert outcome(live) == outcome(run("resumed", 3)) == expected != outcome(run("new", 3))
    assert "has gained 79 rows since this run began" in caplog.text


@for_test_changes
def test_test_data_that_grows_changes_no_run_either(tmp_path):
    data, test = append(DAYS[0], tmp_path / "store"), append(DAYS[1], tmp_path / "test")
    expected = train(data, tmp_path / "whole", 2, test=test).history[-1]["test/loss"]
    train(data, tmp_path / "run", 1, test=test)
    grown = append(day(2, [1, 50]), tmp_path / "test")
    assert train(data, tmp_path / "run", 2, test=grown).history[-1]["test/loss"] == expected


@for_test_changes
def test_a_process_goes_on_unchanged(tmp_path):
    @bf.process(np.int64(0))
    def step(state, data):
        days = bf.federated_sum(
            bf.federated_map(lambda rows: bf.ops.sum(rows.stack()["day"] + 1), data)
        )
        return bf.federated_map(lambda a, b: a + b, (state, days)), days

    bf.run(step, append(DAYS[0], tmp_path / "store"), rounds=1, cohort=30, out=tmp_path / "run")
    grown = append(DAYS[1], tmp_path / "store")
    assert bf.run(step, grown, rounds=2, cohort=30, out=tmp_path / "run").state == 2 * 150


@for_test_changes
def test_a_run_is_refused_once_its_store_has_forgotten(tmp_path):
    store = append(DAYS[0], tmp_path / "store")
    train(store, tmp_path / "first")
    store = append(DAYS[1], store.path)
    with pytest.raises(bf.InputError, match=FORGOTTEN):
        train(
            store, tmp_path / "live", 3, progress=After(1, lambda: bf.forget(store.path, [user(1)]))
        )
    for name in ("first", "live"):
        with pytest.raises(bf.InputError, match=FORGOTTEN):
            train(bf.Store(store.path), tmp_path / name, 3)
    assert train(bf.Store(store.path), tmp_path / "next", init_from=tmp_path / "first").round == 1


def test_a_run_forgets_in_both_copies_and_in_its_results(cli, tmp_path, caplog):
    paths = [saved(tmp_path / f"{n}.csv", table) for n, table in enumerate(DAYS)]
    out, reading = tmp_path / "run", ["--client", "user", "--label", "y", "--exclude", "word"]
    command = ["train", paths[0], *reading, "--test", paths[1], "--model", "linear", "--out", out]
    before = cli(*command, "--rounds", 1, "--json").json
    run = bf.open_run(out)
    for name in ("scores.csv", "more/scores.parquet"):
        run.evaluate(paths[1], per_client=out / name)
    assert cli("predict", out, paths[1], "--out", out / "predictions.tsv").status == 0
    records = [keyed.Record(user(n), [np.float32(n)]) for n in (24, 25)]
    keyed.write_records(folder := str(out / "records" / "scores-000001"), 7, records)
    mine = shutil.copy(paths[0], out / "mine.csv")
    scores = (out / "scores.csv").read_text().splitlines()

    gone = [user(n) for n in (2, 25, 40)]
    assert bf.forget(out, gone)["clients"] == 3
    assert traces(out, [2, 25, 40]) == [mine] and "did not write" in caplog.text
    check_holds(out / "data", joined(DAYS[:1], without=gone))
    check_holds(out / "test-data", joined(DAYS[1:], without=gone))
    kept = [line for line in scores if not any(client in line for client in gone)]
    assert (out / "scores.csv").read_text().splitlines() == kept
    assert len(pyarrow.parquet.read_table(out / "more/scores.parquet")) == 23
    assert [(r.client, *r.leaves) for r in next(keyed.read_records(folder))] == [(user(24), 24)]
    assert bf.open_run(out).state_sha256 == before["state_sha256"]
    assert cli("export", out, tmp_path / "model.npz").status == 0

    refused = cli(*command, "--rounds", 2)  # which must not build the copy again
    assert refused.status == 2 and FORGOTTEN in refused.err
    assert traces(out, [2, 25, 40]) == [mine]


@for_test_changes
def test_a_run_forgets_the_names_of_its_clients_files(tmp_path):
    tables = [{k: v for k, v in day(n, [n], 6).items() if k in ("x", "y")} for n in range(4)]
    paths = [saved(tmp_path / f"{user(n)}.csv", table) for n, table in enumerate(tables)]
    train(bf.load(paths, client_per_file=True, label="y"), tmp_path / "run")
    bf.forget(tmp_path / "run", [user(0), user(2)])
    assert not traces(tmp_path / "run", [0, 2]) and bf.open_run(tmp_path / "run").weights


@for_test_changes
def test_a_run_without_a_copy_names_its_store(tmp_path, caplog):
    store = append(DAYS[0], tmp_path / "store")

    def forget_while_it_runs():
        with pytest.raises(bf.InputError, match="is running"):
            bf.forget(tmp_path / "run", [user(1)])

    train(store, tmp_path / "run", 2, progress=After(1, forget_while_it_runs))
    assert bf.forget(tmp_path / "run", [user(1)])["clients"] == 0
    assert f"has read the store {store.path}" in caplog.text
    check_holds(store.path, DAYS[0])
