import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import beamfed as bf
from beamfed.cli.main import run as run_command
from beamfed.protos import run_pb2, store_pb2
from beamfed.records import tfrecord
from beamfed.runs import resuming
from beamfed.runs.directory import RunDirectory
from beamfed.runs.event_log import EventLog
from beamfed.runs.history import History
from tests.runners import cases
from tests.runners.cases import logged_steps, outcome, own_model, round_file, training, write_visits
from tests.runners.servers import wait_for


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Data, a run of 6 rounds, and the same run at 9."""
    folder = tmp_path_factory.mktemp("trained")
    visits = write_visits(folder / "visits.csv")
    for rounds in (6, 9):
        assert not run_command(
            list(map(str, training(visits, folder / str(rounds), rounds=rounds)))
        )
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained / "6", tmp_path / "run")


@pytest.fixture
def again(trained, run, cli):
    return lambda *more, **how: cli(*training(trained / "visits.csv", run, *more, **how))


@pytest.fixture
def goes_on(trained, run, again):
    def check():
        assert outcome(again(rounds=9).json) == outcome(bf.open_run(trained / "9").summary())
        assert logged_steps(run, "train/loss") == list(range(1, 10))
        assert logged_steps(run, "test/loss") == [3, 6, 9]

    return check


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_higher_rounds_goes_on_and_old_states_are_pruned(run, goes_on):
    goes_on()
    assert RunDirectory(str(run)).stored_states() == [0, 7, 8, 9]


def test_a_finished_run_is_left_alone_without_importing_beam(trained, run):
    before = contents(run)
    program = "import sys; from beamfed.cli.main import run; status = run(sys.argv[1:]); "
    program += "sys.exit(status or 'apache_beam' in sys.modules)"
    command = map(str, training(trained / "visits.csv", run, rounds=6))
    subprocess.run([sys.executable, "-c", program, *command], check=True)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--seed", 8], "seed was 7 and is now 8"),
        (["--cohort", 5], "cohort was 6 and is now 5"),
        (["--batch-size", 4], "batch-size was 10 and is now 4"),
        (["--client-lr", 0.25], "0.25"),
    ],
)
def test_changed_settings_are_named(run, again, change, message):
    before = contents(run)
    refused = again(*change, rounds=9)
    assert refused.status == 2 and message in refused.err
    assert contents(run) == before


def test_changed_data_is_refused_and_init_from_takes_it(trained, cli, tmp_path):
    def on(store, out, *more):
        return cli("train", store, "--model", "linear", "--rounds", 1, "--out", out, *more)

    tonight = write_visits(tmp_path / "visits.csv", seed=1)
    store = bf.load(tonight, client="user", label="bought").partition(tmp_path / "store").path
    assert on(trained / "6" / "data", tmp_path / "a").status == 0
    refused = on(store, tmp_path / "a")
    assert refused.status == 2 and "other settings: the data changed" in refused.err
    assert on(store, tmp_path / "b", "--init-from", tmp_path / "a").status == 0
    last, first = (RunDirectory(str(tmp_path / n)).read_state(k) for n, k in (("a", 1), ("b", 0)))
    assert np.array_equal(last[0], first[0]) and np.array_equal(last[1], first[1])


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-5])


def swapped(path):
    shutil.copy(round_file(path.parent.parent, "states", 4), path)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("states", cut_short),
        ("states", swapped),
        ("states", os.remove),
        ("history", cut_short),
        ("history", lambda path: path.write_bytes(b"")),
    ],
)
def test_a_damaged_last_round_is_computed_again(run, goes_on, caplog, name, damage):
    damage(round_file(run, name, 6))
    assert bf.open_run(run).round == 5
    assert "falls back to round 5" in caplog.text
    goes_on()


@pytest.mark.parametrize("number", [2, 5])
def test_training_goes_on_past_a_round_whose_metrics_are_lost(trained, run, again, number):
    cut_short(round_file(run, "history", number))
    if state := round_file(run, "states", number - 1):
        state.unlink()
    found = again(rounds=9).json
    assert found["state_sha256"] == bf.open_run(trained / "9").state_sha256
    assert [row["round"] for row in found["history"] if "train/loss" not in row] == [number]


def test_a_finished_run_is_repaired_whatever_rounds_is_asked_for(trained, run, again):
    cut_short(round_file(run, "states", 6))
    assert outcome(again(rounds=2).json) == outcome(bf.open_run(trained / "6").summary())


def test_a_private_round_is_computed_again_with_the_same_noise(cli, tmp_path):
    store = bf.load("digits").partition(tmp_path / "store").path
    command = ["train", store, "--model", "linear", "--out", tmp_path / "run", "--rounds", 2]
    command += ["--noise-multiplier", 1, "--clip", 1, "--eval-every", 0, "--json"]
    expected = outcome(cli(*command).json)
    cut_short(round_file(tmp_path / "run", "states", 2))
    assert outcome(cli(*command).json) == expected


def test_a_run_with_no_sound_state_keeps_its_history(run, again):
    for number in (4, 5, 6):
        cut_short(round_file(run, "states", number))
    refused = again(rounds=9)
    assert refused.status == 2 and "no recent state is sound" in refused.err
    assert len(bf.open_run(run).history) == 6


def test_stray_files_are_ignored_and_stale_ones_removed(run, goes_on):
    strays = ["states/round-000007.tfrecord.bak", "history/round-000007.tfrecord~", "notes.txt"]
    stale = [f"{folder}/.partial-{'a' * 32}" for folder in ("states", "history", "events", ".")]
    for name in [*strays, *stale, "lock"]:
        (run / name).write_text("stray")
    (run / "events" / "events.out.tfevents.0000000006.beamfed").write_bytes(b"")
    goes_on()
    assert [name for name in [*strays, *stale] if (run / name).exists()] == strays


def test_steps_logged_past_the_last_commit_are_shown_once(trained, run, again):
    shutil.copytree(trained / "9" / "events", run / "events", dirs_exist_ok=True)
    assert again(rounds=7).status == 0
    assert logged_steps(run, "train/loss") == list(range(1, 8))


@pytest.mark.parametrize(("folder", "kept"), [("states", 7), ("history", 7), ("events", 8)])
def test_a_full_disk_loses_no_committed_round(run, again, goes_on, monkeypatch, folder, kept):
    written = []

    def on_full_disk(publish):
        def call(source, target):
            written.append(os.path.basename(os.path.dirname(target)))
            if written.count(folder) > 1:  # from round 8 on
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            publish(source, target)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", on_full_disk(os.replace))
        patch.setattr(os, "link", on_full_disk(os.link))
        grow = EventLog._grow  # which appends in place
        refuse = on_full_disk(lambda source, target: None)
        patch.setattr(EventLog, "_grow", lambda *args: refuse("", "events/file") or grow(*args))
        failed = again(rounds=9)
    assert failed.status == 1 and "No space left on device. Free some space" in failed.err
    assert bf.open_run(run).round == kept and not list(run.rglob(".partial-*"))
    goes_on()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("run.tfrecord", run_pb2.RunManifest),
        ("plan.tfrecord", run_pb2.Plan),
        ("data/store.tfrecord", store_pb2.StoreManifest),
    ],
)
def test_a_newer_format_is_refused_by_name(run, again, name, kind):
    message = tfrecord.read_message(kind, str(run / name))
    message.format_version = 99
    tfrecord.write_message(str(run / name), message)
    refused = again(rounds=9)
    assert refused.status == 2 and "has format version 99" in refused.err


def test_a_refused_input_leaves_nothing_and_a_foreign_folder_is_kept(trained, cli, tmp_path):
    refused = cli(*training(trained / "visits.csv", tmp_path / "a" / "b", "--cohort", 99))
    assert refused.status == 2 and not list(tmp_path.iterdir())
    (tmp_path / "thesis.txt").write_text("mine")
    assert "is not a run" in cli(*training(trained / "visits.csv", tmp_path)).err
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_a_later_beamfed_goes_on_with_the_saved_plan(trained, tmp_path, monkeypatch, caplog):
    def train(rounds):
        data, algorithm = bf.load(trained / "6" / "data"), bf.fedavg(bf.models.linear())
        return bf.train(algorithm, data, out=tmp_path, rounds=rounds, cohort=6, seed=7)

    train(1)
    dense = bf.Net.dense
    # Its frames must look like beamfed's own.
    code = compile("lambda *args, **named: 2 * dense(*args, **named)", resuming.__file__, "eval")
    monkeypatch.setattr(bf.Net, "dense", eval(code, {"dense": dense}))
    with pytest.raises(bf.InputError, match="what the model or process computes changed"):
        train(6)
    monkeypatch.setattr(resuming, "_library", lambda: "later")
    assert train(6).state_sha256 == bf.open_run(trained / "6").state_sha256
    assert "goes on with its saved plan" in caplog.text


def test_the_users_own_code_may_be_mended_only_before_the_first_round(
    trained, cli, tmp_path, monkeypatch
):
    def attempt(extra, rounds):
        model = own_model(tmp_path, monkeypatch, "mended", extra)
        store = trained / "6" / "data"
        return cli("train", store, "--model", model, "--rounds", rounds, "--out", tmp_path / "run")

    assert attempt("assert len(x) < 2", 1).status == 1
    assert attempt("pass", 1).status == 0
    assert "the code of the op Scale_mended changed" in attempt("x = x + 1", 2).err

    monkeypatch.setattr(cases, "OWN_OP", cases.OWN_OP.replace("(scale(x)", "(scale(x * x)"))
    assert "what the model or process computes changed" in attempt("pass", 2).err
    monkeypatch.setattr(resuming, "_library", lambda: "later")
    assert "so may have your model or process" in attempt("pass", 2).err


def test_progress_advances_within_a_job(trained, tmp_path, monkeypatch):
    seen, commit = [], History.append

    class Progress:
        def start(self, committed, notes):
            seen.append(committed)

        def advance(self, number, metrics):
            seen.append(number)

    def commit_when_seen(history, record):
        wait_for(lambda: record.round - 1 in seen, "the progress of the round before", 60)
        return commit(history, record)

    monkeypatch.setattr(History, "append", commit_when_seen)
    data, algorithm = bf.load(trained / "6" / "data"), bf.fedavg(bf.models.linear())
    bf.train(algorithm, data, out=tmp_path, rounds=2, rounds_per_job=2, progress=Progress())
    assert seen == [0, 1, 2]
