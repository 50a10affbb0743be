"""`--log json`."""

import datetime
import json

import pytest

from beamfed.cli import COMMANDS
from tests.workflows.visits import visits, write_csv


def lines_of(result):
    lines = [json.loads(line) for line in result.err.splitlines()]
    for line in lines:
        age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(line["time"])
        assert 0 <= age.total_seconds() < 600 and line["message"]
    return lines


@pytest.mark.slow
def test_training_logs_each_round_and_its_warnings(command, tmp_path):
    table = visits()
    table["y"][0] = ""
    file = write_csv(tmp_path / "a\x1b[2J.csv", table)
    flags = ["--client", "id", "--label", "y", "--model", "linear", "--rounds", 21]
    result = command("train", file, *flags, "--out", tmp_path / "run", "--json", "--log", "json")
    lines = lines_of(result)
    logged = [(line["round"], line["metrics"]["train/loss"]) for line in lines if "round" in line]
    assert logged == [(row["round"], row["train/loss"]) for row in result.json["history"]]
    warnings = [line["message"] for line in lines if line["level"] == "warning"]
    assert warnings[0] == "Left out 1 row with no label." and str(file) in warnings[1]
    assert "\x1b" not in result.err


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_logs_its_error_as_one_line(name, cli):
    result = cli(name, "--log=json")
    [line] = lines_of(result)
    assert (result.status, line["level"]) == (2, "error") and "Missing argument" in line["message"]


def test_text_is_back_for_the_next_command(cli, tmp_path):
    [line] = lines_of(cli("inspect", tmp_path / "absent", "--log", "json"))
    assert cli("inspect", tmp_path / "absent").err == f"Error: {line['message']}\n"
