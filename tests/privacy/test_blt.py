"""DP-FTRL: the accounting, the turns that it assumes, and the noise."""

import itertools

import numpy as np
import pytest
from scipy import linalg

import beamfed as bf
from beamfed.data.turns import Turns
from beamfed.graph.scope import Scope
from beamfed.privacy import blt
from beamfed.privacy.accounting import Phase, epsilon_of
from beamfed.privacy.secret import secret_normals
from beamfed.runs.stored import StoredRun
from tests.privacy.test_mechanism import wide

PUBLISHED = blt.Blt(  # federated-compute's accounting_test.py
    (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
    separation=50,
)


def matrix_of(found, rounds):
    return np.tril(linalg.toeplitz(found.first_column(rounds)))


def test_the_published_zcdp():
    assert PUBLISHED.sensitivity(100) ** 2 / 2 == pytest.approx(3.17226586, abs=1e-7)


def test_no_pattern_of_turns_exceeds_the_sensitivity():
    found, rounds = blt.tuned(10, 3), 10
    turns = (t for n in range(1, 5) for t in itertools.combinations(range(rounds), n))
    allowed = (list(t) for t in turns if (np.diff(t) >= 3).all())
    worst = max(np.linalg.norm(matrix_of(found, rounds)[:, t].sum(1)) for t in allowed)
    assert worst == pytest.approx(found.sensitivity(rounds))


def test_tuning_beats_independent_noise():
    found, rounds = blt.tuned(200, 50), 200
    in_model = np.tril(np.ones((rounds, rounds))) @ np.linalg.inv(matrix_of(found, rounds))
    error = (in_model**2).sum(1).mean() * found.sensitivity(rounds) ** 2
    assert error == pytest.approx(found.error(rounds))
    assert error < 0.2 * (rounds + 1) / 2 * 4


def table(ids):
    rng = np.random.default_rng(0)
    rows = {"x": rng.normal(size=(len(ids), 3)), "y": rng.normal(size=len(ids)), "user": ids}
    return bf.load(rows, client="user", label="y")


def test_each_client_has_its_turn_at_the_separation_whoever_else_is_there(tmp_path):
    def cohorts(clients):
        store = table(np.arange(clients)).partition(tmp_path / str(clients))
        turns = Turns(store.path, store.fingerprint, None, 7, holds_clients_out=False)
        return [set(store.read(turns(clients, Scope(0, n)), []).ids) for n in range(1, 15)]

    few, many = cohorts(300), cohorts(2000)
    assert many[:7] == many[7:]
    assert sorted(int(client) for cohort in many[:7] for client in cohort) == list(range(2000))
    assert few == [{client for client in cohort if int(client) < 300} for cohort in many]


@pytest.mark.slow
def test_a_real_run_has_the_noise_of_the_inverse_matrix_and_hides_its_buffers(tmp_path):
    privacy = bf.Privacy(noise_multiplier=1.5, clip=2, mechanism="blt")
    settings = {"privacy": privacy, "scales": {"y": (0, 1)}, "cohort": 22, "out": tmp_path}
    runs = (
        bf.train(bf.fedavg(wide), table(np.arange(50)), rounds=n, **settings) for n in (3, 4, 5)
    )
    idle = [run.weights["idle"] for run in runs]
    run, key = StoredRun(tmp_path), (tmp_path / "secret.key").read_bytes()
    found = run.manifest.facts.ledger.blt
    purpose = f"update/{list(run.weights()).index('idle')}"
    draws = [secret_normals(Scope(0, n, secret=lambda: key), purpose, 20_000) for n in range(1, 6)]
    noise = np.linalg.solve(matrix_of(found, 5), draws).cumsum(0) * 1.5 * 2 / 22
    np.testing.assert_allclose(idle, -noise[2:], atol=1e-5)

    summary = bf.open_run(tmp_path).summary()
    assert summary["privacy"]["separation"] == 2
    alone = epsilon_of([Phase(1.5 / found.sensitivity(5))], 1e-5)
    assert summary["privacy"]["epsilon"] == pytest.approx(alone, 1e-3)
    clients = [row["train/clients"] for row in summary["history"]]
    assert clients[0] + clients[1] == 44 and clients[:3] == clients[2:]  # six are held out

    (buffers,) = (leaf for leaf in run.state_leaves() if leaf.shape == (3, 20_000))
    bits = np.unpackbits(buffers.view(np.uint8).reshape(-1, 8), axis=1)
    assert abs(bits.mean(0) - 0.5).max() < 0.015  # floats would share their exponents
