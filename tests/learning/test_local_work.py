"""The clients' optimizer and the cap on their steps, against plain NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import beamfed as bf
from tests.learning.rounds import (
    CLIENTS,
    EMPTY,
    START,
    errors,
    gradient,
    line,
    mean_by_examples,
    run_rounds,
    vector,
)
from tests.workflows.visits import train, visits, write_csv


def by_adam(w, data, steps, rate):
    first, second = 0, 1e-3**2
    for _ in range(steps):
        g = gradient(w, data)
        first, second = 0.9 * first + 0.1 * g, 0.99 * second + 0.01 * g**2
        w = w - rate * first / (np.sqrt(second) + 1e-3)
    return w


def test_adam_starts_anew_at_each_client_and_stops_at_the_cap():
    algorithm = bf.fedavg(line, client=bf.adam(0.05), epochs=9, batch_size=0, local_steps=3)
    state, _ = run_rounds(algorithm, CLIENTS, CLIENTS)
    w = START
    for _ in range(2):
        w = mean_by_examples([by_adam(w, data, 3, 0.05) for data in CLIENTS], CLIENTS)
    assert_allclose(vector(state), w, 1e-5)


def recorder(net, x):
    """Notes the step at which it sees each row. A row's first value is its number."""
    step = net.statistic("step", np.float32(0))
    seen = net.statistic("seen", np.zeros((12, 7), np.float32))
    rows = bf.ops.one_hot(bf.ops.cast(x[:, 0], np.int32), 7).sum(0)
    net.update("seen", bf.ops.scatter_add(seen, bf.ops.cast(step, np.int32), rows))
    net.update("step", step + 1)
    return line(net, x)


@pytest.mark.parametrize(
    ("epochs", "batch_size", "cap"),
    [(1, 3, 2), (1, 3, 9), (3, 3, 1), (3, 3, 5), (3, 3, 6), (3, 0, 2), (2, 9, 7)],
)
def test_a_capped_client_takes_the_first_steps_that_it_would_have(epochs, batch_size, cap):
    data = {"x": np.arange(7, dtype=np.float32)[:, None] * [1, 0.1, 0], "y": np.arange(7.0)}
    settings = {"client": bf.sgd(0.01), "epochs": epochs, "batch_size": batch_size}
    whole, _ = run_rounds(bf.fedavg(recorder, **settings), [data])
    state, [metrics] = run_rounds(bf.fedavg(recorder, local_steps=cap, **settings), [data, EMPTY])
    batches = [np.flatnonzero(rows) for rows in whole["weights"]["seen"][:cap] if rows.any()]
    w, losses = START, []
    for rows in batches:
        batch = {name: x[rows] for name, x in data.items()}
        losses += list(errors(w, batch) ** 2 / 2)
        w = w - 0.01 * gradient(w, batch)
    assert_allclose(vector(state), w, 1e-5)
    assert metrics["examples"] == len(set(np.concatenate(batches)))
    assert metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.slow
def test_the_flags_are_those_arguments(cli, tmp_path):
    data = write_csv(tmp_path / "a.csv", visits(rows=25))
    flags = ["--client", "id", "--label", "y", "--model", "linear", "--rounds", 1, "--cohort", 8]
    flags += ["--client-optimizer", "adam", "--client-lr", 0.02, "--local-steps", 2]
    found = cli("train", data, *flags, "--out", tmp_path / "a", "--json").json
    algorithm = bf.fedavg(bf.models.linear(), client=bf.adam(0.02), local_steps=2)
    run = train(bf.load(data, client="id", label="y"), tmp_path / "b", 1, algorithm, cohort=8)
    assert found["state_sha256"] == run.state_sha256
    assert run.history[0]["train/examples"] == 8 * 2 * 10
    with pytest.raises(bf.InputError, match="`local_steps` must be"):
        bf.fedavg(line, local_steps=0)
