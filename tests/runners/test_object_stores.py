"""Files, stores and runs on s3:// and gs://. `make test-s3` puts a real S3 server under them."""
# ruff: noqa: F811

import re

import numpy as np
import pytest

import beamfed as bf
from beamfed.records import files
from tests.records.buckets import for_test_buckets
from tests.records.conftest import folder, proxy, served  # noqa: F401
from tests.runners.cases import outcome, training, write_visits


def test_files_behave_as_on_a_disk(folder, tmp_path):
    def observe(root):
        for name, content in {"a": b"0123456789", "empty": b"", "d/[x]": b"1", "d2": b"2"}.items():
            files.write_atomic(f"{root}/{name}", content)
        with pytest.raises(ZeroDivisionError), files.open_atomic(f"{root}/broken") as stream:
            stream.write(bytes(1 // 0))
        with pytest.raises(FileNotFoundError):
            files.open_read(f"{root}/absent")
        with files.open_ranges(f"{root}/a") as read, files.open_read(f"{root}/empty") as empty:
            seen = [read(3, 2), read(9, 8), read(1, 10), read(0, 0), empty.read()]
        seen += [files.list_names(f"{root}{inner}") for inner in ("", "/d", "/absent")]
        files.delete_tree(f"{root}/d")
        files.delete([f"{root}/a", f"{root}/absent"])
        seen += [files.list_names(f"{root}/d"), files.exists(f"{root}/d/[x]")]
        return [*seen, files.exists(f"{root}/a"), files.size(f"{root}/d2")]

    assert observe(folder) == observe(str(tmp_path))


@for_test_buckets
def test_a_run_is_partitioned_trained_and_resumed(folder, cli, tmp_path):
    visits = write_visits(tmp_path / "visits.csv", clients=10)
    expected = cli(*training(visits, tmp_path / "local", rounds=4)).json
    files.write_atomic(f"{folder}/visits.csv", visits.read_bytes())
    for until in (3, 4):
        found = cli(*training(f"{folder}/visits.csv", f"{folder}/run", rounds=until)).json
    assert outcome(found) == outcome(expected)

    def names_without_ids(place):
        return [re.sub("[0-9a-f]{16}", "", name) for name in files.list_names(place)]

    for inner in ("", "states", "history"):
        local = names_without_ids(f"{tmp_path}/local/{inner}")
        assert names_without_ids(f"{folder}/run/{inner}") == local


def test_reading_a_client_downloads_little_more_than_the_client(folder, proxy):
    rows = {"user": np.arange(2000) // 10, "x": np.zeros((2000, 250), np.float32)}
    store = bf.load(rows, client="user").partition(folder)
    proxy.reset()
    assert store.read([3, 150]).sizes == [10, 10]
    assert 20_000 < proxy.bytes_read < 25_000
