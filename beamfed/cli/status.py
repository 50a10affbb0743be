"""`beamfed status`."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import click

from beamfed.cli.common import BeamCommand, example, json_option, print_json
from beamfed.cli.flags import with_flags
from beamfed.terminal import escaped_lines, print_table, show


@click.command("status", cls=BeamCommand, epilog=example("beamfed status runs/digits"))
@click.argument("run")
@json_option
def command(run: str, as_json: bool, beam_flags: Sequence[str]) -> None:
    """Show whether a run is still going, and how many rounds it has done.

    The status is running, finished, stopped, diverged or failed. For a run that was started with
    --detach, beamfed asks the runner about the job. You need Beam's flags here only to give
    credentials.
    """
    found = status_of(run, beam_flags)
    if as_json:
        print_json(found)
    else:
        show_status(run, found)


def status_of(run: str, beam_flags: Sequence[str] = ()) -> dict[str, Any]:
    """Returns a run's status and progress. The cause of a failure names settings as flags."""
    from beamfed.records import files
    from beamfed.runs import following

    found = following.report(files.absolute(run), beam_flags)
    return found | ({"cause": with_flags(found["cause"])} if "cause" in found else {})


def show_status(run: str, found: Mapping[str, Any]) -> None:
    """Prints what `status_of` returned."""
    job = f" (job {show(found['job'])})" if "job" in found else ""
    rounds = f"{found['round']:,} of {found['rounds']:,} rounds"
    click.echo(f"{show(run)}: {found['status']}, with {rounds}{job}")
    if "cause" in found:
        click.echo(escaped_lines(found["cause"]))


def show_submitted(run: str, as_json: bool, beam_flags: Sequence[str]) -> None:
    """Prints the status of a run that `--detach` has submitted, and the commands that follow it."""
    found = status_of(run, beam_flags)
    if as_json:
        print_json(found)
        return
    show_status(run, found)
    if found["status"] == "running":
        quoted = shlex.quote(run)
        click.echo("Next")
        print_table(
            [
                (f"beamfed status {quoted}", "show how far it is"),
                (f"beamfed wait {quoted}", "wait for its result"),
                (f"beamfed cancel {quoted}", "stop it"),
            ]
        )
