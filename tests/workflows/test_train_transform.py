"""`bf.Train` in a user's own pipeline gives what `bf.train` gives."""

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.metrics import MetricsFilter
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.transforms.display import DisplayData

import beamfed as bf
from tests.runners.cases import outcome
from tests.workflows.visits import contents, train, visits, write_csv

pytestmark = pytest.mark.slow

LINEAR = bf.fedavg(bf.models.linear())
PRIVATE = {"privacy": bf.Privacy(noise_multiplier=1, clip=1, reproducible=True)}
PRIVATE |= {"labels": ["no", "yes"], "scales": {"x": (0, 1)}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return bf.load(visits(), client="id", label="y").partition(tmp_path_factory.mktemp("store"))


def pipeline():
    return beam.Pipeline(FnApiRunner(), PipelineOptions([]))


def in_pipeline(store, algorithm, **settings):
    """The store comes as an element, so a worker plans the run. Returns Beam's counters."""
    p = pipeline()
    p | beam.Create([store.path]) | bf.Train(algorithm, **settings)
    found = p.run().metrics().query(MetricsFilter().with_namespace("beamfed"))["counters"]
    names = {each.key.metric.name for each in found}
    return {n: sum(each.committed for each in found if each.key.metric.name == n) for n in names}


def without_time(row):
    return {**row, "seconds": None}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (bf.fedadam(bf.models.mlp()), {"eval_every": 1}),
        (bf.fedprox(bf.models.linear()), {"hold_out": "rows", "work_units": 3}),
        (bf.fedsgd(bf.models.linear()), {"eval_every": 0}),
        (bf.kmeans(2), {}),
        (LINEAR, PRIVATE),
    ],
    ids=["fedadam", "fedprox", "fedsgd", "kmeans", "private"],
)
def test_it_gives_the_bits_and_the_history_of_train(store, tmp_path, algorithm, settings):
    expected = train(store, tmp_path / "driven", 2, algorithm, seed=3, **settings)
    with pipeline() as p:
        transform = bf.Train(algorithm, out=tmp_path / "run", rounds=2, seed=3, **settings)
        result = p | beam.Create([store.path]) | transform
        rows = result.metrics | beam.Map(without_time)
        assert_that(rows, equal_to(list(map(without_time, expected.history))), "Metrics")
        assert_that(result.run, equal_to([str(tmp_path / "run")]), "Path")
    run = bf.open_run(tmp_path / "run")
    assert (run.status, run.state_sha256) == ("finished", expected.state_sha256)
    assert run.summary().get("privacy") == expected.summary().get("privacy")
    assert (tmp_path / "run/model.npz").read_bytes() == (tmp_path / "driven/model.npz").read_bytes()


def test_it_resumes_and_then_does_nothing(store, tmp_path):
    out = tmp_path / "run"
    train(store, out, 2, eval_every=2)
    assert in_pipeline(store, LINEAR, out=out, rounds=4, eval_every=2)["rounds"] == 2
    expected = train(store, tmp_path / "driven", 4, eval_every=2)
    assert outcome(bf.open_run(out).summary()) == outcome(expected.summary())
    before = contents(out)
    assert not in_pipeline(store, LINEAR, out=out, rounds=4, eval_every=2)
    with pytest.raises(Exception, match="`seed` was 0 and is now 1"):
        in_pipeline(store, LINEAR, out=out, rounds=5, seed=1)
    assert contents(out) == before


def test_it_takes_files_or_a_store_as_its_data(store, tmp_path):
    files = bf.load(write_csv(tmp_path / "visits.csv", visits()), client="id", label="y")
    with pipeline() as p:
        p | "Files" >> bf.Train(LINEAR, files, out=tmp_path / "a", rounds=1)
        p | "Store" >> bf.Train(LINEAR, store, out=tmp_path / "b", rounds=1)
        assert not (tmp_path / "a").exists() and bf.open_run(tmp_path / "b").round == 0
    hashes = {bf.open_run(tmp_path / name).state_sha256 for name in "ab"}
    assert hashes == {train(store, tmp_path / "driven").state_sha256}


def test_the_test_store_may_come_from_the_pipeline_too(store, tmp_path):
    test = bf.load(visits(seed=1), client="id", label="y").partition(tmp_path / "test")
    with pipeline() as p:
        tests = p | "Test" >> beam.Create([test.path])
        p | beam.Create([store]) | bf.Train(LINEAR, test=tests, out=tmp_path / "run", rounds=1)
    expected = train(store, tmp_path / "driven", test=test)
    assert outcome(bf.open_run(tmp_path / "run").summary()) == outcome(expected.summary())


def test_it_runs_a_process(store, tmp_path):
    @bf.process(np.float64(0))
    def total(state, data):
        return state + bf.federated_sum(
            bf.federated_map(lambda rows: rows.stack()["x"].sum(), data)
        ), ()

    in_pipeline(store, total, out=tmp_path, rounds=2, cohort=30)
    assert bf.open_run(tmp_path).state == pytest.approx(2 * visits()["x"].sum(), rel=1e-5)


def test_a_models_large_arrays_wait_in_the_run_and_not_in_the_job(store, tmp_path):
    table = np.random.default_rng(0).normal(size=(1, 1 << 18)).astype(np.float32)

    def model(net, x):
        return net.dense((x @ table)[:, :4], net.outputs)

    p = pipeline()
    p | beam.Create([store.path]) | bf.Train(bf.fedavg(model), out=tmp_path / "run", rounds=1)
    assert p.to_runner_api().ByteSize() < table.nbytes / 2
    p.run()
    expected = train(store, tmp_path / "driven", 1, bf.fedavg(model))
    assert bf.open_run(tmp_path / "run").state_sha256 == expected.state_sha256
    assert not list(tmp_path.glob("run/submitted/*"))


def test_counters_tell_what_was_read_unless_the_run_is_private(store, tmp_path):
    counters = in_pipeline(store, LINEAR, out=tmp_path / "a", rounds=2, cohort=30, test=store)
    stored = sum(shard.bytes for shard in store.manifest.shards)
    assert counters.pop("bytes_read") == pytest.approx(3 * stored, rel=0.05)
    assert counters == {
        "rounds": 2,
        "clients": 60,
        "examples": 360,
        "test_clients": 30,
        "test_examples": 180,
        **({"dropped": 0} if "dropped" in counters else {}),
    }
    assert in_pipeline(store, LINEAR, out=tmp_path / "b", rounds=2, **PRIVATE) == {"rounds": 2}


def test_divergence_fails_the_pipeline_and_is_recorded(store, tmp_path):
    def infinite(outputs, labels):
        return outputs.sum(axis=-1) * np.float32(np.inf)

    algorithm = bf.fedavg(bf.models.linear(), loss=infinite)
    with pytest.raises(Exception, match="Training diverged"):
        in_pipeline(store, algorithm, out=tmp_path, rounds=9)
    assert (bf.open_run(tmp_path).round, bf.open_run(tmp_path).status) == (3, "diverged")


def test_its_display_data_names_the_run():
    shown = DisplayData.create_from(bf.Train(LINEAR, out="runs/a", rounds=7, cohort=9))
    assert {"run": "runs/a", "rounds": 7, "cohort": 9}.items() <= {
        item.key: item.value for item in shown.items
    }.items()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rounds": 251}, "One job holds at most 250 rounds.*`rounds=250`"),
        ({"rounds": 0}, "`rounds` must be a whole number"),
        ({"cohrot": 5}, "Did you mean cohort"),
        ({"retries": 1}, "takes no `retries`"),
    ],
)
def test_mistakes_are_refused_when_it_is_built(store, tmp_path, settings, message):
    with pytest.raises(bf.InputError, match=message):
        pipeline() | beam.Create([store.path]) | bf.Train(LINEAR, out=tmp_path / "a", **settings)
    assert not list(tmp_path.iterdir())


def test_rows_in_place_of_a_store_are_refused(tmp_path):
    with (
        pytest.raises(Exception, match="one store or path, as WriteToStore gives"),
        pipeline() as p,
    ):
        p | beam.Create([{"x": 1}, {"x": 2}]) | bf.Train(LINEAR, out=tmp_path, rounds=1)
