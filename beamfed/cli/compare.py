"""`beamfed compare`."""

import copy
import os
from typing import Any

import click

from beamfed.cli import running, train
from beamfed.cli.common import BeamCommand, example, print_json
from beamfed.cli.user_code import users_mistakes
from beamfed.cli.varying import each_combination, warn_of_overridden
from beamfed.terminal import counted, print_table, show
from beamfed.workflows.comparing.variants import USUAL_SEEDS, StudySpec, Variant, naming

# These flags of `train` mean something else in a study.
_HELP = {
    "out": "The folder to write the study to.  [default: studies/<DATA's name>]",
    "seed": "The first seed. It also decides how --split-into deals the rows.",
    "keep_best": "Choose the best round and the best settings by this validation METRIC.  "
    "[default: main, which is the task's usual metric]",
    "explain": "List the combinations, and run nothing.",
}
# A study decides these itself. They are hidden but still parsed, so that it can say why it refuses.
_HIDDEN = ("test", "hold_out", "validation", "pooled", "detach")


def _options_of_train() -> list[click.Parameter]:
    found: list[Any] = [copy.copy(p) for p in train.command.params if p.expose_value]
    for option in found:
        if isinstance(option, click.Option):
            option.help = _HELP.get(str(option.name), option.help)
            option.hidden = option.hidden or option.name in _HIDDEN
    return found


@click.command(
    "compare",
    cls=BeamCommand,
    epilog=example(
        "beamfed compare visits.csv --client user_id --label bought --out studies/visits",
        "beamfed compare digits --vary algorithm=fedavg,fedadam --vary client-lr=0.03,0.1",
        "beamfed compare digits --model linear --vary epsilon=none,8,2",
    ),
)
@click.option(
    "--vary",
    multiple=True,
    metavar="FLAG=A,B",
    help="Try each of these values for one of the other flags, as in "
    "client-lr=0.03,0.1. The value none stands for the flag's default. Put semicolons "
    "between values that have commas. May be repeated.",
)
@click.option(
    "--seeds",
    type=int,
    default=USUAL_SEEDS,
    show_default=True,
    metavar="N",
    help="Run each combination with N different seeds.",
)
def command(explain: bool, as_json: bool, **given: Any) -> None:
    """Find out if federating is worth it, against pooling the data and training alone.

    This runs a study. It trains each combination of the --vary values with each seed, beside two
    baselines: `pooled` is one model on all the rows, and `local` is each client training alone.
    It scores them all on the same test rows, and writes a table and a page of charts.

    To resume a study, give the same command again. With more values, it runs only the new ones.
    """
    from beamfed.records import files
    from beamfed.report.page import write_report
    from beamfed.workflows.comparing.running import run_study
    from beamfed.workflows.comparing.study import PAGE, TABLE
    from beamfed.workflows.study_folder import RESULTS, RUNS

    with users_mistakes():
        spec = spec_from(**given)
        warn_of_overridden(given["vary"], click.get_current_context())
        if explain:
            _show_plan(spec, as_json)
            return
        study = run_study(spec, progress=True)
    write_report(study, files.join(study.path, PAGE))
    if as_json:
        print_json(study.summary())
        return
    click.echo(str(study))
    page = show(files.join(str(spec.out), PAGE))
    click.echo(f"{page} has the curves. Beside it are {TABLE} and {RESULTS}.")
    runs = show(files.join(str(spec.out), RUNS))
    click.echo(f"The runs are in {runs}. You can export or evaluate any of them.")


command.params += _options_of_train()


def spec_from(vary: tuple[str, ...], seeds: int, **given: Any) -> StudySpec:
    """Makes the spec of a study from the arguments of `compare`."""
    from beamfed.workflows.comparing.narration import each_message_once

    name = os.path.basename(running.default_out(given["data"]))
    out = given["out"] = given["out"] or os.path.join("studies", name)
    variants = []
    with each_message_once():
        for settings, own in each_combination(vary, given):
            choosing = own.pop("keep_best"), own.pop("patience")
            with naming(settings):
                variants.append(Variant.of(settings, train.spec_from(**own), *choosing))
    return StudySpec(out, variants, seeds)


def _show_plan(spec: StudySpec, as_json: bool) -> None:
    if as_json:
        rows = [{"name": each.name, "settings": each.settings} for each in spec.variants]
        print_json({"rows": rows, "seeds": spec.seed_list})
        return
    click.echo(f"With {counted(spec.seeds, 'seed')} each, beside pooled and local:")
    print_table([each.name] for each in spec.variants)
