"""The entry point: finds the command, and turns errors into one message and an exit status."""

import importlib
import logging
import signal
import sys
from collections.abc import Sequence

import click

from beamfed.cli.common import example
from beamfed.errors import InputError, JobError

# Each is the `command` of the module of that name, which imports the library only when it runs.
COMMANDS = (
    "train",
    "partition",
    "evaluate",
    "predict",
    "analyze",
    "run",
    "export",
    "inspect",
    "report",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"beamfed.cli.{cmd_name}").command
        return command


@click.group(
    cls=_Commands,
    epilog=example("beamfed train digits --out runs/digits"),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="beamfed")
def beamfed() -> None:
    """Federated learning and analytics on Apache Beam."""


def run(arguments: Sequence[str]) -> int:
    """Runs one command and returns its exit status."""
    try:
        beamfed.main(list(arguments), prog_name="beamfed", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        return 2
    except (InputError, JobError, OSError) as error:
        click.echo(f"Error: {error}", err=True)
        wrong_path = FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError
        return 2 if isinstance(error, InputError | wrong_path) else 1
    except (click.Abort, KeyboardInterrupt):
        click.echo("Interrupted. Run the same command again to go on.", err=True)
        return 130
    return 0


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    warnings = logging.StreamHandler()
    warnings.setFormatter(logging.Formatter("Warning: %(message)s"))
    logging.getLogger("beamfed").addHandler(warnings)
    sys.exit(run(sys.argv[1:]))
