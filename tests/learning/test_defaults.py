"""Training with no tuning flag learns, and says how much."""

import logging

import numpy as np
import pytest

import beamfed as bf
from beamfed.cli.flags import with_flags
from beamfed.features.baseline import Baseline
from beamfed.features.guessing import Declared
from beamfed.features.objectives import NextCharacter
from beamfed.learning.optimizers import Damped
from tests.features.test_features import fit

USERS = np.arange(400) % 10


def trained(table, folder, rounds=30):
    """The last metrics of a run that is tested on its own rows."""
    data = bf.load(table, client="user", label="y")
    algorithm = bf.fedavg(bf.models.linear())
    return bf.train(algorithm, data, test=data, rounds=rounds, out=folder).history[-1]


def least_squares_error(x, y):
    x = np.c_[x, np.ones(len(y))]
    return np.std(x @ np.linalg.lstsq(x, y)[0] - y)


def write_csv(path, table):
    rows = [table, *zip(*table.values(), strict=True)]
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


@pytest.mark.slow
def test_heavy_tails_train_to_near_least_squares(tmp_path):
    rng = np.random.default_rng(0)
    user = np.arange(1200) % 20
    size = np.where(user == 7, rng.lognormal(2.4, 0.8, 1200), rng.lognormal(0, 0.3, 1200))
    x = np.c_[rng.normal(size=1200), size[:, None] * rng.normal(1, 0.05, (1200, 10))]
    y = 10 + 3 * x[:, 0] + rng.normal(size=1200)
    table = {"user": user, "y": y, **{f"x{i}": column for i, column in enumerate(x.T)}}
    assert trained(table, tmp_path)["test/rmse"] < 1.1 * least_squares_error(x, y)


def test_regression_on_images_does_not_blow_up(tmp_path):
    rng = np.random.default_rng(0)
    light = rng.uniform(100, 200, 400)
    images = (light[:, None, None] + rng.integers(0, 50, (400, 10, 10))).astype(np.uint8)
    found = trained({"user": USERS, "x": images, "y": light}, tmp_path)
    assert found["test/rmse"] < light.std()


def test_regression_on_short_embeddings_is_not_slowed_by_their_width(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 300))
    x /= np.linalg.norm(x, axis=1, keepdims=True)
    y = x[:, 0] / x[:, 0].std() + rng.normal(0, 0.2, 400)
    assert trained({"user": USERS, "x": x, "y": y}, tmp_path)["test/rmse"] < 0.22


@pytest.mark.parametrize("finished", [0, 30])
def test_damping_follows_its_formula(finished):
    optimizer, weights = Damped(bf.sgd(0.2)), {"w": np.zeros(2, np.float32)}
    state, expected, squares = optimizer.init(weights), np.zeros(2), 0
    for gradient in np.array([[0, 0], [0.1, 0.2], [30, -40], [1, 1]], np.float32):
        state, weights = optimizer.step(state, weights, {"w": gradient}, np.int32(finished))
        squares += gradient @ gradient
        expected -= min(0.2, 0.3 / np.sqrt(1e-30 + squares * (1 + finished / 10))) * gradient
        np.testing.assert_allclose(weights["w"], expected, rtol=1e-5)


@pytest.mark.slow
def test_ids_get_a_warning_whose_flag_lets_the_model_learn(cli, tmp_path, caplog):
    rng = np.random.default_rng(0)
    movie, liked = rng.integers(20, size=400), rng.normal(3, 1, 20)
    rating = liked[movie] + rng.normal(0, 0.4, 400)
    path = write_csv(tmp_path / "a.csv", {"user": USERS, "movieId": 7 * movie, "y": rating})
    train = ["train", path, "--client", "user", "--label", "y", "--model", "linear", "--json"]
    assert cli(*train, "--rounds", 1, "--out", tmp_path / "a").status == 0
    assert "'movieId' is read as a number" in caplog.text
    assert "`columns={'movieId': 'id'}`" in caplog.text
    caplog.clear()
    mended = cli(*train, "--kind", "movieId=id", "--test", path, "--out", tmp_path / "b")
    assert not caplog.text
    best = least_squares_error(np.eye(20)[movie], rating)
    assert mended.json["history"][-1]["test/rmse"] < 1.03 * best


CODES, Y = np.arange(60) % 7 * 11, [0, 1] * 30


@pytest.mark.parametrize(
    ("table", "advice"),
    [
        ({"item_id": CODES}, "--kind item_id=id"),
        ({"Zip Code": CODES}, "--kind 'Zip Code=id'"),
        ({"USERID": CODES}, "--kind USERID=id"),
        ({"rowID": np.arange(60)}, "has its own, so leave it out with --exclude rowID"),
        ({"id": np.arange(20_000), "y": [0, 1] * 10_000}, "--exclude id"),
        ({"\x1b[2J id": CODES}, "--kind '\x1b[2J id=id'"),
        ({"opened": 20240101 + np.arange(60) % 28}, "as in 20240101"),
        ({"a": Y, "class_id": np.arange(60) % 30}, "--task classification"),
        ({"paid": CODES, "lipid": CODES, "grid": CODES}, None),
        ({"id": CODES + 0.5, "sex_code": Y, "salary": 20240101 + 50 * CODES}, None),
    ],
)
def test_a_likely_misread_column_is_named_with_its_flag(table, advice, caplog):
    fit({"y": Y} | table, label="class_id" if "class_id" in table else "y")
    assert advice in with_flags(caplog.text) if advice else not caplog.text


def test_a_declared_column_or_a_private_run_gets_no_warning(caplog):
    table = {"id": CODES, "t": [f"t{i}" for i in range(60)], "y": Y}
    fit(table, kinds={"id": "number", "t": "category"})
    fit(table, public=False, declared=Declared([0, 1], {"id": (0, 1)}))
    assert not caplog.text


def test_warnings_about_a_wide_table_are_few(caplog):
    fit({f"c{i}_id": CODES for i in range(100)} | {"y": Y})
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 11


@pytest.mark.parametrize("repeats", [1, 20], ids=["as words", "as a category"])
def test_text_before_a_next_character_gets_a_hint(repeats, caplog):
    text = "one two three four five six seven eight nine ten " * (repeats + 1)
    starts = range(49 * repeats)
    table = {"x": [text[i : i + 30] for i in starts], "y": [text[i + 30] for i in starts]}
    fit(table)
    assert "use `model=bf.models.lstm()`, or `columns={'x': 'characters'}`" in caplog.text
    caplog.clear()
    for options in ({"model": bf.models.lstm()}, {"kinds": {"x": "characters"}}):
        assert fit(table, **options).encodings[0].kind == "characters"
    fit(table | {"y": ["abcde"[i % 5] for i in starts]})
    assert not caplog.text


@pytest.mark.slow
def test_a_model_that_always_says_no_is_shown_beside_guessing(cli, tmp_path):
    table = {"user": USERS, "x": np.random.default_rng(0).normal(size=400), "y": [1] + [0] * 399}
    path, run = write_csv(tmp_path / "rare.csv", table), tmp_path / "run"
    train = ["train", path, "--client", "user", "--label", "y", "--test", path, "--rounds", 5]
    said = "does no better than always guessing the commonest class: accuracy 0.9975 against 0.9975"
    assert said in cli(*train, "--out", run).out
    assert said in cli("inspect", run).out
    assert said in cli("evaluate", run, path).out
    compared = {"metric": "accuracy", "model": 399 / 400, "guessing": 399 / 400, "beaten": False}
    assert cli(*train, "--out", run, "--json").json["baseline"] == compared
    assert cli("inspect", run, "--json").json["baseline"] == compared
    assert cli("evaluate", run, path, "--json").json["baseline_accuracy"] == 399 / 400
    bf.write_report(run, tmp_path / "report.html")
    assert said in (tmp_path / "report.html").read_text()


def test_a_regression_is_shown_beside_the_mean_of_its_test_rows(tmp_path):
    x = np.random.default_rng(0).normal(size=400)
    data, test = (
        bf.load({"user": USERS, "x": a, "y": 5 * a}, client="user", label="y")
        for a in (x, x / 2 + 1)
    )
    run = bf.train(bf.fedavg(bf.models.linear()), data, test=test, rounds=3, out=tmp_path)
    baseline = Baseline.latest(run.history)
    assert baseline.guessing == pytest.approx(2.5 * x.std())
    assert baseline.describe().startswith("The model beats always guessing the mean: rmse")


@pytest.mark.parametrize(("metric", "beaten"), [("accuracy", [0, 0, 1, 0]), ("rmse", [1, 0, 0, 0])])
def test_a_tie_or_a_nan_does_not_beat_guessing(metric, beaten):
    assert [Baseline(metric, score, 0.5).beaten for score in (0.4, 0.5, 0.6, np.nan)] == beaten
    assert Baseline.among({metric: np.nan, f"baseline_{metric}": np.nan}) is None


def test_the_commonest_character_is_counted_without_the_padding():
    objective, texts = NextCharacter("t", length=4), np.array(["banana bandana", "", "b"], object)
    totals = objective.totals(np.zeros((*objective.prepare(texts).shape, 256)), texts, False)
    assert objective.metrics(totals)["baseline_accuracy"] == pytest.approx(6 / 15)
    del totals["actual"]  # as in the plans of release 1
    assert list(objective.metrics(totals)) == ["loss", "accuracy"]


@pytest.mark.slow
def test_the_rate_falls_on_a_very_wide_table(tmp_path):
    cells = np.random.default_rng(0).normal(size=(1250, 8))
    table = {f"c{at}": column for at, column in enumerate(cells)} | {"y": np.arange(8) % 2}
    store = bf.load(table, label="y", split_into=1).partition(tmp_path / "store")
    default, explicit = (
        bf.train(
            bf.fedavg(bf.models.linear(), client=bf.sgd(rate)),
            store,
            out=tmp_path / str(rate),
            rounds=1,
            eval_every=0,
        )
        for rate in (None, 0.1 / 1.25)
    )
    assert default.state_sha256 == explicit.state_sha256
