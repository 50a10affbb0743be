"""From folders of pictures and sound to predictions."""

import io
import json

import numpy as np
import pyarrow.csv
import pytest
from PIL import Image

import beamfed as bf
from tests.data.media.samples import LAYOUT, clip, picture, write
from tests.workflows.test_serving import infer

pytestmark = pytest.mark.slow


def bars(count, seed, side=8):
    """A bright row or a bright column, in noise."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        pixels = rng.integers(0, 90, (side, side), np.uint8)
        pixels[side // 4 : side // 2] = 250
        label = ("across", "down")[number % 2]
        yield f"{label}/{number}.png", picture(pixels.T if number % 2 else pixels)


@pytest.fixture(scope="module")
def photos(tmp_path_factory, command):
    folder = tmp_path_factory.mktemp("media")
    write(folder / "train", {f"u{u}/{name}": png for u in range(6) for name, png in bars(10, u)})
    write(folder / "new", dict(bars(6, 9, side=20)))
    flags = "--path", "{client}/{label}/*.png", "--test", "new", "--rounds", 6, "--out", "run"
    trained = command("train", "train", *flags, "--json", cwd=folder)
    assert trained.json["history"][-1]["test/accuracy"] == 1
    assert "resized to the earlier data's 8 by 8: 6" in trained.err
    return folder


def test_evaluate_and_predict_know_the_layout_of_training(photos, cli, tmp_path):
    found = cli("evaluate", photos / "run", photos / "train", "--json").json
    assert (found["accuracy"], found["clients"], found["examples"]) == (1, 6, 60)
    assert cli("predict", photos / "run", photos / "train", "--out", tmp_path / "a.csv").status == 0
    rows = pyarrow.csv.read_csv(tmp_path / "a.csv").to_pylist()
    assert len(rows) == 60 and list(rows[0]) == ["client", "file", "prediction", "probability"]
    assert all(f"/train/{row['client']}/{row['prediction']}/" in row["file"] for row in rows)


def test_an_export_says_how_to_prepare_a_picture_and_takes_any_files(photos, tmp_path):
    model, described = bf.open_run(photos / "run").export(tmp_path / "m.tflite")
    with open(described) as stream:
        assert "[8, 8]" in json.load(stream)["features"]["preparations"]["image"]["steps"][-1]
    down = Image.open(photos / "new/down/1.png")
    write(tmp_path / "d", {"_DSC1.JPG": picture(down.convert("RGB"), "JPEG")})
    for source in (tmp_path / "d", tmp_path / "d/_DSC1.JPG", tmp_path / "d/*.JPG"):
        (row,) = bf.predict(model, source).to_pylist()
        assert (row["file"], row["prediction"]) == (f"{tmp_path}/d/_DSC1.JPG", "down")


def test_a_damaged_file_is_named_and_nothing_is_written(photos, cli, tmp_path):
    data = write(tmp_path / "d", dict(bars(3, 0)) | {"down/bad.png": b"\x89PNG\r\n\x1a\n"})
    for words in (["predict", "--out", tmp_path / "p.csv"], ["evaluate"]):
        failed = cli(*words, photos / "run", data)
        assert failed.status == 2 and f"{data}/down/bad.png is damaged" in failed.err
    assert not (tmp_path / "p.csv").exists()


def test_the_handler_and_the_job_take_pictures(photos):
    run = bf.open_run(photos / "run")
    table = run.predict(photos / "new")
    assert run.predict(photos / "new", beam_flags=["--runner=DirectRunner"]) == table
    contents = [(photos / name).read_bytes() for name in table["file"].to_pylist()]
    forms = (
        bytes,
        lambda png: {"bytes": png, "path": None},
        lambda png: Image.open(io.BytesIO(png)),
    )
    rows = [{"image": forms[number % 3](png)} for number, png in enumerate(contents)]
    black = infer(run, [{"image": np.zeros((8, 8), np.uint8)}])
    assert infer(run, [*rows, {"image": None}]) == table.drop("file").to_pylist() + black
    assert infer(run, [{"image": None}]) == black


def test_a_private_run_is_told_the_shape(tmp_path):
    contents = {f"u{n}/{n % 2}/a.wav": clip(np.ones(800 * (n + 1)) / 2) for n in range(4)}
    data, private = write(tmp_path / "d", contents), bf.Privacy(noise_multiplier=1, clip=1)
    options = {"rounds": 1, "cohort": 2, "privacy": private, "labels": [0, 1]}
    with pytest.raises(bf.InputError, match="differ in length. Choose one with `clip_seconds=N`"):
        bf.train(
            bf.fedavg(bf.models.linear()), bf.load(data, path=LAYOUT), out=tmp_path / "a", **options
        )
    told = bf.load(data, path=LAYOUT, clip_seconds=0.1)
    assert bf.train(bf.fedavg(bf.models.linear()), told, out=tmp_path / "b", **options).round == 1


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    """Rising and falling whistles in noise, each speaker with a pitch and a device of their own."""
    rng, contents = np.random.default_rng(0), {}
    for speaker in range(8):
        rate, pitch = (8000, 16_000, 22_050, 44_100)[speaker % 4], rng.uniform(500, 900)
        for take in range(10):
            glide = np.linspace(1, 3, round(rate * rng.uniform(0.15, 0.3)))[:: 1 - take % 2 * 2]
            samples = np.sin(2 * np.pi * np.cumsum(pitch * glide) / rate) + rng.normal(
                0, 0.2, len(glide)
            )
            samples = np.tile(samples[:, None], 1 + speaker % 2) * rng.uniform(0.02, 0.4)
            contents[f"{('up', 'down')[take % 2]}_s{speaker}_{take}.wav"] = clip(samples, rate)
    folder = tmp_path_factory.mktemp("calls")
    data = bf.load(write(folder / "d", contents), path="{label}_{client}_{take}.wav")
    return folder / "d", data.partition(folder / "store")


@pytest.mark.parametrize("model", ["linear", "mlp", "cnn", "lstm"])
def test_each_model_learns_sound_with_its_defaults(model, calls, tmp_path):
    folder, store = calls
    algorithm = bf.fedavg(getattr(bf.models, model)())
    data = bf.load(store, split_into=4) if model == "linear" else store
    run = bf.train(algorithm, data, rounds=8, eval_every=0, out=tmp_path)
    rows = run.predict(folder).to_pylist()
    assert np.mean([f"/{row['prediction']}_" in row["file"] for row in rows]) > 0.95


def test_no_step_of_an_lstm_on_sound_moves_it_further_than_the_damping_allows(calls, tmp_path):
    def length_of_one_step(name, **options):
        def weights(**server):
            algorithm = bf.fedavg(
                bf.models.lstm([8]), local_steps=1, loss=steep, **server, **options
            )
            out = tmp_path / f"{name}-{len(server)}"
            run = bf.train(algorithm, calls[1], rounds=1, cohort=1, out=out)
            return np.concatenate([weight.ravel() for weight in run.weights.values()])

        return np.linalg.norm(weights() - weights(server=bf.sgd(1e-12)))

    def steep(logits, labels):
        return 100 * logits[:, 0]

    assert length_of_one_step("default") == pytest.approx(0.3, rel=1e-3)
    assert length_of_one_step("plain", client=bf.sgd(1.0)) > 100


def test_a_folder_of_mnist_trains_as_its_arrays_do(test_data, tmp_path):
    with np.load(test_data / "mnist/train.npz") as saved:
        chosen = np.isin(saved["writer"], np.unique(saved["writer"])[:10])
        arrays = {name: saved[name][chosen] for name in ("image", "label", "writer")}
    order = np.argsort(arrays["label"], kind="stable")  # as a writer's folders are listed
    arrays = {name: values[order] for name, values in arrays.items()}
    rows = enumerate(zip(*arrays.values(), strict=True))
    write(tmp_path / "d", {f"{w}/{y}/{n:05}.png": picture(x) for n, (x, y, w) in rows})
    sources = bf.load(tmp_path / "d", path=LAYOUT), bf.load(arrays, client="writer", label="label")
    runs = [
        bf.train(bf.fedavg(bf.models.linear()), data, rounds=5, out=tmp_path / str(number))
        for number, data in enumerate(sources)
    ]
    assert runs[0].state_sha256 == runs[1].state_sha256
    assert runs[0].history[-1]["test/accuracy"] > 0.7
