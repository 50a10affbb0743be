"""Times beamfed and other federated simulators on the same data and split, taking turns.

Run from the repository's root, after benchmarks/peers/install.sh:

    python -m benchmarks.compare --data DATA
    python -m benchmarks.compare --data DATA --systems beamfed numpy --workloads mlp

The system `beamfed-numpy` is beamfed without its C kernels, `beamfed-xla` is beamfed with
`--backend xla`, and `numpy` is a plain loop over the clients that uses no framework.
"""

import argparse
import compileall
import dataclasses
import json
import statistics
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise, product
from pathlib import Path

import numpy as np

from benchmarks import commands, measure, numpy_loop
from benchmarks.peers.job import Job, cores
from benchmarks.workloads import WORKLOADS, to_floats, write_split

ROOT = Path(__file__).resolve().parent.parent
PEERS = ["pfl", "fedjax", "flower"]
SYSTEMS = [*commands.VERSIONS, *PEERS, "numpy"]
# The other workloads are there to compare versions of beamfed.
WORKLOADS_OF = {
    "pfl": ["mlp", "cnn", "tiny", "writers", "large"],
    **{system: ["mlp", "cnn", "tiny"] for system in ["fedjax", "flower", "numpy"]},
}
# Flower and Ray report to their makers unless told not to.
SCRIPT_ENV = {
    "PYTHONPATH": str(ROOT),
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


@dataclass(frozen=True)
class Result:
    """One run of one system on one workload, or the medians of several."""

    workload: str
    system: str
    rounds: int
    seconds_a_round: float
    seconds_to_round_1: float
    peak_mb: float | None
    accuracy: float | None  # Scored in the first pass only, since every pass trains alike.


def python_of(system: str) -> Path:
    return ROOT / ".tools" / system / "bin" / "python" if system in PEERS else Path(sys.executable)


def is_installed(system: str) -> bool:
    return (
        commands.RELEASE_1.exists() if system in commands.VERSIONS else python_of(system).exists()
    )


def run_beamfed(system: str, job: Job, test: Path | None) -> Result:
    """Times the real command. A round ends when the file that commits it is written."""
    version, run = commands.VERSIONS[system], job.out / "run"
    store = version.store(job.workload, job.data)
    measured = version.run(*version.training(job.workload, store, job.rounds, run))
    ends = [commit.stat().st_mtime for commit in sorted(run.glob("history/round-*"))]
    accuracy = None
    if test:
        accuracy = json.loads(version.run("evaluate", run, test, "--json").output)["accuracy"]
    return to_result(system, job, measured, ends, accuracy)


def run_script(system: str, job: Job, test: Path | None) -> Result:
    module = f"benchmarks.peers.run_{system}" if system in PEERS else numpy_loop.__name__
    env = dict(SCRIPT_ENV)
    if system == "fedjax" and job.workload.model != "cnn":
        # XLA's older CPU runtime is the quicker one, except at convolutions.
        env["XLA_FLAGS"] = "--xla_cpu_use_thunk_runtime=false"
    measured = measure.run([python_of(system), "-m", module, *job.arguments()], env)
    accuracy = None
    if test:
        with np.load(test) as data:
            images, labels = to_floats(data["image"]), data["label"]
        accuracy = numpy_loop.accuracy(job.saved_weights(), images, labels)
    return to_result(system, job, measured, job.round_ends(), accuracy)


def to_result(
    system: str, job: Job, measured: measure.Measurement, ends: list[float], accuracy: float | None
) -> Result:
    # Round 1 warms up, so it counts only where it is alone and its start is known.
    gaps = [end - start for start, end in pairwise(ends)] or [ends[0] - job.first_round_start()]
    return Result(
        job.workload.name,
        system,
        job.rounds,
        seconds_a_round=statistics.median(gaps),
        seconds_to_round_1=ends[0] - measured.started,
        peak_mb=measured.peak_bytes and measured.peak_bytes / 1e6,
        accuracy=accuracy,
    )


def schedule(args: argparse.Namespace) -> list[tuple[str, str, int]]:
    """Each run's workload, system and rounds. Taking turns shares out the machine's moods."""
    runs = []
    for turn, workload, system in product(range(args.passes), args.workloads, args.systems):
        if (workload, system) == ("tiny", "flower"):  # Too slow to repeat.
            runs += [(workload, system, 1)] if turn == 0 else []
        elif workload in WORKLOADS_OF.get(system, WORKLOADS):
            runs.append((workload, system, args.rounds or WORKLOADS[workload].rounds))
    return runs


def medians(results: list[Result]) -> list[Result]:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.workload, result.system), []).append(result)
    rows = []
    for key, group in groups.items():
        columns = zip(*(dataclasses.astuple(result)[2:] for result in group), strict=True)
        known = [[value for value in column if value is not None] for column in columns]
        rounds, *rest = [statistics.median(values) if values else None for values in known]
        rows.append(Result(*key, int(rounds), *rest))
    return rows


def table(rows: list[Result]) -> str:
    lines = [
        "| Workload | System | Seconds a round | Seconds to end of round 1 | Peak MB "
        "| Test accuracy |",
        "|---|---|" + "--:|" * 4,
    ]
    for row in rows:
        cells = [
            f"`{row.workload}`",
            row.system,
            f"{row.seconds_a_round:.3f}",
            f"{row.seconds_to_round_1:.2f}",
            f"{row.peak_mb:,.0f}" if row.peak_mb else "",
            f"{row.accuracy:.3f}" if row.accuracy else "",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def speedups(results: list[Result]) -> str:
    """How many times as fast beamfed is as each other system: the passes' median and range."""
    seconds: dict[tuple[str, str], list[float]] = {}
    for result in results:
        seconds.setdefault((result.workload, result.system), []).append(result.seconds_a_round)
    others = [system for system in dict.fromkeys(r.system for r in results) if system != "beamfed"]
    lines = [f"| Workload | {' | '.join(others)} |", "|---|" + "--:|" * len(others)]

    def cell(workload: str, system: str) -> str:
        theirs, ours = (seconds.get((workload, each), []) for each in (system, "beamfed"))
        if not (ratios := [a / b for a, b in zip(theirs, ours, strict=False)]):
            return ""
        return f"{statistics.median(ratios):.2f} ({min(ratios):.1f} to {max(ratios):.1f})"

    for workload in dict.fromkeys(result.workload for result in results):
        lines.append(f"| `{workload}` | {' | '.join(cell(workload, s) for s in others)} |")
    return "\n".join(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands.add_data_argument(parser)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--passes", type=int, default=5, help="runs of each system (default: 5)")
    parser.add_argument("--rounds", type=int, help="rounds a run, in place of the workload's own")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every run's figures")
    args = parser.parse_args()
    if args.rounds is not None and not 2 <= args.rounds < 200:
        parser.error("--rounds must be from 2 to 199: it is the gaps between commits that count.")
    if not schedule(args):
        parser.error("Nothing to run. Give some passes, and a system that has these workloads.")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"The folder {args.json.parent} does not exist. Make it, or change --json.")
    if missing := ", ".join(system for system in args.systems if not is_installed(system)):
        parser.error(f"For {missing}, run benchmarks/peers/install.sh first.")
    return args


def main() -> int:
    args = parse_arguments()
    # Installed packages come with their bytecode.
    for package in [ROOT / "beamfed", ROOT / "benchmarks", commands.RELEASE_1]:
        compileall.compile_dir(package, quiet=2)
    runs, results, sgemm = schedule(args), [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        splits = {n: write_split(WORKLOADS[n], args.data, Path(folder)) for n in args.workloads}
        for number, (workload, system, rounds) in enumerate(runs, 1):
            print(f"[{number}/{len(runs)}] {system} on {workload}", file=sys.stderr)
            if (workload, system) == runs[0][:2]:
                sgemm = max(sgemm, measure.sgemm_flops())
            run = run_beamfed if system in commands.VERSIONS else run_script
            with tempfile.TemporaryDirectory(dir=folder) as out:
                job = Job(WORKLOADS[workload], splits[workload], rounds, Path(out))
                scored = any((r.workload, r.system) == (workload, system) for r in results)
                test = args.data / "mnist" / "test.npz" if job.workload.is_mnist else None
                try:
                    results.append(run(system, job, None if scored else test))
                except measure.CommandFailed as error:
                    print(error, file=sys.stderr)
    rows = medians(results)
    print(f"{measure.processor()}, {cores()} cores, sgemm at {sgemm / 1e9:.0f} GFLOP/s.\n")
    print(speedups(results), table(rows), sep="\n\n")
    if args.json:
        report = {
            "machine": {"processor": measure.processor(), "cores": cores(), "sgemm_flops": sgemm},
            "medians": rows,
            "runs": results,
        }
        args.json.write_text(json.dumps(report, indent=2, default=dataclasses.asdict) + "\n")
    if failures := len(runs) - len(results):
        print(f"\n{failures} of {len(runs)} runs failed and are left out.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
