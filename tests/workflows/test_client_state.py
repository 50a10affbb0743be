"""A round whose clients keep a state, in each context and as a run."""

import collections

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import beamfed as bf
from beamfed.rounds.stages import Stage
from beamfed.runs.directory import RunDirectory
from tests.runners.cases import outcome
from tests.workflows.visits import contents, visits, write_csv

ROWS = bf.SequenceType({"x": np.float64})


@bf.process(np.float64(1), client_state={"visits": 0, "total": np.float64(0), "id": ""})
def counting(scale, mine, data):
    """Each client adds its sum, times the server's number, to its own total."""

    def work(scale, mine, rows, client):
        total = mine["total"] + scale * rows["x"].stack().sum()
        return {"visits": mine["visits"] + 1, "total": total, "id": client}

    mine = bf.federated_map(work, (bf.federated_broadcast(scale), mine, data, data.client_id))
    return scale * 2, mine, {"visits": bf.federated_sum(mine.visits)}


@bf.process(0, client_state=lambda: bf.ops.random_uniform(bf.ops.random_key(), [2]))
def doubling(state, mine, data):
    """Its clients are small and alike, so they are computed together."""
    mine = bf.federated_map(lambda own, rows: 2 * own + rows.count(), (mine, data))
    return state, mine, bf.federated_sum(mine)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    data = bf.load(visits(), client="id", exclude=["y"])
    return data.partition(tmp_path_factory.mktemp("store"))


@pytest.fixture
def cohorts(monkeypatch):
    """The ids that took part, by round."""
    seen, work = collections.defaultdict(set), Stage.work

    def noted(stage, ticket, groups, group, blocks, broadcast):
        blocks = list(blocks)
        seen[ticket.round].update(client for block in blocks for client in block.ids)
        return work(stage, ticket, groups, group, blocks, broadcast)

    monkeypatch.setattr(Stage, "work", noted)
    return seen


@pytest.mark.parametrize("context", [None, bf.BeamContext()], ids=["in process", "beam"])
def test_a_call_takes_and_gives_a_list_of_states(context):
    process = counting(ROWS)
    first = process.first_client_state()
    arguments = 3.0, [first, {**first, "total": 10.0}], [{"x": [1.0, 2.0]}, {"x": [5.0]}]
    if context is None:
        scale, mine, output = process.next(*arguments)
    else:
        with bf.context_stack().install(context):
            scale, mine, output = process.next(*arguments)
    assert (scale, output) == (6, {"visits": 2})
    assert [(own["id"], own["total"]) for own in mine] == [("0", 9), ("1", 25)]


def test_a_run_keeps_each_clients_state_between_its_rounds(store, tmp_path, cohorts):
    run = bf.run(counting, store, out=tmp_path, rounds=18, cohort=4)
    table = visits()
    for client in map(str, range(30)):
        rounds = [number for number, ids in cohorts.items() if client in ids]
        total = table["x"][table["id"] == client].sum() * sum(2 ** (n - 1) for n in rounds)
        expected = {"visits": len(rounds), "total": pytest.approx(total), "id": client}
        assert run.client_state(client) == (expected if rounds else None)
    assert run.state == 2**18 and run.client_state("a stranger") is None


def test_clients_that_are_computed_together_keep_their_own(store, tmp_path):
    together = bf.run(doubling, store, out=tmp_path / "a", rounds=2, cohort=30, work_units=1)
    alone = bf.run(doubling, store, out=tmp_path / "b", rounds=2, cohort=30, work_units=30)
    states = np.array([together.client_state(client) for client in range(30)])
    assert np.array_equal(states, [alone.client_state(client) for client in range(30)])
    first = (states - 18) / 4
    assert len(np.unique(first)) == 60 and 0 <= first.min() < first.max() < 1


def test_the_digest_covers_the_clients_states(store, tmp_path):
    hashes = {
        bf.run(doubling, store, out=tmp_path / str(seed), cohort=30, seed=seed).state_sha256
        for seed in (1, 2)
    }
    assert len(hashes) == 2  # though the server's state is 0 in both


@pytest.mark.slow
def test_a_failed_round_a_resume_and_a_pipeline_give_the_same_bits(store, tmp_path, monkeypatch):
    expected = outcome(bf.run(counting, store, out=tmp_path / "a", rounds=5, cohort=20).summary())
    write_state, failures = RunDirectory.write_state, [2]

    def flaky(directory, number, leaves):
        if number in failures:  # after the clients' states and their index are written
            failures.remove(number)
            raise ConnectionResetError
        return write_state(directory, number, leaves)

    monkeypatch.setattr(RunDirectory, "write_state", flaky)
    bf.run(counting, store, out=tmp_path / "b", rounds=3, cohort=20, retries=1)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        pipeline | bf.Train(counting, store, out=tmp_path / "b", rounds=5, cohort=20)
    assert not failures and outcome(bf.open_run(tmp_path / "b").summary()) == expected


def test_a_round_writes_only_its_cohorts_states(store, tmp_path):
    bf.run(counting, store, out=tmp_path, cohort=3)
    packs = [data for path, data in contents(tmp_path / "clients").items() if "round" in path.name]
    assert len(packs) == 3


def test_states_follow_the_ids_into_a_run_on_other_data(store, tmp_path):
    bf.run(counting, store, out=tmp_path / "a", rounds=2, cohort=30)
    tonight = bf.load(visits(range(25, 35), seed=1), client="id", exclude=["y"])
    run = bf.run(counting, tonight, out=tmp_path / "b", cohort=10, init_from=tmp_path / "a")
    assert [run.client_state(client)["visits"] for client in (3, 27, 33)] == [2, 3, 1]


def test_what_cannot_express_it_says_so():
    step = counting(ROWS).next
    for refuse in (
        bf.forms.get_map_reduce_form_for_computation,
        bf.forms.get_distribute_aggregate_form_for_computation,
        lambda comp: bf.RunRound(comp, 1.0),
    ):
        with pytest.raises(TypeError, match="keeps a state at each client"):
            refuse(step)


@pytest.mark.parametrize(
    ("one_round", "message"),
    [
        (lambda state, mine, data: (state, ()), "returns three values"),
        (lambda state, mine, data: (state, state, ()), "second result of a round takes"),
        (lambda state, mine, data: (state, mine / 2, ()), "client's state .* must be int32"),
    ],
)
def test_a_wrong_round_is_named(one_round, message):
    with pytest.raises(TypeError, match=message):
        bf.process(0, client_state=0)(one_round)(ROWS)


@pytest.mark.slow
def test_a_run_goes_on_with_its_states_after_an_append_and_a_new_run_takes_them(tmp_path):
    def data(clients):
        path = write_csv(tmp_path / f"{clients.start}.csv", visits(clients))
        return bf.load(path, client="id", exclude=["y"])

    store = data(range(10)).partition(tmp_path / "store")
    bf.run(counting, store, out=tmp_path / "a", cohort=10)
    grown = data(range(5, 15)).partition(tmp_path / "store", append=True)
    bf.run(counting, grown, out=tmp_path / "a", cohort=10, rounds=2)
    run = bf.run(counting, grown, out=tmp_path / "b", cohort=15, init_from=tmp_path / "a")
    assert [run.client_state(client)["visits"] for client in (0, 7, 14)] == [3, 3, 1]


@pytest.mark.slow
def test_forget_erases_a_clients_state_and_leaves_the_run_whole(tmp_path):
    table = visits([f"person-{n}" for n in range(6)])
    run = bf.run(counting, bf.load(table, client="id", exclude=["y"]), out=tmp_path, rounds=3)
    before = outcome(run.summary())
    assert any(b"person-4" in content for content in contents(tmp_path / "clients").values())
    assert bf.forget(tmp_path, ["person-4"])["clients"] == 1
    assert not any(b"person-4" in content for content in contents(tmp_path).values())
    run = bf.open_run(tmp_path)
    assert run.client_state("person-4") is None and run.client_state("person-3")["visits"] == 3
    assert outcome(run.summary()) == before and run.state == 8
