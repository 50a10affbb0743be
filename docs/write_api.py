"""Prints the reference of the Python API, which `make docs` saves as docs/api.md.

The names come from the pinned list of public names, and the text from their docstrings.
"""

import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import beamfed as bf

PINNED = Path(__file__).parent.parent / "tests/compatibility/public_surface.txt"
# A name belongs to the first section that has a pattern for it.
SECTIONS = {
    "Data": "load Dataset Store forget",
    "Training": "train run compare Study Run open_run evaluate predict write_report",
    "Algorithms": "fed(?!erated).* scaffold ditto kmeans process BoundModel client_parts",
    "Optimizers": "sgd adam adagrad yogi schedules",
    "Aggregators": "aggregators",
    "Models": "models Net import_model from_torch to_state_dict lite",
    "Privacy": "Privacy budget open_budget",
    "Analytics": "analyze analytics",
    "Beam": "WriteToStore Train ModelHandler RunRound BeamContext",
    "Errors": ".*Error",
    "Federated computations": "federated_.* sequence_.* tensor_computation .*Computation Process "
    "FederatedContext context_stack forms",
    "Types": ".*Type type_at_.* CLIENTS SERVER Struct map_structure",
    "Ops and gradients": "grad value_and_grad ops",
    "Graphs": "graph",
    "TensorBoard events": "events",
}
HEAD = """\
# Python API

<!-- `make docs` generates this page from the docstrings. Edit those. -->

These are the public names of `import beamfed as bf`. A later release keeps them working, along with
whatever the [other pages](../README.md#manual) teach. Any other name is private.
"""


class Entry(NamedTuple):
    name: str
    signature: str
    text: str  # empty if it lacks a docstring
    is_member: bool
    is_attribute: bool  # such as a dataclass's field, which cannot have a docstring


def entry_for(line: str) -> Entry:
    name, bracket, arguments = line.partition("(")
    *owners, last = name.split(".")[1:]
    owner = functools.reduce(getattr, owners, bf)
    is_member = inspect.isclass(owner)
    value: Any = inspect.getattr_static(owner, last, None) if is_member else getattr(owner, last)
    is_property = isinstance(value, property | functools.cached_property)
    is_attribute = not (bracket or is_property or inspect.isclass(value))
    text = "" if is_attribute else own_docstring(getattr(owner, last))
    signature = bracket + re.sub(r"^self(, )?", "", arguments)
    return Entry(name, signature, text, is_member, is_attribute)


def own_docstring(value: Any) -> str:
    """Without those that Python makes up for a dataclass or a named tuple."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


def entries() -> list[Entry]:
    return [entry_for(line) for line in PINNED.read_text().splitlines() if line.startswith("bf.")]


def section_of(name: str) -> tuple[str, int]:
    """Its section, and its place there."""
    for title, patterns in SECTIONS.items():
        for place, pattern in enumerate(patterns.split()):
            if re.fullmatch(pattern, name.split(".")[1]):
                return title, place
    raise ValueError(f"Add {name} to one of the SECTIONS.")


def as_markdown(docstring: str) -> str:
    """Makes a list of each indented block under a heading such as `Args:`."""

    def as_list(block: re.Match[str]) -> str:
        items = re.sub(r"^(\S+): ", r"- `\1`: ", textwrap.dedent(block[2]), flags=re.M)
        return f"{block[1]}\n\n{items}"

    return re.sub(r"^((?:Args|Attributes|Raises):)\n((?: .*\n?)+)", as_list, docstring, flags=re.M)


def describe(entry: Entry, members: list[Entry]) -> Iterator[str]:
    yield f"### `{entry.name}`"
    if entry.signature:
        call = textwrap.fill(entry.name + entry.signature, 100, subsequent_indent="    ")
        yield f"```text\n{call}\n```"
    yield as_markdown(entry.text)
    if attributes := [f"`{m.name.rpartition('.')[2]}`" for m in members if m.is_attribute]:
        yield textwrap.fill(f"Attributes: {', '.join(attributes)}.", 100)
    for member in members:
        if not member.is_attribute:
            call = member.name.rpartition(".")[2] + member.signature
            item = f"**`{call}`**\n{as_markdown(member.text)}"
            yield "- " + textwrap.indent(item, "  ").lstrip()


def page() -> str:
    found = entries()
    links = (f"[{title}](#{title.lower().replace(' ', '-')})" for title in SECTIONS)
    parts = [HEAD.rstrip(), " ·\n".join(links)]
    for title in SECTIONS:
        parts.append(f"## {title}")
        own = [entry for entry in found if section_of(entry.name)[0] == title]
        for entry in sorted(own, key=lambda entry: section_of(entry.name)[1]):
            if not entry.is_member:
                members = [m for m in own if m.name.rpartition(".")[0] == entry.name]
                parts += describe(entry, members)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    print(page(), end="")
