"""`beamfed partition`."""

import shlex
from typing import TYPE_CHECKING, Any

import click

from beamfed.cli.common import BeamCommand, example, json_option, print_json
from beamfed.cli.data_options import data_options, dataset_from
from beamfed.cli.inspect_store import show_store
from beamfed.terminal import counted, show

if TYPE_CHECKING:
    from beamfed.data.changes.appending import Appended


@click.command(
    "partition",
    cls=BeamCommand,
    epilog=example(
        "beamfed partition visits.csv --client user_id --label bought --out stores/visits",
        "beamfed partition digits --split-into 20 --scheme dirichlet --out stores/digits",
        "beamfed partition today.csv --out stores/visits --append",
    ),
)
@click.argument("data", nargs=-1, required=True)
@click.option("--out", required=True, metavar="STORE", help="The folder to write the store to.")
@click.option(
    "--append",
    is_flag=True,
    help="Add DATA to the store. Files that the store has already are skipped.",
)
@data_options
@click.option(
    "--seed",
    default=0,
    show_default=True,
    help="The seed that deals the rows to simulated clients.",
)
@json_option
def command(
    data: tuple[str, ...],
    out: str,
    append: bool,
    seed: int,
    as_json: bool,
    beam_flags: list[str],
    **options: Any,
) -> None:
    """Group DATA by client, into a store that other commands read quickly.

    DATA is one or more files, a folder, a glob, or the built-in `digits` or `synthetic`. Flags that
    are not listed here, such as --runner, are passed to Beam.
    """
    from beamfed.data.dataset import append_to_store, build_store
    from beamfed.runners import Runner

    # The runner is made first, because reading remote DATA may need Beam's flags.
    runner = Runner(beam_flags) if beam_flags else None
    dataset = dataset_from(data, options, seed)
    if append:
        _show_append(append_to_store(dataset, out, runner), out, as_json)
        return
    store = build_store(dataset, out, runner, labelled=False)
    show_store(store.path, as_json, with_notes=False)  # The notes were shown as warnings.
    if not as_json:
        from beamfed.records import files

        where = out if store.path == files.absolute(out) else data[0]
        if where != out:
            click.echo(f"\n{where} is a store already, so nothing was written.", err=True)
        label = "" if store.manifest.label else " --label COL"
        click.echo(f"\nNext: beamfed train {shlex.quote(where)}{label} --out RUN", err=True)


def _show_append(done: "Appended", out: str, as_json: bool) -> None:
    """Prints what was added. It omits the figures of `inspect`, which need the whole index."""
    from beamfed.data.overview import append_facts

    store, added = done.store, done.append
    if as_json:
        totals = {"clients": store.clients, "examples": store.examples}
        details = {"appended": append_facts(added), "passed_over": done.passed_over}
        print_json(totals | {"fingerprint": store.fingerprint} | details)
        return
    if done.passed_over:
        first, more = show(done.passed_over[0]), len(done.passed_over) - 1
        click.echo(
            f"Skipped, since the store has it: {first}"
            if not more
            else f"Skipped, since the store has them: {first} and {more:,} more"
        )
    if added.examples:
        counts = counted(added.examples, "row"), counted(added.clients, "client")
        click.echo(f"Added {' of '.join(counts)}, {added.new_clients:,} of them new.")
    click.echo(f"{show(out)}: {counted(store.clients, 'client')}, {counted(store.examples, 'row')}")
