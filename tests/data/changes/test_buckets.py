"""Appending and forgetting in an object store, where no lock keeps two changes apart."""

import pytest

import beamfed as bf
from beamfed.records import conditional, files
from tests.data.changes.growing import (
    append,
    check_holds,
    day,
    for_test_changes,
    joined,
    traces,
    user,
)
from tests.records.conftest import folder, proxy, served  # noqa: F401
from tests.records.proxy import ANSWER_LOST

pytestmark = for_test_changes
DAYS = [day(0, range(8)), day(1, range(5, 10)), day(2, [1, 9, 11])]


def download(source, target):
    for name in files.list_names(source):
        if files.exists(path := files.join(source, name)):
            target.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(conditional.read(path).content)
        else:
            download(path, target / name)
    return target


@pytest.fixture
def just_before_the_commit(monkeypatch):
    replace, actions = conditional.replace, []

    def late(path, *arguments):
        while path.endswith("store.tfrecord") and actions:
            actions.pop()()
        return replace(path, *arguments)

    monkeypatch.setattr(conditional, "replace", late)
    return actions.append


def test_changes_that_race_all_take_effect(folder, just_before_the_commit, tmp_path):  # noqa: F811
    append(DAYS[0], folder)
    just_before_the_commit(lambda: append(DAYS[1], folder))
    store = append(DAYS[2], folder)
    check_holds(store, joined(DAYS))
    before = download(folder, tmp_path / "before")  # SeaweedFS goes on listing an emptied folder
    assert set(store.manifest.changes) == {path.name for path in (before / "changes").iterdir()}
    assert traces(before, [9])

    just_before_the_commit(lambda: append(day(3, [9, 12]), folder))
    assert bf.forget(folder, [user(1), user(9)])["examples"] == 10
    check_holds(folder, joined([*DAYS, day(3, [9, 12])], without=[user(1), user(9)]))
    assert not traces(download(folder, tmp_path / "after"), [1, 9])


def test_a_commit_whose_answer_is_lost_counts_once(folder, proxy, just_before_the_commit):  # noqa: F811
    append(DAYS[0], folder)
    just_before_the_commit(lambda: proxy.fail("PUT", ANSWER_LOST))
    check_holds(append(DAYS[1], folder), joined(DAYS[:2]))
    assert len(proxy.faults) == 1
