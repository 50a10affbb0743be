import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import fastavro
import pytest

import beamfed as bf
from beamfed.beam_yaml import Train
from tests.pipelines.test_train_in_pipeline import write_avro
from tests.workflows.visits import visits

pytestmark = pytest.mark.slow

EXAMPLE = Path(__file__).parents[2] / "pipelines/beam_yaml.yaml"


def test_beams_yaml_runner_gives_the_hash_of_train(tmp_path):
    write_avro(tmp_path / "visits", 2)
    main = [sys.executable, "-m", "apache_beam.yaml.main", f"--yaml_pipeline_file={EXAMPLE}"]
    subprocess.run([*main, "--runner=FnApiRunner"], cwd=tmp_path, check=True)
    algorithm, store = bf.fedadam(bf.models.linear()), bf.Store(tmp_path / "stores/visits")
    expected = bf.train(algorithm, store, rounds=3, cohort=6, out=tmp_path / "driven")
    assert bf.open_run(tmp_path / "runs/visits").state_sha256 == expected.state_sha256
    rows = (
        row for path in tmp_path.glob("metrics.avro*") for row in fastavro.reader(path.open("rb"))
    )
    found = {(row["round"], row["name"]): row["value"] for row in rows}
    assert found[3, "test/loss"] == pytest.approx(expected.history[-1]["test/loss"])


@pytest.mark.parametrize("is_key", [True, False])
def test_the_test_data_is_a_path_or_a_second_input(is_key, tmp_path):
    table = visits(range(4))
    data, test = (
        bf.load(table | {"y": y}, client="id", label="y").partition(tmp_path / name).path
        for name, y in {"data": table["y"], "test": ["no"] * 24}.items()
    )
    keys = {"out": str(tmp_path / "run"), "model": "linear", "rounds": 1}
    with beam.Pipeline("FnApiRunner") as pipeline:
        stores = pipeline | "Data" >> beam.Create([data])
        if is_key:
            stores | Train(**keys, test=test)
        else:  # as Beam YAML passes several inputs
            {"data": stores, "test": pipeline | "Test" >> beam.Create([test])} | Train(**keys)
    assert bf.open_run(tmp_path / "run").history[-1]["test/baseline_accuracy"] == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"cohrot": 5}, "Did you mean cohort"),
        ({"label": "y"}, "WriteToStore says how the rows are read"),
        ({"rounds": "many"}, "not a valid integer"),
        ({"batch_size": -1}, "--batch-size must be"),
    ],
)
def test_a_wrong_key_is_named(keys, message):
    with pytest.raises(bf.InputError, match=message):
        Train(out="run", **keys)
