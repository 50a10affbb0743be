"""Studies: that they are fair, that they resume and grow, and what they say."""

import copy
import csv
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import beamfed as bf
from beamfed.data.sampling import Population
from beamfed.records import files
from beamfed.report.study_page import study_parts
from beamfed.runs.stored import StoredRun
from beamfed.workflows.comparing import local, wording
from beamfed.workflows.comparing.baselines import TRAINING_ROWS, tries_for
from beamfed.workflows.comparing.variants import Variant
from beamfed.workflows.spec import TrainSpec
from tests.records.conftest import folder, proxy, served  # noqa: F401
from tests.report.test_report import Page
from tests.runners import servers
from tests.workflows.visits import write_csv

SIZES = {"a": 40, "b": 25, "<script>=c": 30, "tiny": 2}
CONTRARY = "<script>=c"  # its label is the opposite of the others', so it is better off alone
LINEAR = bf.models.linear()
FLAGS = ["--client=id", "--label=y", "--model=linear"]
FLAGS += ["--rounds=3", "--eval-every=1", "--batch-size=0"]
RATES = (0.5, 4.0)
SMALLEST = {"vary": None, "seeds": 1, "rounds": 1}


def table():
    ids = np.repeat(list(SIZES), list(SIZES.values()))
    x, noise = np.random.default_rng(0).normal(size=(2, len(ids)))
    return {"id": ids, "x": x, "y": ((x + noise / 2 > 0) ^ (ids == CONTRARY)).astype(int)}


def side(name):
    places = np.concatenate([np.arange(1, size + 1) for size in SIZES.values()])
    return (TRAINING_ROWS if name == "train" else Population(1, name)).has_rows(places)


def compare(data, out, algorithm=None, **settings):
    data = bf.load(data, client="id", label="y")
    usual = {"rounds": 3, "eval_every": 1, "seeds": 2, "vary": {"client_lr": RATES}}
    algorithm = algorithm or bf.fedavg(LINEAR, batch_size=0)
    return bf.compare(algorithm, data, out=out, **usual | settings)


def placeless(rows):
    return [row | {"runs": len(row["runs"])} for row in rows]


def by_name(study):
    return {row["name"]: row for row in study.rows}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("data") / "d.csv", table())


@pytest.fixture(scope="module")
def study(file, tmp_path_factory):
    return compare(file, tmp_path_factory.mktemp("study") / "s")


@pytest.mark.slow
def test_every_row_has_the_same_test_rows_and_no_choice_sees_them(study, tmp_path):
    """With just those labels flipped, each choice must stay and each accuracy must flip."""
    data = table()
    flipped = compare(data | {"y": data["y"] ^ side("test")}, tmp_path / "s")
    assert list(by_name(study)) == ["client-lr=0.5", "client-lr=4", "pooled", "local"]
    for row, other in zip(study.rows, flipped.rows, strict=True):
        assert row["test_examples"] == side("test").sum() == 17
        for key in ("settings", "rounds", "best"):
            assert row[key] == other[key]
        assert row["metrics"]["validation/loss"] == other["metrics"]["validation/loss"]
        right, wrong = (np.array(r["metrics"]["test/accuracy"]["values"]) for r in (row, other))
        assert right + wrong == pytest.approx(1)
    # By the test rows the choice would differ, so the check above can fail.
    assert any(
        max(row["curve"], key=lambda point: point["mean"])["round"] not in row["rounds"]
        for row in flipped.rows
    )


@pytest.mark.slow
def test_local_is_each_clients_own_gradient_descent(study):
    data, row = table(), by_name(study)["local"]
    x = np.stack([(data["x"] - data["x"].mean()) / data["x"].std(), np.ones(len(data["x"]))], 1)
    y, rate = np.eye(2)[data["y"]], float(row["settings"]["client"][4:-1])

    def softmax(logits):
        return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)

    right = []
    for at, path in enumerate(by_name(study)["pooled"]["runs"]):
        start = StoredRun(path)
        start.commits = []
        found = np.zeros_like(y)
        for client in SIZES:
            own, weights = data["id"] == client, np.vstack(list(start.weights().values()))
            rows = own & side("train")
            for _ in range(row["rounds"][at]):
                gradient = x[rows].T @ (softmax(x[rows] @ weights) - y[rows]) / rows.sum()
                weights = weights - rate * gradient
            found[own] = softmax(x[own] @ weights)
        for name in ("validation", "test"):
            loss = -np.log((found * y).sum(1))[side(name)].mean()
            assert row["metrics"][f"{name}/loss"]["values"][at] == pytest.approx(loss, rel=1e-4)
        right.append((found.argmax(1) == data["y"])[side("test") & (data["id"] == CONTRARY)].mean())
    for other in study.rows[:-1]:
        worst = other["clients"]["lose_most"][0]
        assert (worst["client"], other["clients"]["count"]) == (CONTRARY, 3)
        assert worst["local"] == pytest.approx(np.mean(right)) and worst["gain"] < 0


def test_a_row_is_the_mean_of_its_runs_best_rounds(study, file, cli, tmp_path):
    row = study.rows[1]
    runs = list(map(bf.open_run, row["runs"]))
    best = [max(run.history, key=lambda each: each["validation/accuracy"]) for run in runs]
    losses, found = [each["test/loss"] for each in best], row["metrics"]["test/loss"]
    assert (found["mean"], found["std"]) == pytest.approx((np.mean(losses), np.std(losses, ddof=1)))
    assert row["upload_bytes"] == np.mean([each["round"] for each in best]) * 4 * 16
    same = ["--client-lr", "4", "--seed", "1", "--hold-out", "rows", "--validation", "--json"]
    alone = cli("train", file, *FLAGS, *same, "--out", tmp_path / "run").json
    assert alone["state_sha256"] == runs[1].state_sha256
    with open(f"{study.path}/table.csv") as stream:
        line = list(csv.DictReader(stream))[1]
    assert (line["name"], float(line["test/loss std"])) == (row["name"], found["std"])


def test_the_command_resumes_a_study_from_python_and_writes_its_page(study, file, cli, monkeypatch):
    monkeypatch.delattr(local, "invoke")  # nothing is computed again
    printed = cli(
        "compare", file, *FLAGS, "--vary", "client_lr=.5,4", "--seeds", 2, "--out", study.path
    )
    assert printed.status == 0 and str(study) in printed.out
    assert cli("inspect", study.path, "--json").json == study.summary()
    with open(f"{study.path}/report.html") as stream:
        page = Page(stream.read())
    tags = [tag for tag, _ in page.tags]
    assert CONTRARY in page.texts and "script" not in tags and "polygon" in tags
    assert tags.count("svg") == 3 and study.summary()["answer"][0] in page.texts


def test_a_report_groups_runs_that_differ_only_by_seed(study, tmp_path):
    bf.write_report([*study.rows[0]["runs"], study.rows[1]["runs"][0]], tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    losses = [bf.open_run(run).history[-1]["test/loss"] for run in study.rows[0]["runs"]]
    assert f"{np.mean(losses):.4g} ± {np.std(losses, ddof=1):.2g}" in page.texts
    assert {
        text.split("/runs/")[1] for text in page.texts if text.endswith(("seeds)", "seed-0"))
    } == {
        "client-lr=0.5/seed-* (2 seeds)",
        "client-lr=4/seed-0",
    }


def test_the_baselines_get_as_many_chances_and_rows(study):
    (store,) = (
        bf.Store(f"{study.path}/stores/{name}") for name in os.listdir(f"{study.path}/stores")
    )

    def tries(*algorithms, **settings):
        specs = (
            TrainSpec(algorithm=a, data=bf.load(store), out="", **settings) for a in algorithms
        )
        return tries_for([Variant.of({}, spec, None, None) for spec in specs], store.clients)

    squeezed = bf.fedprox(LINEAR, aggregators=[bf.aggregators.top_k(0.1)])
    found = tries(bf.fedavg(LINEAR), bf.fedadam(LINEAR), squeezed)
    assert [each.algorithm.client.rate for each in found] == [0.1, 0.033, 0.3]
    assert found[0].pooled(store).algorithm == bf.fedavg(LINEAR)
    rows = side("train").sum()
    (half,) = tries(bf.fedavg(LINEAR, batch_size=2, epochs=3), cohort=2, rounds=100)
    assert half.pooled(store).algorithm.local_steps == np.ceil(3 * rows / 2 / 2)
    assert half.local_turns(store) == 50
    (whole,) = tries(bf.fedsgd(LINEAR), cohort=1, rounds=40)
    assert whole.pooled(store).algorithm.batch_size == np.ceil(rows / 4)
    assert whole.local_turns(store) == 30


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary lr=1,2", "Did you mean client-lr or server-lr?"),
        ("--vary epochs", "takes FLAG=A,B"),
        ("--vary epochs=1,two", "In --vary epochs, 'two' is not"),
        ("--vary epochs=1,0", "With epochs=0: --epochs must be"),
        ("--vary client-lr=1,1.0", "gives client-lr=1 twice"),
        ("--vary seed=1,2", "Give --seeds"),
        ("--seeds 0", "--seeds must be"),
        ("--hold-out clients", "Leave out --hold-out"),
        ("--detach", "needs its driver"),
        ("--delta 0.001 --vary epochs=1,2", "is for a private run"),
    ],
)
def test_a_mistake_is_refused_before_any_run(file, cli, tmp_path, flags, message):
    found = cli("compare", file, *FLAGS, *flags.split(), "--out", tmp_path / "s")
    assert found.status == 2 and message in found.err and not (tmp_path / "s").exists()


def test_a_study_takes_no_folder_of_the_users(file, tmp_path):
    for name in ("table.csv", "study.json"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(bf.InputError, match="Choose another `out`"):
            compare(file, tmp_path)
        assert (tmp_path / name).read_text() == "mine"
    with pytest.raises(bf.InputError, match="Did you mean client_lr"):
        compare(file, tmp_path / "s", vary={"clientlr": [1]})


def test_a_study_in_place_of_a_run_is_refused_with_one_of_its_runs(study, file, cli, tmp_path):
    commands = [
        ["evaluate", study.path, file],
        ["predict", study.path, file, "--out", tmp_path / "p.csv"],
        ["export", study.path, tmp_path / "m.npz"],
        ["wait", study.path],
        ["cancel", study.path],
        ["train", file, *FLAGS, "--init-from", study.path, "--out", tmp_path / "run"],
        ["export", study.rows[0]["runs"][0], tmp_path / "m.npz", "--no-worse-than", study.path],
    ]
    for words in commands:
        found = cli(*words)
        assert found.status == 2 and f"such as {study.rows[0]['runs'][0]}." in found.err, words
    with pytest.raises(bf.InputError, match="Remove the clients from the data, delete"):
        bf.forget(study.path, ["a"])


def test_a_study_that_has_not_finished_says_how_to_finish_it(file, cli, tmp_path):
    def interrupt(metrics):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compare(file, tmp_path / "s", progress=interrupt)
    for use in (bf.Study, lambda path: bf.write_report(path, tmp_path / "page.html")):
        with pytest.raises(bf.InputError, match=r"has not finished.*repeat its `beamfed compare`"):
            use(tmp_path / "s")
    assert "is a study that has not finished" in cli("inspect", tmp_path / "s").err
    with pytest.raises(bf.InputError, match="Name one of its runs"):
        bf.open_run(tmp_path / "s")
    with pytest.raises(bf.InputError, match="Remove the clients from the data, delete"):
        bf.forget(tmp_path / "s", ["a"])
    with pytest.raises(bf.InputError, match="is not a study"):
        bf.Study(tmp_path)


def test_clients_that_are_too_small_to_test_are_refused(tmp_path):
    with pytest.raises(bf.InputError, match="no client has five"):
        compare({"id": list("aabb"), "x": [1, 2, 3, 4], "y": [0, 1, 0, 1]}, tmp_path / "s")


def test_a_private_row_asks_for_the_labels_before_any_run_could_refuse_them(file, cli, tmp_path):
    refused = cli("compare", file, *FLAGS, "--vary=epsilon=none,3", f"--out={tmp_path}/s")
    assert refused.status == 2 and "--labels" in refused.err
    assert not (tmp_path / "s/runs/epsilon=none").exists()


def test_an_answer_that_rests_on_a_private_row_says_so(study):
    result = copy.deepcopy(study.summary())
    for row in result["rows"][: len(RATES)]:
        epsilon = 8 if row["best"] else 1
        row |= {"settings": {"epsilon": epsilon}, "privacy": {"epsilon": epsilon}}
    (answer,) = wording.answers(result)
    assert answer.startswith("Federating at ε 8 gives") and answer.endswith(" at ε 1.")
    assert answer.count("ε 8") == 1 and "With privacy" not in answer


def test_an_error_that_blew_up_does_not_flatten_the_charts(study):
    result = copy.deepcopy(study.summary()) | {"sign": -1}
    wild = next(row for row in result["rows"] if not row["best"])
    wild["diverged"], wild["curve"][-1]["mean"], wild["clients"]["ranking"][0] = 1, 7e19, -7e19
    page = "".join(study_parts(result))
    assert "e+19" not in page and f"leave out the rows that diverged: {wild['name']}." in page


@pytest.mark.slow
def test_a_killed_study_ends_with_the_same_table(study, file, cli, tmp_path):
    out = tmp_path / "s"
    words = ["compare", str(file), *FLAGS, "--vary=client-lr=0.5,4", "--seeds=2", f"--out={out}"]
    moments = ("stores/*", "runs/*/seed-0/history/*", "scores/local-*", "runs/pooled-*/seed-1/*")
    for pattern in moments:
        process = subprocess.Popen(
            [sys.executable, "-m", "beamfed", *words], stderr=subprocess.DEVNULL
        )
        while not any(out.glob(pattern)) and process.poll() is None:
            time.sleep(0.002)
        process.kill()
        assert process.wait() == -signal.SIGKILL and not (out / "study.json").exists()
    assert placeless(cli(*words, "--json").json["rows"]) == placeless(study.rows)
    with open(f"{study.path}/table.csv") as stream:
        assert (out / "table.csv").read_text() == stream.read()


@pytest.mark.slow
def test_a_study_grows_and_computes_only_what_is_new(study, file, tmp_path, monkeypatch):
    compare(file, tmp_path / "s", vary={"client_lr": RATES[1:]}, seeds=1)
    seen, jobs, invoke = [], [], local.invoke
    monkeypatch.setattr(local, "invoke", lambda *given: jobs.append(given) or invoke(*given))
    grown = compare(file, tmp_path / "s", progress=seen.append)
    assert placeless(grown.rows) == placeless(study.rows)
    assert ("client-lr=4", 0) not in {(each["name"], each["seed"]) for each in seen}
    assert (len(seen), len(jobs)) == (6 * 3, 3) and len(os.listdir(tmp_path / "s/stores")) == 1
    with pytest.raises(bf.InputError, match="has 3 rounds already"):
        compare(file, tmp_path / "s", rounds=2)
    with pytest.raises(bf.InputError, match="`batch_size` was 0"):
        compare(file, tmp_path / "s", bf.fedavg(LINEAR))


@pytest.fixture(scope="module")
def smallest(file, tmp_path_factory):
    return placeless(compare(file, tmp_path_factory.mktemp("smallest") / "s", **SMALLEST).rows)


@pytest.mark.slow
def test_a_job_server_gives_the_same_table(smallest, file, tmp_path):
    with servers.cluster("threads", tmp_path) as cluster:
        found = compare(file, tmp_path / "s", **SMALLEST, beam_flags=cluster.flags)
    assert placeless(found.rows) == smallest


@pytest.mark.slow
def test_a_study_in_a_bucket(smallest, file, folder):  # noqa: F811
    found = compare(file, folder, **SMALLEST)
    assert placeless(found.rows) == smallest and files.exists(f"{folder}/table.csv")


@pytest.mark.slow
def test_a_private_study_as_a_step_of_a_job(file, cli, tmp_path):
    step = f"""
        data: {file}
        out: {tmp_path}/s
        client: id
        label: y
        model: linear
        rounds: 2
        seeds: 1
        patience: 1
        delta: 0.001
        public-statistics: true
        vary: {{noise-multiplier: [none, 1, 4]}}"""
    (tmp_path / "job.yaml").write_text(f"steps:\n  - compare:{step}\n")
    (found,) = cli("apply", tmp_path / "job.yaml", "--json").json["steps"]
    plain, loose, tight, pooled, _ = found["rows"]
    assert plain["privacy"] is pooled["privacy"] is None and pooled["tries"] == 1
    assert tight["privacy"] == bf.open_run(tight["runs"][0]).summary()["privacy"]
    total = loose["privacy"]["epsilon"] + tight["privacy"]["epsilon"]
    assert (
        f"spends privacy too: the 2 private runs add up to at most ε {total:.3g}"
        in found["notes"][-1]
    )
    assert "Test accuracy against ε" in (tmp_path / "s/report.html").read_text()
    (tmp_path / "job.yaml").write_text(f"steps:\n  - compare:{step.replace('4]', '-4]')}\n")
    refused = cli("apply", tmp_path / "job.yaml", "--check")
    assert refused.status == 2 and "With noise-multiplier=-4" in refused.err


@pytest.mark.slow
def test_regression_personal_models_frozen_weights_and_divergence(tmp_path):
    data = table() | {"y": table()["x"] * 3 + 5.0 * (table()["id"] == CONTRARY)}
    model = bf.models.mlp([4])
    algorithms = {
        "Ditto": bf.ditto(model, train_only=["output*"]),
        "wild": bf.fedavg(model, train_only=["output*"], server=bf.sgd(1e30)),
    }
    study = compare(data, tmp_path / "s", algorithms, vary=None, seeds=1, eval_every=3)
    ditto, wild, pooled, alone = study.rows
    assert wild["diverged"] == 1 and ditto["best"] and "wild diverged with 1 of 1" in str(study)
    rmse = {row["name"]: row["metrics"]["test/rmse"]["mean"] for row in (pooled, alone)}
    worst = pooled["clients"]["lose_most"][0]
    assert rmse["local"] < rmse["pooled"] and worst["score"] > worst["local"]
    bf.write_report(study, tmp_path / "page.html")


@pytest.mark.slow
def test_each_way_to_deal_the_data_has_its_own_baselines(tmp_path):
    def dealt(clients):
        return bf.load({key: table()[key] for key in "xy"}, label="y", split_into=clients)

    def algorithm(steps):
        return bf.fedavg(lambda net, x: net.dense(x, net.outputs), local_steps=steps)

    vary = {"clients": [2, 5], "steps": [1]}
    study = bf.compare(algorithm, dealt, out=tmp_path / "s", vary=vary, seeds=1, rounds=2)
    assert [(row["name"], (row["clients"] or {}).get("count")) for row in study.rows] == [
        *[("clients=2 steps=1", 2), ("pooled clients=2", 2), ("local clients=2", None)],
        *[("clients=5 steps=1", 5), ("pooled clients=5", 5), ("local clients=5", None)],
    ]
    bf.write_report(study.path, tmp_path / "page.html")
