import json

import numpy as np

from pipelines import round_in_pipeline


def test_chained_rounds_are_gradient_descent_on_the_pooled_rows(tmp_path):
    rng = np.random.default_rng(0)
    sensors, x = rng.integers(0, 4, 30), rng.uniform(-1, 1, 30)
    y = 3 * x - 1 + rng.normal(0, 0.1, 30)
    rows = (f"s{s},{a},{b}" for s, a, b in zip(sensors, x, y, strict=True))
    (tmp_path / "in.csv").write_text("\n".join(["sensor,x,y", *rows]))
    round_in_pipeline.main([f"{tmp_path}/in.csv", "--out", f"{tmp_path}/fit.json", "--rounds", "2"])

    design, line = np.stack([x, np.ones(30)], 1), np.zeros(2)
    for _ in range(2):
        line -= 0.4 * 2 * design.T @ (design @ line - y) / 30
    fit = json.loads((tmp_path / "fit.json").read_text())
    np.testing.assert_allclose([fit["slope"], fit["intercept"]], line, rtol=1e-5)
