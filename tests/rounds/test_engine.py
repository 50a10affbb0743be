"""The engine gives the in-process results, whether clients are computed together or alone."""

import numpy as np
import pytest

import beamfed as bf
from beamfed.backends.failures import KernelError
from beamfed.data.sampling import Everyone, Population, Uniform
from beamfed.graph.scope import Scope
from beamfed.rounds.cohorts import Block, Grouping, StoreCohort, data_type, deal
from beamfed.rounds.engine import Engine
from tests.graph.checks import BACKENDS

ROWS = bf.type_at_clients(bf.SequenceType(np.int32))


def one_group(comp, data, stacked, backend="numpy"):
    engine, ids = Engine(comp.function, backend), [str(i) for i in range(len(data))]
    totals = engine.work([Block(ids, [np.int32(data)], stacked)], [], Scope()).totals
    return engine.finish([], totals, Scope()), engine


@bf.federated_computation(ROWS)
def statistics(data):
    def summarize(rows):
        noise = bf.ops.random_uniform(bf.ops.random_key(), [2])
        return rows.shuffle(bf.ops.random_key()).reduce(0, lambda a, x: 3 * a + x), noise

    mixed, noise = bf.federated_map(summarize, data)
    ordered = bf.federated_aggregate(mixed, 0, bf.ops.bitwise_xor, bf.ops.bitwise_xor, lambda a: a)
    return bf.federated_sum(mixed), bf.federated_max(mixed), ordered, bf.federated_mean(noise)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("rows", [0, 1, 5])
def test_batched_clients_get_their_own_keys_and_results(rows, backend):
    data = np.random.default_rng(rows).integers(0, 9, (11, rows))
    found, engine = one_group(statistics, data, stacked=True, backend=backend)
    assert engine._work.can_batch
    for result, expected in zip(found, statistics(data.tolist()), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_lone_and_batched_clients_share_a_group():
    engine, data = Engine(statistics.function), [[7]] + [[1, 2]] * 5 + [[3, 4, 5]]
    spans = [range(1), range(1, 6), range(6, 7)]
    blocks = [Block(list(map(str, s)), [np.int32([data[i] for i in s])], True) for s in spans]
    found = engine.finish([], engine.work(blocks, [], Scope()).totals, Scope())
    for result, expected in zip(found, statistics(data), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_work_of_a_shape_that_depends_on_the_data_is_not_batched():
    @bf.federated_computation(ROWS)
    def distinct(data):
        return bf.federated_sum(bf.federated_map(lambda r: bf.ops.size(bf.ops.unique(r)), data))

    found, engine = one_group(distinct, [[1, 1, 1], [1, 2, 3], [4, 4, 5]] * 3, stacked=True)
    assert found == [18]
    assert not engine._work.can_batch


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stacked", [False, True])
def test_a_failure_names_the_client_and_the_op(stacked, backend):
    @bf.federated_computation(ROWS)
    def counts(data):
        return bf.federated_sum(bf.federated_map(lambda r: bf.ops.one_hot(r, 3).sum(0), data))

    with pytest.raises(KernelError, match=r"client '4', op OneHot at .*test_engine.py:\d+: .* 7"):
        one_group(counts, [[0, 1]] * 4 + [[2, 7]] + [[0, 0]] * 3, stacked, backend)


@pytest.mark.parametrize("count", [0, 1, 31, 1000, 100_000])
def test_groups_hold_each_member_once(count):
    groups = deal(range(count), Grouping(64))
    assert 1 <= len(groups) <= 64
    assert [member for group in groups for member in group] == list(range(count))


def test_cohorts_are_uniform_and_keyed_by_seed_and_round():
    draws = np.array([Uniform(5)(20, Scope(0, number)) for number in range(2000)])
    assert all(len(set(row)) == 5 for row in draws.tolist())
    # Each client's count is binomial, with a mean of 500 and a deviation of 19.
    assert np.abs(np.bincount(draws.ravel()) - 500).max() < 80
    assert (Uniform(5)(20, Scope(0, 7)) == draws[7]).all()
    assert len(Uniform(3)(10**12, Scope(1, 7))) == 3


def test_a_stores_clients_come_once_each_with_their_own_rows(tmp_path):
    owners = np.repeat(np.arange(90), np.arange(90) % 4 + 1)
    store = bf.load({"id": owners, "x": owners * 10}, client="id").partition(tmp_path / "store")
    cohort = StoreCohort.of(store, data_type(store), Population.of(90), Everyone())
    seen = [
        (int(client), rows.tolist())
        for group in cohort.groups(Scope(), Grouping(64))
        for block in cohort.blocks(group)
        for client, rows in zip(block.ids, block.leaves[0], strict=True)
    ]
    assert sorted(seen) == [(i, [10 * i] * (i % 4 + 1)) for i in range(90)]


def test_an_accumulator_that_grows_counts_against_the_cap_on_groups():
    from tests.learning.test_own_aggregators import gathered

    like = np.zeros(1 << 24, np.float32)

    @bf.federated_computation(bf.type_at_clients(bf.TensorType(np.float32, like.shape)))
    def keeps_all(values):
        return gathered(values, like)

    engine = Engine(keeps_all.function)
    assert engine.growth_a_client == like.nbytes
    assert engine.grouping().most == 16  # of 64 MiB each, in 1 GiB
