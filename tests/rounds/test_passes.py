"""Random models train alike with each pass on and off, on every backend.

The reference is the in-process context, which runs the traced graph node by node with no pass.
"""

import dataclasses
import functools

import numpy as np
import pytest

import beamfed as bf
from beamfed.backends import batch_sizes, fusion, xla, xla_segments
from beamfed.features.encodings import Tensor
from beamfed.features.fitted import Features
from beamfed.features.objectives import Regression
from beamfed.graph import tracing
from beamfed.graph.scope import Scope, scoped
from beamfed.rounds import reducing
from beamfed.rounds.cohorts import Block
from beamfed.rounds.engine import Engine
from beamfed.rounds.sharing import Sharing
from tests.graph.checks import HOST_BACKENDS
from tests.rounds.test_sharing import assert_agree

SIDE = 8
FEATURES = Features((Tensor("x", (SIDE * SIDE,), False),), Regression("y", 0.0, 1.0))
SCOPE = Scope(0, 1)
# Each block has so many clients of so many rows. The last batch of most is short.
BLOCKS = [(5, 7), (1, 3), (4, 2)]


def dense(net, x, rng):
    return x


def convolutional(net, x, rng):
    x = x.reshape(-1, SIDE, SIDE, 1)
    for _ in range(rng.integers(1, 3)):
        filters, size, strides = (int(rng.integers(1, most)) for most in (20, 5, 3))
        x = bf.ops.relu(net.conv(x, filters, size, strides))
    x = bf.ops.max_pool(x, 2, padding="SAME")
    return x.reshape(-1, int(np.prod(x.shape[1:])))


def recurrent(net, x, rng):
    width = int(rng.integers(64, 80))
    steps = net.dense(x.reshape(-1, 4, 2 * SIDE), 2 * width).swapaxes(0, 1)
    kernel = net.weight("recurrent", (width, 2 * width))

    def step(h, given):
        gate, new = bf.ops.split(given + h @ kernel, 2, axis=1)
        return h + bf.ops.sigmoid(gate) * bf.ops.tanh(new), ()

    return bf.ops.scan(step, bf.ops.zeros((bf.ops.size(x, 0), width)), steps)[0]


def random_model(front, seed):
    def model(net, x):
        rng = np.random.default_rng(seed)
        x = front(net, x, rng)
        for width in rng.integers(64, 100, 2).tolist():
            x = rng.choice([bf.ops.relu, bf.ops.tanh, bf.ops.sigmoid])(net.dense(x, width))
        return net.dense(x, 1)

    return model


@functools.cache
def random_round(front, seed):
    """The round, its state, its clients, and the reference's changes to the state."""
    rng = np.random.default_rng(seed)
    stack = [bf.aggregators.clip(0.05)] if seed % 2 else []
    settings = {"epochs": 1 + seed % 2, "batch_size": int(rng.integers(2, 6)), "aggregators": stack}
    algorithm = bf.fedavg(random_model(front, seed), client=bf.sgd(0.01), **settings)
    program = dataclasses.replace(algorithm, _automatic_rate=False).bind(FEATURES, seed, None)
    blocks, clients = [], []
    for count, rows in BLOCKS:
        x, y = np.float32(rng.normal(size=(count, rows, SIDE**2))), rng.normal(size=(count, rows))
        blocks.append(Block([str(len(clients) + n) for n in range(count)], [x, y], True))
        clients += [{"x": x[n], "y": y[n]} for n in range(count)]
    comp, state = program.computations["next"], tracing.flatten(program.state)
    with scoped(SCOPE):
        expected = tracing.flatten(comp(program.state, clients))
    return comp.function, state, blocks, changes(expected, state)


def changes(results, state):
    before = [*state, *[0] * (len(results) - len(state))]
    return [np.float64(new) - old for new, old in zip(results, before, strict=True)]


def passes_used(front, seed, backend, monkeypatch):
    """Checks the engine against the reference, and returns the passes that took effect."""
    function, state, blocks, expected = random_round(front, seed)
    used = set()

    def watch(owner, name, word):
        original = getattr(owner, name)

        def watched(*arguments):
            result = original(*arguments)
            used.update([word] if result else [])
            return result

        monkeypatch.setattr(owner, name, watched)

    watch(Engine, "_work_together", "batching")
    watch(Sharing, "for_clients_of", "sharing")
    watch(fusion, "_worth_fusing", "fusion")
    engine = Engine(function, backend)
    totals = engine.work(blocks, engine.prepare(state, SCOPE), SCOPE).totals
    assert_agree(changes(engine.finish(state, totals, SCOPE), state), expected)
    return used


SWITCHES = {
    "batching": (reducing.Reducing, "batch_size", lambda self, rows: 1),
    "sharing": (Sharing, "for_clients_of", lambda self, rows: None),
    "fusion": (fusion, "_worth_fusing", lambda base, product: False),
}


@pytest.mark.parametrize("backend", HOST_BACKENDS)
@pytest.mark.parametrize("front", [dense, convolutional, recurrent])
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_each_pass_on_and_off(front, seed, backend):
    seen = set()
    for off in [[], *([name] for name in SWITCHES), list(SWITCHES)]:
        with pytest.MonkeyPatch.context() as monkeypatch:
            for name in off:
                monkeypatch.setattr(*SWITCHES[name])
            used = passes_used(front, seed, backend, monkeypatch)
        assert not used & set(off)
        seen |= used
    # Only XLA can convolve several clients at once.
    assert seen == SWITCHES.keys() - ({"batching"} if front is convolutional else set())


@pytest.mark.parametrize("front", [dense, recurrent])
@pytest.mark.slow
def test_xla_computes_clients_together(front, monkeypatch):
    assert "batching" in passes_used(front, 1, "xla", monkeypatch)


@pytest.mark.slow
def test_xla_takes_an_accelerators_route_to_the_same_result(monkeypatch):
    for module in (xla, xla_segments):
        monkeypatch.setattr(module, "has_own_memory", lambda: True)
    assert batch_sizes.batch_sizes("xla").rules is batch_sizes.WITH_IMAGES
    assert "batching" in passes_used(convolutional, 0, "xla", monkeypatch)
