import os

import pytest

import beamfed as bf
from beamfed.data.changes import appending
from tests.data import tables
from tests.data.changes.growing import (
    append,
    check_holds,
    day,
    for_test_changes,
    joined,
    traces,
    user,
)
from tests.data.test_write_to_store import written

DAYS = [day(number, range(number, number + 5), rows=1) for number in range(3)]
OPTIONS = {"client": "user", "label": "y", "append": True}


@pytest.mark.slow
def test_write_to_store_appends_the_same_rows_once(tmp_path):
    out = tmp_path / "store"
    written(tables.records(DAYS[0]), out, **OPTIONS)
    written(tables.records(DAYS[1]), out, ["--direct_runner_bundle_repeat=1"], **OPTIONS)
    store = written(tables.records(DAYS[1])[::-1], out, **OPTIONS)
    check_holds(store, joined(DAYS[:2]))
    assert sorted(store.manifest.changes) == sorted(os.listdir(out / "changes"))
    with pytest.raises(Exception, match="is a fraction in column 'day'"):
        written(tables.records(DAYS[2] | {"day": [0.5] * 5}), out, **OPTIONS)
    check_holds(out, joined(DAYS[:2]))


@for_test_changes
def test_it_follows_another_append_and_gives_way_to_forgetting(tmp_path, monkeypatch):
    append(DAYS[0], out := tmp_path / "store")
    join, rivals = appending.join, [lambda: append(DAYS[1], out)]

    def late(*arguments):
        while rivals:
            rivals.pop()()
        return join(*arguments)

    monkeypatch.setattr(appending, "join", late)
    check_holds(written(tables.records(DAYS[2]), out, **OPTIONS), joined(DAYS))
    rivals.append(lambda: bf.forget(out, [user(4)]))
    with pytest.raises(Exception, match=r"Nothing was appended\. Run it again"):
        written(tables.records(day(3, [4])), out, **OPTIONS)
    assert not traces(out, [4])
