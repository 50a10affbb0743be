import itertools
import sys

import numpy as np
import pytest

import beamfed as bf

HEADER = """\
import numpy as np
import beamfed as bf
initialize = bf.federated_computation(lambda: bf.federated_value(0, bf.SERVER))
ROWS = bf.type_at_clients(bf.SequenceType({"n": np.int32}))
a_round = bf.federated_computation(bf.type_at_server(np.int32), ROWS)
"""
SUMMING = """\
@a_round
def add(total, data):
    found = bf.federated_sum(data["n"].sum())
    return total + found, bf.federated_zip({"sum": found, "rows": bf.federated_sum(data.count())})
process = initialize, add
"""
TABLE = {"user": list("aabccd"), "n": [1, 2, 4, 8, 16, 32], "note": list("uvwxyz")}
names = (f"users_process_{i}" for i in itertools.count())


@pytest.fixture
def run(cli, tmp_path, monkeypatch):
    """Runs `process` of a module with this source over TABLE, into the folder `out`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    rows = zip(*TABLE.values(), strict=True)
    (tmp_path / "t.csv").write_text("\n".join(",".join(map(str, r)) for r in [TABLE, *rows]))

    def invoke(source, *flags, out="out"):
        name = next(names)
        (tmp_path / f"{name}.py").write_text(HEADER + source)
        return cli("run", f"{name}:process", "t.csv", "--client", "user", "--out", out, *flags)

    return invoke


@pytest.mark.parametrize(
    "source",
    [
        "@bf.process(0)\ndef process(state, data): return state",
        "@bf.process(0)\ndef process(state, data): return data.count(), ()",
        "@bf.process(0, client_state=0)\ndef process(state, data): return state, ()",
        "@bf.process(model=bf.models.linear())\ndef process(model, state, data): return 1, {}",
    ],
)
def test_a_round_that_takes_or_gives_the_wrong_things_gets_one_message(run, source):
    failed = run(source, "--label", "note")
    assert failed.status == 2 and ": process" in failed.err and "Traceback" not in failed.err


def test_a_pair_runs_with_commits_and_events(run, tmp_path):
    found = run(SUMMING, "--rounds", 2, "--json").json
    assert [(row["round"], row["sum"], row["rows"]) for row in found["history"]] == [
        (1, 63, 6),
        (2, 63, 6),
    ]
    assert bf.open_run("out").state == 126
    events = (e for path in tmp_path.glob("out/events/*") for e in bf.events.read_events(path))
    sums = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "sum"]
    assert sorted(sums) == [(1, 63), (2, 63)]


@pytest.mark.slow
def test_cohorts_are_sampled_and_a_resumed_run_ends_as_an_unbroken_one(run):
    run(SUMMING, "--rounds", 2, "--cohort", 2)
    resumed = run(SUMMING, "--rounds", 5, "--cohort", 2, "--json").json
    unbroken = run(SUMMING, "--rounds", 5, "--cohort", 2, "--json", out="other").json
    assert resumed["state_sha256"] == unbroken["state_sha256"]
    sums = {row["sum"] for row in resumed["history"]}
    assert len(sums) > 1
    assert sums <= {a + b for a, b in itertools.combinations([3, 4, 24, 32], 2)}
    changed = run(SUMMING.replace("total + found", "total - found"), "--cohort", 2)
    assert changed.status == 2 and "other settings" in changed.err


def test_a_workers_failure_is_one_message_with_the_round_client_and_op(run):
    source = """\
@bf.process(33)
def process(bound, data):
    return bound - 1, bf.federated_secure_sum(data["n"].sum(), bound)
"""
    failed = run(source, "--rounds", 5)
    assert failed.status == 1 and "Traceback" not in failed.err
    message = failed.err.splitlines()[-1]
    assert message.startswith("Error: Round 3: client 'd', op Check at ")
    assert message.endswith(".py:8: an input of federated_secure_sum is out of its range")
    assert bf.open_run("out").round == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("proces = 1", "has no 'process'. Did you mean proces?"),
        ("process = initialize", "A process is a pair"),
        ("process = (", "SyntaxError"),
        ("import no_such_package", "no_such_package'\n  at "),
        ("process = initialize, a_round(lambda s, d: s)", "A round has the type"),
        ("process = 0, a_round(lambda s, d: (s, s))", "initialize must have the type"),
        ("process = initialize, a_round(lambda s, d: s + d.count())", "Placements are mixed"),
        ("process = bf.process(0)(lambda s, d: (s, d['m']))", "lambda s, d: (s, d['m'])"),
        ("process = bf.process(0)(lambda s, d: (s if s else s, s))", "bf.ops.where"),
        ("process = bf.process(0)(lambda s, d: (s, ()))()", "TypeError"),
        (
            "ROWS = bf.type_at_clients(bf.SequenceType({'note': np.int32}))\n"
            "one = bf.federated_computation(lambda s, d: (s, s), bf.type_at_server(int), ROWS)\n"
            "process = initialize, one",
            "takes int32 for the column 'note', which is str",
        ),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(run, tmp_path, source, message):
    failed = run(source)
    assert (failed.status, failed.out) == (2, "")
    assert message in failed.err and "Traceback" not in failed.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("process", "not of the form module:name"),
        ("no_such_module:x", "no module 'no_such_module'"),
        ("no_such_file.py:x", "no file no_such_file.py"),
        ("json.py:x", "Rename the file"),
    ],
)
def test_a_wrong_reference_is_refused(run, cli, tmp_path, reference, message):
    (tmp_path / "json.py").write_text("x = 1")
    failed = cli("run", reference, "digits")
    assert failed.status == 2 and message in failed.err


@pytest.mark.slow
def test_a_process_gets_the_features_and_the_label_and_may_start_from_another_run(tmp_path):
    @bf.process(lambda: bf.ops.random_uniform(bf.ops.random_key(), [2]))
    def halving(state, data):
        return state / 2, {"columns": " ".join(data.type_signature.member.element.names)}

    data = bf.load({**TABLE, "unused": [0] * 6}, client="user", features=["n"], label="note")
    first = bf.run(halving, data, out=tmp_path / "a", seed=3)
    assert first.history[0]["columns"] == "n note"
    assert np.all(first.state != bf.run(halving, data, out=tmp_path / "b", seed=4).state)
    second = bf.run(halving, data, out=tmp_path / "c", init_from=tmp_path / "a")
    assert second.state.tolist() == (first.state / 2).tolist()
