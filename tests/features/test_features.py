"""Columns as model input, with no pipeline: the ops compute at once on arrays."""

import datetime
import hashlib
import json

import numpy as np
import pyarrow as pa
import pytest

import beamfed as bf
from beamfed.backends.batching import batch_function
from beamfed.data.ingest.summary import merge, summarize
from beamfed.data.settings import Settings
from beamfed.data.store import Column
from beamfed.features.fitted import Declared, Features, fit_features
from beamfed.graph import tracing
from beamfed.learning.task import Task
from beamfed.protos.store_pb2 import ColumnSummary
from beamfed.records.tensors import STRING


def cells(values):
    array = np.asarray(values)
    return array.astype(object) if array.dtype.kind == "U" else array


def columns_of(table):
    found = {}
    for name, values in table.items():
        array = cells(values)
        is_text = array.dtype == object
        facts = name, STRING if is_text else array.dtype, array.shape[1:], name == "day"
        bare = Column(*facts, ColumnSummary())
        summary = summarize(bare, pa.array(array) if is_text else array)
        found[name] = Column(*facts, merge(bare, [(array.size, summary)]))
    return found


def fit(table, label="y", task=None, kinds=(), **options):
    settings = Settings(label=label, task=task, columns=dict(kinds))
    features = fit_features(columns_of(table), settings, **options)
    assert Features.from_json(json.loads(json.dumps(features.to_json()))) == features
    return features


def encoded(features, **rows):
    with np.errstate(all="ignore"):
        return features.encode(features.inputs({name: cells(v) for name, v in rows.items()}))


def bucket(word, buckets):
    digest = hashlib.blake2b(word.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") % buckets


Y = [0, 1, 0, 1]


def test_numbers_are_standardized_and_gaps_get_the_mean():
    a = np.array([1.0, np.nan, 4.0, 10.0])
    features = fit({"a": a, "same": [7, 7, 7, 7], "y": Y})
    x = encoded(features, a=[1.0, np.nan, np.inf, 50.0], same=[7, 7, 7, 1e9])
    expected = (np.array([1, 5, 5, 50]) - np.nanmean(a)) / np.nanstd(a)
    np.testing.assert_allclose(x, np.c_[expected, np.zeros(4)], atol=1e-6)
    assert x.dtype == np.float32


@pytest.mark.parametrize("values", [1.7e9 + np.arange(4.0), 1e60 * np.arange(4.0)])
def test_numbers_beyond_float32_keep_their_differences(values):
    x = encoded(fit({"a": values, "y": Y}), a=values)
    np.testing.assert_allclose(x[:, 0], (values - values.mean()) / values.std(), rtol=1e-5)


def test_a_date_is_a_number_and_is_described_in_days():
    days = datetime.datetime(2024, 3, 1, tzinfo=datetime.UTC).timestamp() + 86_400 * np.r_[-2, 2]
    features = fit({"day": days, "y": [0, 1]})
    assert features.describe()[0] == ("day", "date, mean 2024-03-01, deviation 2 days")
    np.testing.assert_allclose(encoded(features, day=days)[:, 0], [-1, 1], atol=1e-3)


def test_categories_are_one_hot_and_an_unseen_one_is_zeros():
    features = fit({"c": ["red", "blue", "", "red"], "y": Y})
    x = encoded(features, c=["blue", "red", "", "green"])
    np.testing.assert_array_equal(x, [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]])


def test_numbers_in_a_store_may_be_called_categories():
    features = fit({"c": [10, 2, 2, 30], "y": Y}, kinds={"c": "category"})
    np.testing.assert_array_equal(encoded(features, c=[10.0, np.nan]), [[0, 1, 0], [0, 0, 0]])


def test_very_many_categories_are_hashed():
    features = fit({"c": [f"id{i}" for i in range(2000)], "y": Y * 500})
    np.testing.assert_array_equal(encoded(features, c=["new"]), np.eye(1024)[[bucket("new", 1024)]])


def test_free_text_is_a_bag_of_words():
    features = fit({"t": [f"this is line {i}" for i in range(4)], "y": Y})
    x = encoded(features, t=["To be, or not to BE", "", "東京"])
    expected = np.zeros((3, 4096))
    for row, words in ((0, ["to", "be", "or", "not", "to", "be"]), (2, "東京")):
        np.add.at(expected[row], [bucket(word, 4096) for word in words], 1)
        expected[row] /= np.linalg.norm(expected[row])
    np.testing.assert_allclose(x, expected, atol=1e-7)


def test_a_few_long_names_are_categories_unless_the_user_says_text():
    table = {"t": ["United States of America", "Isle of Man"] * 20, "y": Y * 10}
    assert fit(table).encodings[0].kind == "category"
    assert fit(table, kinds={"t": "text"}).encodings[0].kind == "text"


def test_characters_end_at_the_last_step():
    features = fit({"t": ["a", "b", "c", "d"], "y": Y}, kinds={"t": "characters"})
    x = encoded(features, t=["hi", "x" * 100 + "!"])
    assert x.sum((1, 2)).tolist() == [2, 80]
    assert (x[:, -1].argmax(1) + 1).tolist() == [ord("i"), ord("!")]


def test_bytes_are_divided_by_255_and_scaled_arrays_left_alone():
    image = np.arange(16, dtype=np.uint8).reshape(4, 2, 2)
    table = {"image": image, "wide": image.astype(np.int64) % 3, "small": image[:, 0, 0]}
    x = encoded(fit({**table, "y": Y}), **table)
    small = (table["small"] - 6.0) / table["small"].std()
    flat = image.reshape(4, 4)
    np.testing.assert_allclose(x, np.c_[small, flat / 255, flat % 3], rtol=1e-6)


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (["no", "yes"] * 100, None, ("no", "yes")),
        ([True, False] * 100, None, ("0", "1")),
        ([-1, 1] * 100, None, ("-1", "1")),
        ([1, 2, 10, 2] * 50, None, ("1", "2", "10")),
        ([0, 1, 3, 0] * 50, None, ("0", "1", "2", "3")),
        ([0.5, 1.5] * 100, None, None),
        ([0.5, 1.5] * 100, "classification", ("0.5", "1.5")),
        (list(range(18, 68)) * 4, None, None),
        ([1, 2] * 100, "regression", None),
    ],
)
def test_the_task_is_guessed_unless_it_is_given(labels, task, expected):
    objective = fit({"a": np.arange(200.0), "y": labels}, task=task).objective
    assert objective.kind == ("classification" if expected else "regression")
    assert getattr(objective, "classes", None) == expected


def test_images_may_have_many_classes():
    features = fit({"image": np.zeros((124, 4)), "y": list(range(62)) * 2})
    assert features.objective.outputs == 62


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"a": Y}, {"label": None}, "Name the column to predict with `label`"),
        ({"y": Y}, {}, "No column is left"),
        ({"a": Y, "y": [3] * 4}, {}, "is 3 in every row"),
        ({"a": Y, "y": np.eye(4)}, {}, "holds lists, but this task needs one class"),
        ({"a": Y, "y": list("abab")}, {"task": "regression"}, "Regression needs numbers"),
        ({"a": Y, "y": Y}, {"kinds": {"a": "text"}}, "again with `columns={'a': 'text'}`"),
        ({"a": Y, "y": [0, 1, 2, 2]}, {"declared": Declared([0, 1])}, "lacks values .*: 2"),
        ({"a": Y, "y": Y}, {"declared": Declared(["a", "b"])}, "holds numbers"),
        ({"a": Y, "y": Y}, {"public": False}, "`labels=.A, B.`"),
        (
            {"a": list("abcd"), "b": list("abcd")},
            {"label": None, "model": bf.models.lstm()},
            "Name the one text column",
        ),
    ],
)
def test_what_cannot_be_decided_is_refused(table, options, message):
    with pytest.raises(bf.InputError, match=message):
        fit(table, **options)


def test_private_features_are_the_same_whatever_the_rows():
    one = {"a": [1, 2, 3, 4], "c": list("xyxy"), "v": np.ones((4, 2), int), "y": list("nnyy")}
    other = {
        "a": [1e6, np.nan, 0.5],
        "c": ["a secret of many words", "and one more of them", ""],
        "v": np.full((3, 2), np.nan),
        "y": ["n", "secret", "n"],
    }
    declared = Declared(["n", "y"], {"a": (2, 4)})
    features, same = (fit(table, public=False, declared=declared) for table in (one, other))
    assert features.to_json() == same.to_json()
    assert (features.describe(), features.data_type) == (same.describe(), same.data_type)
    x = encoded(features, **{name: other[name] for name in "acv"})
    np.testing.assert_allclose(x[:, 0], [(1e6 - 2) / 4, 0, -1.5 / 4])
    assert np.isfinite(x).all()


def test_a_later_run_may_not_bring_new_classes():
    features = fit({"a": Y, "y": list("abab")})
    features.for_training_on(columns_of({"y": ["a"]}))
    with pytest.raises(bf.InputError, match="did not: c"):
        features.for_training_on(columns_of({"y": ["a", "c"]}))


def test_a_wide_table_is_described_briefly():
    features = fit({**{f"p{i}": [0, 1, 2, i] for i in range(100)}, "y": Y})
    assert features.describe()[:-1] == [("p0 to p99", "100 numbers, standardized")]


def traced_loss(table):
    features = fit(table)
    task = Task.build(bf.models.linear(), features)
    weights = tracing.type_of(task.model.weights)
    return tracing.trace(lambda w, rows: task.loss(w, rows.stack(), 0)[0], weights, task.data_type)


def test_an_image_with_class_numbers_takes_no_lookup_and_no_check():
    traced = traced_loss({"image": np.zeros((20, 4, 4), np.uint8), "y": list(range(10)) * 2})
    assert not {op.type for op in traced.function.walk()} & {"Check", "Equal", "SelectV2"}


def test_a_table_of_numbers_and_words_can_be_batched_across_clients():
    table = {"a": [1.0, 2, np.nan, 4], "c": list("xyzx"), "y": list("nyny")}
    function = traced_loss(table).function
    weights = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32), np.ones(2, "f4")
    columns = [cells(values).reshape(2, 2) for values in table.values()]
    batched = batch_function(function, [False, False, True, True, True])
    (together,) = batched(np.int32(2), *weights, *(column.T for column in columns))
    alone = [function(*weights, *(column[i] for column in columns))[0] for i in range(2)]
    np.testing.assert_allclose(together, alone, rtol=1e-6)


def test_packed_rows_give_the_same_input_whatever_the_columns_are_called():
    table = {"numbers": cells([1.0, 2, 3, 5]), "c": cells(list("xyzx")), "b": cells(Y), "y": Y}
    features = fit(table)
    packed = features.packed(table)
    assert list(packed) == ["numbers_", "c", "y"]
    np.testing.assert_array_equal(encoded(features, **packed), encoded(features, **table))
