import json

import pytest

from pipelines import predict_in_pipeline
from tests.workflows.visits import train, visits


@pytest.mark.slow
def test_it_keeps_the_rows_that_predict_is_sure_of(tmp_path):
    run = train(visits(), tmp_path / "run", rounds=3)
    rows = [{"visit": n, "x": x} for n, x in enumerate([-9, -0.01, None, 0.01, 8.5])]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, rows)))
    predict_in_pipeline.main([run.path, f"{tmp_path}/new.jsonl", "--out", f"{tmp_path}/sure.jsonl"])

    sure = list(map(json.loads, (tmp_path / "sure.jsonl").read_text().splitlines()))
    answers = run.predict(tmp_path / "new.jsonl").to_pylist()
    assert sure == [rows[0] | answers[0], rows[4] | answers[4]]
    assert [row["prediction"] for row in sure] == ["no", "yes"]
