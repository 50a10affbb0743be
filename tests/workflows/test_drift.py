"""`init_from` compares the new data with the old, and `latest:` finds the run to start from."""

import json
import logging
import shutil

import numpy as np
import pytest

import beamfed as bf
from beamfed.data.ingest.summary import summarize
from beamfed.data.store import Column
from beamfed.features import drift
from beamfed.features.encodings import Category, Number
from beamfed.features.fitted import Features
from beamfed.features.objectives import Classification
from beamfed.features.profile import Profile
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING
from beamfed.runs.stored import StoredRun
from tests.workflows.visits import After, train, visits, write_csv

NUMBERS = ("weight", "income", "flag", "rare", "count", "gaps")
FEATURES = Features(
    (*(Number(name, 0, 1) for name in NUMBERS), Category("city", ("Lyon", "Oslo", "Pune"))),
    Classification("y", ("maybe", "no", "yes")),
)


def sample(rows, seed):
    rng = np.random.default_rng(seed)
    return {
        "weight": rng.normal(70, 15, rows),
        "income": rng.lognormal(8, 2, rows),
        "flag": 1.0 * (rng.random(rows) < 0.06),
        "rare": (rng.random(rows) < 0.01) * rng.exponential(50, rows),
        "count": 1.0 * rng.poisson(0.7, rows),
        "gaps": np.where(rng.random(rows) < 0.3, np.nan, rng.random(rows)),
        "city": rng.choice(["Lyon", "Oslo", "Pune", "Rome"], rows, p=[0.5, 0.3, 0.19, 0.01]),
        "y": rng.choice(["maybe", "no", "yes"], rows, p=[0.1, 0.6, 0.3]),
    }


def profile(table):
    import pyarrow as pa

    columns = {}
    for name, cells in table.items():
        is_text = cells.dtype.kind == "U"
        bare = Column(name, STRING if is_text else cells.dtype, (), False, ColumnSummary())
        summary = summarize(bare, pa.array(cells) if is_text else cells)
        columns[name] = Column(name, bare.dtype, (), False, summary)
    return Profile.of(columns, len(table["y"]), FEATURES)


def drifted(old, new):
    return [(c.column, c.what) for c in drift.compare(profile(old), profile(new)) if c.drifted]


@pytest.mark.parametrize(("before", "now"), [(2000, 2000), (2000, 40), (300, 300), (2000, 8)])
@pytest.mark.slow
def test_samples_of_one_source_are_seldom_taken_for_drift(before, now):
    found = [drifted(sample(before, seed), sample(now, 1000 + seed)) for seed in range(100)]
    assert sum(map(bool, found)) <= 2, [f for f in found if f]


def some(cells, share, other):
    return np.where(np.arange(len(cells)) < share * len(cells), other, cells)


@pytest.mark.parametrize(
    ("column", "change", "what"),
    [
        ("weight", lambda x: x * 2.2, "scale"),
        ("weight", lambda x: x / 100, "scale"),
        ("weight", lambda x: x + 32, "scale"),
        ("weight", lambda x: some(x, 0.03, x * 100), "scale"),
        ("weight", lambda x: x * 0 + 70, "scale"),
        ("weight", lambda x: x * np.nan, "missing share"),
        ("income", lambda x: x * 100, "scale"),
        ("income", lambda x: x / 100, "scale"),
        ("flag", lambda x: x * 100, "scale"),
        ("gaps", lambda x: some(x, 0.5, np.nan), "missing share"),
        ("city", lambda x: some(x, 0.15, "Nice"), "share of new categories"),
        ("y", lambda x: some(x, 0.5, "yes"), "label mix"),
        ("y", lambda x: np.where(x == "maybe", "no", x), "label mix"),
    ],
)
def test_each_kind_of_change_is_found_and_nothing_else(column, change, what):
    new = sample(1000, 1)
    assert drifted(sample(1000, 0), new | {column: change(new[column])}) == [(column, what)]


def night(seed, **changes):
    table = visits(rows=10, seed=seed)
    return table | {"city": np.resize(["Lyon", "Oslo"], 300)} | changes


@pytest.fixture(scope="module")
def monday(tmp_path_factory):
    return train(night(0), tmp_path_factory.mktemp("drift") / "monday").path


@pytest.mark.slow
def test_drift_is_printed_stored_and_stops_a_run_that_asks_for_it(monday, cli, tmp_path, caplog):
    caplog.set_level(logging.INFO, "beamfed")
    table = night(1, city=np.resize(["Lyon", "Oslo", "Pune"], 300), extra=np.ones(300))
    table["x"] = table["x"] * 100
    command = ["train", write_csv(tmp_path / "new.csv", table), "--client", "id", "--rounds", 1]
    command += ["--init-from", monday, "--out", tmp_path / "run", "--json"]
    stopped = cli(*command, "--on-drift", "fail")
    assert stopped.status == 3 and not (tmp_path / "run").exists()
    assert f"mean {table['x'].mean():.4g}, deviation {table['x'].std():.4g}" in stopped.err
    assert "New in 'city', and ignored: Pune" in caplog.text
    caplog.clear()
    found = cli(*command).json["drift"]
    assert found == json.loads(stopped.out)["drift"] and "has drifted" in caplog.text
    assert {c["column"]: c["drifted"] for c in found} == {
        "x": True,
        "city": True,
        "extra": True,
        "y": False,
    }
    assert "33.3%" in cli("inspect", tmp_path / "run").out
    assert b"Pune" not in (tmp_path / "run" / "run.tfrecord").read_bytes()
    # Once a run has accepted the change, the next one compares with that run.
    assert train(table, tmp_path / "next", init_from=tmp_path / "run", on_drift="fail").round == 1


@pytest.mark.slow
def test_a_column_that_is_excluded_is_not_new(monday, tmp_path):
    data = bf.load(night(1, extra=np.ones(300)), client="id", label="y", exclude=["extra"])
    assert train(data, tmp_path / "run", init_from=monday, on_drift="fail").round == 1


@pytest.mark.slow
def test_a_private_run_is_compared_only_if_its_statistics_are_public(tmp_path, caplog):
    caplog.set_level(logging.INFO, "beamfed")
    secret, public = (bf.Privacy(noise_multiplier=1, public_statistics=x) for x in (False, True))
    how = {"labels": ["no", "yes"], "scales": {"x": (0, 1)}, "init_from": f"latest:{tmp_path}/*"}
    scaled = night(1, x=night(1)["x"] * 100)
    with pytest.raises(bf.InputError, match="exact figures of a private run"):
        train(night(0), tmp_path / "a", privacy=secret, on_drift="fail", **how)
    train(night(0), tmp_path / "a", privacy=secret, **how)
    facts = StoredRun(train(scaled, tmp_path / "b", privacy=secret, **how).path).manifest.facts
    assert (facts.profile, list(facts.drift), len(facts.ledger.earlier)) == (None, [], 1)
    assert "deviation" not in caplog.text
    with pytest.raises(bf.GateError, match="was mean 0, deviation 1, and is now"):  # as declared
        train(scaled, tmp_path / "c", privacy=public, on_drift="fail", **how)
    with pytest.raises(bf.InputError, match="or give those of that run"):
        train(scaled, tmp_path / "c", privacy=secret, **how | {"scales": {"x": (0, 100)}})


@pytest.mark.slow
def test_latest_is_the_newest_finished_run_and_a_run_keeps_its_choice(tmp_path, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def start_of(name, rounds=1, **how):
        run = train(night(0), f"runs/{name}", rounds, init_from="latest:runs/*", **how)
        return (run.settings["init_from"] or "").removeprefix(f"{tmp_path}/runs/")

    monkeypatch.chdir(tmp_path)
    assert [start_of("z"), start_of("y")] == ["", "z"]
    (tmp_path / "runs/notes.txt").touch()
    with pytest.raises(KeyboardInterrupt):
        start_of("stopped", 2, progress=After(1, interrupt))
    with pytest.raises(bf.DivergedError):
        start_of("diverged", 2, algorithm=bf.fedavg(bf.models.linear(), server=bf.sgd(1e30)))
    assert start_of("z") == ""  # which does not make it the newest
    assert start_of("x") == "y"
    shutil.rmtree("runs/y")
    assert start_of("stopped", 2) == "y"
    with pytest.raises(bf.InputError, match="Check the pattern"):
        train(night(0), "runs/w", init_from="latest:rnus/*")


def test_a_timestamp_that_leaves_the_models_scale_is_named(tmp_path, caplog):
    def day(number):
        hours = np.random.default_rng(number).integers(0, 24, 300).astype("timedelta64[h]")
        seen = np.datetime64("2026-03-01T00") + np.timedelta64(number, "D") + hours
        born = np.datetime64("1980-01-01") + np.random.default_rng(number).integers(0, 9000, 300)
        table = night(number, seen=seen.astype("datetime64[s]"), born=born)
        return bf.load(table, client="id", label="y")

    first = train(day(0), tmp_path / "first")
    with pytest.raises(bf.GateError, match="The dates of 'seen' have mean 2026-03-08") as stop:
        train(day(7), tmp_path / "later", init_from=first, on_drift="fail")
    assert "born" not in str(stop.value)
    for use in (first.evaluate, first.predict):
        for number, warnings in ((0, 0), (7, 1)):
            caplog.clear()
            use(day(number))
            assert caplog.text.count("far from those of training") == warnings
