"""One budget file, for runs, evaluations and answers."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from statistics import NormalDist

import numpy as np
import pytest

import beamfed as bf
from beamfed.privacy import budget as budgets
from beamfed.privacy.accounting import Phase, epsilon_of, gaussian_bound
from beamfed.privacy.answers import Spending
from beamfed.privacy.unit import Unit
from beamfed.runs.directory import RunDirectory
from tests.privacy.test_private_runs import DECLARED, store, train  # noqa: F401
from tests.records.buckets import KINDS, serving


def gaussian_delta(mu, epsilon):
    """Dong, Roth and Su (2022), corollary 2.13."""
    below = NormalDist().cdf
    return below(mu / 2 - epsilon / mu) - math.exp(epsilon) * below(-mu / 2 - epsilon / mu)


def answer(path, epsilon):
    return Spending(epsilon=epsilon, budget=path).pay("an answer", Unit(), 1000)


def test_answers_compose_as_gaussians_until_one_would_overspend(tmp_path):
    path, noises = bf.budget(tmp_path / "b", epsilon=3, delta=1e-6).path, []
    with pytest.raises(bf.InputError, match=r"would bring that to 3\.\d+\. There is room for"):
        for _ in range(100):
            noises.append(answer(path, 1).noise)
    spent = bf.open_budget(path).spent
    assert len(noises) == 7 and 2.8 < spent < 3  # adding up epsilons would allow three
    mu = math.hypot(*(1 / noise for noise in noises))
    assert gaussian_delta(mu, spent) == pytest.approx(0.9e-6, 0.01)
    answer(path, bf.open_budget(path).room)
    assert 2.99 < bf.open_budget(path).spent <= 3


def test_ten_answers_give_the_published_figure():
    noise = Spending(epsilon=1).pay("", Unit(), 1000).noise
    assert epsilon_of([Phase(noise, 1, 10)], 1e-5) == pytest.approx(3.14, abs=0.005)


def test_sampled_rounds_are_charged_as_a_gaussian_that_covers_them_at_every_epsilon():
    from dp_accounting.pld import privacy_loss_distribution as pld

    mu = math.sqrt(gaussian_bound(Phase(1.5, 0.05, 100), 1e-8))
    losses = pld.from_gaussian_mechanism(1.5, sampling_prob=0.05).self_compose(100)
    excess = [losses.get_delta_for_epsilon(e) - gaussian_delta(mu, e) for e in np.arange(0, 4, 0.1)]
    assert max(excess) <= 1e-8
    assert mu < 0.1 * math.sqrt(100) / 1.5  # the sampling earns its credit


def race(path):
    bf.budget(path, epsilon=3)

    def tries(_):
        try:
            return bool(answer(path, 1))
        except bf.InputError:
            return False

    with ThreadPoolExecutor(12) as pool:
        assert sum(pool.map(tries, range(12))) == len(bf.open_budget(path).uses) == 7


def test_users_at_once_never_overspend_or_lose_a_charge_on_a_disk(tmp_path):
    race(str(tmp_path / "b"))


@pytest.mark.parametrize("kind", KINDS)
def test_nor_in_a_bucket(kind, tmp_path_factory):
    with serving(kind, tmp_path_factory.mktemp("bucket")) as served:
        race(f"{served.url}/shared.budget")


@pytest.mark.slow
def test_a_run_is_charged_before_its_first_round_and_once_whatever_is_retried(
    train,  # noqa: F811
    cli,
    tmp_path,
    monkeypatch,
):
    path = tmp_path / "b"
    assert cli("budget", path, "--epsilon", 3).status == 0
    flags = f"--labels no,yes --epsilon 2 --rounds 3 --budget {path}"
    write_state = RunDirectory.write_state

    def die_in_round_1(directory, number, *rest):
        if number == 1:
            raise RuntimeError("the worker is gone")
        return write_state(directory, number, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "write_state", die_in_round_1)
        assert train(flags).status == 1
    # Its estimates are in its folder, and a kill a moment earlier would have left them uncharged.
    assert "no committed round" in cli("export", tmp_path / "run", tmp_path / "m.npz").err
    assert "finished no round" in train(f"--init-from {tmp_path / 'run'}", "onward").err
    charged = cli("inspect", path, "--json").json
    assert 1.9 < charged["epsilon"] <= 2 and charged["budget"] == 3
    assert train(flags).json["privacy"]["epsilon"] <= 2
    assert cli("inspect", path, "--json").json == charged
    assert [use["what"] for use in charged["uses"]] == [f"train {tmp_path / 'run'}"]

    refused = train(flags.replace("--epsilon 2", "--epsilon 2.5"), "second")
    assert refused.status == 2 and "There is room for --epsilon 2.0" in refused.err
    assert not (tmp_path / "second").exists()


@pytest.mark.slow
def test_more_rounds_evaluations_gates_and_answers_are_all_charged(train, store, cli, tmp_path):  # noqa: F811
    path, run = bf.budget(tmp_path / "b", epsilon=50).path, tmp_path / "run"
    for rounds in (1, 2):
        train(f"{DECLARED} --noise-multiplier 2 --cohort 22 --rounds {rounds} --budget {path}")
    private = ("--epsilon", 1, "--budget", path)
    assert cli("evaluate", run, store, *private).status == 0
    assert cli("analyze", "count", store, "--max-per-client", 4, *private).status == 0
    for _ in range(2):
        gate = cli("export", run, tmp_path / "m.npz", "--require", "test/accuracy>=0", *private)
        assert gate.status == 0
    uses = bf.open_budget(path).uses
    assert [use.what.split()[0] for use in uses] == [
        "train",
        "train",
        "evaluate",
        "analyze",
        "gate",
    ]
    described = json.loads((tmp_path / "m.npz.json").read_text())
    assert described["privacy"]["gate"]["epsilon"] == 1


def test_a_private_gate_says_that_its_figure_has_noise_and_how_much(train, cli, tmp_path):  # noqa: F811
    train(f"{DECLARED} --noise-multiplier 2 --cohort 22 --rounds 1")

    def gate(condition, *more):
        words = ("export", tmp_path / "run", tmp_path / "m.npz", "--epsilon", 20, *more)
        return cli(*words, "--require", condition)

    [checked] = gate("test/accuracy>=-1", "--json").json["conditions"]
    low, high = checked["interval"]
    assert 0 <= low <= checked["value"] <= high <= 1 and low < high
    clear, close = gate("test/accuracy>=-1"), gate(f"test/accuracy=={low + (high - low) / 7}")
    assert f"with noise (95% interval {low:.4g} to {high:.4g})" in clear.out
    assert "may have decided" not in clear.out
    assert close.status == 3 and "The noise may have decided this." in close.err


def test_a_link_is_the_same_budget_and_a_charge_leaves_it_open_to_its_other_users(tmp_path):
    bf.budget(path := tmp_path / "b", epsilon=1)
    path.chmod(0o666)
    (link := tmp_path / "link").symlink_to(path)
    answer(link, 1)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o666
    with pytest.raises(bf.InputError, match="would bring that to"):
        answer(path, 1)


@pytest.mark.slow
def test_starting_from_a_run_that_the_budget_never_saw_is_told(train, tmp_path, caplog):  # noqa: F811
    usual, path = "--noise-multiplier 9 --cohort 22", bf.budget(tmp_path / "b", epsilon=9).path
    train(f"{DECLARED} {usual}", "0")
    for night, warnings in ((1, 1), (2, 1)):
        flags = f"{usual} --budget {path} --init-from {tmp_path / str(night - 1)}"
        assert train(flags, str(night)).status == 0
        assert caplog.text.count("was not charged to") == warnings


def test_a_budget_is_never_replaced_or_made_from_another_file(cli, tmp_path):
    path, other = tmp_path / "b", tmp_path / "notes.txt"
    other.write_text("mine")
    bf.budget(path, epsilon=3)
    answer(path, 1)
    assert len(bf.budget(path, epsilon=3).uses) == 1
    assert "cannot be changed" in cli("budget", path, "--epsilon", 4).err
    assert "is not a budget" in cli("budget", other, "--epsilon", 4).err
    assert other.read_text() == "mine"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(bf.InputError, match="is damaged"):
        answer(path, 1)


def test_the_small_deltas_of_any_number_of_uses_stay_within_their_reserve():
    found = budgets.Budget("b", 3, 1e-6)
    for number in range(300):
        use = budgets.Use(id=str(number), what="", unit="", delta=found.allowance)
        found = budgets.Budget("b", 3, 1e-6, (*found.uses, use))
    assert 0.9e-7 < sum(use.delta for use in found.uses) < 1e-7
