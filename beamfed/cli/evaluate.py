"""`beamfed evaluate`."""

from typing import Any

import click

from beamfed.cli.common import (
    BeamCommand,
    example,
    json_option,
    print_json,
    round_option,
    threads_option,
)
from beamfed.cli.data_options import data_options, dataset_from
from beamfed.cli.privacy_options import answer_options, reproducible_option
from beamfed.terminal import counted, print_table, show

_MOST_CLASSES_SHOWN = 30


@click.command(
    "evaluate",
    cls=BeamCommand,
    epilog=example("beamfed evaluate runs/visits march.csv --per-client clients.csv"),
)
@click.argument("run")
@click.argument("data", nargs=-1, required=True)
@round_option
@click.option(
    "--per-client", metavar="FILE", help="Write each client's metrics to a .csv or .parquet file."
)
@click.option(
    "--shared",
    is_flag=True,
    help="If the run has a personal model for each client, measure the shared model instead.",
)
@click.option(
    "--finetune-epochs",
    type=int,
    metavar="N",
    help="Let each client first train for N epochs on four fifths of its rows, and "
    "measure it on the rest.",
)
@click.option(
    "--finetune-lr",
    type=float,
    metavar="X",
    help="The learning rate for --finetune-epochs.  [default: the clients' rate in the run]",
)
@answer_options
@reproducible_option
@threads_option
@json_option
@data_options
def command(run: str, data: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Measure a run's model on every row of DATA, overall and across clients.

    DATA is read in the same way as the training data, and needs no client column. Flags that are
    not listed here, such as --runner, are passed to Beam.
    """
    from beamfed.features.baseline import Baseline
    from beamfed.runs.stored import stored
    from beamfed.workflows.evaluation import evaluate, run_to_evaluate
    from beamfed.workflows.other_data import client_defaults

    opened = run_to_evaluate(run)
    if not given["client"] and given["split_into"] is None:
        given |= client_defaults(stored(opened).features, data)
    found = evaluate(opened, dataset_from(data, given, opened.settings.get("seed", 0)), **given)
    if as_json:
        print_json(found)
        return
    if "privacy" in found:
        _print_private(run, found)
        return
    spread, clients = found.pop("spread"), found.pop("clients")
    examples = counted(found.pop("examples"), "example")
    examples += f" of {counted(clients, 'client')}" if clients else ""
    click.echo(f"{show(run)} after round {found.pop('round')}, on {examples}")
    tables = {name: found.pop(name) for name in list(found) if isinstance(found[name], dict)}
    print_table((name, x) for name, x in found.items() if x or not name.endswith("unseen_labels"))
    if baseline := Baseline.among(found):
        click.echo(baseline.describe())
    for name, table in tables.items():
        _print_classes(name.removesuffix("by_class").removesuffix("/"), table)
    if spread and "mean" in spread and clients > 1:
        click.echo(f"Each client's {spread.pop('metric')}")
        print_table([list(spread), list(spread.values())])
    if given["per_client"]:
        click.echo(f"Wrote {show(given['per_client'])}")


def _print_private(run: str, found: dict[str, Any]) -> None:
    privacy = found["privacy"]
    click.echo(f"{show(run)} after round {found['round']}, as means over the clients")
    rows = ([name, found[name], *ends] for name, ends in found["intervals"].items())
    print_table([["", "with noise", "low (95%)", "high (95%)"], *rows])
    if privacy.get("reproducible"):
        click.echo("The noise follows from the seed, so these are not private.")
    else:
        click.echo(f"Private with epsilon {privacy['epsilon']:g} and delta {privacy['delta']:g}.")


def _print_classes(label: str, table: dict[str, dict[str, float]]) -> None:
    commonest = sorted(table, key=lambda name: -table[name]["examples"])[:_MOST_CLASSES_SHOWN]
    if not commonest:
        return
    click.echo(f"Each class of {show(label)}" if label else "Each class")
    rows = ([name, *row.values()] for name, row in table.items() if name in commonest)
    print_table([["class", *table[commonest[0]]], *rows])
    if rarer := len(table) - len(commonest):
        click.echo(f"--json has the {rarer:,} rarer ones too.")
