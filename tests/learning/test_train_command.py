"""`beamfed train`: its flags reach the parts that they name, and wrong ones get one message."""

import json
import shlex
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import beamfed as bf
from beamfed.cli import train as command
from beamfed.cli.algorithm_options import algorithm_from
from tests.workflows.visits import visits, write_csv

parts, mlp = bf.aggregators, bf.models.mlp()


def write_visits(path, seed=0, shift=0, kinds="ab", client="user"):
    rng = np.random.default_rng(seed)
    ages = rng.integers(20, 60, 72) + shift
    rows = [
        f"u{i % 12},{age},{kinds[age % len(kinds)]},{'yes' if age > 40 + shift else 'no'}"
        for i, age in enumerate(ages)
    ]
    lines = ["user,age,kind,bought", *rows]
    path.write_text("\n".join(line if client else line.partition(",")[2] for line in lines))
    return path


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visits")
    data = bf.load(write_visits(folder / "visits.csv"), client="user", label="bought")
    return data.partition(folder / "store").path


@pytest.fixture
def train(cli, store, tmp_path):
    def invoke(flags="", out="run", data=store):
        usual = ("--model", "linear", "--rounds", 1, "--json", "--out", tmp_path / out)
        return cli("train", data, *usual, *shlex.split(flags))

    return invoke


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", bf.fedavg(mlp)),
        ("--algorithm fedsgd --weighting uniform", bf.fedsgd(mlp, weighting="uniform")),
        ("--algorithm fedprox --dropout 0.1", bf.fedprox(mlp, dropout=0.1)),
        ("--algorithm fedyogi --mu 2", bf.fedprox(mlp, mu=2, server=bf.yogi(0.01))),
        ("--algorithm fedavgm --server-lr 2", bf.fedavg(mlp, server=bf.sgd(2, momentum=0.9))),
        ("--algorithm fedadagrad --freeze dense1", bf.fedadagrad(mlp, freeze=["dense1"])),
        (
            "--algorithm fedadam --tau 0.1 --server-momentum 0 --server-schedule warmup:5",
            bf.fedavg(
                mlp, server=bf.adam(0.01, momentum=0, tau=0.1, schedule=bf.schedules.warmup(5))
            ),
        ),
        (
            "--client-lr 2 --client-momentum 0.5 --weight-decay 0.1 --epochs 3 --batch-size 0",
            bf.fedavg(
                mlp, client=bf.sgd(2, momentum=0.5, weight_decay=0.1), epochs=3, batch_size=0
            ),
        ),
        (
            "--secure-sum 16 --clip 2 --quantize 4 --top-k 0.1",
            bf.fedavg(
                mlp,
                aggregators=[
                    parts.top_k(0.1),
                    parts.quantize(4),
                    parts.clip(2),
                    parts.secure_sum(16),
                ],
            ),
        ),
        ("--adaptive-clip --clip 2", bf.fedavg(mlp, aggregators=[parts.adaptive_clip(2)])),
        ("--algorithm kmeans --clusters 3", bf.kmeans(3)),
    ],
)
def test_flags_make_the_algorithm_that_python_would(flags, expected):
    context = command.command.make_context("train", ["digits", *flags.split()])
    assert algorithm_from(context.params) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 0", "--epochs must be a whole number, at least 1"),
        ("--batch-size -1", "--batch-size must be"),
        ("--client-lr nan", "--client-lr must be"),
        ("--server-momentum 1", "--server-momentum must be"),
        ("--mu -1", "--mu must be"),
        ("--dropout 1", "--dropout must be"),
        ("--clip 0", "--clip must be"),
        ("--top-k 10", "such as 0.01, not 10"),
        ("--quantize 1", "from 2 to 24"),
        ("--secure-sum 16", "Clip the updates first"),
        ("--clip 1 --secure-sum 16 --weighting examples", "count equally"),
        ("--client-schedule cosine", "such as cosine:100"),
        ("--server-schedule cosine:0", "--server-schedule must be"),
        ("--tau 1", "--tau does not apply to --algorithm fedavg"),
        ("--algorithm fedsgd --epochs 2", "--epochs does not apply"),
        ("--algorithm kmeans --clusters 2", "--model does not apply"),
        ("--metrics auc", "need no flag"),
        ("--model lstn", "Did you mean lstm?"),
        ("--model math:sqrt", "A model is a function of (net, x)"),
        ("--freeze output", "no weight to train"),
        ("--cohort 11", "population of 10 clients"),
        ("--aggregator math:pi", "is not an aggregator"),
        ("--aggregator builtins:len", "returns a dict like the update"),
        ("--scale age=3", "COL=MEAN:STD"),
        ("--delta 1e-6", "--delta is for a private run"),
        ("--epsilon 1 --noise-multiplier 1", "one of --epsilon and --noise-multiplier"),
        ("--epsilon 1 --rounds 0 --explain", "--rounds must be"),
        ("--epsilon 0", "--epsilon must be"),
        ("--epsilon 1 --delta 1", "between 0 and 1"),
        ("--noise-multiplier -1", "--noise-multiplier must be"),
    ],
)
def test_wrong_flags(train, flags, message):
    result = train(flags)
    assert (result.status, list(json.loads(result.out))) == (2, ["error"])
    assert message in result.err


def test_fedprox_with_mu_0_is_fedavg_bit_for_bit(train):
    plain, zero, positive = (
        train(f"--batch-size 2 {flags}", f"run{i}").json["state_sha256"]
        for i, flags in enumerate(["", "--algorithm fedprox --mu 0", "--algorithm fedprox"])
    )
    assert plain == zero != positive


def test_a_run_whose_every_client_diverges_stops_with_advice(train, tmp_path):
    result = train("--client-lr 1e38 --rounds 9")
    assert result.status == 1
    assert "Try a lower --client-lr" in result.err
    run = bf.open_run(tmp_path / "run")
    assert [row["train/dropped"] for row in run.history] == [10] * 3
    assert all(np.isfinite(weight).all() for weight in run.weights.values())


def test_regression_on_a_wide_table_is_stable_by_default_and_divergence_is_told(tmp_path, caplog):
    rng = np.random.default_rng(0)
    shared = rng.normal(size=300)
    rows = {f"c{i}": shared + 0.1 * rng.normal(size=300) for i in range(40)}
    rows |= {"y": 10 * shared, "user": np.arange(300) % 3}
    data = bf.load(bf.load(rows, client="user", label="y").partition(tmp_path / "store"))
    run = bf.train(bf.fedavg(bf.models.linear()), data, rounds=1, out=tmp_path / "a")
    assert run.history[-1]["test/rmse"] < 2
    assert "diverged" not in caplog.text
    too_fast = bf.fedavg(bf.models.linear(), client=bf.sgd(0.2))
    with pytest.raises(bf.DivergedError, match="the loss has reached"):
        bf.train(too_fast, data, rounds=1, out=tmp_path / "b")


def test_a_users_model_and_aggregator(train, tmp_path):
    (tmp_path / "own_parts.py").write_text(
        "def model(net, x):\n    return net.dense(x, net.outputs, name='own', init=0.5)\n"
        "def nothing(update):\n    return {name: 0 * x for name, x in update.items()}\n"
    )
    own = tmp_path / "own_parts.py"
    flags = f"--model {own}:model --aggregator {own}:nothing"
    assert train(flags).status == 0
    assert_array_equal(bf.open_run(tmp_path / "run").weights["own/kernel"], 0.5)


def test_test_files_need_no_client_column(train, tmp_path):
    visits = write_visits(tmp_path / "visits.csv")
    scores = []
    for name in ("user", None):
        test = write_visits(tmp_path / f"{name}.csv", 1, client=name)
        found = train(f"--client user --label bought --test {test}", str(name), visits).json
        scores.append(found["history"][-1]["test/loss"])
        assert found["history"][-1]["train/clients"] == 12
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.slow
def test_init_from_keeps_the_state_and_features_on_new_data(train, cli, store, tmp_path):
    train("--algorithm fedavgm --rounds 2", "monday")
    monday = bf.open_run(tmp_path / "monday")
    weights, velocity = monday.weights, monday.state["optimizer"]
    later = write_visits(tmp_path / "later.csv", 1, shift=30, kinds="bc")
    flags = f"--client user --init-from {monday.path} --client-lr 0 --rounds 1 --algorithm fedavgm"
    assert train(flags, "tuesday", later).status == 0
    tuesday = bf.open_run(tmp_path / "tuesday")
    assert tuesday.saved_model().metadata["features"] == monday.saved_model().metadata["features"]
    for name, weight in tuesday.weights.items():  # which momentum alone has moved
        assert_allclose(weight, weights[name] - 0.9 * velocity[name], 1e-5, 1e-7)

    other = f"--init-from {monday.path} --client-lr 0"
    unnamed = (*other.split(), "--algorithm", "fedadam", "--rounds", 1, "--out", tmp_path / "adam")
    assert cli("train", store, *unnamed).status == 0
    np.testing.assert_equal(bf.open_run(tmp_path / "adam").weights, weights)
    assert "Give that run's model: linear" in train(f"{other} --model mlp", "mlp").err
    assert "predicts 'bought', not 'kind'" in train(f"{other} --label kind", "kind").err
    assert "--client COL" in train(other, "anonymous", later).err

    assert "must be another folder" in train(other, "monday").err

    shutil.rmtree(monday.path)
    assert train(f"{flags} --rounds 2", "tuesday", later).json["round"] == 2


def test_kmeans_trains_exports_and_predicts(cli, store, tmp_path):
    flags = ("--algorithm", "kmeans", "--clusters", 2, "--features", "age", "--rounds", 4)
    history = cli("train", store, *flags, "--out", tmp_path, "--json").json["history"]
    assert history[-1]["train/loss"] < 0.4 * history[0]["train/loss"]
    [path] = bf.open_run(tmp_path).export(tmp_path / "m.tflite")[:1]
    _, clusters = bf.lite.Interpreter(path).run(np.array([[21], [25], [58]], np.float32))
    assert clusters[0] == clusters[1] != clusters[2]


@pytest.mark.parametrize("task", ["classification", "regression"])
@pytest.mark.slow
def test_the_clients_other_flags_count_at_the_default_rate(task, cli, tmp_path):
    data = write_csv(tmp_path / "table.csv", {**visits(rows=30), "y": np.arange(900) % 2})
    usual = ("--client", "id", "--label", "y", "--task", task, "--rounds", 1, "--json")
    tunings = [
        (),
        ("--client-momentum", 0.5),
        ("--weight-decay", 1),
        ("--client-schedule", "warmup:4"),
    ]
    found = {
        cli("train", data, *usual, *flags, "--out", tmp_path / str(at)).json["state_sha256"]
        for at, flags in enumerate(tunings)
    }
    assert len(found) == len(tunings)
