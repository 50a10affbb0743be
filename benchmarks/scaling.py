"""How a round's time and the peak memory grow with the cohort, the rounds and the model.

python -m benchmarks.scaling [--only cohort rounds model start] [--plot docs/cohort.png]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COHORTS = (10, 100, 1_000, 10_000, 100_000)
LARGE_MODEL = """
import beamfed as bf

model = bf.models.mlp((4960, 4960))  # 25 million parameters on 64 pixels
"""


def beamfed(folder: Path, *arguments: object) -> tuple[dict, float]:
    """A command's JSON result, and its peak resident memory in MB."""
    command = [sys.executable, "-m", "beamfed", *map(str, arguments), "--json"]
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{' '.join(command)} failed")
    return json.loads(output), usage.ru_maxrss / 1024


def train(folder: Path, store: str, *arguments: object) -> tuple[float, float]:
    """The median seconds a round, and the peak memory."""
    out = tempfile.mkdtemp(dir=folder)
    summary, peak = beamfed(folder, "train", store, "--eval-every", 0, "--out", out, *arguments)
    return statistics.median(row["seconds"] for row in summary["history"][1:]), peak


def by_cohort(folder: Path, plot: str | None) -> None:
    beamfed(folder, "partition", f"synthetic:clients={max(COHORTS)},rows=10", "--out", "many")
    print("| Cohort | Seconds a round | Peak MB |\n|---|---|---|")
    found = {}
    for cohort in COHORTS:
        rounds = 4 if cohort >= 10_000 else 20
        found[cohort] = train(
            folder, "many", "--model", "linear", "--cohort", cohort, "--rounds", rounds
        )
        print(f"| {cohort:,} | {found[cohort][0]:.3f} | {found[cohort][1]:.0f} |")
    print(f"Memory from a cohort of 1,000 to 100,000: x{found[100_000][1] / found[1_000][1]:.2f}")
    if plot:
        from matplotlib.figure import Figure

        figure = Figure((5.5, 3.2), dpi=110, layout="constrained")
        axes = figure.subplots()
        axes.loglog(COHORTS, [seconds for seconds, _ in found.values()], marker="o")
        axes.set(xlabel="Clients a round, of 10 rows each", ylabel="Seconds a round")
        axes.grid(alpha=0.3)
        figure.savefig(plot)


def by_rounds(folder: Path) -> None:
    early, late = (train(folder, "digits-store", "--rounds", rounds)[1] for rounds in (50, 1_000))
    print(f"Peak MB after 50 rounds: {early:.0f}; after 1,000: {late:.0f} (x{late / early:.2f})")


def by_model(folder: Path) -> None:
    (folder / "large.py").write_text(LARGE_MODEL)
    _, peak = train(
        folder, "digits-store", "--model", "large:model", "--rounds", 3, "--client-lr", 0.01
    )
    print(f"Peak MB with 25 million parameters: {peak:.0f}")


def start_up() -> None:
    def seconds(*command: object) -> float:
        started = time.perf_counter()
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - started

    ours = Path(sys.executable).with_name("beamfed"), "--help"
    turns = [(seconds(*ours), seconds(sys.executable, "-c", "import numpy")) for _ in range(9)]
    helping, starting = map(statistics.median, zip(*turns, strict=True))
    print(f"--help takes {helping / starting:.1f} times as long as starting Python with NumPy")


def main() -> None:
    parts = ["cohort", "rounds", "model", "start"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--plot", help="where to draw time against cohort size")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        beamfed(folder, "partition", "digits", "--out", "digits-store")
        if "cohort" in arguments.only:
            by_cohort(folder, arguments.plot)
        if "rounds" in arguments.only:
            by_rounds(folder)
        if "model" in arguments.only:
            by_model(folder)
        if "start" in arguments.only:
            start_up()


if __name__ == "__main__":
    main()
