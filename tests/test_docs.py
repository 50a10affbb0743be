"""The Python examples in the README and the manual run, and their links lead somewhere.

`cli/test_shell_examples.py` runs the shell examples.
"""

import re
import shlex
from pathlib import Path

import click
import pytest

from beamfed.cli.main import beamfed
from docs import write_api

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PYTHON = re.compile(r"(<!-- not run -->\n+)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?beamfed ((?:.*\\\n)*.*)", re.MULTILINE)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
@pytest.mark.slow
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "example"}
    for block in PYTHON.finditer(text):
        # Padded, so that a traceback gives the line in the page.
        code = compile("\n" * text.count("\n", 0, block.start(2)) + block[2], str(page), "exec")
        if not block[1]:
            exec(code, namespace)


@each_page
def test_commands_use_flags_that_exist(page):
    blocks = re.findall(r"^```(?:sh|bash|console)\n(.*?)^```", page.read_text(), re.M | re.S)
    for line in (found for block in blocks for found in COMMAND.findall(block)):
        name, *arguments = shlex.split(line.replace("\\\n", " "), comments=True)
        stop = next((i for i, word in enumerate(arguments) if word in ("|", ">", "&&", "&")), None)
        command = beamfed.get_command(click.Context(beamfed), name)
        assert command is not None, line
        command.make_context(name, arguments[:stop])


@each_page
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", prose):
        assert (page.parent / target).exists(), target


@each_page
def test_links_lead_to_headings(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / (target or page)).read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
        assert anchor in anchors, f"{target}#{anchor}"


def test_the_api_reference_is_that_of_todays_docstrings():
    assert (ROOT / "docs/api.md").read_text() == write_api.page(), "Run `make docs`."


def test_every_public_name_has_a_docstring():
    assert [e.name for e in write_api.entries() if not (e.text or e.is_attribute)] == []
