"""Seven nights from `pipelines/nightly.yaml`, each in a process of its own."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import beamfed as bf
from tests.workflows.visits import contents, write_csv

JOB = Path(__file__).parents[2] / "pipelines/nightly.yaml"
LEAVER = "user-0007"


def day(number, rows=600):
    """People buy when their age and their basket, standardized, add up to more than 0."""
    rng = np.random.default_rng(number)
    age, basket = rng.normal(45, 12, rows).round(), rng.normal(30, 8, rows).round(2)
    return {
        "user": [f"user-{i:04}" for i in rng.integers(0, 60 + 5 * number, rows)],
        "age": age,
        "basket": basket,
        "city": rng.choice(["Lyon", "Oslo", "Pune"], rows),
        "bought": np.where((age - 45) / 12 + (basket - 30) / 8 > 0, "yes", "no"),
    }


def command_for(number):
    return ["apply", JOB, "--set", f"date=day-{number}", "--set", "rounds=12", "--json"]


def published():
    """The model's bytes, once it has proved good on rows that no night had."""
    unseen = day(99, 2000)
    predicted = bf.predict("model.tflite", unseen)["prediction"].to_numpy()
    assert (predicted == unseen["bought"]).mean() > 0.9
    return Path("model.tflite").read_bytes()


def started_from(number):
    return Path(bf.open_run(f"runs/day-{number}").settings["init_from"] or "nothing").name


def kill_after_a_round(number):
    words = [sys.executable, "-m", "beamfed", *map(str, command_for(number)), "--log=json"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as night:
        next(line for line in night.stderr if "round" in json.loads(line))
        night.kill()


@pytest.mark.slow
def test_the_published_model_is_always_a_good_one(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("visits").mkdir()
    Path("leavers.txt").touch()
    for number in range(1, 8):
        table = day(number)
        table["basket"] *= 100 if number == 5 else 1
        write_csv(Path(f"visits/day-{number}.csv"), table)

    def night(number):
        return command(*command_for(number)).json["steps"]

    night(1)
    first = published()
    assert started_from(1) == "nothing"

    # The second night is missed, and the third is run twice.
    once = night(3)
    third, before = published(), contents(tmp_path)
    assert third != first and started_from(3) == "day-1"
    assert night(3)[3] == once[3] and contents(tmp_path) == before

    kill_after_a_round(4)
    assert bf.open_run("runs/day-4").status == "stopped" and published() == third
    night(4)
    fourth, before = published(), contents(tmp_path)
    assert fourth != third and bf.Store("store").examples == 3 * 600

    stopped = command(*command_for(5))
    assert stopped.status == 3 and "The scale of 'basket'" in stopped.err
    assert contents(tmp_path) == before

    def has_the_leaver():
        kept = contents(tmp_path / "store") | contents(tmp_path / "runs")
        return any(LEAVER.encode() in content for content in kept.values())

    assert has_the_leaver()
    Path("leavers.txt").write_text(f"{LEAVER}\n")
    night(6)
    sixth = published()
    assert sixth != fourth and started_from(6) == "day-4" and not has_the_leaver()

    assert LEAVER in day(7)["user"]
    night(7)
    assert published() != sixth and started_from(7) == "day-6" and not has_the_leaver()
