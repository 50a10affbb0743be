import json
import random

import fastavro
import pytest

import beamfed as bf
from pipelines import train_in_pipeline

KINDS = {"user": "string", "age": ["null", "double"], "city": "string", "bought": ["null", "long"]}
SCHEMA = {"type": "record", "name": "Visit"}
SCHEMA["fields"] = [{"name": name, "type": kind} for name, kind in KINDS.items()]


def write_avro(folder, order):
    """The same rows for each `order`, shuffled and cut into files in another way."""
    draw = random.Random(0)
    ages = [draw.uniform(18, 80) for _ in range(120)]
    rows = [
        {
            "user": f"u{n % 15}",
            "age": age if n % 11 else None,
            "city": draw.choice(["Oslo", "Köln"]),
            "bought": int(age > 50) if n % 17 else None,
        }
        for n, age in enumerate(ages)
    ]
    random.Random(order).shuffle(rows)
    folder.mkdir()
    for part in range(order):
        with (folder / f"{part}.avro").open("wb") as stream:
            fastavro.writer(stream, SCHEMA, rows[part::order])
    return f"{folder}/*.avro"


def check_equal_to_train(out, store, rounds):
    """The pipeline's run and its file of metrics, against `bf.train` on this store."""
    algorithm = bf.fedadam(bf.models.mlp())
    expected = bf.train(algorithm, bf.Store(store), rounds=rounds, out=out / "driven")
    assert bf.open_run(out / "run").state_sha256 == expected.state_sha256
    written = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    rows = sorted(({**row, "seconds": 0} for row in written), key=lambda row: row["round"])
    assert rows == [{**row, "seconds": 0} for row in expected.history]
    assert (out / "run/model.npz").exists()


@pytest.mark.slow
def test_any_order_of_the_rows_gives_the_hash_of_train(tmp_path):
    for order in (1, 3):
        rows, out = write_avro(tmp_path / f"rows{order}", order), tmp_path / str(order)
        train_in_pipeline.main([rows, "--out", str(out), "--rounds", "2"])
        check_equal_to_train(out, tmp_path / "1/store", rounds=2)
