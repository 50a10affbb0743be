"""`beamfed predict`."""

from typing import Any

import click

from beamfed.cli.common import (
    BeamCommand,
    as_client_option,
    comma_list,
    example,
    json_option,
    print_json,
    round_option,
)
from beamfed.cli.data_options import data_options, dataset_from, warn_of_unused
from beamfed.terminal import counted, show


@click.command(
    "predict",
    cls=BeamCommand,
    epilog=example("beamfed predict runs/visits new.csv --keep visit_id --out out.csv"),
)
@click.argument("model", metavar="RUN|MODEL")
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--out", required=True, metavar="FILE", help="The .csv, .tsv or .parquet file to write."
)
@click.option(
    "--keep", multiple=True, metavar="A,B", help="Columns of DATA to copy beside the predictions."
)
@click.option(
    "--probabilities", is_flag=True, help="Add a column with the probability of each class."
)
@round_option
@as_client_option
@json_option
@data_options
def command(
    model: str, data: tuple[str, ...], keep: tuple[str, ...], as_json: bool, **given: Any
) -> None:
    """Write a prediction for each row of DATA, in the same order.

    The model is that of a RUN, or a .tflite, .onnx or .npz file. DATA needs no label and no client
    column. If you give any of Beam's flags, such as --runner, a Beam job does the work.
    """
    import beamfed as bf

    warn_of_unused("predict", given, "client_per_file", "split_into")
    kept = comma_list(",".join(keep))
    client = given.pop("as_client")
    source = model if client is None else bf.open_run(model).as_client(client)
    found = bf.predict(source, dataset_from(data, given), keep=kept, **given)
    if as_json:
        print_json(found)
    else:
        click.echo(f"Wrote {counted(found['rows'], 'prediction')} to {show(given['out'])}")
