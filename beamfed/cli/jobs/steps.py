"""Turns a job file into a list of commands that are ready to run."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import click

from beamfed.cli import COMMANDS
from beamfed.cli.commands import command_named
from beamfed.cli.common import BeamCommand
from beamfed.cli.flags import with_flags
from beamfed.cli.jobs import keys
from beamfed.cli.jobs.checks import check_private_gate, check_without_data
from beamfed.cli.jobs.metric_names import check_metric_names
from beamfed.cli.jobs.nodes import Node, read_yaml
from beamfed.cli.jobs.parameters import Parameters
from beamfed.cli.running import default_out
from beamfed.data.names import quote
from beamfed.errors import InputError, suggest
from beamfed.records import files
from beamfed.runners import Runner
from beamfed.runners.switches import is_switch, switch_flags

_SECTIONS = ("parameters", "beam", "steps")
_STEP_NAMES = tuple(name for name in COMMANDS if name != "apply")
_MOST_STEPS = 1000
_EXAMPLE = "- train: {data: digits, out: runs/digits}"


@dataclass(frozen=True)
class Step:
    """One command of a job file, with its checked arguments."""

    name: str
    node: Node
    context: click.Context  # Its `params` are converted, and have their defaults filled in.
    beam_flags: Sequence[str]

    def run(self, as_json: bool) -> None:
        """Runs the step's command."""
        self.context.params["as_json"] = as_json
        self.reach_remote_files()
        with self.context:
            self.context.command.invoke(self.context)

    def reach_remote_files(self) -> None:
        """Makes later reads and writes of remote files use this step's flags for Beam."""
        if self.beam_flags:
            Runner(self.beam_flags)  # Making a runner sets up the file systems.


def read_job(
    path: str, given: Mapping[str, str], beam_flags: Sequence[str], parent: click.Context | None
) -> list[Step]:
    """Reads a job file, and checks all that can be checked without the data.

    Args:
      path: The job file.
      given: The values of its parameters, from `--set`.
      beam_flags: Beam's flags from the command line, which override those in the file.
      parent: The context of the `apply` command.
    """
    root = read_yaml(path)
    sections = root.mapping("A job file")
    for key, node in sections.items():
        if key not in _SECTIONS:
            hint = " A command goes under 'steps'." if key in COMMANDS else suggest(key, _SECTIONS)
            node.refuse(f"A job has parameters, beam and steps, and no {quote(key)}.{hint}")
    absent = Node(None, path, root.line)
    declared, beam, steps = (sections.get(key, absent) for key in _SECTIONS)
    parameters = Parameters(declared, given)
    beam, steps = parameters.filled(beam), parameters.filled(steps)
    if not isinstance(steps.value, list) or not steps.value:
        steps.refuse(f"A job needs 'steps', a list in which each is like: {_EXAMPLE}")
    if len(steps.value) > _MOST_STEPS:
        steps.refuse(f"A job has at most {_MOST_STEPS:,} steps.")
    shared = beam.mapping("'beam'")
    _beam_flags(shared, beam_flags, beam)  # Checked first, so that an error gets this line.
    found = [_step(node, shared, beam_flags, parent) for node in steps.value]
    _check_gates(found)
    return found


def _check_gates(steps: Sequence[Step]) -> None:
    """Checks the gate of each `export` of a run that an earlier step trains."""
    trained = {}
    for step in steps:
        values = step.context.params
        if step.name == "train":
            trained[files.absolute(values["out"] or default_out(values["data"]))] = values
        elif step.name == "export" and (train := trained.get(files.absolute(values["run"]))):
            with _located(step.node.mapping(step.name), step.node):
                check_metric_names(values, train)
                check_private_gate(values, train)


def check_waits(steps: Sequence[Step]) -> None:
    """Refuses a step that would read a detached run before it has finished."""
    unfinished: set[str] = set()
    for step in steps:
        values = step.context.params
        named = {files.absolute(path) for path in _texts(values.values())}
        if step.name in ("wait", "cancel"):
            unfinished -= named
        elif step.name != "status" and (runs := named & unfinished):
            step.node.refuse(f"{min(runs)} is detached, so put a wait step for it before this one.")
        if values.get("detach"):
            unfinished.add(files.absolute(values["out"] or default_out(values["data"])))


def _texts(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, tuple):
            yield from _texts(value)
        elif isinstance(value, str):
            yield value


def _step(
    item: Node, beam: Mapping[str, Node], more_flags: Sequence[str], parent: click.Context | None
) -> Step:
    name, node = _command_of(item)
    command, entries = command_named(name), dict(node.mapping(name))
    takes_beam = isinstance(command, BeamCommand)
    own = entries.pop("beam") if takes_beam and "beam" in entries else Node(None, node.file, 0)
    flags = _beam_flags({**beam, **own.mapping("'beam'")}, more_flags, own if own.value else node)
    values, nodes = {}, dict[str | None, Node]()
    for key, entry in entries.items():
        parameter = keys.parameter_for(command, key, entry)
        if earlier := nodes.get(parameter.name):
            entry.refuse(f"{quote(key)} is given twice, first on line {earlier.line}.")
        nodes[parameter.name] = entry
        values[parameter.name] = keys.value_for(parameter, key, entry)
    try:
        # The values go in as defaults, so that none of them can be taken for a flag.
        context = command.make_context(name, [], parent, default_map=values)
    except click.BadParameter as error:
        assert error.param is not None
        key, place = keys.key_of(error.param), nodes.get(error.param.name, node)
        if isinstance(error, click.MissingParameter):
            place.refuse(f"{name} needs the key {quote(key)}.")
        hint = suggest(str(place.value), getattr(error.param.type, "choices", ()))
        place.refuse(f"In {quote(key)}, {error.message}{hint}")
    if takes_beam:
        context.params["beam_flags"] = flags
    with _located(entries, node):
        check_without_data(name, dict(context.params))
    return Step(name, node, context, flags)


def _command_of(item: Node) -> tuple[str, Node]:
    if not isinstance(item.value, dict) or not item.value:
        item.refuse(f"A step is a command with its keys, as in: {_EXAMPLE}")
    (name, node), *others = item.value.items()
    if name not in _STEP_NAMES:
        hint = suggest(name, _STEP_NAMES) or f" The steps are: {', '.join(_STEP_NAMES)}."
        node.refuse(f"There is no step {quote(name)}.{hint}")
    if others:
        key, extra = others[0]
        advice = "Start it with a dash." if key in _STEP_NAMES else f"Indent it under {name}."
        extra.refuse(f"A step has one command, and {quote(key)} stands beside {name}. {advice}")
    return name, node


def _beam_flags(entries: Mapping[str, Node], more: Sequence[str], place: Node) -> list[str]:
    """Returns the flags of a `beam` section followed by `more`, after checking them all."""
    flags = []
    for key, node in entries.items():
        if not re.fullmatch(r"\w[\w-]*", key):
            node.refuse(f"Name Beam's flags without dashes, as in runner, not {quote(key)}.")
        if is_switch(key):
            flags += switch_flags(key, keys.is_on(key, node))
        elif isinstance(node.value, dict):  # such as labels
            flags += [f"--{key}={name}={entry.text(name)}" for name, entry in node.value.items()]
        else:
            flags += [f"--{key}={text}" for text in node.texts(key)]
    with _located(entries, place):
        Runner([*flags, *more])
    return [*flags, *more]


@contextlib.contextmanager
def _located(entries: Mapping[str, Node], otherwise: Node) -> Iterator[None]:
    """Adds a line number to an `InputError`.

    The line is that of the first key whose flag or value appears in the message. If none appears,
    it is the line of `otherwise`.
    """
    try:
        yield
    except InputError as error:
        message, places = with_flags(str(error)), []
        for key, node in entries.items():
            words = ["--" + re.sub("[-_]", "[-_]", key)]
            values = node.value if isinstance(node.value, list) else [node]
            texts = [v.value for v in values if isinstance(v.value, str)]
            words += [re.escape(part) for text in texts for part in text.split(":") if part]
            if found := re.search(rf"(?<![\w.-])({'|'.join(words)})(?![\w-])", message):
                places.append((found.start(), node))
        min(places, key=lambda place: place[0], default=(0, otherwise))[1].refuse(message)
