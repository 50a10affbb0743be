"""Labels that are lists, several or infinite."""

import csv
import json

import numpy as np
import pytest

import beamfed as bf
from beamfed.data.dataset import build_store

CLASSES = np.arange(90) // 3 % 3
TRAIN = ["--client", "user", "--label", "y", "--model", "linear", "--rounds", 5]


def labels_of(store):
    return store.read(range(store.clients)).columns["y"].tolist()


def as_json_lines(labels):
    return "".join(json.dumps({"user": "a", "x": n, "y": y}) + "\n" for n, y in enumerate(labels))


@pytest.mark.parametrize(
    "y", [CLASSES[:, None], np.eye(3, dtype=np.float32)[CLASSES]], ids=["column", "one-hot"]
)
@pytest.mark.slow
def test_an_array_label_gives_its_classes_in_every_command(cli, tmp_path, y):
    data, run, out = tmp_path / "a.npz", tmp_path / "run", tmp_path / "out.csv"
    np.savez(data, x=np.eye(3, dtype=np.float32)[CLASSES] * 3, y=y, user=np.arange(90) % 3)
    assert cli("train", data, *TRAIN, "--test", data, "--out", run).status == 0
    assert cli("evaluate", run, data, "--json").json["accuracy"] == 1
    assert cli("predict", run, data, "--out", out).status == 0
    with open(out) as stream:
        assert [int(row["prediction"]) for row in csv.DictReader(stream)] == CLASSES.tolist()

    # A store keeps the arrays for a user's own process, and a model still gets their classes.
    store = bf.load(data, client="user", label="y").partition(tmp_path / "store")
    assert store.columns["y"].shape == y.shape[1:]
    assert cli("evaluate", run, store.path, "--json").json["accuracy"] == 1
    rebuilt = build_store(bf.load(store), tmp_path / "classes", None)
    assert labels_of(rebuilt) == labels_of(bf.Store(run / "data"))


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([[0, 1], None, [1, 0], [], [None, 1]], [1, 0]),
        ([[False, True], [True, False]], [1, 0]),
        ([[2.5], [], [0.5]], [2.5, 0.5]),
        ([["b"], [], ["a"]], ["b", "a"]),
    ],
)
def test_lists_that_hold_one_label(file, partition, labels, expected):
    store = partition(file(as_json_lines(labels), "a.jsonl"), client="user", label="y")
    assert labels_of(store) == expected
    assert store.manifest.skipped_rows.get("no label", 0) == len(labels) - len(expected)


@pytest.mark.parametrize("labels", [[[3], [1, 2], [2, 1]], [[0, 1], [0.3, 0.7]]])
def test_several_numbers_in_a_row_need_a_word_from_the_user(cli, file, tmp_path, labels):
    found = cli("train", file(as_json_lines(labels), "a.jsonl"), *TRAIN, "--out", tmp_path / "run")
    assert found.status == 2
    assert "a.jsonl, line 2: the label 'y' holds several values" in found.err
    assert "--task multilabel" in found.err


def test_sets_of_names_are_stored_alike_however_a_file_spells_them(file, partition):
    files = [
        file(as_json_lines(rows), f"{len(rows)}.jsonl") for rows in ([["a, b"]], [["b", "a"], []])
    ]
    store = partition(files, client="user", label="y")
    assert labels_of(store) == ['["a, b"]', '["a", "b"]', "[]"]
    assert list(store.columns["y"].summary.values) == ["a", "a, b", "b"]
    text = "user,y\nu,b|a\nu,\"a, b\"\nu,b;a;b\nu,\"['b', 'a']\"\n"
    store = partition(file(text), client="user", label="y", task="multilabel")
    assert labels_of(store) == ['["a", "b"]'] * 4


def test_lists_that_differ_in_form_between_files_are_refused(file, partition):
    def files(*labels):
        return [file(as_json_lines([y]), f"{y}.jsonl".replace("[", "")) for y in labels]

    with pytest.raises(bf.InputError, match="differ in form"):
        partition(files([0, 1, 0], [1, 1, 0]), client="user", label="y")
    with pytest.raises(bf.InputError, match="like a list of classes elsewhere"):
        partition(files([0, 1], [4, 7]), client="user", label="y", task="multilabel")


@pytest.mark.parametrize("cell", ["inf", "-Infinity", "1e999"])
def test_a_row_with_an_infinite_label_is_left_out_and_named(file, partition, caplog, cell):
    store = partition(file(f"user,y\na,1.5\na,{cell}\na,2\n"), client="user", label="y")
    assert labels_of(store) == [1.5, 2]
    assert "Left out 1 row with an infinite label" in caplog.text
    assert "line 3, is its first row with an infinite label" in caplog.text


def test_typed_infinities_are_left_out_too(partition):
    table = {"user": ["a"] * 3, "y": np.array([1, -np.inf, 2], np.float16)}
    assert labels_of(partition(table, client="user", label="y")) == [1, 2]
    unlabelled = partition(table, client="user")
    assert labels_of(partition(unlabelled, label="y")) == [1, 2]


def test_inf_among_words_is_a_class(file, partition):
    store = partition(file("user,y\na,healthy\na,inf\n"), client="user", label="y")
    assert labels_of(store) == ["healthy", "inf"]


def test_an_infinite_label_that_a_store_has_is_counted(file, partition, caplog):
    files = [file("user,y\na,1.5\n"), file("user,y\nb,inf\n")]
    partition(files, client="user", label="y")
    assert "label 'y' is infinite or missing, so that their clients cannot train: 1" in caplog.text


def test_a_users_process_gets_a_label_of_arrays_as_it_is(tmp_path):
    @bf.process(0)
    def total(state, data):
        return state, {"count": bf.analytics.count(data["y"])}

    data = bf.load({"user": [1, 2, 2], "y": np.eye(3)}, client="user", label="y")
    assert bf.run(total, data, out=tmp_path / "run").history[0]["count"] == 9
