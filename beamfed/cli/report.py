"""`beamfed report`."""

import click

from beamfed.cli.common import Command, example, json_option, print_json
from beamfed.terminal import show


@click.command(
    "report", cls=Command, epilog=example("beamfed report runs/fedavg runs/fedadam --out both.html")
)
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--out", metavar="FILE", default="report.html", show_default=True, help="The page to write."
)
@json_option
def command(runs: tuple[str, ...], out: str, as_json: bool) -> None:
    """Write a self-contained HTML page about some runs, or about a study.

    The page has the learning curves, how the scores vary across clients, the privacy spent, the
    bytes uploaded and the settings. Runs that differ only by their seed are shown as their mean,
    with a band.
    """
    import beamfed as bf

    bf.write_report(runs, out)
    if as_json:
        print_json({"file": out})
    else:
        click.echo(f"Wrote {show(out)}")
