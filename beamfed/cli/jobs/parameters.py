"""A job's parameters. They are filled in after the YAML is read, so a value is only ever text."""

import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence

from beamfed.cli.jobs.nodes import MOST_CHARACTERS, Node
from beamfed.data.names import listing, quote
from beamfed.errors import InputError, suggest

_NAME = r"[A-Za-z_][\w-]*"
_USE = re.compile(r"(?P<escaped>\$\$\{)|\$\{(?P<name>[^{}]*)\}|\$\{|\$(?P<bare>\w+)")
_log = logging.getLogger(__name__)


def literal(text: str) -> str:
    """Escapes a text for a job file, so that no part of it is taken for a parameter."""
    return text.replace("${", "$${")


def assignments(settings: Sequence[str]) -> dict[str, str]:
    """Parses the values of `--set`, each of which is NAME=VALUE."""
    found: dict[str, str] = {}
    for setting in settings:
        name, has_value, value = setting.partition("=")
        if not has_value:
            raise InputError(f"--set takes NAME=VALUE, as in date=2026-01-31, not {quote(name)}.")
        if found.get(name, value) != value:
            _log.warning("--set gives %s twice, and only its last value counts.", quote(name))
        found[name] = value
    return found


class Parameters:
    """The parameters that a job file declares, with their defaults or the values from `--set`."""

    def __init__(self, declared: Node, given: Mapping[str, str]) -> None:
        defaults = declared.mapping("'parameters'")
        for name in given:
            if name not in defaults:
                known = f"It has: {listing(defaults)}." if defaults else "It has none."
                raise InputError(
                    f"{declared.file} has no parameter {quote(name)}.{suggest(name, defaults)} "
                    + known
                )
        self._values = {name: _value(name, node, given) for name, node in defaults.items()}
        self._characters = 0

    def filled(self, node: Node) -> Node:
        """Returns the node with the parameters filled into its values. Keys are left alone."""
        match node.value:
            case str(text):
                value = _USE.sub(lambda use: self._meaning(use, node), text)
                return dataclasses.replace(node, value=value)
            case list(items):
                return dataclasses.replace(node, value=list(map(self.filled, items)))
            case dict(entries):
                filled = {key: self.filled(entry) for key, entry in entries.items()}
                return dataclasses.replace(node, value=filled)
        return node

    def _meaning(self, use: re.Match[str], node: Node) -> str:
        if use["escaped"]:
            return "${"
        if bare := use["bare"]:
            if bare in self._values:
                node.refuse(f"Write the parameter with braces, as ${{{bare}}}.")
            return use[0]
        if (name := use["name"]) is None:
            node.refuse("A ${ is not closed. For those two characters themselves, write $${.")
        if name not in self._values:
            hint = suggest(name, self._values) or " Declare it under 'parameters'."
            node.refuse(f"There is no parameter {quote(name)}.{hint}")
        self._characters += len(self._values[name])
        if self._characters > MOST_CHARACTERS:
            node.refuse(f"Parameters may add at most {MOST_CHARACTERS:,} characters to a job.")
        return self._values[name]


def _value(name: str, default: Node, given: Mapping[str, str]) -> str:
    if not re.fullmatch(_NAME, name):
        default.refuse(f"A parameter's name has letters, digits, _ and -, unlike {quote(name)}.")
    if default.value is not None and "${" in default.text(name):
        default.refuse("A parameter's value is plain text, so it cannot use another parameter.")
    if default.value is None and not given.get(name):
        # An empty value is refused too, since it usually comes from an unset shell variable.
        cause = "is empty" if name in given else "has no default"
        default.refuse(f"The parameter {quote(name)} {cause}. Give --set {name}=VALUE.")
    return given[name] if name in given else default.text(name)
