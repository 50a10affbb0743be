"""Data sets that other people made partition as they are."""

import csv
import json

import numpy as np

from tests.data.tables import contents, read


def test_mnist_by_writer(test_data, partition):
    store = partition(test_data / "mnist/test.npz", client="writer", label="label")
    assert (store.clients, store.examples) == (297, 10_000)
    with np.load(test_data / "mnist/test.npz") as saved:
        images, writers = saved["image"], saved["writer"]
    for writer, rows in store.read(range(297)):
        np.testing.assert_array_equal(rows["image"], images[writers == int(writer)], strict=True)


def test_heart_disease_by_hospital(test_data, partition):
    store = partition(test_data / "heart", client_per_file=True, label="c13")
    assert store.sizes(range(4)) == [303, 294, 123, 200]
    for hospital, columns in store.read(range(4)):
        expected = np.genfromtxt(test_data / f"heart/{hospital}.data", delimiter=",")
        np.testing.assert_array_equal(np.stack(list(columns.values()), axis=1), expected)


def test_shakespeare_by_character(test_data, partition):
    expected = {}
    for path in sorted(test_data.glob("shakespeare/*.csv")):
        for row in csv.DictReader(path.read_text().splitlines()):
            expected.setdefault(row["character"].strip(), []).append(row["dialogue"].strip())
    store = partition(test_data / "shakespeare/*.csv", client="character")
    assert {c: [row["dialogue"] for row in rows] for c, rows in contents(store).items()} == expected


def test_leaf(test_data, partition):
    for path in test_data.glob("leaf/*.json"):
        store, users = partition(path), json.loads(path.read_text())["user_data"]
        clients = store.read(range(store.clients))
        assert {u: {n: v.tolist() for n, v in rows.items()} for u, rows in clients} == users
        assert store.manifest.label == "y"


def test_tfrecords(test_data, partition):
    mnist = partition(test_data / "tfrecord/mnist.tfrecord", split_into=10)
    assert (mnist.examples, mnist.columns["image_floats"].shape) == (1000, (784,))
    penguins = partition(test_data / "tfrecord/penguins.tfrecord.gz", client="species")
    assert (penguins.clients, penguins.examples) == (3, 234)


def test_ragged_and_unset_features_equal_their_csv(test_data):
    from_csv = read(test_data / "tfrecord/toy.csv")
    for name in ("Cat_set_1", "Cat_set_2"):
        from_csv[name] = [words.lower() for words in from_csv[name]]
    assert read(test_data / "tfrecord/toy.tfe-*") == from_csv
