"""`beamfed train`."""

from typing import Any

import click

from beamfed.cli import running
from beamfed.cli.algorithm_options import algorithm_from, algorithm_options
from beamfed.cli.common import BeamCommand, example
from beamfed.cli.data_options import data_options, dataset_from
from beamfed.cli.privacy_options import privacy_from, privacy_options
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
    help="Train until the run has N rounds in all.",
)
@click.option(
    "--test",
    metavar="DATA",
    help="The data to test the model on.  [default: about a fifth of DATA is held out]",
)
@click.option(
    "--hold-out",
    type=click.Choice(HOLD_OUT_MODES),
    help="What to hold out for testing: whole clients, or a share of each client's "
    "rows.  [default: clients, if there are ten or more]",
)
@click.option(
    "--eval-every",
    type=int,
    default=TrainSpec.eval_every,
    show_default=True,
    metavar="N",
    help="Test the model every N rounds. With 0, it is never tested.",
)
@click.option(
    "--on-drift",
    type=click.Choice(ON_DRIFT),
    default=TrainSpec.on_drift,
    show_default=True,
    help="What to do if DATA is unlike the data of the --init-from run. With fail, the "
    "exit status is 3.",
)
@click.option(
    "--validation",
    is_flag=True,
    help="Set some training rows aside for validation, and report the model's scores on "
    "them too. --keep-best and --patience turn this on.",
)
@click.option(
    "--keep-best",
    metavar="METRIC",
    help="Keep the model of the round with the best validation METRIC, such as loss. "
    "Other commands then use it if you give them --round best.",
)
@click.option(
    "--patience",
    type=int,
    metavar="N",
    help="Finish early if N evaluations in a row bring no better validation score.",
)
@click.option("--pooled", is_flag=True, help="Train as if one client had all the training rows.")
@running.run_options
@data_options
@algorithm_options
@privacy_options
def command(explain: bool, as_json: bool, **given: Any) -> None:
    """Train a model by federated learning.

    DATA is one or more files, a store made by `beamfed partition`, or the built-in `digits` or
    `synthetic`. In each round, a cohort of clients trains the model, each on its own rows, and the
    server combines their updates. Each round is a Beam pipeline.

    To resume an unfinished run, give the same command again. Flags that are not listed here, such
    as --runner, are passed to Beam.
    """
    running.run_and_show(lambda: spec_from(**given), explain, as_json)


def spec_from(data: tuple[str, ...], out: str | None, **given: Any) -> TrainSpec:
    """Makes the spec of a run from the arguments of `train`."""
    from beamfed.data.testing import load_test_data
    from beamfed.workflows.inheritance import built_in_model_of
    from beamfed.workflows.latest import starting_run

    out = out or running.default_out(data)
    given["init_from"] = starting_run(given["init_from"], out)
    # `out` is consulted too: a resumed run has its model already, and the run that it started from
    # may have been deleted since.
    inherited = built_in_model_of(given["init_from"], out) if given["init_from"] else None
    algorithm = algorithm_from(given, inherited)
    given |= privacy_from(given)
    dataset = dataset_from(data, given, given["seed"])
    if given["test"] is not None:
        given["test"] = load_test_data(given["test"], dataset)
    return TrainSpec(algorithm=algorithm, data=dataset, out=out, **given)
