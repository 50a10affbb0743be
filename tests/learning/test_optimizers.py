"""Each optimizer and schedule against its formula, at the server and at the clients."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import beamfed as bf
from tests.learning.rounds import (
    CLIENTS,
    START,
    gradient,
    line,
    mean_by_examples,
    run_rounds,
    vector,
)


def heavy_ball(rate, momentum=0.0, decay=0.0):
    def step(w, g, state):
        state["v"] = momentum * state.get("v", 0) + g + decay * w
        return w - rate * state["v"]

    return step


def reddi(rate, beta1, second, tau=1e-3):
    """Algorithm 2 of Reddi et al., in its own terms: delta is the negated gradient."""

    def step(w, g, state):
        delta = -g
        state["m"] = beta1 * state.get("m", 0) + (1 - beta1) * delta
        state["v"] = second(state.get("v", tau**2), delta**2)
        return w + rate * state["m"] / (np.sqrt(state["v"]) + tau)

    return step


def adam(v, squared):
    return 0.99 * v + 0.01 * squared


def yogi(v, squared):
    return v - 0.01 * squared * np.sign(v - squared)


OPTIMIZERS = {
    "sgd": (bf.sgd(0.3), heavy_ball(0.3)),
    "momentum": (bf.sgd(0.3, momentum=0.8, weight_decay=0.1), heavy_ball(0.3, 0.8, 0.1)),
    "adam": (bf.adam(0.2, tau=0.05), reddi(0.2, 0.9, adam, 0.05)),
    "yogi": (bf.yogi(0.2, momentum=0.5), reddi(0.2, 0.5, yogi)),
    "adagrad": (bf.adagrad(0.2), reddi(0.2, 0, np.add)),
}
VARIANTS = {
    bf.fedavg: heavy_ball(1),
    bf.fedavgm: heavy_ball(1, 0.9),
    bf.fedadam: reddi(0.01, 0.9, adam),
    bf.fedyogi: reddi(0.01, 0.9, yogi),
    bf.fedadagrad: reddi(0.03, 0, np.add),
}


def served(step, cohorts):
    w, state, means = START, {}, []
    for cohort in cohorts:
        means.append(mean_by_examples([0.1 * gradient(w, data) for data in cohort], cohort))
        w = step(w, means[-1], state)
    return w, means


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_at_the_server(name):
    optimizer, step = OPTIMIZERS[name]
    state, _ = run_rounds(bf.fedsgd(line, server=optimizer), *[CLIENTS] * 3)
    assert_allclose(vector(state), served(step, [CLIENTS] * 3)[0], 1e-5, 1e-6)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_at_the_clients_with_a_new_state_each_round(name):
    optimizer, step = OPTIMIZERS[name]
    w = START
    for _ in range(2):
        ends = []
        for data in CLIENTS:
            own, state = w, {}
            for _ in range(3):
                own = step(own, gradient(own, data), state)
            ends.append(own)
        w = mean_by_examples(ends, CLIENTS)
    algorithm = bf.fedavg(line, client=optimizer, epochs=3, batch_size=0)
    assert_allclose(vector(run_rounds(algorithm, CLIENTS, CLIENTS)[0]), w, 1e-4, 1e-6)


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant.__name__)
def test_two_rounds_with_updates_of_opposite_sign(variant):
    # The second is the smaller by far, where Yogi's second moment falls unlike Adam's.
    x = np.ones((1, 3), np.float32)
    cohorts = [[{"x": x, "y": np.array([y])}] for y in (-100.0, 5.0)]
    expected, (first, second) = served(VARIANTS[variant], cohorts)
    assert (first * second < 0).all()
    state, _ = run_rounds(variant(line), *cohorts)
    assert_allclose(vector(state) - START, expected - START, 5e-5)


@pytest.mark.parametrize("side", ["client", "server"])
@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        (bf.schedules.exponential(0.5), [1, 0.5, 0.25, 0.125]),
        (bf.schedules.cosine(2), [1, 0.5, 0, 0]),
        (bf.schedules.warmup(3), [1 / 3, 2 / 3, 1, 1]),
        (lambda n: 1 / bf.ops.sqrt(n + 1), [1 / math.sqrt(n) for n in (1, 2, 3, 4)]),
    ],
)
def test_schedules(side, schedule, factors):
    data, w = CLIENTS[1], START
    for factor in factors:
        w = w - 0.1 * factor * gradient(w, data)
    scheduled = bf.sgd(0.1 if side == "client" else 1, schedule=schedule)
    state, _ = run_rounds(bf.fedsgd(line, **{side: scheduled}), *[[data]] * 4)
    assert_allclose(vector(state), w, 1e-5)


def test_a_users_own_optimizer():
    class SignDescent:
        def init(self, weights):
            return ()

        def step(self, state, weights, gradients, finished):
            return state, bf.map_structure(lambda w, g: w - bf.ops.sign(g), weights, gradients)

    state, _ = run_rounds(bf.fedsgd(line, server=SignDescent()), CLIENTS[:1])
    assert_allclose(vector(state), START - np.sign(gradient(START, CLIENTS[0])))
