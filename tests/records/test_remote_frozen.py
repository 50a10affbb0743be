"""Frozen weights in an object store."""

import pytest

import beamfed as bf
from beamfed.records import tfrecord
from tests.runs.test_frozen import as_a_new_process, wide
from tests.workflows.visits import train, visits


@pytest.mark.slow
def test_they_are_fetched_once_however_many_rounds_follow(folder, proxy, tmp_path):
    algorithm = bf.fedavg(wide()[0], freeze="base")
    store = bf.load(visits(), client="id", label="y").partition(tmp_path / "store")
    expected = train(bf.load(store.path), tmp_path / "run", 3, algorithm, cohort=4)
    train(bf.load(store.path), folder, 1, algorithm, cohort=4)
    as_a_new_process()
    proxy.reset()
    run = train(bf.load(store.path), folder, 3, algorithm, cohort=4)
    assert run.state_sha256 == expected.state_sha256
    requests = sum("frozen" in request.path for request in proxy.requests)
    proxy.reset()
    list(tfrecord.read_records(f"{folder}/frozen.tfrecord"))
    assert requests == len(proxy.requests)
