"""Twenty `beamfed train` commands on one run in a real S3 server."""

import contextlib
import json
import subprocess
import sys
import threading

import pytest

from beamfed.records import conditional, files
from tests.records.buckets import for_test_buckets
from tests.runners import servers
from tests.runners.cases import training, write_visits


@for_test_buckets
@pytest.mark.parametrize("served", ["seaweedfs"], indirect=True)
def test_twenty_commands_that_start_at_once_leave_one(folder, proxy, tmp_path):
    visits, run = write_visits(tmp_path / "visits.csv"), f"{folder}/run"
    words = [sys.executable, "-m", "beamfed", *map(str, training(visits, run, rounds=900))]
    # Processes are ready at different times, so each one's first write waits for all the others'.
    writers, all_found_it_free = set(), threading.Event()

    def hold(request):
        if request.method == "PUT" and request.path.endswith("/run/lock"):
            writers.add(request.headers["x-amz-meta-beamfed-write"])
            if len(writers) >= 20:
                all_found_it_free.set()
            all_found_it_free.wait(100)

    proxy.hold = hold
    with contextlib.ExitStack() as stack:
        drivers = []
        for number in range(20):
            log = stack.enter_context((tmp_path / f"{number}.log").open("w"))
            drivers.append(subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True))
            stack.callback(servers.kill_group, drivers[-1])

        def running():
            return [driver for driver in drivers if driver.poll() is None]

        servers.wait_for(lambda: len(running()) <= 1, "nineteen refusals", seconds=900)
        (winner,) = running()
        assert json.loads(conditional.read(f"{run}/lock").content)["process"] == winner.pid
        for number, driver in enumerate(drivers):
            said = (tmp_path / f"{number}.log").read_text()
            assert driver is winner or (driver.returncode == 2 and "another driver" in said), said
        servers.wait_for(lambda: files.list_names(f"{run}/history"), "the winner's first round")
