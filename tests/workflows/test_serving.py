"""`ModelHandler`, and `predict` as a table and as a Beam job. All give the same rows."""

import collections
import datetime
import decimal
import json
import subprocess
import sys

import apache_beam as beam
import numpy as np
import pyarrow.parquet
import pytest
from apache_beam.ml.inference.base import KeyedModelHandler, RunInference
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to
from apache_beam.utils.timestamp import Timestamp

import beamfed as bf
from beamfed.data.ingest import steps
from beamfed.workflows import prediction_job
from tests.workflows.visits import train, write_csv

DIRECT = ["--runner=DirectRunner"]
Visit = collections.namedtuple("Visit", "id Age spent zone day y visit")


def shoppers(count, seed):
    rng = np.random.default_rng(seed)
    age, zone = rng.integers(18, 80, count), rng.choice(["7", "north", "south"], count)
    days = np.datetime64("2024-01-01") + rng.integers(0, 90, count)
    return {
        "id": [f"{n % 20:03}" for n in range(count)],
        "Age": age.tolist(),
        "spent": rng.normal(900, 500, count).round(2).tolist(),
        "zone": zone.tolist(),
        "day": days.astype(str).tolist(),
        "y": np.where((age > 45) ^ (zone == "north"), "yes", "no").tolist(),
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    data = bf.load(write_csv(folder / "d.csv", shoppers(300, 0)), client="id", label="y")
    return train(data, folder / "run", 2, bf.fedavg(bf.models.mlp([17])))


@pytest.fixture(scope="module")
def rows():
    table = shoppers(90, 1)
    found = [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
    for number, row in enumerate(found):
        row["visit"] = number
        if number % 3 == 0:
            row[list(table)[number // 3 % len(table)]] = None
    return found


def as_file(rows, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def infer(model, rows, **options):
    handler = bf.ModelHandler(model, **options)
    return [result.inference for result in handler.run_inference(rows, handler.load_model())]


@pytest.mark.slow
def test_a_pipeline_gives_the_rows_of_predict(run, rows, tmp_path):
    options = {"keep": ["visit"], "probabilities": True}
    expected = run.predict(as_file(rows, tmp_path / "d.jsonl"), **options).to_pylist()
    assert list(expected[0]) == [
        *("id", "visit", "prediction", "probability", "probability_no", "probability_yes")
    ]
    assert len({row["probability"] for row in expected}) > 80
    forms = (lambda **row: row | {"extra": {"a": [b"\xff"]}}, beam.Row, Visit)
    mixed = [forms[number % 3](**row) for number, row in enumerate(rows)]
    handler = bf.ModelHandler(run.path, **options)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        numbers = pipeline | beam.Create(range(len(rows)))
        plain = numbers | beam.Map(lambda n: mixed[n]) | "Plain" >> RunInference(handler)
        assert_that(plain | beam.Map(lambda r: r.inference), equal_to(expected), label="Rows")
        pairs = numbers | beam.Map(lambda n: (n, rows[n]))
        keyed = pairs | "Keyed" >> RunInference(KeyedModelHandler(handler))
        found = keyed | beam.MapTuple(lambda key, r: (key, (r.example, r.inference)))
        assert_that(found, equal_to(list(enumerate(zip(rows, expected, strict=True)))))


@pytest.mark.parametrize("suffix", ["npz", "onnx", "tflite"])
def test_an_exported_model_serves_too(suffix, run, rows, tmp_path):
    (model, _), data = run.export(tmp_path / f"m.{suffix}"), as_file(rows, tmp_path / "d.jsonl")
    found = infer(model, rows)
    assert found == bf.predict(model, data).to_pylist()
    expected = run.predict(data)["probability"].to_pylist()
    assert [row["probability"] for row in found] == pytest.approx(expected, abs=1e-5)


def test_no_row_has_a_say_in_another(run):
    usual = {"Age": 30, "spent": 1234.0, "zone": "7", "day": "2024-02-13"}
    noon = datetime.datetime(2024, 2, 13, 12)
    alike = [
        {"spent": "1234"},
        {"spent": "1.234,0"},
        {"spent": decimal.Decimal("1234.00")},
        {"spent": np.float32(1234)},
        {"zone": 7},
        {"zone": 7.0},
        {"day": "13/02/2024"},
        {"day": "02/13/2024"},
        {"day": noon.date()},
        {"day": noon.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=12)))},
        {"day": Timestamp.from_rfc3339("2024-02-13T00:00:00Z")},
    ]
    others = [{"spent": "1.234"}, {"spent": "1,5"}, {"spent": "NA"}, {"zone": "NA"}, {"day": noon}]
    rows = [usual | change for change in [{}, *alike, *others, {"Age": None}, {"id": 5}]]
    rows.append({name.upper(): cell for name, cell in usual.items()})
    handler = bf.ModelHandler(run)
    model = handler.load_model()
    alone = [handler.run_inference([row], model)[0].inference for row in rows]
    assert infer(run, rows) == alone
    assert infer(run, rows[::-1]) == alone[::-1]
    assert all(answer == alone[0] for answer in [*alone[: len(alike) + 1], alone[-1]])
    assert len({answer["probability"] for answer in alone[len(alike) : -2]}) == len(others) + 2


def test_arrays_may_be_lists_of_any_layout(tmp_path):
    run = train(bf.load("digits"), tmp_path / "run", 1, bf.fedavg(bf.models.linear()), cohort=2)
    (name,) = (encoding.column for encoding in run._stored.features.encodings)
    images = next(bf.load("digits").batches())[name][:3]
    rows = [{name: images[0]}, {name: images[1].tolist()}, {name: images[2].ravel().tolist()}]
    assert infer(run, rows) == run.predict({name: images}).to_pylist()


def test_mistakes_are_named(run, rows, caplog):
    with pytest.raises(bf.InputError, match="Cannot read the model"):
        bf.ModelHandler(f"{run.path}-2")
    with pytest.raises(bf.InputError, match="'lots' is not a number, .* column 'spent'"):
        infer(run, [*rows, rows[0] | {"spent": "lots"}])
    with pytest.raises(bf.InputError, match="'01/02/2024' is ambiguous"):
        infer(run, [rows[0] | {"day": day} for day in ("01/02/2024", "13/02/2024")])
    said = infer(run, [rows[0] | {"day": "01/02/2024"}], date_order="dmy")
    assert said == infer(run, [rows[0] | {"day": "2024-02-01"}])
    with pytest.raises(bf.InputError, match="none of the model's columns, which are: Age"):
        infer(run, [{"years": 3}])
    with pytest.raises(bf.InputError, match="not a tuple. For pairs"):
        infer(run, [(1, rows[0])])
    lacking = {name: cell for name, cell in rows[1].items() if name != "Age"}
    assert infer(run, [lacking] * 2) == infer(run, [rows[1] | {"Age": None}] * 2)
    assert caplog.text.count("Some rows have no Age") == 1


def test_the_handler_follows_a_new_model(run, rows, tmp_path):
    other, _ = run.export(tmp_path / "other.npz")
    handler = bf.ModelHandler(run)
    handler.update_model_path(other)
    (result,) = handler.run_inference(rows[:1], handler.load_model())
    assert (result.model_id, [result.inference]) == (other, infer(run, rows[:1]))


def test_a_job_writes_the_same_file(run, cli, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(prediction_job, "_WORK_IN_A_PIECE", 1)
    monkeypatch.setattr(steps, "CHUNK_BYTES", 5000)
    monkeypatch.setattr("beamfed.data.rows.BLOCK_BYTES", 4000)
    monkeypatch.setattr("beamfed.data.formats.delimited._SAMPLE_CHARACTERS", 300)
    monkeypatch.setattr(prediction_job, "CHUNK_BYTES", 15_000)
    shares, read = [], prediction_job._Steps.read
    monkeypatch.setattr(
        prediction_job._Steps, "read", lambda self, s: shares.append(s.of) or read(self, s)
    )
    (tmp_path / "new").mkdir()
    for number, count in enumerate([600, 1, 40]):
        table = shoppers(count, number) | {"visit": np.arange(count)}
        table["zone"][0] = "east"
        write_csv(tmp_path / "new" / f"{number}.csv", table)
    words = "predict", run.path, tmp_path / "new", "--keep", "visit", "--probabilities", "--out"
    assert cli(*words, tmp_path / "a.parquet").status == 0
    assert cli(*words, tmp_path / "b.parquet", *DIRECT).status == 0
    assert shares.count(1) == 1 < max(shares)  # The small files go together, and the large is cut.
    here, job = caplog.messages
    assert job == here and "ignores the cell: 3, such as 'east'" in job
    found = pyarrow.parquet.read_table(tmp_path / "b.parquet")
    assert found == pyarrow.parquet.read_table(tmp_path / "a.parquet")
    assert found["visit"].to_pylist() == [str(n) for count in (600, 1, 40) for n in range(count)]


def test_a_job_takes_rows_from_memory_and_names_a_bad_one(run):
    table = shoppers(30, 3)
    assert run.predict(table, beam_flags=DIRECT) == run.predict(table)
    table["spent"][20] = 1e300
    with pytest.raises(bf.InputError, match="row 21: 1e\\+300 in column 'spent' is too large"):
        run.predict(table, beam_flags=DIRECT)


@pytest.mark.slow
def test_predicting_in_process_imports_no_beam(run):
    program = (
        "import sys, beamfed as bf;"
        f"table = bf.open_run({run.path!r}).predict({shoppers(2, 0)!r});"
        "print(table.column_names, 'apache_beam' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "['id', 'prediction', 'probability'] False\n", done.stderr


def test_the_handler_keeps_the_round_and_the_client_that_were_chosen(rows, tmp_path):
    data = bf.load(write_csv(tmp_path / "d.csv", shoppers(300, 0)), client="id", label="y")
    run = train(data, tmp_path / "run", 2, bf.ditto(bf.models.linear()))
    file, found = as_file(rows, tmp_path / "rows.jsonl"), []
    for model in (run, run.at_round(1), run.as_client("007"), run.at_round(1).as_client("007")):
        found.append([answer["probability"] for answer in infer(model, rows)])
        assert found[-1] == pytest.approx(model.predict(file)["probability"].to_pylist())
    assert len(set(map(tuple, found))) == 4
