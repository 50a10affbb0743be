"""A trained run predicts the same in LiteRT, onnxruntime and our interpreter."""

import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import beamfed as bf
from beamfed.errors import InputError
from tests.interop.tflite.oracle import run_litert

PIPELINE = Path(__file__).parents[3] / "pipelines/finetune_tflite.py"


def check_exports(run, inputs, folder, cli):
    saved = run.saved_model()
    arrays = [inputs[name] for name in saved.inputs]
    (expected,) = saved.frozen()(*arrays)
    paths = {suffix: folder / f"model.{suffix}" for suffix in ("tflite", "onnx", "npz")}
    for path in paths.values():
        assert cli("export", run.path, path, "--json").json["files"][0] == str(path)
    session = onnxruntime.InferenceSession(paths["onnx"])
    for (found,) in (
        run_litert(paths["tflite"], *arrays),
        session.run(None, dict(zip(saved.inputs, arrays, strict=True))),
        *(bf.lite.Interpreter(p).run(*arrays) for p in (paths["tflite"], paths["npz"], run.path)),
    ):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5, strict=True)
    return expected


@pytest.mark.parametrize("model", ["linear", "mlp", "cnn"])
def test_image_classifiers(model, tmp_path, cli):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, 120)
    images = rng.integers(0, 60, (120, 8, 8), np.uint8)
    images[np.arange(120), 3 * labels] = 255
    np.savez(tmp_path / "bars.npz", image=images, label=labels, who=np.arange(120) % 3)
    data = bf.load(tmp_path / "bars.npz", client="who", label="label")
    algorithm = bf.fedavg(getattr(bf.models, model)(), client=bf.sgd(0.1))
    run = bf.train(algorithm, data, rounds=3, eval_every=0, out=tmp_path / "run")
    probabilities = check_exports(run, {"image": images}, tmp_path, cli)
    np.testing.assert_allclose(probabilities.sum(1), 1, rtol=1e-5)
    assert np.mean(probabilities.argmax(1) == labels) > 0.9


def test_a_table_with_categories_and_missing_values(tmp_path, cli):
    rng = np.random.default_rng(0)
    ages, towns = rng.uniform(20, 80, 90).round(), rng.integers(0, 3, 90)
    ages[::7] = np.nan
    costs = 500 + 10 * np.nan_to_num(ages, nan=50) + 200 * (towns == 1)
    rows = [
        f"{row % 3},{'' if np.isnan(age) else age},{['Aix', 'Bonn', 'Cork'][town]},{cost}"
        for row, (age, town, cost) in enumerate(zip(ages, towns, costs, strict=True))
    ]
    (tmp_path / "visits.csv").write_text("\n".join(["site,age,town,cost", *rows]))
    data = bf.load(tmp_path / "visits.csv", client="site", label="cost", task="regression")
    algorithm = bf.fedavg(bf.models.linear(), client=bf.sgd(0.3), epochs=10)
    run = bf.train(algorithm, data, rounds=3, eval_every=0, out=tmp_path / "run")

    _, town = run.saved_model().metadata["features"]["columns"]
    positions = np.array([town["values"].index(row.split(",")[2]) for row in rows], np.int32)
    positions[0] = -1  # a town that training never saw
    inputs = {"numbers": ages[:, None].astype(np.float32), "town": positions}
    predictions = check_exports(run, inputs, tmp_path, cli)
    assert np.abs(predictions - costs)[1:].mean() < 15
    with pytest.raises(InputError, match="standardizes its own input"):
        bf.import_model(tmp_path / "model.tflite")


@pytest.mark.slow
def test_the_pipeline_fine_tunes_a_tflite_model(test_data, tmp_path, capsys):
    mnist = np.load(test_data / "mnist/test.npz")
    image, label = mnist["image"][:300], mnist["label"][:300]
    data = tmp_path / "few.npz"
    np.savez(data, image=image, label=label, writer=np.arange(300) % 3)
    model = test_data / "tflite/conv_fc_mnist.tflite"
    arguments = [model, data, data, "--out", tmp_path / "run", "--rounds", 8, "--cohort", 3]
    runpy.run_path(PIPELINE)["main"](list(map(str, arguments)))

    (before,) = run_litert(model, image[..., None] / np.float32(255))
    (after,) = run_litert(tmp_path / "run/tuned.tflite", image)
    old_loss, new_loss = (-np.log(p[np.arange(300), label]).mean() for p in (before, after))
    assert new_loss < 0.8 * old_loss
    assert f"accuracy {np.mean(after.argmax(1) == label):.4f}" in capsys.readouterr().out
