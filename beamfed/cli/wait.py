"""`beamfed wait`."""

from collections.abc import Sequence

import click

from beamfed.cli.common import BeamCommand, example, json_option
from beamfed.cli.inspect_run import show_outcome


@click.command("wait", cls=BeamCommand, epilog=example("beamfed wait runs/digits"))
@click.argument("run")
@json_option
def command(run: str, as_json: bool, beam_flags: Sequence[str]) -> None:
    """Wait until a run has ended, and show its result.

    The exit status is 0 if the run has finished, and 1 if it stopped, diverged or failed.
    Interrupting this command leaves the run going. You need Beam's flags here only to give
    credentials.
    """
    import beamfed as bf

    show_outcome(bf.open_run(run).wait(beam_flags=beam_flags), run, as_json)
