"""Clients that several columns name."""

import csv
import itertools
import json
from collections import Counter

import pytest

import beamfed as bf

BOTH = ["--client", "hospital", "--client", "ward"]
WARDS = [{"hospital": h, "ward": w} for h, w in itertools.product("AB", "12")]
ROWS = [{**ward, "x": n - 3.5, "y": int(n > 3)} for n in range(8) for ward in WARDS]


def as_csv(rows, names=("hospital", "ward", "x", "y")):
    lines = [names, *([row[name] for name in names] for row in rows)]
    return "".join(",".join(map(str, line)) + "\n" for line in lines)


def clients_of(store):
    return {client: len(rows["x"]) for client, rows in store.read(range(store.clients))}


def read_csv(path):
    with open(path) as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize("names", [["hospital", "ward"], ("ward", "hospital", "ward")])
@pytest.mark.parametrize(
    "text", [as_csv(ROWS), "\n".join(map(json.dumps, ROWS))], ids=["csv", "json"]
)
def test_the_clients_are_the_pairs(file, partition, text, names):
    store = partition(file(text, "wards"), client=names)
    assert clients_of(store) == {"A/1": 8, "A/2": 8, "B/1": 8, "B/2": 8}
    assert list(store.columns) == ["x", "y"]


def test_different_cells_never_share_an_id_and_come_back_as_they_were(partition):
    cells = ["a", "b", "a,b", "a/b", "/", "a/", "/b", "%", "%2F", "%25", "%252F", "\\", "a\\"]
    pairs = list(itertools.product(cells, cells))
    table = dict(zip("pq", map(list, zip(*pairs, strict=True)), strict=True))
    table["x"] = list(range(len(pairs)))
    assert partition(table, client=["p", "q"]).clients == len(pairs)
    (block,) = bf.load(table, client=["p", "q"]).batches()
    assert list(zip(block["p"], block["q"], strict=True)) == pairs


def test_a_list_of_one_column_is_that_column(file, tmp_path):
    data = file("user,x\na/b,1\n5%,2\n")
    store = bf.load(data, client="user").partition(tmp_path / "store")
    assert clients_of(store) == {"a/b": 1, "5%": 1}
    assert bf.load(data, client=["user"]).partition(store.path).fingerprint == store.fingerprint


def test_a_row_that_lacks_one_of_the_cells_has_no_client(file, partition):
    store = partition(file("p,q,x\na,1,1\na,,2\n,1,3\n,,4\n"), client=["p", "q"])
    assert clients_of(store) == {"a/1": 1}
    assert dict(store.manifest.skipped_rows) == {"no client id": 3}
    sparse = file('{"p": "a", "q": 1, "x": 1}\n{"p": "a", "x": 2}\n', "rows.jsonl")
    assert clients_of(partition(sparse, client=["p", "q"])) == {"a/1": 1}


def test_a_mistaken_column_is_named(file, partition):
    with pytest.raises(bf.InputError, match=r"no column 'wards'. Did you mean ward\?"):
        partition(file(as_csv(ROWS)), client=["hospital", "wards"])


@pytest.mark.slow
def test_every_command_finds_the_pairs(cli, file, tmp_path):
    data, run, out = file(as_csv(ROWS)), tmp_path / "run", tmp_path / "out.csv"
    train = ["train", data, "--label", "y", "--model", "linear", "--rounds", 1, "--test", data]
    assert cli(*train, *BOTH, "--out", run).status == 0
    assert bf.Store(run / "data").clients == bf.Store(run / "test-data").clients == 4
    assert cli(*train, *BOTH, "--init-from", run, "--out", tmp_path / "next").status == 0
    assert bf.Store(tmp_path / "next" / "data").clients == 4

    assert cli("evaluate", run, data, "--per-client", out).status == 0
    assert [row["client"] for row in read_csv(out)] == ["A/1", "A/2", "B/1", "B/2"]
    no_ward = file(as_csv(ROWS, ["hospital", "x", "y"]))
    found = cli("evaluate", run, no_ward, "--json").json
    assert (found["examples"], found["clients"]) == (32, None)

    for source in (data, run / "data"):
        assert cli("predict", run, source, "--out", out).status == 0
        pairs = Counter((row["hospital"], row["ward"]) for row in read_csv(out))
        assert pairs == Counter((row["hospital"], row["ward"]) for row in ROWS)
        found = cli("analyze", "histogram", source, *BOTH, "--column", "ward", "--json").json
        assert found["result"] == {"1": 16, "2": 16}


def test_a_private_run_protects_the_pairs(cli, file, tmp_path):
    pytest.importorskip("dp_accounting")
    train = ["train", file(as_csv(ROWS)), "--label", "y", "--model", "linear", "--rounds", 1]
    train += ["--noise-multiplier", 1, "--public-statistics", "--cohort", 2, "--eval-every", 0]
    assert cli(*train, *BOTH, "--out", tmp_path / "run").status == 0
    again = [*train, "--init-from", tmp_path / "run", "--client", "ward"]
    refused = cli(*again, "--out", tmp_path / "wards")
    assert refused.status == 2
    assert "--client hospital and --client ward" in refused.err
    assert cli(*again, "--client", "hospital", "--out", tmp_path / "pairs").status == 0
