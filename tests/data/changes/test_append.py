import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import beamfed as bf
from beamfed.data import holdout, limits
from beamfed.data.changes import appending
from beamfed.data.ingest import pipeline, sources, summary
from beamfed.data.store import Column, open_state
from beamfed.protos import store_pb2 as pb
from beamfed.records import files
from tests.data import tables
from tests.data.changes.growing import (
    append,
    check_holds,
    day,
    for_test_changes,
    joined,
    saved,
    user,
)
from tests.workflows.visits import contents

RELEASE_1 = Path(__file__).parents[2] / "compatibility" / "saved" / "v1"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "store"


def sides(store):
    found = holdout.hold_out_clients(store, "unused")
    return [set(store.read(side.positions(np.arange(len(side))), []).ids) for side in found]


def test_a_store_holds_all_days_and_each_state_keeps_its_own(out, small_pieces):
    random = np.random.default_rng(0)
    days = [day(n, random.choice(30 + 8 * n, 25, replace=False).tolist()) for n in range(5)]
    states = [append(table, out) for table in days]
    assert len(states[-1].manifest.shards) > 2 * len(days)
    for number, state in enumerate(states):
        check_holds(state, joined(days[: number + 1]))
    whole = bf.load(joined(days), client="user", label="y").partition(out.with_name("whole"))
    train, test = sides(states[-1])
    assert [train, test] == sides(whole) and test
    first_train, first_test = sides(states[0])
    assert first_train < train and first_test < test


def test_a_held_out_row_stays_held_out(out):
    def held_out(store):
        test = holdout.hold_out_rows(store).test
        clients = store.read(range(store.clients))
        return {x for _, rows in clients for x in rows["x"][test.kept_rows(len(rows["x"]))]}

    first, second = day(0, range(3), rows=20), day(1, range(4), rows=9)
    before = held_out(append(first, out))
    after = held_out(append(second, out))
    assert before == after & set(first["x"]) and before and after - before


def test_the_command_makes_the_store_and_then_needs_no_options(cli, tmp_path, out):
    first = saved(tmp_path / "logs" / "0.csv", day(0, range(5)))
    done = cli("partition", first, "--client", "user", "--label", "y", "--out", out, "--append")
    assert "Added 10 rows of 5 clients, 5 of them new" in done.out
    second = saved(tmp_path / "logs" / "1.csv", day(1, range(3, 7)))
    found = cli("partition", tmp_path / "logs", "--out", out, "--append", "--json").json
    assert (found["clients"], found["examples"], found["passed_over"]) == (7, 18, [str(first)])
    assert (found["appended"]["clients"], found["appended"]["new_clients"]) == (4, 2)
    before = contents(out)
    again = cli("partition", tmp_path / "logs", "--out", out, "--append")
    assert "Skipped" in again.out and "Added" not in again.out and contents(out) == before
    assert cli("inspect", out, "--json").json["appends"] == [found["appended"]]
    assert "1 append:" in (shown := cli("inspect", out).out) and str(second) in shown
    plain = cli("partition", first, "--client", "user", "--label", "y", "--out", out)
    assert plain.status == 2 and "--append" in plain.err


def test_a_known_file_is_not_read_again_and_a_copy_of_one_is_passed_over(
    tmp_path, out, monkeypatch
):
    days = [day(n, range(4 + n)) for n in range(3)]
    paths = [saved(tmp_path / f"{n}.csv", table) for n, table in enumerate(days)]
    append(paths[0], out), append(paths[1], out)
    digested, digest = [], sources.File.digest
    monkeypatch.setattr(sources.File, "digest", lambda f: digested.append(f.path) or digest(f))
    append(paths[:2], out)
    assert not digested
    copies = [shutil.copy(path, path.with_suffix(".copy.csv")) for path in paths]
    check_holds(append([*paths, *copies], out), joined(days))
    check_holds(append(days[2], out), joined([*days, days[2]]))  # a table is no file
    check_holds(append(days[2], out), joined([*days, days[2]]))


def test_a_changed_file_is_refused_if_it_repeats_rows(tmp_path, out, caplog):
    days = [day(n, range(6)) for n in range(2)]
    append(path := saved(tmp_path / "today.csv", days[0]), out)
    before = contents(out)
    for changed in (joined(days), joined(days[:1], without=[user(0)])):
        with pytest.raises(bf.InputError, match=r"today.csv has changed .* (50|100)% of the rows"):
            append(saved(path, changed), out)
    assert contents(out) == before
    check_holds(append(saved(path, days[1]), out), joined(days))
    assert "its earlier rows stay" in caplog.text


def test_a_file_for_each_client(tmp_path, out, file):
    def rows(source, **settings):
        store = bf.load(source, **settings).partition(out, append=True)
        return {c: [row["x"] for row in own] for c, own in tables.contents(store).items()}

    file("x,y\n1,a\n2,b\n", "mon/ann.csv"), file("x,y\n3,a\n", "mon/bob.csv")
    rows(tmp_path / "mon", client_per_file=True, label="y")
    file("x,y\n4,a\n", "tue/ann.csv"), file("x,y\n3,a\n", "tue/cat.csv")
    assert rows(tmp_path / "tue") == {"ann": [1, 2, 4], "bob": [3], "cat": [3]}
    assert rows(tmp_path / "*" / "*.csv") == {"ann": [1, 2, 4], "bob": [3], "cat": [3]}
    with pytest.raises(bf.InputError, match=r"bob.csv has changed"):
        rows(file("x,y\n3,a\n5,a\n", "mon/bob.csv"))


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    table = {
        "user": ["a", "b"],
        "count": np.array([1, 2], np.int16),
        "level": np.array([0.5, 1], np.float32),
        "code": ["A1", "B2"],
        "seen": np.array(["2024-01-25", "2024-01-26"], "M8[s]"),
        "y": [0, 1],
    }
    return append(table, tmp_path_factory.mktemp("typed") / "store").path


HEADER = "user,count,level,code,seen,y\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + "a,2.5,1,C,2024-02-01,0", "line 2: '2.5' is a fraction in column 'count'"),
        (HEADER + "a,40000,1,C,2024-02-01,0", "has 40,000 in column 'count', which holds int16"),
        (HEADER + "a,3,1e39,C,2024-02-01,0", r"1e\+39 in column 'level', which holds float32"),
        (HEADER + "a,3,high,C,2024-02-01,0", "'high' is not a number, which is what the store has"),
        (HEADER + "a,3,1,C,soon,0", "'soon' is not a date"),
        ("user,count,level,seen,y\na,3,1,2024-02-01,0", "lacks columns that the store has: code"),
        ("more," + HEADER + "1,a,3,1,C,2024-02-01,0", "has columns that the store lacks: more"),
        (HEADER.replace("user", "who") + "a,3,1,C,2024-02-01,0", "has no column 'user'"),
        ('{"user": "a", "count": 1, "seen": 5, "y": 0}\n', "has plain numbers in column 'seen'"),
        ('{"user": "a", "count": 1, "level": [1, 2], "y": 0}\n', r"shape \[2\] .* the store \[\]"),
    ],
)
def test_rows_that_do_not_fit_are_refused(typed, file, content, message):
    before = contents(Path(typed))
    with pytest.raises(bf.InputError, match=message):
        append(file(content, "new.jsonl" if content[0] == "{" else "new.csv"), typed)
    assert contents(Path(typed)) == before


def test_rows_that_fit_take_the_stores_types(typed, out, file, caplog):
    shutil.copytree(typed, out)
    new = file("Y;more;Seen;code;level;count;USER\n1;x;25.02.2024;007;2;3,0;b\n;x;;;;4;c\n")
    store = append(new, out, exclude="more")
    assert [c.dtype for c in store.columns.values()] == [
        c.dtype for c in bf.Store(typed).columns.values()
    ]
    row = {"count": 3, "level": 2, "code": "007", "seen": 1708819200, "y": 1}
    assert tables.contents(store)["b"][1] == row and store.clients == 2
    assert "left out: more" in caplog.text and "Left out 1 row with no label" in caplog.text


@pytest.mark.parametrize(
    "content", [HEADER + "a,,1,C,2024-02-01,0", HEADER + "a,NA,1,C,,0", '{"user": "a", "y": 0}\n']
)
def test_whole_numbers_make_room_for_a_gap(typed, out, file, content):
    shutil.copytree(typed, out)
    before = bf.Store(out)
    store = append(file(content, "new.jsonl" if content[0] == "{" else "new.csv"), out)
    store = append(file(HEADER + "c,7,1,C,2024-02-01,0", "later.csv"), out)

    def counts(store):
        rows = store.read(range(store.clients), ["count"])
        return {client: own["count"].tolist() for client, own in rows}

    np.testing.assert_equal(counts(store), {"a": [1, np.nan], "b": [2], "c": [7]})
    earlier = open_state(store.path, before.fingerprint)
    assert counts(earlier) == {"a": [1], "b": [2]} and earlier.columns["count"].dtype == np.int16
    bf.forget(out, ["b"])
    np.testing.assert_equal(counts(bf.Store(out)), {"a": [1, np.nan], "c": [7]})
    found = bf.Store(out).columns["count"].summary
    assert (found.mean, found.missing) == (4, 1)


def test_a_gap_never_rounds_long_numbers(out, file):
    append({"user": ["a"], "serial": [2**53 + 1], "y": [0]}, out)
    with pytest.raises(bf.InputError, match="too many digits"):
        append(file("user,serial,y\nb,,1"), out)


@pytest.mark.parametrize("other", [{"client": "code"}, {"label": "count"}, {"split_into": 2}])
def test_other_clients_or_another_label_are_refused(typed, other):
    with pytest.raises(bf.InputError, match=f"new rows must be too, not with `{min(other)}="):
        bf.load({"user": ["a"], "code": ["C"]}, **other).partition(typed, append=True)


def test_the_training_split_of_a_database_is_appended(tmp_path, out):
    for number in range(2):
        tables.write_sqlite(tmp_path / f"{number}.sqlite", {"user": ["a"], "y": [number]})
        tables.write_sqlite(tmp_path / f"{number}.sqlite", {"user": ["a"], "y": [9]}, "test")
        store = bf.load(tmp_path / f"{number}.sqlite").partition(out, append=True)
    assert tables.contents(store) == {"a": [{"y": 0}, {"y": 1}]}


def test_a_store_is_appended_to_another_but_not_to_itself(tmp_path, out):
    days = [day(n, range(n, n + 4)) for n in range(2)]
    append(days[0], out)
    check_holds(bf.load(append(days[1], tmp_path / "b")).partition(out, append=True), joined(days))
    with pytest.raises(bf.InputError, match="to itself"):
        bf.load(out).partition(out, append=True)


def test_no_client_grows_past_the_limit(out, monkeypatch):
    store = append(day(0, [1], rows=40), out)
    monkeypatch.setattr(limits, "CLIENT_BYTES", store.manifest.shards[0].bytes * 3 // 2)
    with pytest.raises(bf.InputError, match=f"With the new rows, client '{user(1)}' has over"):
        append(day(1, [1], rows=40), out)


def test_quantiles_follow_many_small_appends():
    column = Column("x", np.dtype(float), (), False, pb.ColumnSummary())
    random = np.random.default_rng(0)
    days = [random.normal(size=12_000), *(random.normal(3, size=100) for _ in range(120))]
    total, size = summary.summarize(column, days[0]), len(days[0])
    for values in days[1:]:
        total = summary.grown(column, (size, total), (100, summary.summarize(column, values)))
        size += 100
    ranks = np.searchsorted(np.sort(np.concatenate(days)), total.quantiles) / size
    np.testing.assert_allclose(ranks, np.linspace(0, 1, 21), atol=0.03)


@pytest.mark.parametrize("rivals", [[2], [1], [1, 2]], ids=["other", "same", "some"])
@for_test_changes
def test_an_append_that_another_overtakes_adds_each_file_once(tmp_path, out, monkeypatch, rivals):
    days = [day(n, range(n, n + 5)) for n in range(4)]
    paths = [saved(tmp_path / f"{n}.csv", table) for n, table in enumerate(days)]
    append(paths[0], out)
    own, builds, build = [1] if rivals == [1] else [1, 3], [], pipeline.build

    def overtaken(order, runner):
        builds.append(build(order, runner))
        if len(builds) == 1:
            append([paths[n] for n in rivals], out)

    monkeypatch.setattr(appending.pipeline, "build", overtaken)
    store = append([paths[n] for n in own], out)
    check_holds(store, joined([days[n] for n in dict.fromkeys([0, *rivals, *own])]))
    assert len(builds) == (3 if rivals == [1, 2] else 2)
    assert sorted(store.manifest.changes) == files.list_names(str(out / "changes"))


@for_test_changes
def test_the_cost_follows_the_new_rows_and_the_cohort(tmp_path, monkeypatch):
    reads, read_ranges = [], files.read_ranges

    def counted(path, ranges):
        reads.extend(length for _, length in ranges)
        return read_ranges(path, ranges)

    monkeypatch.setattr(files, "read_ranges", counted)
    costs = []
    for clients in (500, 50_000):
        table = pa.table({"user": list(map(user, range(clients))), "y": np.zeros(clients)})
        append(table, out := tmp_path / str(clients))
        before = contents(out)
        reads.clear()
        append({"user": [user(3), user(400), "new"], "y": [1, 1, 1]}, out)
        changed = {path: new for path, new in contents(out).items() if before.get(path) != new}
        costs.append((sum(reads), sum(map(len, changed.values()))))
    assert costs[1][0] < 2 * costs[0][0] and costs[1][1] < 1.1 * costs[0][1]
    for number in range(15):
        store = append({"user": [user(1000 + number), f"new{number}"], "y": [1, 1]}, out)
    reads.clear()
    assert store.read([2, 3]).sizes == [1, 2]
    assert len(store.manifest.tiers) <= 4 and len(reads) <= 9


@pytest.mark.slow
def test_a_store_of_release_1_takes_rows_and_its_run_goes_on(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE_1, tmp_path / "saved"))
    train = ["train", "store", "--model", "linear", "--cohort", 4, "--algorithm", "fedadam"]
    shutil.copytree("run", "twin")
    expected = cli(*train, "--rounds", 3, "--out", "twin", "--json").json["state_sha256"]
    before = tables.contents(bf.Store("store"))
    row = {"age": 1.5, "city": "Oslo", "pixels": [1, 2, 3], "bought": "no"}
    new = pa.Table.from_pylist([{"user": c, "seen": "1970-01-02", **row} for c in ("03", "new")])
    pyarrow.parquet.write_table(new, "new.parquet")
    for _ in range(2):
        assert cli("partition", "new.parquet", "--out", "store", "--append").status == 0
    row["seen"] = 86400
    after = before | {"03": [*before["03"], row], "new": [row]}
    assert tables.contents(bf.Store("store")) == after
    assert cli(*train, "--rounds", 3, "--out", "run", "--json").json["state_sha256"] == expected
    assert bf.forget("store", ["03"])["examples"] == 5
    assert tables.contents(bf.Store("store")) == {c: r for c, r in after.items() if c != "03"}


def as_of_release_1(path):
    """Takes out of a store what release 1 did not write."""
    manifest = bf.Store(path).manifest
    manifest.format_version = 1
    manifest.ClearField("first_sources")
    files.delete(str(p) for end in ("keys", "marks") for p in path.glob(f"*.{end}"))
    bf.records.tfrecord.write_message(str(path / "store.tfrecord"), manifest)


@for_test_changes
def test_release_1_knows_up_to_fifty_of_its_files(tmp_path, out):
    days = [day(n, [n]) for n in range(52)]
    paths = [saved(tmp_path / f"{n}.csv", table) for n, table in enumerate(days)]
    for count in (50, 51):
        append(paths[:count], tmp_path / str(count))
        as_of_release_1(tmp_path / str(count))
    bf.forget(tmp_path / "50", [user(7)])
    check_holds(append(paths, tmp_path / "50"), joined(days, without=[user(7)]))
    with pytest.raises(bf.InputError, match="Partition all of the files into a new store"):
        append(paths[51], tmp_path / "51")
    assert bf.forget(tmp_path / "51", [user(7)])["clients"] == 1
