"""What a private run estimates of its columns."""

import json

import numpy as np
import pytest

import beamfed as bf
from beamfed.data.by_rule import Rule
from beamfed.data.store import Column
from beamfed.features.estimates import Estimate, Estimator
from beamfed.privacy.releases import keyed_noise
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING


def estimated(owners, table, add_noise, noise=3.0, **asked):
    columns = [
        Column(name, STRING if x.dtype == object else x.dtype, (), False, ColumnSummary())
        for name, x in table.items()
    ]
    estimator = Estimator(lambda names: [(owners, table)], Rule(), add_noise, noise, 1e-6, True)
    estimator.common_columns(columns)
    estimator.fill(found := [Estimate(column, **asked) for column in columns])
    return {estimate.column.name: estimate for estimate in found}


def random_table(rows):
    rng = np.random.default_rng(0)
    return {
        "age": rng.uniform(18, 80, rows),
        "year": rng.normal(2010, 8, rows),
        "change": rng.normal(0, 0.003, rows),
        "income": rng.lognormal(10, 0.5, rows),
        "town": rng.choice(["Ely", "Rye", "Bath"], rows).astype(object),
        "code": np.array([f"c{n}" for n in rng.integers(0, 5000, rows)], object),
        "remark": np.array([f"it was {n} today" for n in range(rows)], object),
    }


def test_kinds_scales_and_names_are_near_the_true_ones():
    table = random_table(6000)
    found = estimated(np.arange(6000) // 2, table, keyed_noise(b"key"))
    for name in ("age", "year", "change", "income"):
        (mean, deviation), cells = found[name].scale, table[name]
        assert abs(mean - cells.mean()) < 0.5 * cells.std(), name
        assert 0.6 < deviation / cells.std() < 1.8, name
    assert [(found[name].kind, found[name].names) for name in ("town", "code", "remark")] == [
        ("category", ("Bath", "Ely", "Rye")),
        ("category", ()),
        ("text", ()),
    ]


def test_all_passes_together_cost_no_more_than_the_stated_noise():
    """It measures how far one extreme client moves each count, in deviations of its noise."""
    table, owners = random_table(1200), np.arange(1200)
    extreme = {name: np.repeat(cells[:1], 500) for name, cells in table.items()}

    def counts(owners, table):
        seen = []

        def record(votes, deviation):
            seen.append(np.asarray(votes, np.float64) / deviation)
            return np.asarray(votes, np.float64)

        estimated(owners, table, record, may_be_whole=True)
        return np.concatenate(seen)

    both = {name: np.concatenate([table[name], extreme[name]]) for name in table}
    moved = counts(np.append(owners, np.full(500, 1200)), both) - counts(owners, table)
    assert 0.7 / 3 < np.linalg.norm(moved) <= 1 / 3


def test_a_name_of_five_clients_is_not_revealed_even_with_no_noise():
    names = np.array(["common"] * 200 + ["secret"] * 5, object)
    assert estimated(np.arange(205), {"x": names}, None, noise=0)["x"].names == ("common",)


@pytest.fixture
def table(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "table.csv"
    height, town = rng.normal(1700, 90, 1500), rng.choice(["Ely", "Rye", "007"], 1500)
    tall = np.where(height + 100 * (town == "007") > 1730, "yes", "no")
    rows = (
        f"{n},{x:.1f},{t},{y}" for n, (x, t, y) in enumerate(zip(height, town, tall, strict=True))
    )
    path.write_text("\n".join(["user,height,town,tall", *rows]))
    return path


@pytest.mark.slow
def test_a_table_needs_no_declarations_and_a_resumed_run_keeps_its_estimates(cli, table, tmp_path):
    def train(*more, data=table):
        usual = ("--client", "user", "--label", "tall", "--model", "linear", "--client-lr", 1)
        private = ("--noise-multiplier", 2, "--cohort", 600, "--json")
        return cli("train", data, *usual, *private, "--out", tmp_path / "run", *more)

    assert train("--rounds", 1).status == 0
    first = bf.open_run(tmp_path / "run").saved_model().metadata
    summary = train("--rounds", 12).json
    run = bf.open_run(tmp_path / "run")
    assert run.saved_model().metadata == first
    assert summary["history"][-1]["test/accuracy"] > 0.85
    rows = bf.load({"height": [1690.0, 1690.0], "town": ["007", "Ely"]})
    assert run.predict(rows)["prediction"].to_pylist() == ["yes", "no"]
    own = tmp_path / "run/data"
    assert "with other settings" in train("--rounds", 13, "--exclude", "town", data=own).err


@pytest.mark.slow
def test_the_estimates_are_part_of_epsilon(table, tmp_path):
    from dp_accounting import dp_event, pld

    data, privacy = bf.load(table, client="user", label="tall"), bf.Privacy(epsilon=2)
    run = bf.train(
        bf.fedavg(bf.models.linear()), data, privacy=privacy, rounds=1, out=tmp_path / "r"
    )
    ledger, accountant = run._stored.manifest.facts.ledger, pld.PLDAccountant()
    one_round = dp_event.GaussianDpEvent(ledger.noise_multiplier)
    accountant.compose(dp_event.PoissonSampledDpEvent(ledger.sampling_rate, one_round))
    accountant.compose(dp_event.GaussianDpEvent(ledger.estimates_noise))
    assert accountant.get_epsilon(1e-5 - ledger.estimates_delta) == pytest.approx(2, 0.01)
    run.export(tmp_path / "m.onnx")
    described = json.loads((tmp_path / "m.onnx.json").read_text())
    assert described["privacy"]["epsilon"] == run.summary()["privacy"]["epsilon"]


@pytest.mark.slow
def test_decimal_commas_must_be_declared_and_a_store_that_inferred_them_is_refused(cli, tmp_path):
    rows = (f"{n};{n % 7},5;{n % 2}" for n in range(100))
    (path := tmp_path / "table.csv").write_text("\n".join(["user;x;y", *rows]))
    usual = ("--client", "user", "--label", "y", "--noise-multiplier", 0, "--rounds", 1)
    assert "give --decimal ," in cli("train", path, *usual, "--out", tmp_path / "a").err
    assert cli("train", path, *usual, "--decimal", ",", "--out", tmp_path / "a").status == 0
    store = bf.load(path, client="user", label="y").partition(tmp_path / "store").path
    assert "inferred from all the rows" in cli("train", store, *usual, "--out", tmp_path / "b").err
    assert "inferred from all" in cli("analyze", "mean", store, "--column", "x", "--epsilon", 1).err
