"""The keys of a step, which are its command's own flags and arguments."""

import re
from collections.abc import Mapping
from typing import Any

import click

from beamfed.cli.jobs.nodes import Node
from beamfed.data.names import quote
from beamfed.errors import suggest

_OF_THE_WHOLE_JOB = ("json", "log")


def key_of(parameter: click.Parameter) -> str:
    """Returns the key that stands for a flag or an argument in a job file."""
    return parameter.opts[0].removeprefix("--").replace("_", "-")


def keys_of(command: click.Command) -> dict[str, click.Parameter]:
    """Returns a command's parameters by their keys.

    An argument also has the names that `--help` shows for it, such as `run` and `model` for
    RUN|MODEL.
    """
    found: dict[str, click.Parameter] = {}
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            words = (word.lower() for word in (parameter.metavar or "").split("|"))
            found |= dict.fromkeys(filter(str.isalpha, words), parameter)
    for parameter in command.params:
        found[key_of(parameter)] = parameter
        found |= {flag.removeprefix("--"): parameter for flag in parameter.secondary_opts}
    return {key: parameter for key, parameter in found.items() if key not in _OF_THE_WHOLE_JOB}


def parameter_for(command: click.Command, key: str, node: Node) -> click.Parameter:
    """Returns the parameter that a key names, or refuses the key with a suggestion."""
    known, spelt = keys_of(command), key.replace("_", "-")
    if spelt in known:
        return known[spelt]
    if spelt in _OF_THE_WHOLE_JOB:
        node.refuse(f"{quote(key)} is for the whole job. Give --{spelt} to `beamfed apply`.")
    longer = [name for name in known if name.endswith(f"-{spelt}")]  # such as client-lr for lr
    hint = f" Did you mean {' or '.join(longer)}?" if longer else suggest(spelt.lower(), known)
    if spelt == "runner":
        hint = " Beam's flags go under 'beam'."
    node.refuse(
        f"{command.name} has no key {quote(key)}."
        + (hint or f" `beamfed {command.name} --help` lists them.")
    )


def value_for(parameter: click.Parameter, key: str, node: Node) -> Any:
    """Converts a key's value to the form that click's parser would give the parameter."""
    if isinstance(parameter, click.Option) and parameter.is_flag:
        is_negative = f"--{key.replace('_', '-')}" in parameter.secondary_opts  # such as no-header
        return is_on(key, node) != is_negative
    metavar = parameter.metavar or ""
    takes_many = parameter.multiple or parameter.nargs == -1
    if isinstance(node.value, dict) and takes_many and "=" in metavar:
        return _pairs(node.value, ":" if ":" in metavar else ",")
    if isinstance(node.value, list) and re.fullmatch(r"\w+,\w+", metavar):
        joined = _joined(node, key, ",")
        return [joined] if takes_many else joined
    return node.texts(key) if takes_many else node.text(key)


def is_on(key: str, node: Node) -> bool:
    """Reads the value of a switch, which is true, yes, on, or their opposites."""
    text = node.text(key).lower()
    if text not in ("true", "yes", "on", "false", "no", "off"):
        node.refuse(f"{quote(key)} is true or false, not {quote(text)}.")
    return text in ("true", "yes", "on")


def _pairs(entries: Mapping[str, Node], separator: str) -> list[str]:
    return [f"{name}={_joined(entry, name, separator)}" for name, entry in entries.items()]


def _joined(node: Node, key: str, separator: str) -> str:
    texts = node.texts(key)
    if isinstance(node.value, list) and any(separator in text for text in texts):
        node.refuse(f"An item of {quote(key)} cannot contain {separator!r}.")
    return separator.join(texts)
