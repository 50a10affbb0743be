"""`beamfed forget`."""

import click

from beamfed.cli.common import BeamCommand, example, json_option, print_json
from beamfed.terminal import counted, show

_MODELS = (
    "Trained models are not changed, except that a run drops these clients' personal models. A "
    "shared model may still reflect these clients, and so may any run that starts from it."
)


@click.command(
    "forget",
    cls=BeamCommand,
    epilog=example(
        "beamfed forget stores/visits --clients leavers.txt",
        "beamfed forget runs/visits --clients leavers.txt",
    ),
)
@click.argument("path")
@click.option(
    "--clients",
    required=True,
    metavar="FILE",
    help="A file with the ids of the clients to remove, one on each line.",
)
@click.option(
    "--encoding",
    metavar="NAME",
    help="The encoding of FILE, if it is not UTF-8, UTF-16 or Windows-1252.",
)
@json_option
def command(
    path: str, clients: str, encoding: str | None, as_json: bool, beam_flags: list[str]
) -> None:
    """Remove clients from a store, or from a run's copy of its data.

    PATH is the store or the run. A run also drops these clients' personal models. Shared models and
    your own files are not changed. Flags that are not listed here, such as --runner, are passed to
    Beam.
    """
    from beamfed.workflows.forgetting import forget

    found = forget(path, clients, encoding=encoding, beam_flags=beam_flags)
    if as_json:
        print_json(found | {"note": _MODELS})
        return
    counts = counted(found["clients"], "client"), counted(found["examples"], "row")
    click.echo(f"Removed {' and '.join(counts)} from {show(path)}.\n{_MODELS}")
