"""How many requests a round makes, and how many of them wait at the same time."""

import threading

import numpy as np
import pytest

import beamfed as bf
from beamfed.records import files
from beamfed.rounds import cohorts
from tests.records.buckets import for_test_buckets
from tests.runners.cases import outcome


def test_near_ranges_share_a_request(folder, proxy):
    content = np.random.default_rng(0).bytes(200_000)
    files.write_atomic(f"{folder}/a", content)
    ranges = [(150_000, 10), (5, 10), (0, 0), (10, 2), (5, 300), (900, 1), (199_990, 50)]
    proxy.reset()
    expected = [content[offset : offset + length] for offset, length in ranges]
    assert files.read_ranges(f"{folder}/a", ranges) == (200_000, expected)
    assert len(proxy.requests) == 3 and proxy.bytes_read < 1000


@pytest.mark.parametrize(
    "read_bytes", [cohorts._READ_BYTES, pytest.param(500, marks=for_test_buckets)]
)
@pytest.mark.slow
def test_one_thread_has_many_groups_read_at_once(
    folder, proxy, cli, tmp_path, monkeypatch, read_bytes
):
    monkeypatch.setattr(cohorts, "_READ_BYTES", read_bytes)
    users = np.repeat(np.arange(40), np.arange(40) + 2)  # so that each is a block of its own
    rows = {"user": users, "x": np.sin(np.arange(len(users))), "y": users % 2}
    store = bf.load(rows, client="user", label="y").partition(tmp_path / "store").path
    for name in files.list_names(store):
        files.write_atomic(f"{folder}/{name}", (tmp_path / "store" / name).read_bytes())
    flags = ["--model=linear", "--rounds=1", "--cohort=40", "--threads=1", "--eval-every=0"]
    flags += ["--work-units=8", "--json"]
    expected = outcome(cli("train", store, "--out", tmp_path / "a", *flags).json)

    # No group's reading goes on until all eight have begun, which one after another never would.
    together, reads = threading.Barrier(8, timeout=60), cohorts.StoreCohort._reads

    def wait_for_the_others(cohort, group):
        together.wait()
        yield from reads(cohort, group)

    monkeypatch.setattr(cohorts.StoreCohort, "_reads", wait_for_the_others)
    proxy.reset(delay=0.05)
    assert outcome(cli("train", folder, "--out", tmp_path / "b", *flags).json) == expected
    assert proxy.most_at_once >= 4
    assert 8 <= sum("shard" in request.path for request in proxy.requests) <= 2 * 40 + 16
