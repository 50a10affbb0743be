"""`beamfed cancel`."""

from collections.abc import Sequence

import click

from beamfed.cli.common import BeamCommand, example, json_option, print_json
from beamfed.cli.status import show_status, status_of


@click.command("cancel", cls=BeamCommand, epilog=example("beamfed cancel runs/digits"))
@click.argument("run")
@json_option
def command(run: str, as_json: bool, beam_flags: Sequence[str]) -> None:
    """Stop a run, and cancel its Beam job.

    The finished rounds are kept. To resume the run, give the command that started it again. You
    need Beam's flags here only to give credentials.
    """
    import beamfed as bf

    has_ended = bf.open_run(run).cancel(beam_flags=beam_flags)
    found = status_of(run, beam_flags)
    if as_json:
        print_json(found | {"job_ended": has_ended})
        return
    show_status(run, found)
    if not has_ended:
        click.echo(
            "Its job is not known to have ended. It may no longer write to the run, and stops by "
            "itself at its next round."
        )
