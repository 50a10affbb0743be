"""The entry point: finds the command, and turns errors into one message and an exit status."""

import atexit
import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any

import click

from beamfed.cli import COMMANDS, logs
from beamfed.cli.commands import command_named
from beamfed.cli.common import example, print_json
from beamfed.cli.flags import with_flags
from beamfed.errors import GateError, InputError, JobError
from beamfed.runners.importing import own_process

_log = logging.getLogger(__name__)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return command_named(cmd_name) if cmd_name in COMMANDS else None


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
    with logs.as_asked(arguments):
        return _run(arguments)


def _run(arguments: Sequence[str]) -> int:
    so_far: dict[str, Any] = {}  # A command puts here what `--json` should print beside an error.

    def print_failure(message: str, run: str | None = None) -> None:
        """Prints the failure as a JSON object, if `--json` was given."""
        if "--json" in arguments:
            print_json({"error": message, **so_far, **_summary_of(run)})

    try:
        beamfed.main(list(arguments), prog_name="beamfed", standalone_mode=False, obj=so_far)
    except click.ClickException as error:
        shown = io.StringIO()
        error.show(shown)
        logs.say("error", shown.getvalue().rstrip())
        print_failure(error.format_message())
        return 2
    except GateError as error:
        logs.say("error", message := with_flags(str(error)), "Stopped: ")
        so_far.update(error.findings)
        print_failure(message)
        return 3
    except (InputError, JobError, OSError) as error:
        from beamfed.runners.failures import describe

        _log.debug("The command failed.", exc_info=True)
        message = with_flags(describe(error))
        logs.say("error", message, "Error: ")
        print_failure(message, getattr(error, "run", None))
        wrong_path = FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError
        return 2 if isinstance(error, InputError | wrong_path) else 1
    except (click.Abort, KeyboardInterrupt):
        message = "Interrupted. Run the same command again to go on."
        logs.say("error", message)
        print_failure(message)
        return 130
    return 0


def _summary_of(run: str | None) -> dict[str, Any]:
    """Returns the summary of the run that failed, or nothing if no run can be read."""
    if run:
        from beamfed.workflows.run import Run

        # An error here must not hide the one that is being reported.
        with contextlib.suppress(InputError, OSError):
            return Run(run).summary()
    return {}


def main() -> None:
    """Runs the `beamfed` program, and exits with the command's status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logs.set_up()
    own_process()
    status = run(sys.argv[1:])
    if status in (1, 130):
        _exit_now(status)
    sys.exit(status)


def _exit_now(status: int) -> None:
    """Exits without waiting for the threads of an abandoned job, which may never end."""
    atexit._run_exitfuncs()  # They stop any job server that Beam started.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(status)
