"""`beamfed train`."""

from typing import Any

import click

from beamfed.cli import running
from beamfed.cli.common import BeamCommand, example
from beamfed.cli.data_options import data_options, dataset_from
from beamfed.cli.inspect_run import show_outcome
from beamfed.errors import InputError, suggest


@click.command(
    "train",
    cls=BeamCommand,
    epilog=example("beamfed train visits.csv --client user_id --label bought --out runs/visits"),
)
@click.argument("data", nargs=-1, required=True)
@click.option(
    "--model",
    default="mlp",
    show_default=True,
    metavar="NAME",
    help="linear, mlp, cnn, a .tflite or .onnx file, or module:function.",
)
@click.option(
    "--freeze",
    multiple=True,
    metavar="PATTERN",
    help="Leave the weights of matching names as they are.",
)
@click.option("--test", metavar="DATA", help="Test data.  [default: a share of DATA is held out]")
@click.option(
    "--rounds",
    type=int,
    default=100,
    show_default=True,
    metavar="N",
    help="Train until so many are committed.",
)
@click.option(
    "--epochs",
    type=int,
    default=1,
    show_default=True,
    metavar="E",
    help="Passes over its data that a client makes a round.",
)
@click.option("--batch-size", type=int, default=10, show_default=True, metavar="B")
@click.option("--client-lr", type=float, default=0.1, show_default=True, metavar="X")
@click.option("--server-lr", type=float, default=1.0, show_default=True, metavar="X")
@click.option(
    "--eval-every",
    type=int,
    default=10,
    show_default=True,
    metavar="N",
    help="Rounds between evaluations; 0 for none.",
)
@running.run_options
@data_options
def command(
    data: tuple[str, ...], out: str | None, explain: bool, as_json: bool, **given: Any
) -> None:
    """Train a model, one Beam pipeline a round.

    DATA is a store, `digits`, `synthetic`, or files. The same command resumes an unfinished run.
    Beam's flags, such as --runner, pass through.
    """
    from beamfed.data.dataset import load
    from beamfed.learning.fedavg import fedavg
    from beamfed.learning.optimizers import sgd
    from beamfed.runtime.training import Training, train

    dataset = dataset_from(data, given, given["seed"])
    if given["test"] is not None:
        given["test"] = load(given["test"], client=dataset.client, label=dataset.label)
    algorithm = fedavg(
        _model(given.pop("model")),
        client=sgd(given.pop("client_lr")),
        server=sgd(given.pop("server_lr")),
        **{name: given.pop(name) for name in ("epochs", "batch_size", "freeze")},
    )
    with running.users_mistakes():
        if explain:
            settings = {
                name: given[name] for name in ("cohort", "test", "seed", "backend", "init_from")
            }
            running.print_plan(
                Training(algorithm, dataset, evaluated=given["eval_every"] > 0, **settings).plan,
                as_json,
            )
            return
        out = out or running.default_out(data)
        with running.ProgressBar(given["rounds"]) as bar:
            finished = train(algorithm, dataset, out=out, progress=bar, **given)
    show_outcome(finished, out, as_json)


def _model(name: str) -> Any:
    from beamfed.learning import models

    if name in models.__all__:
        return getattr(models, name)()
    if name.endswith((".tflite", ".onnx")):
        from beamfed.interop.model_files import import_model

        return import_model(name)
    if ":" in name:
        return running.import_object(name)
    raise InputError(
        f"There is no model '{name}'.{suggest(name, models.__all__)} Choose "
        f"{', '.join(models.__all__)}, a .tflite or .onnx file, or module:function."
    )
