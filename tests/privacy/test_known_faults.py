"""Ways in which a stated epsilon once did not hold, or privacy cost more than it had to."""

import json
import shutil

import numpy as np
import pytest

import beamfed as bf
from beamfed.data.keys import key_of
from beamfed.privacy.accounting import Phase, epsilon_of
from beamfed.privacy.releases import safe_noise, threshold
from tests.privacy.test_private_runs import DECLARED, store, train  # noqa: F401

LINEAR = bf.fedavg(bf.models.linear())


def from_zero(net, x):
    return x @ net.weight("w", (2, 2), 0.0)


def test_an_inert_client_moves_no_other_to_another_side(tmp_path):
    def weights(ids):
        x = np.array([[np.sin(n), np.cos(n)] if n >= 0 else [np.nan] * 2 for n in ids])
        labels = np.where(np.array(ids) >= 0, x[:, 0] > 0, 7).astype(int)
        data = bf.load({"user": ids, "x": x, "y": labels}, client="user", label="y")
        settings = {"labels": [0, 1], "rounds": 1, "out": tmp_path / str(len(ids))}
        clients = len(ids) - sum(key_of(str(n)) < 0.2 * 2**64 for n in ids)
        privacy = bf.Privacy(noise_multiplier=0)
        run = bf.train(bf.fedavg(from_zero), data, privacy=privacy, cohort=clients, **settings)
        return run.weights["w"] * clients

    np.testing.assert_allclose(weights([*range(1000)]), weights([-1, *range(1000)]), atol=1e-3)


@pytest.mark.parametrize(
    ("usual", "odd", "flags", "expected"),
    [
        ('"1,250"', '"1,5"', "--decimal . --range 0,2000", 1250),
        ('"1,250"', '"1,5"', "--range 0,2000", 1250),
        ("02/01/2024", "13/01/2024", "--date-order mdy --range 1.7e9,1.71e9", 1706745600),
    ],
)
def test_a_cell_that_does_not_fit_is_missing(cli, tmp_path, usual, odd, flags, expected):
    rows = [f"u{n},{usual}" for n in range(500)]
    (path := tmp_path / "x.csv").write_text("\n".join(["user,x", f"odd,{odd}", *rows]))
    private = ("--client", "user", "--epsilon", 1000, "--max-per-client", 1, "--json")
    found = cli("analyze", "mean", path, *private, *flags.split()).json
    low, high = found["privacy"]["range"]
    assert found["result"] == pytest.approx(expected, abs=(high - low) / 1000)


@pytest.mark.slow
def test_epsilon_outlives_a_public_fine_tune_and_lost_files(train, cli, tmp_path):  # noqa: F811
    first = train(f"{DECLARED} --epsilon 8 --rounds 4", "private").json["privacy"]
    assert train(f"--init-from {tmp_path / 'private'}", "public").status == 0
    onward = f"--init-from {tmp_path / 'public'} --public-init"
    assert f"has spent epsilon {first['epsilon']:.4g}," in train(f"{onward} --epsilon 1").err
    assert train(f"{onward} --epsilon 9").json["privacy"]["rounds"] == 5

    for lost in ("states/round-000004*", "*/round-000004*", "history/*"):
        shutil.copytree(tmp_path / "private", damaged := tmp_path / "damaged")
        assert [path.unlink() for path in damaged.glob(lost)]
        found = cli("inspect", damaged, "--json")
        assert found.status == 2 if lost == "history/*" else found.json["privacy"] == first
        shutil.rmtree(damaged)


def test_noise_leaves_no_trace_of_the_true_value_in_the_last_bits():
    """Every release lies on one grid, so any that a sum of 0 can give, a sum of 1 can give too."""
    draws = safe_noise(np.zeros(5000), 4.0)
    assert draws.std() == pytest.approx(4, 0.06)
    assert np.array_equal(draws * 2**55, np.round(draws * 2**55))
    plain = np.random.default_rng(0).normal(0, 4, 5000)
    assert not np.array_equal(plain * 2**55, np.round(plain * 2**55))


@pytest.mark.slow
def test_a_private_secure_sum_of_eight_bits_learns_or_is_refused(cli, tmp_path):
    def trained(out, *flags):
        usual = ("--noise-multiplier", 0.1, "--reproducible-noise", "--rounds", 10, "--json")
        return cli("train", "digits", *usual, *flags, "--out", tmp_path / out)

    plain = trained("plain", "--model", "linear").json["history"][-1]["test/accuracy"]
    secure = trained("secure", "--model", "linear", "--secure-sum", 8).json["history"][-1]
    assert secure["test/accuracy"] > max(plain - 0.05, 0.3)
    refused = trained("large", "--model", "mlp", "--secure-sum", 8)
    assert refused.status == 2 and "Give --secure-sum 1" in refused.err


def test_a_tiny_delta_gets_the_least_valid_bound():
    assert 0.1 < epsilon_of([Phase(4, 0.00033, 10_000)], 1e-15) < 0.15


def test_the_published_thresholds():
    found = [threshold(10, 1e-5, most, clients=1) for most in (1, 10)]
    assert found == pytest.approx([43.648908, 48.534234], abs=1e-5)


@pytest.mark.slow
def test_every_export_says_what_it_guarantees(train, cli, tmp_path, caplog):  # noqa: F811
    def exported(flags, out):
        train(f"{DECLARED} {flags}", out)
        path = tmp_path / f"{out}.tflite"
        assert cli("export", tmp_path / out, path).status == 0
        found = json.loads(path.with_suffix(".tflite.json").read_text())
        assert found["guarantee"] in cli("inspect", tmp_path / out / "model.npz").out
        return found

    found = exported("--epsilon 2 --delta 0.5", "private")
    assert "differentially private" in found["guarantee"] and found["privacy"]["delta"] == 0.5
    assert "Delta 0.5 allows a whole client" in caplog.text
    found = exported("--epsilon 2 --reproducible-noise", "reproducible")
    assert found["guarantee"].startswith("NOT PRIVATE") and found["privacy"]["reproducible"]
    found = exported("", "open")
    assert "has no guarantee" in found["guarantee"] and found["privacy"] is None


@pytest.mark.slow
def test_declared_categories_never_collide_and_prose_is_words(tmp_path):
    states = [f"S{n}" for n in range(50)]
    remarks = [f"it cost {n} pounds in all" for n in range(200)]
    rows = {"user": range(200), "state": states * 4, "remark": remarks, "y": [0, 1] * 100}
    data, privacy = bf.load(rows, client="user", label="y"), bf.Privacy(epsilon=8)
    run = bf.train(
        LINEAR, data, privacy=privacy, categories={"state": states}, rounds=1, out=tmp_path
    )
    state, remark = run.saved_model().metadata["features"]["columns"]
    assert (state["kind"], state["values"], remark["kind"]) == ("category", states, "text")


@pytest.mark.slow
def test_private_test_metrics_are_near_the_mean_over_clients_and_hold_nothing_else(tmp_path):
    data = bf.load("digits")
    run = bf.train(LINEAR, data, rounds=3, out=tmp_path / "run")
    exact = run.evaluate(data)["spread"]["mean"]
    found = run.evaluate(data, epsilon=50, reproducible_noise=True)
    low, high = found["intervals"]["accuracy"]
    assert low < exact < high < low + 0.1 and found["accuracy"] != exact
    assert set(found) == {"loss", "accuracy", "intervals", "privacy", "round"}
