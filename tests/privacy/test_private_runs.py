"""Private runs on Beam: their noise, key, ledger and exports."""

import base64
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import beamfed as bf
from beamfed.privacy.accounting import Phase, epsilon_of
from beamfed.runs.directory import RunDirectory
from pipelines import private_training
from tests.privacy.test_mechanism import wide

DECLARED = "--labels no,yes --scale age=40:10 --categories town=Ely0,Ely1,Ely2"


def write_visits(path, oldest=59, town="Ely"):
    ages = np.random.default_rng(0).integers(20, oldest, 100)
    rows = (
        f"u{i % 25},{age},{town}{i % 3},{'no' if i % 2 else 'yes'}" for i, age in enumerate(ages)
    )
    path.write_text("\n".join(["user,age,town,label", *rows]))
    return bf.load(path, client="user", label="label")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visits")
    return write_visits(folder / "visits.csv").partition(folder / "store").path


@pytest.fixture
def train(cli, store, tmp_path):
    def invoke(flags, out="run", data=store):
        usual = ("--model", "linear", "--rounds", 1, "--cohort", 5, "--json")
        return cli("train", data, *usual, "--out", tmp_path / out, *shlex.split(flags))

    return invoke


@pytest.mark.slow
def test_the_noise_of_a_real_run_is_what_it_reports_and_new_each_round(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"x": rng.normal(size=(50, 3)), "y": rng.normal(size=50), "user": np.arange(50)}
    data, privacy = (
        bf.load(rows, client="user", label="y"),
        bf.Privacy(noise_multiplier=1.5, clip=3),
    )
    settings = {"privacy": privacy, "scales": {"y": (0, 1)}, "cohort": 20, "out": tmp_path}
    idle = [
        bf.train(bf.fedavg(wide), data, rounds=n, **settings).weights["idle"] for n in (1, 2, 3)
    ]
    noise = np.diff(idle, axis=0, prepend=0)
    # The key is a real one, so these bounds are six standard errors wide.
    np.testing.assert_allclose(noise.std(1), 1.5 * 3 / 20, 0.03)
    assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.043
    assert bf.open_run(tmp_path).summary()["privacy"] == {
        "epsilon": epsilon_of([Phase(1.5, 20 / 44, 3)], 1e-5),
        "delta": 1e-5,
        "noise_multiplier": 1.5,
        "sampling_rate": 20 / 44,  # six of the fifty are held out
        "rounds": 3,
    }


@pytest.mark.slow
def test_a_kill_in_mid_round_changes_no_bit(train, tmp_path, monkeypatch):
    flags = f"{DECLARED} --noise-multiplier 1 --algorithm fedavgm --client-schedule cosine:6"
    assert train(flags, "calm").status == 0
    shutil.copytree(tmp_path / "calm", tmp_path / "killed")
    expected = train(f"{flags} --rounds 4", "calm").json
    write_state = RunDirectory.write_state

    def die_before_the_commit(directory, number, *rest, **named):
        digest = write_state(directory, number, *rest, **named)
        if number == 3:
            raise RuntimeError("the worker is gone")
        return digest

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write_state", die_before_the_commit)
        assert train(f"{flags} --rounds 4", "killed").status == 1
    assert bf.open_run(tmp_path / "killed").summary()["privacy"]["rounds"] == 2
    resumed = train(f"{flags} --rounds 4", "killed").json
    assert resumed["state_sha256"] == expected["state_sha256"]
    assert resumed["privacy"] == expected["privacy"]


@pytest.mark.slow
def test_the_seed_fixes_noise_and_cohorts_only_on_request_and_the_summary_says_so(train, tmp_path):
    flags = f"{DECLARED} --noise-multiplier 1"
    first, second = (train(flags, out).json for out in "ab")
    assert first["state_sha256"] != second["state_sha256"]
    assert "reproducible" not in first["privacy"]
    first, second = (train(f"{flags} --reproducible-noise --rounds 3", out).json for out in "cd")
    assert first["state_sha256"] == second["state_sha256"]
    assert first["privacy"]["reproducible"] is True
    assert len({row["train/clients"] for row in first["history"]}) > 1
    assert (tmp_path / "c/privacy.txt").read_text().startswith("NOT PRIVATE")


@pytest.mark.slow
def test_a_budget_stops_a_run_and_carries_over_with_a_new_key(train, tmp_path):
    first = train(f"{DECLARED} --epsilon 2 --rounds 3").json["privacy"]
    assert 1.99 < first["epsilon"] <= 2
    refused = train(f"{DECLARED} --epsilon 2 --rounds 6")
    assert refused.status == 2
    assert "noise was chosen for 3 rounds" in refused.err
    assert "epsilon was 2.0 and is now 9.0" in train(f"{DECLARED} --epsilon 9 --rounds 6").err
    assert train(f"{DECLARED} --epsilon 2 --rounds 2").json["privacy"] == first

    onward = f"--init-from {tmp_path / 'run'} --rounds 2"
    assert "budget of both runs together" in train(f"{onward} --epsilon 2", "next").err
    second = train(f"{onward} --epsilon 3", "next").json["privacy"]
    phases = [Phase(p["noise_multiplier"], 5 / 22, n) for p, n in ((first, 3), (second, 2))]
    assert 2.99 < second["epsilon"] == epsilon_of(phases, 1e-5) <= 3
    assert second["rounds"] == 5
    assert len({(tmp_path / out / "secret.key").read_bytes() for out in ("run", "next")}) == 2


@pytest.mark.slow
def test_starting_from_a_run_without_privacy_must_be_declared(train, tmp_path):
    assert train("", "open").status == 0
    flags = f"--init-from {tmp_path / 'open'} --noise-multiplier 1"
    assert "--public-init" in train(flags).err
    assert train(f"{flags} --public-init").status == 0
    exposed = (tmp_path / "run/privacy.txt").read_text().partition("Taken as public")[2]
    assert "run without privacy" in exposed and "label names" in exposed


def test_a_ledger_does_not_carry_over_to_another_kind_of_client(train, tmp_path):
    assert train(f"{DECLARED} --noise-multiplier 1").status == 0
    result = train(f"--init-from {tmp_path / 'run'} --noise-multiplier 1 --split-into 5", "next")
    assert "clients of --client user, and this run those of --split-into 5" in result.err


def test_an_algorithm_that_ignores_privacy_is_refused(store, tmp_path):
    class Careless:
        labelled = True

        def bind(self, features, seed, noising):
            return bf.fedavg(bf.models.linear()).bind(features, seed)

    privacy = bf.Privacy(noise_multiplier=1, public_statistics=True)
    with pytest.raises(bf.InputError, match="no private form"):
        bf.train(Careless(), bf.load(store), privacy=privacy, out=tmp_path)


def test_misspelt_labels_are_told_on_the_terminal(train, caplog):
    assert train("--labels No,Yes --scale age=40:10 --noise-multiplier 1").status == 0
    assert "not among the model's classes (No, Yes): no, yes" in caplog.text


def test_a_lost_key_is_never_drawn_again(train, tmp_path):
    flags = f"{DECLARED} --noise-multiplier 1"
    assert train(flags).status == 0
    (tmp_path / "run/secret.key").unlink()
    result = train(f"{flags} --rounds 2")
    assert result.status == 2
    assert "secret.key is missing" in result.err
    assert bf.open_run(tmp_path / "run").round == 1


def test_the_data_never_stops_a_private_run(train, caplog):
    result = train(f"{DECLARED} --noise-multiplier 1 --client-lr 1e38 --cohort 22 --rounds 4")
    found = json.loads(result.out)
    assert [row["train/dropped"] for row in found["history"]] == [22] * 4
    assert (result.status, found["status"]) == (0, "finished")  # a gate goes by the status
    assert "Training diverged" in caplog.text


@pytest.mark.slow
def test_an_export_holds_nothing_of_the_data_but_what_the_updates_carry(train, tmp_path):
    assert "--labels" in train("--noise-multiplier 1").err
    other = write_visits(tmp_path / "other.csv", 99, "Rye").partition(tmp_path / "other").path
    flags = f"{DECLARED} --noise-multiplier 1 --reproducible-noise --client-lr 0"
    assert train(flags, "a").status == 0
    assert train(flags, "b", other).status == 0
    exports = []
    for out in "ab":
        written = bf.open_run(tmp_path / out).export(tmp_path / out / "model.tflite")
        exports.append([Path(path).read_bytes() for path in written])
    assert exports[0] == exports[1]


def test_the_key_is_in_no_other_file_and_no_job_graph(train, cli, tmp_path, monkeypatch):
    from apache_beam.internal import pickler

    from beamfed.rounds import course
    from beamfed.runners.sealing import seal

    pickled, dumps = [], pickler.dumps
    monkeypatch.setattr(pickler, "dumps", lambda o, **kw: pickled.append(o) or dumps(o, **kw))
    # The run's course travels in the job's first element.
    monkeypatch.setattr(course, "seal", lambda o, *more: pickled.append(o) or seal(o, *more))
    result = train(f"{DECLARED} --noise-multiplier 1")
    assert cli("report", tmp_path / "run", "--out", tmp_path / "report.html").status == 0
    key_file = tmp_path / "run/secret.key"
    key, graph = (
        key_file.read_bytes(),
        b"".join(map(pickler.cloudpickle_pickler.cloudpickle.dumps, pickled)),
    )
    assert str(key_file).encode() in graph
    written = [path.read_bytes() for path in tmp_path.rglob("*.*") if path != key_file]
    for content in (graph, (result.out + result.err).encode(), *written):
        assert not any(form in content for form in (key, key.hex().encode(), base64.b64encode(key)))


def test_the_example_pipeline(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    np.savez(tmp_path / "data.npz", x=x, label=(x[:, 0] > 0).astype(int), user=np.arange(40) // 2)
    flags = "--client user --labels 0,1 --epsilon 2 --rounds 2 --cohort 16"
    paths = [tmp_path / "data.npz", "--out", tmp_path / "run", "--export", tmp_path / "m.tflite"]
    private_training.main([*map(str, paths), *flags.split()])
    assert re.search(r"at epsilon (1\.99\d|2\.000)", capsys.readouterr().out)
    assert bf.lite.Interpreter(tmp_path / "m.tflite").run(x)[0].shape == (40, 2)
