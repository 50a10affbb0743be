import collections
import csv
import re

import numpy as np
import pytest

import beamfed as bf
from beamfed.analytics import exact, statistics
from tests.runners import servers


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    table = {
        "user": list("aabbcc"),
        "age": [30, 31, np.nan, 45.5, 60, 60],
        "page": ["home", "cart", "home", "\x1b[2J", "home", ""],
        "day": ["2024-01-01"] * 5 + ["2024-01-04"],
    }
    return bf.load(table, client="user").partition(tmp_path_factory.mktemp("visits") / "store").path


@pytest.mark.slow
def test_the_heart_data_equals_a_direct_computation(test_data, tmp_path):
    paths = sorted(test_data.glob("heart/*.data"))
    table = np.vstack([np.genfromtxt(path, delimiter=",") for path in paths])
    data = bf.load(bf.load(paths, client_per_file=True).partition(tmp_path / "store"))
    cholesterol = table[:, 4][~np.isnan(table[:, 4])]

    def result(statistic, column="c4"):
        found = bf.analyze(statistic, data, column)
        assert found.error is None
        return found.result

    assert result("count") == len(cholesterol)
    assert (result("sum"), result("mean")) == (cholesterol.sum(), cholesterol.mean())
    assert result("distinct") == len(set(cholesterol))
    assert list(result("quantiles").values()) == list(np.percentile(cholesterol, range(0, 101, 25)))
    assert list(result("histogram").values()) == list(np.histogram(cholesterol)[0])
    assert result("histogram", "c13") == collections.Counter(f"{x:.0f}" for x in table[:, 13])


def test_the_plays_equal_a_direct_computation(test_data, tmp_path):
    paths, rows = sorted(test_data.glob("shakespeare/*.csv")), []
    for path in paths:
        with open(path, encoding="utf-8", newline="") as stream:
            rows += csv.DictReader(stream)
    data = bf.load(bf.load(paths, client="character").partition(tmp_path / "store"))
    lines = [row["dialogue"].strip() for row in rows]
    words = collections.Counter(re.findall(r"[a-z]+(?:'[a-z]+)*", "\n".join(lines).lower()))

    assert bf.analyze("distinct", data, "dialogue").result == len(set(lines) - {""})
    assert bf.analyze("histogram", data, "act").result == collections.Counter(
        r["act"] for r in rows
    )
    found = bf.analyze("heavy-hitters", data, "dialogue", words=True, top=10).result
    assert list(found.items()) == words.most_common(10)


def test_json_holds_the_result(cli, visits):
    assert cli("analyze", "count", visits, "--json").json == {"result": 6}
    found = cli("analyze", "heavy-hitters", visits, "--column", "page", "--top", 1, "--json").json
    assert found == {"result": {"home": 3}}
    flags = "--column", "age", "--range", "-10,50", "--bins", 2, "--json"
    assert cli("analyze", "histogram", visits, *flags).json == {
        "result": {"[-10, 20)": 0, "[20, 50]": 5},
        "edges": [-10, 20, 50],
    }


def test_counts_print_as_bars_and_quantiles_as_a_table(cli, visits):
    assert cli("analyze", "histogram", visits, "--column", "page").out.splitlines() == [
        "histogram of page",
        "  home     3  " + "#" * 40,
        r"  \x1b[2J  1  " + "#" * 14,
        "  cart     1  " + "#" * 14,
    ]
    shown = cli("analyze", "quantiles", visits, "--column", "age", "--at", "0.5,1").out
    assert shown == "quantiles of age\n  0.5  45.5\n  1    60\n"


def test_bins_of_dates_are_named_by_dates(visits):
    assert bf.analyze("histogram", bf.load(visits), "day", bins=2).result == {
        "2024-01-01 to 2024-01-02T12:00": 5,
        "2024-01-02T12:00 to 2024-01-04": 1,
    }


def test_the_clients_ids_are_a_column_too():
    data = bf.load({"user": list("aab"), "x": [1, 2, 3]}, client="user")
    assert bf.analyze("heavy-hitters", data, "user").result == {"a": 2, "b": 1}


def test_an_approximate_answer_states_its_error(monkeypatch, visits):
    full = statistics.heavy_hitters
    monkeypatch.setattr(exact.statistics, "heavy_hitters", lambda x, top: full(x, top, capacity=1))
    found = bf.analyze("heavy-hitters", bf.load(visits), "page")
    assert (found.result, found.error) == ({"home": 1}, {"undercount": 2})
    assert "too low by up to 2" in found.notes[0]


def test_the_noise_is_fresh_unless_it_is_asked_to_repeat(cli, visits):
    def private(*flags):
        bounds = "--range", "0,100", "--max-per-client", 2, "--epsilon", 1
        return cli("analyze", "sum", visits, "--column", "age", *bounds, *flags, "--json").json

    fresh, repeated = [private(), private()], private("--reproducible-noise", "--threads", 1)
    assert fresh[0]["result"] != fresh[1]["result"]
    assert fresh[0]["privacy"]["epsilon"] == 1 and "reproducible" not in fresh[0]["privacy"]
    assert repeated == private("--reproducible-noise", "--direct_runner_bundle_repeat=1")
    assert repeated["privacy"]["reproducible"] and "not private" in repeated["notes"][-1]


@pytest.mark.slow
def test_a_job_server_gives_the_same_answer(visits, tmp_path):
    with servers.cluster("threads", tmp_path) as cluster:
        found = bf.analyze(
            "histogram", bf.load(visits), "page", words=True, beam_flags=cluster.flags
        )
    assert list(found.result.items()) == [("home", 3), ("2j", 1), ("cart", 1)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mean", "Choose a --column: age, page, day"),
        ("mean --column agee", "Did you mean age?"),
        ("mean --column page", "holds text"),
        ("count --column age --words", "holds numbers"),
        ("count --top 3", "--top goes with heavy-hitters"),
        ("count --delta 0.1", "goes with --epsilon"),
        ("count --reproducible-noise", "goes with --epsilon"),
        ("count --epsilon 0", "--epsilon must be above 0"),
        ("count --epsilon nan", "--epsilon must be above 0"),
        ("count --epsilon 1 --delta 1", "--delta must be between"),
        ("sum --range 5,1", "the lower first"),
        ("sum --range low", "numbers with commas"),
        ("quantiles --at 50", "--at must be from 0 to 1"),
        ("histogram --bins 0", "--bins must be"),
    ],
)
def test_a_wrong_question_gets_one_message(cli, visits, arguments, message):
    statistic, *flags = arguments.split()
    failed = cli("analyze", statistic, visits, *flags)
    assert (failed.status, failed.out) == (2, "") and message in failed.err


@pytest.mark.parametrize("statistic", ["count", "sum", "mean", "variance", "deviation"])
def test_groups_agree_with_pandas(statistic):
    import pandas as pd

    rng = np.random.default_rng(0)
    rows = pd.DataFrame({name: rng.integers(0, n, 300) for name, n in (("user", 40), ("shop", 5))})
    rows["x"] = np.where(rng.random(300) < 0.1, np.nan, 1e9 + rng.normal(size=300))
    grouped = rows.groupby(rows["shop"].astype(str))["x"]
    expected = {"variance": grouped.var(ddof=0), "deviation": grouped.std(ddof=0)}
    found = bf.analyze(statistic, bf.load(rows, client="user"), "x", by="shop").result
    wanted = expected[statistic] if statistic in expected else grouped.agg(statistic)
    assert found == pytest.approx(wanted.to_dict(), 1e-5)


def test_variance_and_groups_on_the_command_line(cli, tmp_path):
    (path := tmp_path / "x.csv").write_text("user,x\na,1\na,3\nb,8\n")
    asked = (path, "--client", "user", "--column", "x")
    assert cli("analyze", "variance", *asked, "--json").json == {"result": pytest.approx(26 / 3)}
    assert cli("analyze", "mean", *asked, "--by", "user").out.split()[3:] == ["a", "2", "b", "8"]
    assert "--by goes with count or" in cli("analyze", "histogram", *asked, "--by", "user").err
