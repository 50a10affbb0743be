import collections
import math

import numpy as np
import pytest

import beamfed as bf
from beamfed.analytics.tables import federated_table

NUMBERS = [[1.5, np.nan, -2.0], [], [7.0, 1.5, np.inf], [-0.0, 0.0]]
PRESENT = [1.5, -2.0, 7.0, 1.5, 0.0, 0.0]


def dealt(values, clients=12):
    return np.array_split(values, clients)


def test_the_statistics_of_numbers_leave_out_missing_ones():
    assert bf.analytics.count(NUMBERS) == 6
    assert bf.analytics.sum(NUMBERS) == math.fsum(PRESENT)
    assert bf.analytics.mean(NUMBERS) == np.mean(PRESENT)
    assert bf.analytics.distinct(NUMBERS) == {"count": 4, "relative_deviation": 0}
    assert bf.analytics.histogram(NUMBERS, [-1, 0, 1.5, 2]).tolist() == [1, 2, 3]
    at = [0, 0.1, 0.5, 0.9, 1]
    found = bf.analytics.quantiles(NUMBERS, at)
    np.testing.assert_allclose(found["values"], np.quantile(PRESENT, at), rtol=1e-15)
    assert found["relative_error"] == 0


def test_the_statistics_of_text():
    texts = [["b", "", "ü"], ["ü", "a", "b"], ["ü"]]
    found = bf.analytics.heavy_hitters(texts, top=2)
    assert (list(found["values"]), list(found["counts"])) == (["ü", "b"], [3, 2])
    assert (bf.analytics.count(texts), bf.analytics.distinct(texts)["count"]) == (6, 3)
    with pytest.raises(TypeError, match=r"takes numbers, not \{str\*\}@CLIENTS"):
        bf.analytics.mean(texts)


@pytest.mark.parametrize("nothing", [[], [[], [np.nan]]])
def test_no_values_have_defined_statistics(nothing):
    assert bf.analytics.count(nothing) == bf.analytics.sum(nothing) == 0
    assert bf.analytics.distinct(nothing)["count"] == 0
    assert np.isnan([bf.analytics.mean(nothing), *bf.analytics.quantiles(nothing)["values"]]).all()
    assert not len(bf.analytics.heavy_hitters(nothing)["values"])


def test_a_quantile_between_the_largest_floats_is_finite():
    assert bf.analytics.quantiles([[-1e308], [1e308]], [0.75])["values"] == pytest.approx(5e307)


def test_integers_stay_exact_or_fail():
    assert bf.analytics.sum([[2**60, 1], [2]]) == 2**60 + 3
    assert bf.analytics.distinct([[2**60, 2**60 + 1]])["count"] == 2
    with pytest.raises(ValueError, match="does not fit in int64"):
        bf.analytics.sum([[2**62], [2**62]])


def test_a_negative_top_is_refused():
    with pytest.raises(ValueError, match="cannot be -1"):
        bf.analytics.heavy_hitters([[1, 1, 2], [3]], top=-1)


def test_they_serve_in_a_round_of_ones_own():
    @bf.process(0)
    def summary(state, data):
        return state, (bf.analytics.mean(data["x"]), bf.analytics.distinct(data["tag"])["count"])

    one_round = summary(bf.SequenceType({"x": (np.int32, [2]), "tag": np.str_})).next
    assert one_round(0, [[([1, 2], "a")], [([3, 6], "a")]]) == (0, (3, 1))
    with pytest.raises(TypeError, match="Select a field"):
        bf.federated_computation(bf.analytics.count, one_round.type_signature.parameter[1])


def test_heavy_hitters_beyond_the_capacity_keep_their_stated_bound():
    values = np.random.default_rng(0).zipf(1.3, 6000)
    found, true = bf.analytics.heavy_hitters(dealt(values), 30, 30), collections.Counter(values)
    counts = dict(zip(found["values"], found["counts"], strict=True))
    assert 0 < found["undercount"] <= len(values) / 31
    assert all(0 <= n - counts.get(value, 0) <= found["undercount"] for value, n in true.items())
    assert list(found["values"][:3]) == [1, 2, 3]


@pytest.mark.parametrize("shift", [0, 1.7e9])
def test_quantiles_beyond_the_capacity_keep_their_stated_bound_however_dealt(shift):
    values = np.random.default_rng(1).lognormal(size=6001) + shift
    at = np.arange(11) / 10
    found = bf.analytics.quantiles(dealt(values), at, capacity=500)
    true = np.quantile(values, at)
    assert 0 < found["relative_error"] * true[5] < 0.05
    assert np.all(abs(found["values"] - true) <= found["relative_error"] * true)
    assert (found["values"][0], found["values"][-1]) == (values.min(), values.max())
    other = bf.analytics.quantiles(dealt(np.sort(values), 5), at, capacity=500)
    assert other["values"].tolist() == found["values"].tolist()


def test_distinct_counts_beyond_the_capacity_have_their_stated_deviation():
    estimate = bf.federated_computation(
        lambda data: bf.analytics.distinct(data, capacity=102),
        bf.type_at_clients(bf.SequenceType(np.int64)),
    )
    found = [estimate(dealt(np.arange(3000) % 2000 + 2000 * i, 3)) for i in range(150)]
    errors = np.array([each["count"] / 2000 - 1 for each in found])
    assert found[0]["relative_deviation"] == pytest.approx(0.1)
    assert abs(errors.mean()) < 0.025 and errors.std() == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize("rule", ["frequent", "smallest", "rounded"])
def test_an_accumulator_stays_bounded(rule):
    @bf.federated_computation(bf.type_at_server(()), bf.type_at_clients((np.float64, [None])))
    def tabled(state, data):
        return state, federated_table(data, rule, capacity=20)

    form = bf.FederatedComputation(tabled, name="table").map_reduce_form
    total, rng = form.zero(), np.random.default_rng(2)
    for size in [15, 15, 500] * 5:
        upload = form.work(rng.uniform(1, 2, size), ())
        total = form.accumulate(total, upload)
        assert max(map(len, upload)) <= 20 and max(map(len, total)) <= 41
