"""Rewrites the library's messages for the command line.

A message names a setting as Python does, between backticks: `batch_size`, or `split_into=5`. On its
way to the terminal, each of those becomes the flag: --batch-size, or --split-into 5.
"""

import ast
import functools
import re
import shlex

from beamfed.cli import COMMANDS
from beamfed.cli.commands import command_named

# Backticks just after a quote are part of the user's own text, and are left alone.
_SETTING = re.compile(r"(?<!')`([a-z_.]+)(?:=([^`]+))?`")
# The settings whose flags have another name.
_OTHER_NAMES = {
    "columns": "kind",
    "scales": "scale",
    "client.rate": "client_lr",
    "server.rate": "server_lr",
    "bf.fedavg": "algorithm fedavg",
}


def with_flags(message: str) -> str:
    """Replaces each setting in a message with its flag, if any command has that flag."""
    return _SETTING.sub(_flag, message)


def _flag(setting: re.Match[str]) -> str:
    name = _OTHER_NAMES.get(setting[1], setting[1]).removeprefix("bf.aggregators.")
    flag = "--" + re.sub("[_.]", "-", name)
    if flag.split()[0] not in _known_flags():
        return setting[0]
    if setting[2] in (None, "True"):
        return flag
    if setting[2] == "False":
        return f"--no-{flag.removeprefix('--')}"
    try:
        value = _as_typed(ast.parse(setting[2], mode="eval").body)
    except (SyntaxError, ValueError):  # such as a name that was shortened for the message
        return f"{flag} {setting[2]}"
    return f"{flag} {shlex.quote(value)}"


def _as_typed(value: ast.expr, separator: str = ",") -> str:
    """Writes a Python value as it would be typed after a flag."""
    match value:
        case ast.Constant(constant):
            return str(constant)
        case ast.List(items) | ast.Tuple(items):
            return separator.join(map(_as_typed, items))
        case ast.Dict(keys, values):
            pairs = zip(filter(None, keys), values, strict=True)
            return ",".join(f"{_as_typed(key)}={_as_typed(item, ':')}" for key, item in pairs)
        case ast.Call(ast.Attribute(attr=name)):  # such as bf.models.mlp()
            return name
    return ast.unparse(value)  # a placeholder such as N, or a negative number


@functools.cache
def _known_flags() -> set[str]:
    commands = map(command_named, COMMANDS)
    return {flag for command in commands for option in command.params for flag in option.opts}
