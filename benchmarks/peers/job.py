"""What a system's script is asked to do, and how it answers.

A script runs as `python -m MODULE WORKLOAD DATA ROUNDS OUT`. It notes when each round ends and
leaves its weights, which are scored elsewhere so that evaluation adds nothing to its time or
memory. All scripts start from the same weights and train the same cohorts.
"""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.workloads import WORKLOADS, Workload, to_floats


@dataclass(frozen=True)
class Job:
    workload: Workload
    data: Path
    rounds: int
    out: Path

    @classmethod
    def from_arguments(cls) -> "Job":
        workload, data, rounds, out = sys.argv[1:]
        return cls(WORKLOADS[workload], Path(data), int(rounds), Path(out))

    def arguments(self) -> list[str]:
        return [self.workload.name, str(self.data), str(self.rounds), str(self.out)]

    def cohort(self, round_number: int) -> list[int]:
        rng = np.random.default_rng(round_number)
        return rng.choice(len(read_clients(self.data)), self.workload.cohort, False).tolist()

    def examples(self, client: int) -> tuple[np.ndarray, np.ndarray]:
        images, labels = read_clients(self.data)[client]
        return to_floats(images), labels

    def start_first_round(self) -> None:
        """Needed only of a system that may be given a single round. The first call counts."""
        with contextlib.suppress(FileExistsError), (self.out / "start.txt").open("x") as file:
            print(time.time(), file=file)

    def first_round_start(self) -> float:
        return float((self.out / "start.txt").read_text())

    def end_round(self) -> None:
        with (self.out / "round-ends.txt").open("a") as file:
            print(time.time(), file=file)

    def round_ends(self) -> list[float]:
        return [float(line) for line in (self.out / "round-ends.txt").read_text().split()]

    def save_weights(self, weights: Iterable[np.ndarray]) -> None:
        np.savez(self.out / "weights.npz", *weights)

    def saved_weights(self) -> list[np.ndarray]:
        with np.load(self.out / "weights.npz") as file:
            return list(file.values())


@functools.cache
def read_clients(path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each client's images and labels. Images stay uint8, for a quarter of the memory."""
    with np.load(path) as data:
        images, labels = data["image"], data["label"].astype(np.int64)
        starts = np.flatnonzero(np.diff(data["client"])) + 1
    return list(zip(np.split(images, starts), np.split(labels, starts), strict=True))


def cores() -> int:
    """The cores that this process may use, which `taskset` can narrow."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
