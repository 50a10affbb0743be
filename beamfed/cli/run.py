"""`beamfed run`."""

from typing import Any

import click

from beamfed.cli import running
from beamfed.cli.common import BeamCommand, example
from beamfed.cli.data_options import data_options, dataset_from
from beamfed.cli.user_code import import_object
from beamfed.workflows.spec import ProcessSpec


@click.command(
    "run",
    cls=BeamCommand,
    epilog=example(
        "beamfed run my_module:process visits.csv --client user --rounds 10 --out runs/mine"
    ),
)
@click.argument("process", metavar="MODULE:NAME")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--rounds",
    type=int,
    default=ProcessSpec.rounds,
    show_default=True,
    metavar="N",
    help="Go on until the run has N rounds in all.",
)
@running.run_options
@data_options
def command(explain: bool, as_json: bool, **given: Any) -> None:
    """Run a federated algorithm of your own.

    MODULE:NAME names your process. That is a round decorated with @bf.process, or a pair of
    computations (initialize, next). MODULE may also be a path that ends in .py.

    To resume an unfinished run, give the same command again. Flags that are not listed here, such
    as --runner, are passed to Beam.
    """
    running.run_and_show(lambda: spec_from(**given), explain, as_json)


def spec_from(process: str, data: tuple[str, ...], out: str | None, **given: Any) -> ProcessSpec:
    """Makes the spec of a run from the arguments of `run`."""
    pair, out = import_object(process), out or running.default_out(data)
    dataset = dataset_from(data, given, given["seed"])
    return ProcessSpec(process=pair, data=dataset, out=out, **given)
