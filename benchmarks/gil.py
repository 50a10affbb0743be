"""The share of a round's CPU time for which Python's global lock is held. It needs Linux.

Run from the repository's root, after benchmarks/peers/install.sh, with nothing else running:

    python -m benchmarks.gil --data DATA

The real command trains on one thread, so that py-spy has a core from which to look at it.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from benchmarks import commands
from benchmarks.workloads import WORKLOADS, Workload, write_split

SAMPLES_A_SECOND = 500
WARM_ROUNDS = 5


def cpu_seconds(process: int) -> float:
    fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def locked_seconds(process: int, seconds: int, scratch: Path) -> float:
    """A sample that could not be read counts as one in which the lock was held."""
    flags = f"--gil --nonblocking --rate {SAMPLES_A_SECOND} --duration {seconds} --pid {process}"
    spy = [commands.CORE_PYTHON.with_name("py-spy"), "record", *flags.split()]
    said = subprocess.check_output([*spy, "--format", "raw", "--output", scratch], text=True)
    counts = re.search(r"Samples: (\d+) Errors: (\d+)", said)
    assert counts, said
    return sum(map(int, counts.groups())) / SAMPLES_A_SECOND


def share(version: commands.Version, workload: Workload, rows: Path, seconds: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        run, store = Path(folder, "run"), version.store(workload, rows)
        command = version.command(*version.training(workload, store, 10**6, run), "--threads", "1")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=os.environ | version.environment, **quiet) as training:
            try:
                while len(list(run.glob("history/round-*"))) < WARM_ROUNDS:
                    assert training.poll() is None, f"{command} failed"
                    time.sleep(0.05)
                before = cpu_seconds(training.pid)
                locked = locked_seconds(training.pid, seconds, Path(folder, "samples"))
                return locked / (cpu_seconds(training.pid) - before)
            finally:
                training.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands.add_data_argument(parser)
    usual = ["mlp", "cnn", "tiny", "writers", "lstm"]
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=usual)
    systems = ["beamfed", "beamfed-numpy", "release-1"]
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--seconds", type=int, default=8, help="of sampling (default: 8)")
    args = parser.parse_args()
    print(f"| Workload | {' | '.join(args.systems)} |\n|---|{'--:|' * len(args.systems)}")
    for workload in map(WORKLOADS.get, args.workloads):
        with tempfile.TemporaryDirectory() as folder:
            rows = write_split(workload, args.data, Path(folder))
            found = [
                share(commands.VERSIONS[s], workload, rows, args.seconds) for s in args.systems
            ]
        print(f"| `{workload.name}` | {' | '.join(f'{x:.1%}' for x in found)} |", flush=True)


if __name__ == "__main__":
    main()
