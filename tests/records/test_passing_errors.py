"""A bucket that throttles, or breaks off its answers, delays the work and changes nothing."""

import random
from datetime import timedelta

import pytest

import beamfed as bf
from beamfed.records import buckets, files, remote
from tests.records.buckets import for_test_buckets
from tests.records.proxy import ANSWER_LOST, CUT_SHORT
from tests.runners.cases import outcome, training, write_visits

LARGE = random.Random(0).randbytes(600_000)


@pytest.fixture
def impatient(monkeypatch):
    """Gives up at the first error."""
    monkeypatch.setattr(buckets, "RETRIES", {"max_retries": 0})
    monkeypatch.setattr(buckets, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(remote, "_systems", {})


def test_a_burst_of_503s_is_outlasted(folder, proxy, monkeypatch):
    monkeypatch.setitem(buckets.RETRIES, "backoff", {"init_backoff": timedelta(seconds=0.001)})
    monkeypatch.setattr(remote, "_systems", {})
    files.write_atomic(f"{folder}/a", b"0123")
    proxy.fail("GET", *[503] * 20)  # more than obstore repeats by itself
    assert files.read_ranges(f"{folder}/a", [(1, 2)]) == (4, [b"12"])
    assert len(proxy.faults) == 20


@pytest.mark.parametrize("fault", [CUT_SHORT, 429])
def test_a_read_or_a_listing_is_tried_again(folder, proxy, fault):
    files.write_atomic(f"{folder}/a", LARGE)
    proxy.fail("GET", fault, None, fault, None, fault)
    with files.open_read(f"{folder}/a") as stream:
        assert stream.read() == LARGE
    assert files.list_names(folder) == ["a"]
    assert len(proxy.faults) == 3


def test_a_repeated_delete_may_find_nothing(folder, proxy):
    files.write_atomic(f"{folder}/a", b"1")
    proxy.fail("DELETE", ANSWER_LOST, 404)
    files.delete_tree(folder)
    assert len(proxy.faults) == 2 and files.list_names(folder) == []


def test_an_upload_in_parts_outlasts_a_lost_answer_to_each_step(served, folder, proxy):
    if served.kind == "gs":
        pytest.skip("the mock of Cloud Storage takes no upload in parts")
    seen = set()

    def lose_first_answers(request):
        if (step := (request.method, request.path.partition("=")[0])) not in seen:
            seen.add(step)
            return ANSWER_LOST

    proxy.fault = lose_first_answers
    files.write_atomic(f"{folder}/a", LARGE * 15)
    assert len(proxy.faults) == 3  # the start, a part and the end
    proxy.reset()
    with files.open_read(f"{folder}/a") as stream:
        assert stream.read() == LARGE * 15


@pytest.mark.parametrize("fault", [503, 403, CUT_SHORT])
def test_an_error_that_stays_is_never_taken_for_lost_data(folder, proxy, impatient, fault):
    store = bf.load({"user": [1, 2], "x": [3, 4]}, client="user").partition(folder)
    proxy.fault = lambda request: fault
    for action in (
        lambda: store.read([0]),
        lambda: files.exists(f"{folder}/a"),
        lambda: files.list_names(folder),
        lambda: bf.load(f"{folder}/*.csv", client="user").partition(f"{folder}2"),
    ):
        with pytest.raises(OSError, match="Check the (connection|credentials)") as failure:
            action()
        assert not isinstance(failure.value, FileNotFoundError) and "\n" not in str(failure.value)
    proxy.reset()
    files.delete(f"{folder}/{name}" for name in files.list_names(folder) if "shard" in name)
    with pytest.raises(bf.InputError, match="is missing from its store"):
        store.read([0])


def test_a_file_that_is_replaced_is_not_read_as_a_mixture(folder):
    files.write_atomic(f"{folder}/a", LARGE)
    with files.open_read(f"{folder}/a") as stream:
        files.write_atomic(f"{folder}/a", LARGE[::-1])
        with pytest.raises(OSError, match="replaced while it was being read"):
            stream.read()


@for_test_buckets
def test_one_bad_request_in_ten_leaves_the_hash_as_it_was(folder, proxy, cli, tmp_path):
    visits = write_visits(tmp_path / "visits.csv")
    expected = cli(*training(visits, tmp_path / "run", rounds=2)).json
    files.write_atomic(f"{folder}/in/visits.csv", visits.read_bytes())
    faults = random.Random(1)

    def every_tenth(request):
        if len(proxy.requests) % 10 == 0:
            return faults.choice([503, 429, CUT_SHORT, CUT_SHORT, ANSWER_LOST])

    proxy.fault = every_tenth
    found = cli(*training(f"{folder}/in", f"{folder}/run", rounds=2)).json
    assert outcome(found) == outcome(expected)
    assert len(proxy.faults) >= 10 and CUT_SHORT in proxy.faults
    assert files.list_names(f"{folder}/run") == files.list_names(str(tmp_path / "run"))
