"""The kinds of files that release 2 added still open, whole.

They are a store with appends, a run with clients' states and frozen weights, a budget and a study.
For a new format, run this module after `test_saved_formats`, in the same way.
"""

import contextlib
import io
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import beamfed as bf
from beamfed.cli.main import run as command
from tests.compatibility.test_saved_formats import COLUMNS, SAVED, USERS, needs_kernels_of

STATEFUL = ["train", "store", "--cohort", "4", "--algorithm", "scaffold", "--freeze", "dense1"]
STATEFUL += ["--model", "tests.compatibility.test_saved_additions:small", "--eval-every", "1"]
STATEFUL += ["--keep-best", "loss", "--out"]
COUNT = ["analyze", "count", "store", "--epsilon", "0.5", "--budget", "budget.json"]
COMPARE = ["compare", "sites", "--model", "linear", "--rounds", "1", "--out", "study", "--seeds"]
FORGOTTEN = "03"
# The rows of each step: the first two have known clients and new ones.
STEPS = [slice(0, 8), slice(8, 30), slice(30, 48)]


def small(net, x):
    return net.dense(bf.ops.tanh(net.dense(x, 3)), net.outputs)


def rows_of(step):
    columns = {name: column[step] for name, column in {"user": USERS, **COLUMNS}.items()}
    return bf.load(columns, client="user", label="bought")


@pytest.fixture(params=sorted(SAVED.glob("*/additions.json")), ids=lambda path: path.parent.name)
def expected(request, tmp_path, monkeypatch):
    """What the release itself said of its files. A copy of them is the working directory."""
    shutil.copytree(request.param.parent, tmp_path / "saved")
    monkeypatch.chdir(tmp_path / "saved")
    return json.loads(request.param.read_text())


def ages_in(path):
    store = bf.Store(path)
    return {client: rows["age"] for client, rows in store.read(range(store.clients))}


def test_the_changed_store_has_every_row_and_takes_more(expected):
    wanted = {user: COLUMNS["age"][user == USERS] for user in set(USERS) - {FORGOTTEN}}
    assert bf.Store("changed").fingerprint == expected["changed"]
    np.testing.assert_equal(ages_in("changed"), wanted)
    rows_of(slice(1, 2)).partition("changed", append=True)
    np.testing.assert_equal(ages_in("changed"), wanted | {"01": np.append(wanted["01"], 21)})


def sums_of(tree):
    return [float(np.sum(leaf)) for leaf in bf.graph.tree.leaves(tree) if leaf is not None]


def describe_stateful():
    run = bf.open_run("stateful")
    states = {user: sums_of(run.client_state(user)) for user in sorted(set(USERS))}
    return {"best": run.best_round, "weights": sums_of(run.weights), "clients": states}


def test_the_run_has_its_clients_states_and_frozen_weights_and_goes_on(expected, cli):
    assert any(any(sums) for sums in expected["stateful"]["clients"].values())
    assert describe_stateful() == expected["stateful"]
    needs_kernels_of("stateful")
    after = cli(*STATEFUL, "stateful", "--rounds", 4, "--json").json
    assert after["history"][3]["train/loss"] == pytest.approx(expected["round 4"], rel=1e-4)


def test_the_budget_remembers_what_was_spent(expected, cli):
    before = cli("inspect", "budget.json", "--json").json
    assert before["epsilon"] == pytest.approx(expected["spent"], rel=1e-3)
    assert cli(*COUNT).status == 0
    assert cli("inspect", "budget.json", "--json").json["epsilon"] > before["epsilon"]


@pytest.mark.slow
def test_the_study_reads_and_is_extended(expected, cli):
    for row, saved in zip(bf.Study("study").rows, expected["study"], strict=True):
        # The study has been moved since it was saved, and the paths of its runs move with it.
        assert row | {"runs": None} == saved | {"runs": None}
        assert [bf.open_run(path).round for path in row["runs"]] == [1] * len(saved["runs"])
    assert cli("report", "study", "--out", "page.html").status == 0
    assert len(cli(*COMPARE, 2, "--json").json["rows"]) == len(expected["study"])


def save(folder):
    # Saved files name the user's lines, and this file's place is nobody's business.
    from beamfed.graph import core

    core.user_location = str
    os.chdir(folder)
    for number, step in enumerate(STEPS):
        rows_of(step).partition("changed", append=number > 0)
    bf.forget("changed", [FORGOTTEN])
    sites = {"site": np.arange(len(USERS)) // 12, **COLUMNS}
    bf.load(sites, client="site", label="bought").partition("sites")
    bf.budget("budget.json", epsilon=3)
    stateful = [*STATEFUL, "stateful", "--rounds", "3"], [*STATEFUL, "longer", "--rounds", "4"]
    for arguments in (*stateful, COUNT, [*COMPARE, "1"]):
        assert command(arguments) == 0
    with contextlib.redirect_stdout(io.StringIO()) as budget:
        command(["inspect", "budget.json", "--json"])
    expected = {
        "changed": bf.Store("changed").fingerprint,
        "stateful": describe_stateful(),
        "round 4": bf.open_run("longer").history[3]["train/loss"],
        "spent": json.loads(budget.getvalue())["epsilon"],
        "study": bf.Study("study").rows,
    }
    shutil.rmtree("longer")
    Path("additions.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    save(Path(sys.argv[1]).resolve())
