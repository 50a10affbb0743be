"""One hostile client joins random tables. With the noise off, nothing changes for the others."""

import csv
import json

import numpy as np
import pyarrow as pa
import pytest

import beamfed as bf
from beamfed.data.dataset import build_store, read_by_rule
from beamfed.features.estimates import Estimator
from beamfed.graph.registry import register_op
from beamfed.graph.scope import current_scope
from beamfed.privacy import answers

pytestmark = pytest.mark.slow

CLIENTS = 60
ODD_CELLS = [
    "1,5",
    "13/01/2024",
    "",
    "none",
    "12 kg",
    "1e999",
    "-",
    "1.250,5",
    "true story, honest",
]
ODD_IDS = ["0", "u007", "\N{SNOWMAN}", "9" * 40]
UPDATES = {}


def _record(x):
    UPDATES.setdefault(current_scope().client, []).append(np.array(x))
    return x


_RECORD = register_op("RecordUpdate", "x -> y", type_rule=lambda x: x, kernel=_record, scoped=True)


def recorded(update):
    return bf.map_structure(_RECORD, update)


def honest_rows(rng):
    sizes = rng.integers(1, 5, CLIENTS)
    return [
        {
            "user": f"u{client}",
            "price": f"{rng.integers(1, 3)},{rng.integers(100, 999)}",
            "size": int(rng.integers(0, 9)),
            "share": round(float(rng.normal()), 3),
            "day": f"2024-0{rng.integers(1, 9)}-1{rng.integers(9)}",
            "town": str(rng.choice(["Ely", "Rye"])),
            "label": int(rng.integers(2)),
        }
        for client, size in enumerate(sizes)
        for _ in range(size)
    ]


def hostile_rows(rng, has_keys):
    user = str(rng.choice(ODD_IDS))
    rows = []
    for _ in range(rng.choice([30, 3000])):
        row = {name: str(rng.choice(ODD_CELLS)) for name in ("price", "size", "share", "day")}
        row |= {"user": user, "town": "Secret", "label": str(rng.choice(["1", "maybe", "2.5"]))}
        rows.append({"a secret": 1, "Town": 2, **row} if has_keys else row)
    return [*rows, {**rows[0], "user": ""}]


def worlds(seed, folder):
    """The data without the hostile client, and with it."""
    rng, suffix = np.random.default_rng(seed), ("csv", "jsonl")[seed % 2]
    honest, hostile = honest_rows(rng), hostile_rows(rng, suffix == "jsonl")
    at = int(rng.choice([0, len(honest) // 2]))
    for name, rows in (("without", honest), ("with", [*honest[:at], *hostile, *honest[at:]])):
        with open(path := folder / f"{name}.{suffix}", "w", newline="") as stream:
            if suffix == "jsonl":
                stream.writelines(json.dumps(row) + "\n" for row in rows)
            else:
                table = csv.DictWriter(stream, honest[0])
                table.writeheader()
                table.writerows(rows)
        yield path


def trained(path, label, **privacy):
    """Each honest client's update, and the description of the exported model's features."""
    UPDATES.clear()
    run = bf.train(
        bf.fedavg(bf.models.linear(), aggregators=[recorded], batch_size=2),
        bf.load(path, client="user", label=label),
        privacy=bf.Privacy(noise_multiplier=0, **privacy),
        cohort=CLIENTS + ("with." in path.name),
        rounds=1,
        eval_every=0,
        out=path.with_suffix(".run"),
    )
    updates = [np.concatenate(UPDATES[f"u{n}"], None).tolist() for n in range(CLIENTS)]
    return updates, run.saved_model().metadata


@pytest.fixture
def fixed_scales(monkeypatch):
    """The first run's estimates of scales serve the second. Kinds and names are found anew."""
    fill, scales = Estimator.fill, {}

    def fill_with_the_first(estimator, estimates):
        fill(estimator, estimates)
        for estimate in estimates:
            estimate.scale = scales.setdefault(estimate.column.name, estimate.scale)

    monkeypatch.setattr(Estimator, "fill", fill_with_the_first)


@pytest.mark.parametrize("seed", range(4))
def test_in_training(seed, tmp_path, fixed_scales):
    label = ("label", "share")[seed // 2]
    (updates, features), hostile = (trained(path, label) for path in worlds(seed, tmp_path))
    assert hostile == (updates, features)
    assert all(any(update) for update in updates)
    kinds = {column["column"]: column["kind"] for column in features["features"]["columns"]}
    assert (kinds["price"], kinds["day"], kinds["town"]) == ("number", "number", "category")


def inputs_of(rows, folder, **settings):
    if isinstance(rows, list):
        (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = bf.load(path if isinstance(rows, list) else rows, client="user", label="y", **settings)
    usual = {"privacy": bf.Privacy(noise_multiplier=0), "labels": [0, 1], "eval_every": 0}
    run = bf.train(bf.fedavg(bf.models.linear()), data, rounds=1, out=folder / "run", **usual)
    return [column["column"] for column in run.saved_model().metadata["features"]["columns"]]


def test_one_client_neither_adds_a_field_to_an_object_nor_undoes_its_exclusion(tmp_path):
    rows = [{"user": n, "a": {"x": n % 3}, "b": n % 5, "y": n % 2} for n in range(20)]
    with pytest.raises(bf.InputError, match=r"as a\.FIELD"):
        inputs_of([*rows, {"user": 99, "a": {"secret": 1}, "y": 0}], tmp_path, features=["a"])
    assert inputs_of([*rows, {"user": 99, "a": 1, "y": 0}], tmp_path, exclude=["a"]) == ["b"]


@pytest.mark.parametrize("array", [[1, -2.5e-7], [[1, 2], [3, 4]]])
def test_one_client_does_not_turn_the_others_arrays_into_text(array, tmp_path):
    rows = [{"user": n, "x": array, "y": n % 2} for n in range(20)]
    with pytest.raises(bf.InputError, match="every row needs one of the same shape"):
        inputs_of([*rows, {"user": 99, "x": 1, "y": 0}], tmp_path)


def test_an_odd_value_in_json_respells_no_other_id_or_name(tmp_path):
    rows = [{"user": 1.0, "flag": True}, {"user": 2.0, "flag": False}, {"user": "a", "flag": "b"}]
    (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = bf.load(path, client="user", columns={"flag": "category"})
    found = data.partition(tmp_path / "store").read(range(3), ["flag"])
    flags = dict(zip(found.ids, found.columns["flag"], strict=True))
    assert flags == {"1": "true", "2": "false", "a": "b"}


def test_private_metrics_refuse_a_row_with_no_array_before_they_charge(tmp_path):
    rows = [{"user": n, "x": [n, 1], "y": n % 2} for n in range(20)]
    inputs_of(rows, tmp_path)
    odd = bf.load({"user": [1, 2], "x": [[1, 2], 3], "y": [0, 1]}, client="user")
    budget = bf.budget(tmp_path / "b", epsilon=1).path
    with pytest.raises(bf.InputError, match=r"numbers of shape \[2\] in every row"):
        bf.open_run(tmp_path / "run").evaluate(odd, epsilon=1, budget=budget)
    assert not bf.open_budget(budget).uses


def test_one_gap_does_not_change_the_scale_of_the_others_bytes(tmp_path):
    x = pa.array([[200, 1]] * 19 + [None], pa.list_(pa.uint8()))
    with pytest.raises(bf.InputError, match="holds bytes, but some rows have gaps"):
        inputs_of(pa.table({"user": range(20), "x": x, "y": [0, 1] * 10}), tmp_path)


def test_reading_by_inference_as_release_1_did_fails_this(tmp_path):
    without, hostile = (
        trained(path, "label", public_statistics=True) for path in worlds(0, tmp_path)
    )
    assert without[0] != hostile[0] and without[1] != hostile[1]


QUESTIONS = [
    *(
        (statistic, "price", {"range": (0, 3000)})
        for statistic in ("sum", "mean", "variance", "quantiles")
    ),
    ("deviation", "share", {"range": (-3, 3), "by": "town", "max_groups": 2}),
    ("count", "size", {"by": "town", "max_groups": 2}),
    ("histogram", "size", {"range": (0, 8)}),
    ("histogram", "day", {"range": (1.70e9, 1.73e9)}),
    ("histogram", "town", {}),
    ("heavy-hitters", "size", {}),
]


@pytest.mark.parametrize("seed", range(2))
def test_in_each_statistic(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(answers, "safe_noise", lambda x, deviation: np.asarray(x, np.float64))
    without, hostile = (
        bf.load(build_store(read_by_rule(bf.load(path, client="user")), f"{path}.store", None))
        for path in worlds(seed, tmp_path)
    )
    for statistic, column, settings in QUESTIONS[seed::2]:
        one, other = (
            bf.analyze(statistic, data, column, epsilon=100, max_per_client=4, **settings)
            for data in (without, hostile)
        )
        assert one.result and one.result == pytest.approx(other.result), statistic
        assert (one.edges, one.privacy, one.notes) == (other.edges, other.privacy, other.notes)
    statistic = ("count", "distinct")[seed]
    one, other = (
        bf.analyze(statistic, data, "price", epsilon=100, max_per_client=4).result
        for data in (without, hostile)
    )
    assert one > CLIENTS and other - one == 4  # the hostile client's own values
