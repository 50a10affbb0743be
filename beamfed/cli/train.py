"""`beamfed train`."""

from typing import Any

import click

from beamfed.cli import running
from beamfed.cli.algorithm_options import algorithm_from, algorithm_options
from beamfed.cli.common import BeamCommand, example
from beamfed.cli.data_options import data_options, dataset_from
from beamfed.cli.inspect_run import show_outcome
from beamfed.cli.privacy_options import privacy_from, privacy_options
from beamfed.cli.status import show_submitted
from beamfed.runners.importing import importing_quickly
from beamfed.terminal import show
from beamfed.workflows.spec import HOLD_OUT_MODES, ON_DRIFT, TrainSpec


@click.command(
    "train",
    cls=BeamCommand,
    epilog=example(
        "beamfed train visits.csv --client user_id --label bought --out runs/visits",
        "beamfed train digits --algorithm fedadam --top-k 0.1 --out runs/adam",
        "beamfed train digits --model linear --epsilon 8 --out runs/private",
    ),
)
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--rounds",
    type=int,
    default=TrainSpec.rounds,
    show_default=True,
    metavar="N",
    help="Train until so many are committed.",
)
@click.option("--test", metavar="DATA", help="Test data.  [default: a share of DATA is held out]")
@click.option(
    "--hold-out",
    type=click.Choice(HOLD_OUT_MODES),
    help="Whole clients, or a share of each one's rows.  [default: clients, if ten or more]",
)
@click.option(
    "--eval-every",
    type=int,
    default=TrainSpec.eval_every,
    show_default=True,
    metavar="N",
    help="Rounds between evaluations; 0 for none.",
)
@click.option(
    "--on-drift",
    type=click.Choice(ON_DRIFT),
    default=TrainSpec.on_drift,
    show_default=True,
    help="If DATA is unlike that of --init-from. With fail, the exit status is 3.",
)
@click.option(
    "--validation",
    is_flag=True,
    help="Set some training rows aside, and report on them too. The next two imply it.",
)
@click.option(
    "--keep-best",
    metavar="METRIC",
    help="Keep the round with the best validation METRIC, such as loss, for --round best.",
)
@click.option(
    "--patience", type=int, metavar="N", help="Finish after N evaluations with no new best."
)
@click.option("--pooled", is_flag=True, help="Train as if one client had all the training rows.")
@running.run_options
@data_options
@algorithm_options
@privacy_options
def command(explain: bool, as_json: bool, **given: Any) -> None:
    """Train a model, one Beam pipeline a round.

    DATA is a store, `digits`, `synthetic`, or files. The same command resumes an unfinished run.
    Beam's flags, such as --runner, pass through.
    """
    with importing_quickly():
        from beamfed.records import files
        from beamfed.runs.directory import STATEMENT_FILE
        from beamfed.workflows.execution import execute

    spec = spec_from(**given)
    out = str(spec.out)
    with running.users_mistakes():
        if explain:
            running.print_plan(spec, as_json)
            return
        finished = execute(spec, progress=True)
    if spec.detach:
        show_submitted(out, as_json, spec.beam_flags)
        return
    show_outcome(finished, out, as_json)
    if spec.privacy:
        path = show(files.join(out, STATEMENT_FILE))
        click.echo(f"{path} says what epsilon covers, and what it does not.", err=True)


def spec_from(data: tuple[str, ...], out: str | None, **given: Any) -> TrainSpec:
    from beamfed.data.testing import load_test_data
    from beamfed.workflows.inheritance import built_in_model_of
    from beamfed.workflows.latest import starting_run

    out = out or running.default_out(data)
    given["init_from"] = starting_run(given["init_from"], out)
    # A run that resumes has the model already, and the run that it started from may be gone.
    inherited = built_in_model_of(given["init_from"], out) if given["init_from"] else None
    algorithm = algorithm_from(given, inherited)
    given |= privacy_from(given)
    dataset = dataset_from(data, given, given["seed"])
    if given["test"] is not None:
        given["test"] = load_test_data(given["test"], dataset)
    return TrainSpec(algorithm=algorithm, data=dataset, out=out, **given)
