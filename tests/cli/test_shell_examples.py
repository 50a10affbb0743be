"""The shell examples of the README and the manual run as they are written, with fewer rounds.

Each block of code is a bash script in a folder of its own, which has the files and the runs that
the block takes for granted. A new example that names others needs a line in `FILES` or `RUNS`.
"""

import contextlib
import fnmatch
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.cli import small_files

ROOT = Path(__file__).parents[2]
# The tutorial's blocks depend on each other, so it has a test of its own.
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(set((ROOT / "docs").glob("*.md")) - {TUTORIAL})]
BLOCK = re.compile(r"(<!-- not run -->\n+)?^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
ROUNDS = 2

VISITS = "--client user_id --label bought"
# The first pattern that a word of the script matches says how to make it.
FILES = {
    "plays/*": small_files.write_play,
    "heart/*": small_files.write_hospital,
    "hospitals.csv": small_files.write_hospitals,
    "homes.csv": small_files.write_homes,
    "*.csv": small_files.write_visits,
    "photos.npz": functools.partial(small_files.write_images, client="phone"),
    "photos": small_files.write_photos,
    "new-photos": small_files.write_photos,
    "mnist.npz": functools.partial(small_files.write_images, rows=600),
    "*.npz": small_files.write_images,
    "*.onnx": small_files.write_onnx,
    "*.tflite": small_files.write_tflite,
}
RUNS = {
    "runs/digits": "digits",
    "runs/heart": "heart/*.data --client-per-file --label c13",
    "runs/private": f"visits.csv {VISITS} --epsilon 3 --public-statistics",
    "runs/*": f"visits.csv {VISITS}",
}
OUTPUT = re.compile(r"(?:--out|--per-client|beamfed export \S+) (\S+)")


class Example(NamedTuple):
    page: Path
    line: int
    script: str
    is_run: bool


def examples_in(page):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        marked, language, script = block.groups()
        if language in ("", "console"):  # a transcript, whose commands follow a prompt
            script = "\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", script, re.MULTILINE))
        elif language not in ("sh", "bash"):
            continue
        if re.search(r"^beamfed ", script, re.MULTILINE):
            line = text.count("\n", 0, block.start(3)) + 1
            yield Example(page, line, script.replace("\\\n", ""), not marked)


EXAMPLES = [example for page in PAGES for example in examples_in(page)]


def with_few_rounds(script):
    script = re.sub(r" --rounds \d+", "", script)
    # A study keeps one seed, and the last of each setting's values.
    script = re.sub(r"(--vary [\w-]+=)\S*,", r"\1", re.sub(r" --seeds \d+", "", script))
    script = re.sub(r"^beamfed compare ", r"\g<0>--seeds 1 ", script, flags=re.MULTILINE)
    trains = r"^beamfed (train|run|compare) "
    return re.sub(trains, rf"\g<0>--rounds {ROUNDS} ", script, flags=re.MULTILINE)


def inputs_of(script):
    """The words of its commands, other than the names of what those write."""
    commands = re.findall(r"^beamfed .*", re.sub("[\"']", "", script), re.MULTILINE)
    outputs = {name for command in commands for name in OUTPUT.findall(command)}
    return sorted({word for command in commands for word in command.split()} - outputs)


def first_match(table, word):
    return next((entry for pattern, entry in table.items() if fnmatch.fnmatch(word, pattern)), None)


def make_input(word, cli):
    if arguments := first_match(RUNS, word):
        for argument in arguments.split():
            make_input(argument, cli)
        trained = cli("train", *arguments.split(), "--rounds", 1, "--out", word)
        assert trained.status == 0, trained.err
    elif word.startswith("date="):
        make_input(f"visits/{word.removeprefix('date=')}.csv", cli)
    elif write := first_match(FILES, word):
        pattern = f"{word}*.csv" if word.endswith("/") else word
        for path in {Path(pattern.replace("*", name)) for name in "abcd"}:
            path.parent.mkdir(exist_ok=True)
            write(path)


def make_modules(page):
    """The checkout's programs, and the page's first examples as `my_module.py` and `job.yaml`."""
    shutil.copytree(ROOT / "pipelines", "pipelines")
    blocks = BLOCK.findall(page.read_text())
    code = next((code for _, language, code in blocks if language == "python"), "")
    Path("job.yaml").write_text(next((job for _, kind, job in blocks if kind == "yaml"), ""))
    Path("my_module.py").write_text(re.split(r"^run = ", code, flags=re.MULTILINE)[0])


def on_loopback_only(words):
    """A job server and its workers listen on every interface, and on a port that the page fixes."""
    isolated = [ROOT / "tests/runners/isolated.sh", sys.executable, "-c"]
    if subprocess.run([*isolated, ""], capture_output=True).returncode:
        reason = "This example starts a server, and there are no network namespaces here."
        subprocess.run([ROOT / "tests/skip.sh", "namespaces", reason], check=True)
        pytest.skip(reason)
    return [*isolated, "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *words]


def run_script(script):
    """Its exit status and all that it printed. What it leaves running is ended."""
    Path("example.sh").write_text(script)
    words = ["bash", "-e", "-o", "pipefail", "-x", "./example.sh"]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with open("example.log", "w") as log:
        shell = subprocess.Popen(
            on_loopback_only(words) if "--runner" in script else words,
            env={**os.environ, "PATH": path},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        return shell.wait(), Path("example.log").read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "example", [e for e in EXAMPLES if e.is_run], ids=lambda e: f"{e.page.name}:{e.line}"
)
@pytest.mark.slow
def test_an_example_runs(example, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_modules(example.page)
    for word in inputs_of(example.script):
        make_input(word, cli)
    status, printed = run_script(with_few_rounds(example.script))
    assert status == 0, printed
    assert "Traceback" not in printed
    for name in OUTPUT.findall(example.script):
        assert Path(name.strip("\"'")).exists(), name


def test_a_failing_command_fails_its_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed = run_script("beamfed export runs/absent model.npz | cat\nbeamfed --version\n")
    assert status == 2 and "runs/absent" in printed


def test_only_examples_that_need_a_cloud_or_a_cluster_are_not_run():
    runners = [re.findall(r"--runner=(\w+)", e.script) for e in EXAMPLES if not e.is_run]
    servers = ["PrismRunner", "FlinkRunner", "PortableRunner", "PortableRunner", "DataflowRunner"]
    assert runners == [[name] for name in servers]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_is_in_a_block_that_is_overlooked(page):
    def commands_in(text):
        return len(re.findall(r"^\s*(?:\$ )?beamfed [a-z]+ ", text, re.MULTILINE))

    blocks = re.findall(r"```.*?```", page.read_text(), re.DOTALL)
    assert sum(map(commands_in, blocks)) == sum(commands_in(e.script) for e in examples_in(page))
