import numpy as np
import pytest

import beamfed as bf
from pipelines import recommender
from tests.features.test_several_labels import write_jsonl


@pytest.mark.slow
def test_it_finds_the_genre_of_a_new_user(tmp_path):
    rng, users = np.random.default_rng(0), np.repeat(np.arange(60), 10)
    # Each user keeps to one genre of ten items.
    seen = [(user % 6 * 10 + rng.permutation(10)[: rng.integers(2, 7)]).tolist() for user in users]
    table = {"user": users, "history": [s[:-1] for s in seen], "next": [s[-1] for s in seen]}
    data, out = write_jsonl(tmp_path / "views.jsonl", table), tmp_path / "run"
    recommender.main([str(data), "--items", "60", "--out", str(out), "--rounds", "15"])
    run = bf.open_run(out)
    assert run.history[-1]["test/hit_at_10"] > 0.8  # Guessing gives 0.17.
    items = run.weights["items"]
    scores = np.array([items[history].mean(0) for history in table["history"]]) @ items.T
    ahead = scores - scores[np.arange(len(users)), table["next"]][:, None]
    assert run.evaluate(data)["loss"] == pytest.approx(np.logaddexp(0, ahead).mean(), rel=1e-4)
