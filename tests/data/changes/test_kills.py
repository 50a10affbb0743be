"""A store is copied as a kill would leave it, at each step of a change. Each copy must recover."""

import os

import beamfed as bf
from tests.data.changes.growing import (
    append,
    check_holds,
    day,
    for_test_changes,
    joined,
    kills,
    saved,
    traces,
    user,
)

pytestmark = for_test_changes
DAYS = [day(0, range(8)), day(1, range(5, 10)), day(2, [1, 9, 11])]


def test_an_append_that_is_killed(tmp_path):
    out, new = tmp_path / "store", saved(tmp_path / "new.csv", DAYS[2])
    append(DAYS[0], out), append(DAYS[1], out)
    with kills(out, tmp_path / "killed") as copies:
        append(new, out)
    assert len(copies) > 15
    assert {len(bf.Store(copy).manifest.appends) for copy in copies} == {1, 2}
    for copy in copies:
        check_holds(copy, joined(DAYS[: len(bf.Store(copy).manifest.appends) + 1]))
        store = append(new, copy)
        check_holds(store, joined(DAYS))
        assert sorted(store.manifest.changes) == sorted(os.listdir(copy / "changes"))


def test_forgetting_removes_what_a_killed_append_left(tmp_path):
    append(DAYS[0], out := tmp_path / "store")
    with kills(out, tmp_path / "killed") as copies:
        append(DAYS[2], out)
    assert sum(bool(traces(copy, [11])) for copy in copies) > 10
    for copy in copies:
        bf.forget(copy, [user(11)])
        assert not traces(copy, [11])


def test_forgetting_that_is_killed(tmp_path):
    out, gone = tmp_path / "store", [user(1), user(9)]
    for table in DAYS:
        append(table, out)
    with kills(out, tmp_path / "killed") as copies:
        bf.forget(out, gone)
    assert {bf.Store(copy).manifest.forgotten_clients for copy in copies} == {0, 2}
    for copy in copies:
        is_done = bf.Store(copy).manifest.forgotten_clients
        check_holds(copy, joined(DAYS, without=gone if is_done else ()))
        bf.forget(copy, gone)
        assert not traces(copy, [1, 9])
        check_holds(copy, joined(DAYS, without=gone))
