"""The commands of docs/tutorial.md run in order as they are written, and print what it shows."""

import re
import shutil

import pytest

from tests.cli.test_shell_examples import ROOT, TUTORIAL, run_script


def blocks_of(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL.read_text(), re.M | re.S)


@pytest.mark.slow
def test_the_tutorial_runs_from_start_to_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "pipelines", "pipelines")
    # The test environment has every extra already.
    script = re.sub(r"^pip install .*\n", "", "".join(blocks_of("sh")), flags=re.M)
    status, printed = run_script(script)
    assert status == 0, printed
    for line in "".join(blocks_of("text")).splitlines():
        assert line in printed
    for name in re.findall(r"`(runs/\w+/[\w.]+)`", TUTORIAL.read_text()):
        assert (tmp_path / name).is_file()
    assert (tmp_path / "runs/nights/2026-01-31").is_dir()
