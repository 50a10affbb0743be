"""Finds a command by its name."""

import functools
import importlib

import click

_log_option = click.option(
    "--log",
    type=click.Choice(["text", "json"]),
    expose_value=False,  # `logs.as_asked` reads this flag before click does.
    help="With json, write each message on stderr as a JSON object with a timestamp.  "
    "[default: text]",
)


@functools.cache
def command_named(name: str) -> click.Command:
    """Imports one of `COMMANDS`, and adds `--log`, which every command has."""
    command: click.Command = importlib.import_module(f"beamfed.cli.{name}").command
    return _log_option(command)
