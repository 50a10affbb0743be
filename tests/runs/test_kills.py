import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runners import cases
from tests.runners.cases import logged_steps, outcome, round_file, training, write_visits
from tests.runners.servers import wait_for

pytestmark = pytest.mark.slow

KILLS = int(os.getenv("BEAMFED_TEST_KILLS", "4"))  # `make test-kills` asks for 30


def test_kills_change_no_bit_and_no_step_is_logged_twice(cli, tmp_path):
    def training(*arguments, **settings):
        """SCAFFOLD writes all that a plain round does, and its clients' states too."""
        return cases.training(*arguments, "--algorithm", "scaffold", **settings)

    visits, out = write_visits(tmp_path / "visits.csv"), tmp_path / "run"
    killer = [sys.executable, Path(__file__).with_name("killer.py"), KILLS, out]
    command = map(str, [*killer, *training(visits, out, rounds=10**6)])
    seen = json.loads(subprocess.run(list(command), stdout=subprocess.PIPE, check=True).stdout)
    assert len(seen) == KILLS and seen[0] == "partitioning"
    counts = [count for count in seen if count != "partitioning"]
    assert counts[-1] > 0, seen

    rounds = max(map(round_of, out.glob("history/round-*"))) + 2
    survivor = cli(*training(visits, out, rounds=rounds)).json
    assert outcome(survivor) == outcome(
        cli(*training(visits, tmp_path / "calm", rounds=rounds)).json
    )
    assert logged_steps(out, "train/loss") == list(range(1, rounds + 1))
    assert not list(out.rglob(".part*"))


def round_of(path):
    return int(path.name.split(".")[0].removeprefix("round-"))


def test_a_live_run_is_locked_and_sigterm_stops_it_cleanly(cli, tmp_path):
    visits, out = write_visits(tmp_path / "visits.csv"), tmp_path / "run"
    command = [sys.executable, "-m", "beamfed", *map(str, training(visits, out, rounds=10**6))]
    driver = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: round_file(out, "history", 2), "round 2")
        second = cli(*training(visits, out))
        driver.send_signal(signal.SIGTERM)
        messages = driver.communicate()[1]
    finally:
        driver.kill()
    assert second.status == 2
    assert f"another driver is running it (process {driver.pid} on" in second.err
    assert driver.returncode == 130 and "Traceback" not in messages
    assert messages.endswith("Interrupted. Run the same command again to go on.\n")
    assert not (out / "lock").exists()
    assert cli(*training(visits, out, rounds=2)).json["round"] >= 2
