"""`beamfed train`, judged by other people's readers."""

import json
import subprocess
import sys

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.util.tensor_util import make_ndarray

import beamfed as bf

pytestmark = pytest.mark.slow

# Python raises this audit event for every socket that it makes. gRPC's own are counted in /proc.
WATCHED = """
import glob, os, sys
from beamfed.cli.main import run

made = []
watched = ("socket.__new__", "socket.getaddrinfo", "socket.gethostbyname")
sys.addaudithook(lambda event, args: event in watched and made.append((event, args[1:])))
status = run(sys.argv[1:])
opened = [fd for fd in glob.glob("/proc/self/fd/*") if int(os.path.basename(fd)) > 2]
links = list(map(os.path.realpath, opened))
sys.exit(status or made + [link for link in links if "socket:" in link] or 0)
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The default run, in a process that fails if it uses a socket."""
    folder = tmp_path_factory.mktemp("demo")
    command = [sys.executable, "-c", WATCHED, "train", "digits", "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / "runs" / "digits", json.loads(done.stdout)


def test_the_default_run_learns_and_others_read_its_files(demo):
    path, summary = demo
    history = summary["history"]
    assert history[-1]["test/accuracy"] >= 0.9

    loader = EventAccumulator(str(path / "events")).Reload()
    assert set(loader.Tags()["scalars"]) == set(history[-1]) - {"round"}
    losses = loader.Scalars("train/loss")
    assert [event.step for event in losses] == [row["round"] for row in history]
    np.testing.assert_allclose([e.value for e in losses], [row["train/loss"] for row in history])

    state = bf.graph.tree.leaves(bf.open_run(path).state)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        found = (
            pipeline
            | beam.io.ReadFromTFRecord(str(path / "states" / "round-000100.*.tfrecord"))
            | beam.Map(lambda record: make_ndarray(TensorProto.FromString(record)).tobytes())
        )
        assert_that(found, equal_to([leaf.tobytes() for leaf in state]))


def test_mnist_by_writer_reaches_ninety_percent(cli, test_data, tmp_path):
    summary = cli(
        *("train", test_data / "mnist/train.npz", "--client", "writer", "--label", "label"),
        *("--test", test_data / "mnist/test.npz", "--model", "mlp", "--rounds", 50, "--cohort", 20),
        *("--batch-size", 20, "--client-lr", 0.1, "--out", tmp_path / "run", "--json"),
    ).json
    assert summary["history"][-1]["test/accuracy"] >= 0.9


@pytest.mark.parametrize("model", ["linear", "mlp", "cnn"])
def test_the_seed_and_not_the_threads_decides_the_state(cli, tmp_path, model):
    def digest(threads, seed):
        arguments = ["--model", model, "--rounds", 2, "--threads", threads, "--seed", seed]
        arguments += ["--cohort", 70 if model == "linear" else 9, "--eval-every", 0]
        out = tmp_path / f"{threads}-{seed}"
        return cli("train", "digits", *arguments, "--out", out, "--json").json["state_sha256"]

    assert digest(1, 0) == digest(2, 0) == digest(5, 0) != digest(2, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.csv", "--client", "id", "--label", "y"], "nowhere.csv"),
        (["rows.csv", "--client", "idd", "--label", "y"], "idd"),
        (["rows.csv", "--client", "id", "--label", "why"], "why"),
        (["rows.csv", "--client", "id", "--label", "y", "--cohort", 4], "population of 3"),
        (["digits", "--rounds", 0], "--rounds"),
        (["digits", "--modle", "mlp"], "Did you mean --model?"),
        (["digits", "--model", "mpl"], "mlp"),
    ],
)
def test_wrong_input_gets_one_message_and_writes_nothing(
    cli, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    rows = "".join(f"{i % 3},{i},{i % 2}\n" for i in range(30))
    (tmp_path / "rows.csv").write_text("id,x,y\n" + rows)
    status, out, err = cli("train", *arguments, "--out", "runs/a")
    assert (status, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]
