import numpy as np

import beamfed as bf
from pipelines import custom_process


def test_the_program_and_the_command_learn_the_same_bits(tmp_path, cli):
    custom_process.main(["--out", str(tmp_path / "a"), "--rounds", "12"])
    run = bf.open_run(tmp_path / "a")
    reference = f"{custom_process.__file__}:fedsgd"
    found = cli("run", reference, "digits", "--rounds", 12, "--out", tmp_path / "b", "--json").json
    assert found["state_sha256"] == run.state_sha256
    assert np.isclose(run.history[0]["loss"], np.log(10))
    rows = next(bf.load("digits").batches())
    guesses = (rows["image"].reshape(-1, 64) @ run.state).argmax(1)
    assert (guesses == rows["label"]).mean() > 0.8
