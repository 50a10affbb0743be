"""What `train` and `run` share: their options, and what they do once they have a spec."""

import os
import re
from collections.abc import Callable, Sequence

import click

from beamfed.cli.common import json_option, options, print_json, threads_option
from beamfed.cli.inspect_run import show_outcome
from beamfed.cli.status import show_submitted
from beamfed.cli.user_code import users_mistakes
from beamfed.runners.importing import importing_quickly
from beamfed.terminal import print_table, show
from beamfed.workflows.spec import BACKENDS, USUAL_COHORT, RunSpec, TrainSpec

run_options = options(
    click.option(
        "--out",
        metavar="RUN",
        help="The folder to write the run to.  [default: runs/<DATA's name>]",
    ),
    click.option(
        "--cohort",
        type=int,
        metavar="K",
        help="How many clients take part in each round.  "
        f"[default: {USUAL_COHORT}, or all if there are fewer]",
    ),
    click.option(
        "--seed",
        type=int,
        default=RunSpec.seed,
        show_default=True,
        metavar="S",
        help="The seed of the run's random choices.",
    ),
    click.option(
        "--init-from",
        metavar="RUN",
        help="Start from the last state of another run. 'latest:runs/*' chooses the newest "
        "finished run in runs/.",
    ),
    threads_option,
    click.option(
        "--backend",
        type=click.Choice(BACKENDS),
        default=RunSpec.backend,
        show_default=True,
        help="The library that computes the clients' work.",
    ),
    click.option(
        "--rounds-per-job",
        type=int,
        metavar="K",
        help="How many rounds each Beam job holds.  [default: depends on how long a job takes to "
        "start]",
    ),
    click.option(
        "--work-units",
        type=int,
        metavar="N",
        help="Cut each cohort into N parts, so that it can occupy N workers. This sets the order "
        "of the sums, and so the last bits of the result.",
    ),
    click.option(
        "--retries",
        type=int,
        default=RunSpec.retries,
        show_default=True,
        metavar="N",
        help="Submit a failed Beam job again, up to N times in a row.",
    ),
    click.option(
        "--detach",
        is_flag=True,
        help="Submit the whole run as one Beam job, and do not wait for it.",
    ),
    click.option("--explain", is_flag=True, help="Print what a round would do, and run nothing."),
    json_option,
)


def default_out(sources: Sequence[str]) -> str:
    """Returns the run's folder for a command with no `--out`, named after its first source."""
    name = re.search(r"[\w-]+", os.path.basename(sources[0].rstrip("/")))
    return os.path.join("runs", name[0] if name else "run")


def run_and_show(make_spec: Callable[[], RunSpec], explain: bool, as_json: bool) -> None:
    """Executes a run and prints its outcome, or with `explain` only prints its plan.

    It takes a function that makes the spec, because making one imports much of the library. Those
    imports are quicker if `importing_quickly` does them all first.
    """
    with importing_quickly():
        from beamfed.records import files
        from beamfed.runs.directory import STATEMENT_FILE
        from beamfed.workflows.execution import execute

    spec = make_spec()
    out = str(spec.out)
    with users_mistakes():
        if explain:
            _show_plan(spec, as_json)
            return
        finished = execute(spec, progress=True)
    if spec.detach:
        show_submitted(out, as_json, spec.beam_flags)
        return
    show_outcome(finished, out, as_json)
    if isinstance(spec, TrainSpec) and spec.privacy:
        path = show(files.join(out, STATEMENT_FILE))
        click.echo(f"{path} says what epsilon covers, and what it does not.", err=True)


def _show_plan(spec: RunSpec, as_json: bool) -> None:
    from beamfed.workflows.execution import explain

    found = explain(spec)
    if as_json:
        print_json(found)
        return
    signature = show(found["type_signature"]).replace(" -> ", "\n   -> ")
    click.echo(f"Type signature\n  {signature}\nStages of a round")
    print_table(found["stages"].items())
    click.echo("Bytes")
    sizes = {
        "to each client": found["bytes_to_each_client"],
        "from each client": found["bytes_from_each_client"],
    }
    print_table((name, "depends on the data" if n is None else n) for name, n in sizes.items())
