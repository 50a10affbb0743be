"""On other people's data, default settings beat guessing, and the export works elsewhere."""

import csv
from collections import Counter

import numpy as np
import pytest

pytestmark = pytest.mark.slow

WRITERS = ["--client", "writer", "--label", "label"]
PRIVATE = ["--labels", "0,1,2,3,4,5,6,7,8,9", "--cohort", 100, "--epsilon", 8]


@pytest.fixture
def predictions(command, tmp_path):
    """Trains for a few rounds, exports and predicts, each in a process of its own."""

    def of(new, *training):
        summary = command("train", *training, "--out", "run", "--json", cwd=tmp_path).json
        assert summary["baseline"]["beaten"], summary["baseline"]
        for step in (["export", "run", "m.tflite"], ["predict", "m.tflite", new, "--out", "p.csv"]):
            done = command(*step, cwd=tmp_path)
            assert done.status == 0, done.err
        with open(tmp_path / "p.csv", newline="") as file:
            return [row["prediction"] for row in csv.DictReader(file)]

    return of


def beats_guessing(predicted, actual):
    right = sum(p == str(a) for p, a in zip(predicted, actual, strict=True))
    return right > max(Counter(actual).values())


@pytest.mark.parametrize("privacy", [[], PRIVATE], ids=["plain", "private"])
def test_mnist_by_writer(predictions, test_data, privacy):
    train, test = test_data / "mnist/train.npz", test_data / "mnist/test.npz"
    found = predictions(test, train, *WRITERS, *privacy, "--model", "linear", "--rounds", 3)
    assert beats_guessing(found, np.load(test)["label"])


def test_heart(predictions, test_data):
    hospitals = sorted(test_data.glob("heart/*.data"))
    found = predictions(
        hospitals[0], *hospitals, "--client-per-file", "--label", "c13", "--rounds", 10
    )
    assert beats_guessing(found, np.genfromtxt(hospitals[0], int, delimiter=",", usecols=13))


def test_shakespeare(predictions, test_data, tmp_path):
    (tmp_path / "new.csv").write_text('dialogue\n"Good night, sweet prince,"\n"I pray you,"\n')
    columns = ["--client", "character", "--features", "dialogue", "--model", "lstm"]
    play = test_data / "shakespeare/macbeth.csv"
    assert predictions("new.csv", play, *columns, "--rounds", 10) == [" ", " "]
