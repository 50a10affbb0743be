"""Folders as rows, and columns of files' bytes."""

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import beamfed as bf
from beamfed.data.media import folders
from beamfed.data.media.patterns import Pattern
from tests.data.media.samples import LAYOUT, clip, picture, read, write


def shade(value, side=4):
    return picture(np.full((side, side), value, np.uint8))


@pytest.mark.parametrize(
    ("pattern", "path", "values"),
    [
        ("{client}/{label}/*.png", "ann/cat/1.PNG", ("ann", "cat")),
        ("{client}/{label}/*.png", "ann/cat/old/1.png", None),
        ("{client}/{label}/*.png", "cat/1.png", None),
        ("{label}_{client}_*.wav", "7_jackson_32_b.wav", ("7", "jackson")),
        ("{label}/**/*.{jpg,jpeg}", "dog/a/b/c.jpeg", ("dog",)),
        ("{label}/**/*.{jpg,jpeg}", "dog/c.jpg", ("dog",)),
        ("{client}/{client}-{label}.png", "a-b/a-b-c.png", ("a-b", "c")),
        ("s[0-9]/?{label} (1).png", "s4/xy (1).png", ("y",)),
        ("{client}/*", "Jose\u0301/1.png", ("Jos\u00e9",)),
    ],
)
def test_patterns(pattern, path, values):
    assert Pattern(pattern).match(path) == values


@pytest.mark.parametrize(
    "pattern", ["", "/a/*.png", "{client/*.png", "{}/*", "{image}/*", "*a" * 30]
)
def test_a_wrong_pattern_is_refused(pattern, tmp_path):
    with pytest.raises(bf.InputError, match="The `path` .* An example"):
        bf.load(write(tmp_path, {"a.png": shade(0)}), path=pattern)


def test_fields_become_columns_and_clutter_is_passed_over(tmp_path, caplog):
    clutter = [
        ".DS_Store",
        "007/cat/._1.png",
        "__MACOSX/cat/1.png",
        "007/cat/Thumbs.db",
        "README.md",
    ]
    contents = {"007/cat/1.png": 1, "007/license_plate/_DSC2.PNG": 2, "7/cat/3.png": 3}
    write(tmp_path, {name: shade(n) for name, n in contents.items()} | dict.fromkeys(clutter, b"x"))
    found = read(tmp_path, path=LAYOUT)
    assert found["client"].tolist() == ["007", "007", "7"] and not caplog.text
    assert found["label"].tolist() == ["cat", "license_plate", "cat"]
    assert found["image"][:, 0, 0].tolist() == [1, 2, 3]

    write(tmp_path, {"stray.png": shade(4), "7/cat/notes.txt": b"x"})
    assert len(read(tmp_path, path=LAYOUT)["image"]) == 3
    assert f"do not match '{LAYOUT}': 1, such as '{tmp_path}/stray.png'" in caplog.text
    assert "are not image files: 1" in caplog.text


def test_mistakes_say_what_to_do(tmp_path):
    data = write(tmp_path / "d", {"ann/cat/1.png": shade(0), "ann/cat/1.wav": clip(np.ones(9))})
    with pytest.raises(bf.InputError, match="matches '{label}/.*like 'ann/cat/1.png'"):
        bf.load(data, path="{label}/*.png")
    with pytest.raises(bf.InputError, match="both pictures and sound"):
        bf.load(data, path=LAYOUT)
    with pytest.raises(bf.InputError, match="such as 'ann/cat/1.png' .* as in `path="):
        bf.load(data).partition(tmp_path / "store")
    with pytest.raises(bf.InputError, match="holds none: its files are like 'a.csv'"):
        bf.load(write(tmp_path / "t", {"a.csv": b"a\n1\n"}), path="*.csv")


def test_a_store_is_the_same_however_the_files_are_grouped(tmp_path, monkeypatch):
    contents = {f"u{n % 5}/{n % 2}/{n}.png": shade(n) for n in range(30)}
    contents["u4/1/z.png"] = picture(np.full((4, 4, 3), [1, 2, 3], np.uint8))
    data = write(tmp_path / "d", contents)
    whole = bf.load(data, path=LAYOUT).partition(tmp_path / "a")
    monkeypatch.setattr(folders, "_PART_BYTES", 50_000)
    grouped = bf.load(data, path=LAYOUT)
    assert len(grouped._parts) == 5
    assert grouped.partition(tmp_path / "b").fingerprint == whole.fingerprint
    assert (whole.clients, whole.examples, whole.column("image").shape) == (5, 31, (4, 4, 3))

    (data / "u0/0/0.png").touch()
    assert bf.load(data, path=LAYOUT).partition(tmp_path / "b").examples == 31
    (data / "u0/0/0.png").rename(data / "u0/1/0.png")
    with pytest.raises(bf.InputError, match="holds another store"):
        bf.load(data, path=LAYOUT).partition(tmp_path / "b")


def as_hugging_face(path, name, contents):
    cells = [content and {"bytes": content, "path": f"{n}.x"} for n, content in enumerate(contents)]
    users = [f"u{n % 2}" for n in range(len(cells))]
    table = pa.table({name: cells, "user": users, "label": range(len(cells))})
    pyarrow.parquet.write_table(table, path)
    return path


def test_hugging_faces_columns(tmp_path, caplog):
    path = as_hugging_face(tmp_path / "a.parquet", "img", [shade(5), None, shade(7, 6), shade(9)])
    store = bf.load(path, client="user", label="label", resize=3).partition(tmp_path / "store")
    assert (
        list(store.columns) == ["img", "label"]
        and "no 'img', which is read as black: 1" in caplog.text
    )
    rows = store.read(range(2)).columns
    assert dict(zip(rows["label"], rows["img"].mean((1, 2)), strict=True)) == {
        0: 5,
        1: 0,
        2: 7,
        3: 9,
    }

    tone = clip(np.sin(np.arange(1600.0)))
    path = as_hugging_face(tmp_path / "b.parquet", "audio", [tone, tone])
    alone = read(write(tmp_path / "d", {"a.wav": tone}), path="*")["audio"]
    np.testing.assert_array_equal(read(path)["audio"], [alone[0]] * 2)

    path = as_hugging_face(tmp_path / "c.parquet", "img", [shade(5), shade(5)[:-30]])
    with pytest.raises(bf.InputError, match=r"c.parquet, row 2 \('1.x'\) is damaged"):
        read(path)
    assert "img" not in read(path, exclude=["img"])


def test_bytes_that_are_words_stay_words():
    words = [b"caffeine", b"P1 3", b"OggS and ham", b"BM"]
    assert read({"word": words})["word"].tolist() == [word.decode() for word in words]


def test_appending_a_folder_again_adds_only_its_new_files(cli, tmp_path):
    data = write(tmp_path / "d", {f"u{n % 2}/x/{n}.png": shade(n) for n in range(4)})
    words = "partition", data, "--out", tmp_path / "store", "--append"
    assert cli(*words, "--path", LAYOUT).status == 0
    write(data, {"u0/x/0.png": shade(0), "u0/y/4.png": shade(4, side=9), "u2/x/5.png": shade(5)})
    for _ in range(2):
        assert cli(*words).status == 0
        store = bf.Store(tmp_path / "store")
        found = {id: rows["image"][:, 0, 0].tolist() for id, rows in store.read(range(3))}
        assert found == {"u0": [0, 2, 4], "u1": [1, 3], "u2": [5]}


def test_rows_of_a_pipeline_may_hold_pictures(tmp_path):
    rows = [{"user": n % 2, "n": n, "photo": shade(n, 3 + n) if n else None} for n in range(6)]
    with beam.Pipeline("FnApiRunner") as pipeline:
        store = bf.WriteToStore(tmp_path, client="user", resize=2, order_by="n")
        pipeline | beam.Create(rows) | store
    columns = bf.Store(tmp_path).read(range(2)).columns
    np.testing.assert_array_equal(columns["photo"], columns["n"][:, None, None] * np.ones((2, 2)))


def test_mutated_files_are_read_or_named():
    rng, ramp = np.random.default_rng(0), np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    samples = [picture(ramp, kind) for kind in ("PNG", "JPEG", "GIF", "BMP", "TIFF", "WEBP")]
    samples += [clip(np.sin(np.arange(400.0)), kind=kind) for kind in ("WAV", "FLAC", "AIFF")]
    refused = 0
    for whole in samples * 12:
        content = bytearray(whole)
        for place in rng.integers(0, min(len(whole), 150), 3):
            content[place] = rng.integers(256)
        try:
            read({"cell": [whole, bytes(content)]}, resize=4)
        except bf.InputError as error:
            assert str(error).startswith("The data, row 2 ")
            refused += 1
    assert 20 < refused < 100
