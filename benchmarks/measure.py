"""Measures a command from outside, and the machine that it runs on."""

import contextlib
import os
import platform
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

SECONDS_BETWEEN_SAMPLES = 0.1


class CommandFailed(Exception):
    """A measured command failed or ran out of time. The message ends with its last output."""


@dataclass(frozen=True)
class Measurement:
    started: float  # By time.time(), just before the process was made.
    peak_bytes: int | None  # None where there is no /proc.
    output: str


def run(
    command: Sequence[str | Path], env: Mapping[str, str] | None = None, timeout: float = 900
) -> Measurement:
    """Runs a command to its end, with `env` added to the environment, and samples its memory."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started, peak = time.time(), 0
        child = subprocess.Popen(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            while child.poll() is None and time.time() < started + timeout:
                peak = max(peak, resident_bytes(process_tree(child.pid)))
                time.sleep(SECONDS_BETWEEN_SAMPLES)
        finally:
            status = child.poll()
            # A worker left behind would slow down whatever is measured next.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0)
        errors.seek(0)
        if status != 0:
            how = f"ran over {timeout:g} s" if status is None else f"exited with status {status}"
            raise CommandFailed(f"`{' '.join(map(str, command))}` {how}:\n{errors.read()[-3000:]}")
        return Measurement(started, peak or None, output.read())


def process_tree(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):  # The process has just ended.
            parent = (process / "stat").read_bytes().rpartition(b")")[2].split()[1]
            children.setdefault(int(parent), []).append(int(process.name))
    tree = [root]
    for pid in tree:
        tree.extend(children.get(pid, []))
    return tree


def resident_bytes(pids: Sequence[int]) -> int:
    """The memory of several processes, with libraries and shared memory counted only once.

    That is all their private memory, and the most that any one of them maps. It errs in favour of
    systems with many processes. One process's own peak, which the kernel keeps, is a floor.
    """
    private = mapped = highest = 0
    for pid in pids:
        with contextlib.suppress(OSError, KeyError):  # The process has just ended.
            lines = Path(f"/proc/{pid}/status").read_text().splitlines()
            size = {line.split(":")[0]: int(line.split()[1]) for line in lines if line[-2:] == "kB"}
            private += size["RssAnon"]
            mapped = max(mapped, size["RssFile"] + size["RssShmem"])
            highest = max(highest, size["VmHWM"])
    return 1024 * max(private + mapped, highest)


def sgemm_flops(size: int = 2048, repeats: int = 5) -> float:
    """The best rate of a large float32 matrix product on all cores, in FLOP/s."""
    matrix = np.random.default_rng(0).random((size, size), np.float32)
    product, seconds = np.empty_like(matrix), []
    for _ in range(repeats):
        started = time.perf_counter()
        np.matmul(matrix, matrix, out=product)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()
