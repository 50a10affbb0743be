"""`beamfed export`."""

from typing import Any

import click

from beamfed.cli.common import (
    BeamCommand,
    as_client_option,
    example,
    json_option,
    print_json,
    round_option,
)
from beamfed.cli.privacy_options import answer_options
from beamfed.terminal import show


@click.command(
    "export",
    cls=BeamCommand,
    epilog=example(
        "beamfed export runs/digits digits.tflite",
        "beamfed export runs/today model.onnx --require 'test/accuracy>=0.9' "
        "--no-worse-than 'latest:runs/*'",
    ),
)
@click.argument("run")
@click.argument("file")
@round_option
@click.option(
    "--require",
    multiple=True,
    metavar="CONDITION",
    help="Export only if this condition holds, such as 'test/accuracy>=0.9'. May be repeated.",
)
@click.option(
    "--no-worse-than",
    metavar="RUN",
    help="Export only if the model's accuracy or error is no worse than this run's, on "
    "the same data. 'latest:runs/*' chooses the newest finished run in runs/.",
)
@click.option(
    "--tolerance",
    default=0.0,
    metavar="X",
    help="How much worse than the --no-worse-than run the model may be.  [default: 0]",
)
@click.option(
    "--test",
    metavar="DATA",
    help="The data to check the requirements on.  [default: the run's test data]",
)
@click.option(
    "--public-test",
    is_flag=True,
    help="For a private run: declare that the test data is not secret, so that "
    "requirements may use its metrics.",
)
@answer_options
@as_client_option
@json_option
def command(run: str, as_json: bool, **given: Any) -> None:
    """Write a run's model as .tflite, .onnx or .npz.

    FILE's suffix chooses the format. The model takes any batch size, and scales its own inputs. The
    names of the categories and labels are written beside it, in FILE.json.

    If a requirement does not hold, nothing is written and the exit status is 3. Flags that are not
    listed here are passed to Beam, which does any measuring.
    """
    from beamfed.runs.stored import RunView
    from beamfed.workflows.conditions import describe
    from beamfed.workflows.exporting import ExportSpec, export
    from beamfed.workflows.study_folder import refuse_study

    spec = ExportSpec(**given)
    refuse_study(run)
    exported = export(RunView(run), spec)
    if as_json:
        print_json({name: value for name, value in exported._asdict().items() if value})
        return
    for checked in exported.conditions:
        click.echo(f"Passed: {show(describe(checked))}")
    paths = " and ".join(map(show, exported.files))
    click.echo(f"{paths} hold this model already." if exported.unchanged else f"Wrote {paths}")
