"""Sharing the server's weights among clients gives what the in-process reference gives."""

import dataclasses

import numpy as np
import pytest

import beamfed as bf
from beamfed.features.encodings import Tensor
from beamfed.features.fitted import Features
from beamfed.features.objectives import Regression
from beamfed.graph import tracing
from beamfed.graph.scope import Scope, scoped
from beamfed.learning.algorithm import Noising
from beamfed.rounds.cohorts import Block
from beamfed.rounds.engine import Engine
from tests.graph.checks import HOST_BACKENDS

WIDTH = 96
FEATURES = Features((Tensor("x", (WIDTH,), False),), Regression("y", 0.0, 1.0))
SCOPE = Scope(0, 1, secret=lambda: b"k" * 32)


def random_model(rng):
    widths = rng.integers(64, 130, rng.integers(1, 4)).tolist()
    activations = rng.choice([bf.ops.relu, bf.ops.tanh, bf.ops.sigmoid], len(widths))
    is_tied = rng.random() < 0.5

    def model(net, x):
        for width, activation in zip(widths, activations, strict=True):
            x = activation(net.dense(x, width))
        if is_tied:  # one matrix, used twice
            tied = net.weight("tied", init=np.eye(widths[-1], dtype=np.float32))
            x = x + bf.ops.tanh(x @ tied) @ tied
        return net.dense(x, 1)

    return model


def block(rng, clients, rows, first=0):
    leaves = [np.float32(rng.normal(size=(clients, rows, WIDTH))), rng.normal(size=(clients, rows))]
    return Block([str(first + n) for n in range(clients)], leaves, True)


def on_and_off(algorithm, blocks, noising=None, backend="numpy"):
    """The changes to the state by the engine and by the reference, and whether any block shared."""
    program = dataclasses.replace(algorithm, _automatic_rate=False).bind(FEATURES, 0, noising)
    comp, state = program.computations["next"], tracing.flatten(program.state)
    engine = Engine(comp.function, backend)
    totals = engine.work(blocks, engine.prepare(state, SCOPE), SCOPE).totals
    clients = [{"x": x, "y": y} for b in blocks for x, y in zip(*b.leaves, strict=True)]
    with scoped(SCOPE):
        expected = tracing.flatten(comp(program.state, clients))
    results = engine.finish(state, totals, SCOPE), expected
    before = [*state, *[0] * (len(expected) - len(state))]
    changes = ([np.float64(new) - old for new, old in zip(x, before, strict=True)] for x in results)
    return *changes, any(engine._sharing.for_clients_of(b.leaves[0].shape[1]) for b in blocks)


def assert_agree(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-3, 2e-7 + 1e-4 * np.abs(theirs).max(initial=0))


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("seed", range(8))
def test_random_models_agree_within_rounding(seed, backend):
    rng = np.random.default_rng(seed)
    stack = [[], [bf.aggregators.clip(0.05)], [bf.aggregators.median()], []][seed % 4]
    settings = {"epochs": 1 + seed % 2, "batch_size": int(rng.integers(2, 6)), "aggregators": stack}
    algorithm = bf.fedavg(random_model(rng), client=bf.sgd(0.01), **settings)
    blocks = [block(rng, 5, 7), block(rng, 1, 3, 5), block(rng, 2, 0, 6), block(rng, 1, 400, 8)]
    blocks[0].leaves[1][2, 0] = np.inf  # this client is dropped
    found, expected, shared = on_and_off(algorithm, blocks, backend=backend)
    assert shared
    assert_agree(found, expected)


@pytest.mark.parametrize(
    "algorithm",
    [
        lambda model: bf.fedavg(model, client=bf.sgd(0.01, momentum=0.9)),
        lambda model: bf.fedprox(model, client=bf.sgd(0.01)),
        lambda model: bf.fedavg(model, client=bf.sgd(0.01), epochs=30),
    ],
    ids=["momentum", "a penalty on the weights", "too many epochs to gain"],
)
def test_other_work_keeps_whole_matrices(algorithm):
    rng = np.random.default_rng(0)
    found, expected, shared = on_and_off(algorithm(random_model(rng)), [block(rng, 2, 6)])
    assert not shared
    assert_agree(found, expected)


@pytest.mark.parametrize("backend", HOST_BACKENDS)
def test_vast_rows_that_cancel_cannot_pass_a_clip(backend):
    def linear(net, x):
        return (x @ net.weight("w", (WIDTH, 64), 0.0)).sum(1)

    rng, algorithm = np.random.default_rng(0), bf.fedavg(linear, client=bf.sgd(0.01))
    honest = block(rng, 5, 2)
    x, y = (np.concatenate([leaf, leaf[:1]]) for leaf in honest.leaves)
    x[-1], y[-1] = 2.0**20, [2.0**20, -(2.0**20)]
    hostile, noising = Block([*honest.ids, "5"], [x, y], True), Noising(0, 1, 0.5)
    (without, *_), (found, _, shared) = (
        on_and_off(algorithm, [b], noising, backend) for b in (honest, hostile)
    )
    assert shared and np.linalg.norm(without[0]) > 0.5
    assert np.linalg.norm(found[0] - without[0]) < 1e-5
