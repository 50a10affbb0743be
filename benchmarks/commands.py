"""The `beamfed` commands that run a workload, in this version and in release 1."""

import argparse
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks import measure
from benchmarks.workloads import CLIENT_LR, Workload

ROOT = Path(__file__).resolve().parent.parent
RELEASE_1 = ROOT / ".tools" / "release-1"
# With the core dependencies alone. Beam would import every cloud client that it finds installed.
CORE_PYTHON = ROOT / ".tools" / "core" / "bin" / "python"


@dataclass(frozen=True)
class Version:
    source: Path  # the folder that holds the package
    python: Path = CORE_PYTHON
    flags: tuple[str, ...] = ()
    kernels: str = ""

    @property
    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": str(self.source), "BEAMFED_KERNELS": self.kernels}

    def command(self, *arguments: str | Path) -> list[str | Path]:
        return [self.python, "-P", "-m", "beamfed", *arguments]

    def run(self, *arguments: str | Path) -> measure.Measurement:
        return measure.run(self.command(*arguments), self.environment)

    def store(self, workload: Workload, rows: Path) -> Path:
        """Partitions the rows, the first time that it is asked."""
        store = rows.with_suffix(f".{self.source.name}.store")
        columns = "--client client --label label"
        if not workload.is_mnist:
            rows, columns = rows / "*.csv", "--client character --features dialogue"
        if not store.exists():
            self.run("partition", rows, *columns.split(), "--out", store)
        return store

    def training(self, workload: Workload, store: Path, rounds: int, out: Path) -> list[str | Path]:
        flags = (
            f"--model {workload.model} --rounds {rounds} --cohort {workload.cohort} --json "
            f"--batch-size {workload.batch_size} --client-lr {CLIENT_LR} --eval-every 0"
        ).split()
        flags += ["--label", "label"] if workload.is_mnist else ["--features", "dialogue"]
        flags += ["--clip", str(workload.clip)] if workload.clip else []
        return ["train", store, *flags, *self.flags, "--out", out]


VERSIONS = {
    "beamfed": Version(ROOT),
    "beamfed-xla": Version(ROOT, Path(sys.executable), ("--backend", "xla")),
    "beamfed-numpy": Version(ROOT, kernels="numpy"),
    "release-1": Version(RELEASE_1),
}


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    test_data = os.environ.get("BEAMFED_TEST_DATA")
    parser.add_argument(
        "--data",
        type=_data_folder,
        default=test_data,
        required=not test_data,
        help="a folder with mnist/train.npz and mnist/test.npz, each holding image, label and "
        "writer, and with plays in shakespeare/*.csv (default: $BEAMFED_TEST_DATA)",
    )


def _data_folder(text: str) -> Path:
    for name in ["mnist/train.npz", "mnist/test.npz", "shakespeare"]:
        if not Path(text, name).exists():
            raise argparse.ArgumentTypeError(f"{Path(text, name)} does not exist")
    return Path(text).resolve()
