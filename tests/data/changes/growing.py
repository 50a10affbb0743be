"""Days of visits whose ids and cells can be searched for, and what a store of them must hold."""

import contextlib
import hashlib
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import beamfed as bf
from tests.data import tables

for_test_changes = pytest.mark.skipif(
    not os.environ.get("BEAMFED_TEST_CHANGES"), reason="It runs with: make test-changes"
)


def user(number):
    return f"person{number:03}z"


def day(number, users, rows=2):
    """Each `word` belongs to one user, so it is a trace of that user."""
    owners = [n for _ in range(rows) for n in users]
    random = np.random.default_rng(number)
    x = random.normal(size=len(owners)).round(6)
    return {
        "user": list(map(user, owners)),
        "day": [number] * len(owners),
        "x": x.tolist(),
        "word": [f"secret{n:03}z" for n in owners],
        "y": np.where(x > 0, "yes", "no").tolist(),
    }


def saved(path, table):
    path.parent.mkdir(exist_ok=True)
    tables.write_csv(path, table)
    return path


def append(source, out, **settings):
    return bf.load(source, client="user", label="y", **settings).partition(out, append=True)


def joined(days, without=()):
    rows = [row for table in days for row in tables.records(table) if row["user"] not in without]
    return {name: [row[name] for row in rows] for name in days[0]}


def check_holds(store, table):
    """The rows, the sizes and the statistics, against NumPy."""
    store = store if isinstance(store, bf.Store) else bf.Store(store)
    expected = tables.by_client(table)
    assert tables.contents(store) == expected
    ids = store.read(range(store.clients), []).ids
    assert store.all_sizes().tolist() == [len(expected[client]) for client in ids]
    assert store.examples == len(table["x"])
    x, word = store.columns["x"].summary, store.columns["word"].summary
    wanted = [f(table["x"]) for f in (np.mean, np.var, np.min, np.max)]
    assert [x.mean, x.variance, x.min, x.max] == pytest.approx(wanted)
    values, counts = np.unique(table["word"], return_counts=True)
    assert (list(word.values), list(word.counts)) == (values.tolist(), counts.tolist())


def traces(folder, numbers):
    """The files that have one of these users' id, word or key, in their name or their bytes."""
    needles = []
    for number in numbers:
        key = hashlib.sha256(user(number).encode()).digest()[:8]
        needles += [user(number).encode(), f"secret{number:03}z".encode(), key[::-1]]
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    return [p for p in found if any(map((p.read_bytes() + bytes(p)).__contains__, needles))]


@contextlib.contextmanager
def kills(folder, into):
    """Copies the folder as a kill would leave it, before each file appears or goes."""
    copies, seen, numbers, is_copying = [], set(), itertools.count(), False

    def watched(change):
        def changing(*arguments, **options):
            nonlocal is_copying
            if not is_copying and folder.exists():
                is_copying = True
                found = [path for path in folder.rglob("*") if path.is_file()]
                if (names := frozenset((p, p.stat().st_ino) for p in found)) not in seen:
                    seen.add(names)
                    copies.append(shutil.copytree(folder, into / str(next(numbers))))
                is_copying = False
            return change(*arguments, **options)

        return changing

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "link", "remove", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield copies
