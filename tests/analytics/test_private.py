import math
from statistics import NormalDist

import numpy as np
import pytest

import beamfed as bf
from beamfed.analytics import mechanisms, private
from beamfed.analytics.bounds import _highest
from beamfed.analytics.moments import Moment
from beamfed.analytics.questions import Question
from beamfed.data import by_rule
from beamfed.privacy.answers import Spending
from beamfed.privacy.unit import Unit

EPSILON, DELTA = 2.0, 1e-6


class Lists:
    """A source that evaluates in process. `groups` has the group of each value."""

    def __init__(self, data, dtype=np.float64, groups=None):
        self.data, self.groups = data, groups
        self.clients, self.dtype = len(data), bf.TensorType(dtype).dtype
        forms = {"f": by_rule.FRACTION, "i": by_rule.WHOLE}
        self.declared_form = forms.get(self.dtype.kind, by_rule.WORD)

    def read_as(self, kind):
        return self

    def ask(self, statistic):
        kind = bf.type_at_clients(bf.TensorType(self.dtype, [None]))
        return bf.federated_computation(statistic, kind)(self.data)

    def ask_by_group(self, statistic):
        pair = bf.StructType([bf.TensorType(t, [None]) for t in (np.str_, self.dtype)])
        comp = bf.federated_computation(statistic, bf.type_at_clients(pair))
        return comp(list(zip(self.groups, self.data, strict=True)))


def answer(statistic, source, epsilon=EPSILON, seed=0, seen=None, **settings):
    """With `seen`, it adds no noise, and lists each exact figure in deviations of its noise."""
    question = Question(statistic, epsilon=epsilon, **settings)
    spending = Spending(epsilon=epsilon, reproducible_noise=True, seed=seed)
    allowance = spending.pay("", Unit(), source.clients, private.has_threshold(question, source))

    def record(values, deviation):
        seen.extend(np.ravel(values) / deviation)
        return np.asarray(values, np.float64)

    return private.answer(
        question, source, allowance if seen is None else allowance._replace(add_noise=record)
    )


def gaussian_delta(noise, epsilon):
    """Balle and Wang (2018), theorem 8."""
    below, shift = NormalDist().cdf, epsilon * noise
    return below(0.5 / noise - shift) - math.exp(epsilon) * below(-0.5 / noise - shift)


TOWNS = ["Ely", "Rye", "Bath"]


@pytest.mark.parametrize(
    ("statistic", "settings", "extreme"),
    [
        ("count", {}, np.ones(999)),
        ("sum", {"range": (-3, 2)}, np.full(999, -1e300)),
        ("mean", {"range": (-3, 2)}, np.full(999, 1e300)),
        ("mean", {}, np.full(999, -1e300)),
        ("variance", {"range": (-3, 2)}, np.full(999, 1e300)),
        ("mean", {"range": (0, 1), "by": "town", "max_groups": 2}, np.full(999, 7.0)),
        ("deviation", {"range": (0, 1), "by": "town", "max_per_client": None}, np.full(999, 7.0)),
        ("histogram", {"range": (0, 1)}, np.full(999, 7.0)),
        ("quantiles", {"range": (0, 1), "bins": 4}, np.full(999, 0.3)),
        ("distinct", {}, np.arange(999.0) + 10),
        ("heavy-hitters", {"max_per_client": 2}, np.resize([0.5, 1.0, 0.5, 1.0, 7.0], 999)),
    ],
)
def test_an_extreme_client_moves_all_of_an_answers_figures_by_what_epsilon_allows(
    statistic, settings, extreme
):
    def figures(data):
        groups, seen = [np.resize(TOWNS, len(x)).astype(object) for x in data], []
        source = Lists(data, groups=groups)
        return answer(statistic, source, seen=seen, **{"max_per_client": 4} | settings), seen

    data = [np.array([0.5, 1.0, 0.5, np.nan])] * 150 + [np.array([])]
    (found, without), (_, hostile) = figures(data), figures([*data, extreme])
    noise = found.privacy["noise_multiplier"]
    assert 0.8 < np.linalg.norm(np.subtract(hostile, without)) * noise < 1 + 1e-9
    left = DELTA / 2 if "threshold" in found.privacy else DELTA
    assert 0.95 * left < gaussian_delta(noise, EPSILON) <= left


@pytest.mark.parametrize("statistic", ["count", "sum", "mean", "variance", "deviation"])
@pytest.mark.parametrize("deviation", [2, 25])
def test_intervals_cover_at_their_stated_rate(statistic, deviation):
    rng, moment = np.random.default_rng(0), Moment(statistic, 0, 10)
    x = rng.uniform(2, 10, 400)
    truth = {"count": np.size, "sum": np.sum, "mean": np.mean, "variance": np.var}.get(
        statistic, np.std
    )
    sums = moment.terms(x).sum(0)
    figures = [moment.figure(rng.normal(sums, deviation), deviation) for _ in range(1500)]
    assert np.mean([f.low <= truth(x) <= f.high for f in figures]) == pytest.approx(0.95, abs=0.02)


def test_the_intervals_of_whole_answers_cover_too():
    rng = np.random.default_rng(0)
    data, groups = rng.uniform(0, 10, (150, 3)), [np.array(TOWNS, object)] * 150
    source, bounds = Lists(list(data), groups=groups), {"range": (0, 10), "max_per_client": 3}
    source.ask, source.ask_by_group = map(asked_once, (source.ask, source.ask_by_group))
    means, medians = [], []
    for seed in range(100):
        found = answer("mean", source, 8, seed, by="town", max_groups=3, **bounds).intervals
        means += [found[t][0] <= x <= found[t][1] for t, x in zip(TOWNS, data.mean(0), strict=True)]
        low, high = answer("quantiles", source, 8, seed, at=[0.5], **bounds).intervals["0.5"]
        medians.append(low <= np.median(data) <= high)
    assert 0.92 < np.mean(means) < 0.98 and np.mean(medians) > 0.92


def asked_once(ask):
    found = []
    return lambda statistic: found[0] if found else found.append(ask(statistic)) or found[0]


def test_a_group_of_few_clients_never_shows():
    groups = [np.array([name], object) for name in ["common"] * 70 + ["secret"] * 5]
    source = Lists([np.ones(1)] * 75, groups=groups)
    found = answer("sum", source, 1000, by="town", range=(0, 1))
    assert found.result == {"common": pytest.approx(70, abs=0.2)}
    assert (found.privacy["max_groups"], found.privacy["max_per_client"]) == (1, 1)


@pytest.mark.parametrize("statistic", ["heavy-hitters", "histogram"])
@pytest.mark.parametrize("epsilon", [2, 1000])
def test_a_value_that_few_clients_hold_is_never_revealed(statistic, epsilon):
    data = [["common"]] * 70 + [["secret"] * 1000] * 5 + [[f"own {i}"] for i in range(20)]
    for key in range(2):
        assert list(answer(statistic, Lists(data, str), epsilon, key).result) == ["common"]


@pytest.mark.slow
def test_heavy_hitters_of_a_large_population_come_from_a_sample_by_id(monkeypatch, tmp_path):
    monkeypatch.setattr(mechanisms, "CAPACITY", 200)

    def counts(users):
        data = bf.load({"user": users, "x": [f"word{n % 4}" for n in users]}, client="user")
        return bf.analyze("heavy-hitters", data, epsilon=1e4, max_per_client=1)

    found, replaced = counts([*range(800)]), counts([*range(1, 801)])
    assert any("sample of about 200 clients" in note for note in found.notes)
    assert sum(low < 200 < high for low, high in found.intervals.values()) >= 3
    assert replaced.result == pytest.approx(found.result, abs=4)  # one client, scaled up


@pytest.mark.parametrize(("sign", "ends"), [(1, [0, 128]), (-1, [-128, 128])])
def test_estimated_bounds_ignore_an_outlier_and_answers_are_within_their_error(sign, ends):
    rows = sign * np.random.default_rng(0).uniform(20, 100, (150, 7))
    data = [*rows, np.full(5000, 1e9)]
    count, mean = (answer(name, Lists(data), epsilon=8) for name in ("count", "mean"))
    assert (mean.privacy["range"], mean.privacy["max_per_client"]) == (ends, 8)
    assert abs(count.result - (rows.size + 8)) < 3 * count.error["deviation"] < 30
    assert abs(mean.result - rows.mean()) < 3 * mean.error["deviation"] + 2 < 8


def test_noise_seldom_lifts_an_estimated_bound():
    options, votes = 2.0 ** np.arange(32), np.random.default_rng(0).normal(size=(4000, 32))
    votes[:, 1] += 50
    found = np.array([_highest(options, row) for row in votes])
    assert found.min() == 2 and (found > 4).mean() < 0.003


def test_with_little_noise_the_answers_approach_the_true_ones():
    rows = np.random.default_rng(0).integers(0, 30, (40, 10))

    def result(statistic, **settings):
        return answer(statistic, Lists(rows, np.int64), 1e4, max_per_client=10, **settings).result

    assert result("sum", range=(0, 30)) == pytest.approx(rows.sum(), abs=10)
    assert result("distinct") == 30
    counts = result("histogram", range=(0, 29))
    assert counts == {str(value): n for value, n in enumerate(np.bincount(rows.ravel()))}
    found = result("quantiles", range=(0, 30), at=(0, 0.25, 0.5, 1))
    assert list(found.values()) == pytest.approx(np.quantile(rows, [0, 0.25, 0.5, 1]), abs=1.5)


def test_too_few_clients_get_no_bound_from_their_data(caplog):
    data = [np.full(300, 50.0)] * 4
    assert answer("count", Lists(data), epsilon=1).privacy["max_per_client"] == 1
    assert "may be far too low. Give `max_per_client=N`" in caplog.text
    with pytest.raises(bf.InputError, match="Give `range="):
        answer("mean", Lists(data), epsilon=1)
