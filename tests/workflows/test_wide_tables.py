"""Each command's work is linear in the number of columns. Work is counted, never timed."""

import functools
import itertools
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import beamfed as bf
from beamfed.backends import compile_function
from beamfed.data import limits
from beamfed.graph import ops, tracing
from beamfed.runs.directory import RunDirectory
from benchmarks.columns import COMMANDS, KINDS, write_table

pytestmark = pytest.mark.slow

WIDTHS = (50, 100, 150)
MOST_CALLS_A_COLUMN = 1500
PACKAGE = str(Path(bf.__file__).parent)


def calls_of(work):
    """The calls of beamfed's functions, on this thread and on those that the work starts."""
    counter = itertools.count()

    def count(frame, *_):
        if frame.f_code.co_filename.startswith(PACKAGE):
            next(counter)

    before = sys.gettrace(), threading.gettrace()
    threading.settrace(count)
    sys.settrace(count)
    try:
        work()
    finally:
        sys.settrace(before[0])
        threading.settrace(before[1])
    return next(counter)


@pytest.mark.parametrize("kind", KINDS)
def test_a_column_adds_no_op_to_a_plan_and_the_same_few_calls(kind, cli, tmp_path, monkeypatch):
    def run(name):
        result = cli(name, *COMMANDS[name].split())
        assert result.status == 0, result.err

    calls, nodes = [], []
    for width in (10, *WIDTHS):  # The first table pays for imports.
        (tmp_path / str(width)).mkdir()
        monkeypatch.chdir(tmp_path / str(width))
        write_table(Path("table.csv"), kind, width, count=30)
        calls.append({name: calls_of(functools.partial(run, name)) for name in COMMANDS})
        plan = map(RunDirectory("run").read_computation, ("next", "evaluate", "score", "predict"))
        nodes.append(sum(len(list(comp.function.walk())) for comp in plan))
    assert nodes[1] == nodes[2] == nodes[3]
    for name in COMMANDS:
        narrow, middle, wide = (found[name] for found in calls[1:])
        early, late = (middle - narrow) / 50, (wide - middle) / 50
        assert late <= min(1.1 * early + 20, MOST_CALLS_A_COLUMN), name


def test_compiling_takes_calls_in_proportion_to_the_ops():
    def compiling(width):
        types = [bf.TensorType(np.float32, [None])] * width
        function = tracing.trace(lambda *xs: ops.stack([x * x for x in xs]), *types).function
        return calls_of(lambda: compile_function(function))

    assert compiling(400) < 4.1 * compiling(100)


@pytest.mark.parametrize("command", ["partition", "train"])
def test_a_column_too_many_is_refused_by_the_limits_name(command, cli, tmp_path):
    names = ["client", "y", *(f"c{i}" for i in range(limits.COLUMNS - 1))]
    path = tmp_path / "wide.csv"
    path.write_text(",".join(names) + "\n" + ",".join("1" * len(names)) + "\n")
    result = cli(command, path, "--client", "client", "--label", "y", "--out", tmp_path / "out")
    assert result.status == 2
    assert "over 20,000 columns, which is the limit" in result.err
